// Hopper's product with the forward epilogue, and the choice of its tile.
#include "cuda/epilogue.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/hopper/products.h"

namespace ff::cuda::hopper {
namespace {

struct Parameters {
  Operands operands;
  Epilogue epilogues[Linear::kMostProjections];
};

template <class B>
struct Forward {
  const Epilogue* epilogues;

  FF_DEVICE void begin(Corner corner) const {
    const Epilogue& epilogue = epilogues[corner.projection];
    prefetch_tile<B>(epilogue.gate, corner);
    prefetch_tile<B>(epilogue.residual, corner);
  }

  FF_DEVICE void finish(const Patches<B>& patches) const {
    const Epilogue& e = epilogues[patches.corner.projection];
    if (e.activation == Activation::kNone && !e.pre_activation && !e.gate && !e.dropout)
      return e.residual ? add_and_store(patches, e) : store(patches, e);
    FF_ROLLED
    for (int i = 0; i < B::kPatches; ++i) {
      const Finisher finisher(e, patches.place(e.out, i));
      finisher.finish(patches.values(i));
    }
  }

  // The commonest two are short enough to unroll, so that no patch waits for another.
  static FF_DEVICE void store(const Patches<B>& patches, const Epilogue& e) {
    unrolled<B::kPatches>([&](int i) { patches.place(e.out, i).store(e.out, patches.bits[i]); });
  }

  static FF_DEVICE void add_and_store(const Patches<B>& patches, const Epilogue& e) {
    using Place = typename Patches<B>::Place;
    constexpr int kAtOnce = B::kPatches > 4 ? B::kPatches / 2 : B::kPatches;
    unrolled<B::kPatches / kAtOnce>([&](int part) {
      typename Place::Bits residuals[kAtOnce];
      const auto place = [&](int i) { return patches.place(e.out, part * kAtOnce + i); };
      unrolled<kAtOnce>([&](int i) { residuals[i] = place(i).fetch(e.residual); });
      unrolled<kAtOnce>([&](int i) {
        place(i).store(e.out, Place::decode(patches.bits[part * kAtOnce + i], {}) +
                                  Place::decode(residuals[i], {}));
      });
    });
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kBlocksAtOnce)
    linear(const __grid_constant__ Parameters parameters) {
  Product<B>(parameters.operands).run(Forward<B>{parameters.epilogues});
}

template <class B>
void run_with(const Linear& args, int team, const Context& context) {
  Parameters parameters{operands_for<B>(args, team), {}};
  for (int i = 0; i < args.count; ++i) parameters.epilogues[i] = args.projections[i].epilogue;
  launch_product<B>(linear<B>, parameters, context);
}

// Roughly the cycles that the busiest multiprocessor needs.
double cost(const Linear& args, Plan plan, const Card& card) {
  Index across = 0;
  for (int i = 0; i < args.count; ++i)
    across += ceil_div(args.projections[i].weight.rows, plan.cols);
  const Index tiles = ceil_div(ceil_div(args.x.rows, plan.rows) * across, card.multiprocessors);
  const double step = std::max(plan.rows * plan.cols / 32., 2.3 * (plan.rows + plan.cols));
  const double last_epilogue =
      plan.rows * plan.cols /
      (args.projections[0].epilogue.activation == Activation::kNone ? 20. : 6.);
  return tiles * ceil_div(args.x.cols, kDepth) * step + last_epilogue;
}

Plan plan_for(const Linear& args, const Card& card) {
  const int team = team_for(args.x);
  return std::ranges::min({Plan{128, 192, team}, {128, 128, team}, {64, 128, 1}, {64, 64, 1}}, {},
                          [&](Plan plan) { return cost(args, plan, card); });
}

}  // namespace

void run(const Linear& args, Context& context) {
  const Plan plan = forced_plan.team ? forced_plan : plan_for(args, context.card);
  with_half_type(args.x.dtype, [&]<class T>() {
    const auto with_layout = [&]<bool kByDepth>() {
      const auto run_if_planned = [&]<int kRows, int kCols>() {
        if (plan.rows == kRows && plan.cols == kCols)
          run_with<Tiling<T, kByDepth, kRows, kCols>>(args, plan.team, context);
      };
      run_if_planned.template operator()<128, 192>();
      run_if_planned.template operator()<128, 128>();
      run_if_planned.template operator()<64, 128>();
      run_if_planned.template operator()<64, 64>();
    };
    args.projections[0].weight.col_stride != 1 ? with_layout.template operator()<true>()
                                               : with_layout.template operator()<false>();
  });
}

}  // namespace ff::cuda::hopper
