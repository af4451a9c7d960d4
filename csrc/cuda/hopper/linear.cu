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

  template <class Read>
  FF_DEVICE void finish(Corner corner, int top, int left, Read read) const {
    const Epilogue& epilogue = epilogues[corner.projection];
    const InPatch<typename B::T> place(epilogue.out, top, left);
    const Finisher finisher(epilogue, place);
    finisher.finish(read());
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
