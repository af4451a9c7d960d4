// Hopper's product with the derivative of an epilogue.
#include "cuda/column_sums.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/hopper/projections.cuh"

namespace ff::cuda::hopper {
namespace {

struct Parameters {
  Operands operands;
  ActivationBackward epilogue;
  ColumnSums grad_bias;  // with a row of partial sums for each warp of each row of tiles
};

template <class B>
struct Backward {
  using Place = InPatch<typename B::T>;

  const Parameters& parameters;

  FF_DEVICE void begin(Corner corner) const {
    prefetch_tile<B>(parameters.epilogue.pre_activation, corner);
    prefetch_tile<B>(parameters.epilogue.gate, corner);
  }

  FF_DEVICE void finish(const Patches<B>& patches) const {
    const ActivationBackward& epilogue = parameters.epilogue;
    const auto place = [&](int index) { return patches.place(epilogue.grad_pre, index); };
    Pack<kWide> grad_bias = {};
    auto next = place(0).fetch(epilogue.pre_activation);
    FF_ROLLED
    for (int index = 0; index < Patches<B>::kCount; ++index) {
      const auto pre = next;
      if (index + 1 < Patches<B>::kCount) next = place(index + 1).fetch(epilogue.pre_activation);
      const auto grad_pre =
          differentiate(epilogue, place(index), pre, [&] { return patches.values(index); });
      if (!parameters.grad_bias) continue;
      // Beyond the last row the product is zero.
      unrolled<Place::kSize>([&](int i) { grad_bias[i % kWide] += grad_pre[i]; });
      if (index % B::kBands < B::kBands - 1) continue;
      store_partial(grad_bias, patches.corner, place(index).col);
      grad_bias = {};
    }
  }

  FF_DEVICE void store_partial(Pack<kWide> sums, Corner corner, int col) const {
    unrolled<kWide>([&](int i) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 8);
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 16);
    });
    const Matrix& partials = parameters.grad_bias.partials;
    if (threadIdx.x % kWarp < 8 && col < partials.cols)
      store(partials, corner.row / B::kRows * 4 + threadIdx.x / kWarp % 4, col, sums);
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kBlocksAtOnce)
    hidden_backward(const __grid_constant__ Parameters parameters) {
  project<B>(parameters.operands, Backward<B>{parameters});
}

}  // namespace

void run(const HiddenBackward& args, Context& context) {
  with_half_type(args.x.dtype, [&]<class T>() {
    using B = Tiling<T, ByDepth::kWeight, 128, 128>;
    const Projection projection{args.weight, {}};
    const Operands operands = operands_for<B>({args.x, &projection, 1});
    const Parameters parameters{
        operands, args.epilogue, {args.epilogue.grad_bias, 4 * Index{operands.down}, context}};
    launch_product<B>(hidden_backward<B>, operands.tiles(), parameters, context);
    finish(parameters.grad_bias, {}, context);
  });
}

}  // namespace ff::cuda::hopper
