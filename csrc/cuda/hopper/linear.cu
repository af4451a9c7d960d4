// Hopper's product with the forward epilogue, and the choice of its tile.
#include "cuda/epilogue.cuh"
#include "cuda/hopper/projections.cuh"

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
    const Epilogue& epilogue = epilogues[corner.result];
    prefetch_tile<B>(epilogue.gate, corner);
    prefetch_tile<B>(epilogue.residual, corner);
  }

  FF_DEVICE void finish(const Patches<B>& patches) const {
    const Epilogue& e = epilogues[patches.corner.result];
    if (e.activation == Activation::kNone && !e.pre_activation && !e.gate && !e.dropout)
      return e.residual ? add_and_store(patches, e) : store(patches, e);
    FF_ROLLED
    for (int i = 0; i < Patches<B>::kCount; ++i) {
      const Finisher finisher(e, patches.place(e.out, i));
      finisher.finish(patches.values(i));
    }
  }

  // The commonest two are short enough to unroll, so that no patch waits for another.
  static FF_DEVICE void store(const Patches<B>& patches, const Epilogue& e) {
    unrolled<Patches<B>::kCount>(
        [&](int i) { patches.place(e.out, i).store(e.out, patches.bits[i]); });
  }

  static FF_DEVICE void add_and_store(const Patches<B>& patches, const Epilogue& e) {
    using Place = typename Patches<B>::Place;
    constexpr int kAtOnce = Patches<B>::kCount > 4 ? Patches<B>::kCount / 2 : Patches<B>::kCount;
    unrolled<Patches<B>::kCount / kAtOnce>([&](int part) {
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
  project<B>(parameters.operands, Forward<B>{parameters.epilogues});
}

using Added = std::span<const Term>;

template <class B>
void run_with(const Linear& args, Added added, const Context& context) {
  Parameters parameters{operands_for<B>(args, added), {}};
  for (int i = 0; i < args.count; ++i) parameters.epilogues[i] = args.projections[i].epilogue;
  launch_product<B>(linear<B>, parameters.operands.tiles(), parameters, context);
}

// Roughly the cycles that the busiest multiprocessor needs.
double cost(const Linear& args, Index depth, Plan plan, const Card& card) {
  Index across = 0;
  for (int i = 0; i < args.count; ++i)
    across += ceil_div(args.projections[i].weight.rows, plan.cols);
  const Index tiles = ceil_div(ceil_div(args.x.rows, plan.rows) * across, card.multiprocessors);
  const double step = std::max(plan.rows * plan.cols / 32., 2.3 * (plan.rows + plan.cols));
  const double last_epilogue =
      plan.rows * plan.cols /
      (args.projections[0].epilogue.activation == Activation::kNone ? 20. : 6.);
  return tiles * ceil_div(depth, kDepth) * step + last_epilogue;
}

Plan plan_for(const Linear& args, Added added, const Card& card) {
  Index depth = args.x.cols;
  for (const Term& term : added) depth += term.x.cols;
  return std::ranges::min({Plan{128, 192}, {128, 128}, {64, 128}, {64, 64}}, {},
                          [&](Plan plan) { return cost(args, depth, plan, card); });
}

void run(const Linear& args, Added added, Context& context) {
  const Plan plan = forced_plan.rows ? forced_plan : plan_for(args, added, context.card);
  with_half_type(args.x.dtype, [&]<class T>() {
    const auto with_layout = [&]<ByDepth kByDepth>() {
      const auto run_if_planned = [&]<int kRows, int kCols>() {
        if (plan.rows == kRows && plan.cols == kCols)
          run_with<Tiling<T, kByDepth, kRows, kCols>>(args, added, context);
      };
      run_if_planned.template operator()<128, 192>();
      run_if_planned.template operator()<128, 128>();
      run_if_planned.template operator()<64, 128>();
      run_if_planned.template operator()<64, 64>();
    };
    args.projections[0].weight.col_stride != 1
        ? with_layout.template operator()<ByDepth::kWeight>()
        : with_layout.template operator()<ByDepth::kNeither>();
  });
}

}  // namespace

void run(const Linear& args, Context& context) { run(args, {}, context); }

void run(const SumOfProducts& args, Context& context) {
  const Projection projection{args.terms[0].weight, args.epilogue};
  run(Linear{args.terms[0].x, &projection, 1}, args.terms.subspan(1), context);
}

}  // namespace ff::cuda::hopper
