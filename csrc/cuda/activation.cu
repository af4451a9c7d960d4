// An epilogue or its derivative on a product that cuBLAS has left in memory.
#include "cuda/column_sums.cuh"
#include "cuda/epilogue.cuh"

namespace ff::cuda {
namespace {

// A warp spans a strip of columns. The block's warps take neighbouring rows, and step down the
// strip together with the `blocks_down` - 1 other blocks that share it.
constexpr int kThreads = 256, kWarps = kThreads / kWarp;

template <class Arguments>
struct Parameters {
  Arguments args;
  unsigned strips, blocks_down;
  ColumnSums grad_bias = {};

  FF_DEVICE Index first_col(int pack) const { return Index{blockIdx.x % strips} * kWarp * pack; }
  FF_DEVICE Index first_row() const {
    return Index{blockIdx.x / strips} * kWarps + threadIdx.x / kWarp;
  }
  FF_DEVICE Index row_step() const { return Index{blocks_down} * kWarps; }
};

template <int W>
__global__ void __launch_bounds__(kThreads)
    activation_forward(const __grid_constant__ Parameters<ActivationForward> parameters) {
  follow_previous_kernel();
  const Matrix& x = parameters.args.x;
  const Index col = parameters.first_col(W) + threadIdx.x % kWarp * W, step = parameters.row_step();
  Index row = parameters.first_row();
  if (col >= x.cols || row >= x.rows) return;
  Fetched<W> next = fetch<W>(x, row, col);
  FF_ROLLED
  for (; row < x.rows; row += step) {
    const Pack<W> values = decode(next, x.dtype);
    if (row + step < x.rows)
      next = fetch<W>(x, row + step, col);  // travels while this row is computed
    Finisher(parameters.args.epilogue, InRow<W>{row, col}).finish(values);
  }
}

template <int W>
__global__ void __launch_bounds__(kThreads)
    activation_backward(const __grid_constant__ Parameters<ActivationBackward> parameters) {
  follow_previous_kernel();
  const ActivationBackward& args = parameters.args;
  const Index first_col = parameters.first_col(W), col = first_col + threadIdx.x % kWarp * W;
  Pack<W> grad_bias = {};
  FF_ROLLED
  for (Index row = parameters.first_row(); row < args.grad_out.rows && col < args.grad_out.cols;
       row += parameters.row_step()) {
    const InRow<W> place{row, col};
    const Fetched<W> pre = place.fetch(args.pre_activation), grad = place.fetch(args.grad_out);
    grad_bias = grad_bias +
                differentiate(args, place, pre, [&] { return place.decode(grad, args.grad_out); });
  }
  if (parameters.grad_bias) {
    store_partials<kThreads, kWarp>(grad_bias, reinterpret_cast<float*>(shared_memory()),
                                    parameters.grad_bias.partials, blockIdx.x / parameters.strips,
                                    first_col);
  }
}

template <class Arguments>
Parameters<Arguments> spread(const Arguments& args, const Matrix& shape, bool wide,
                             const Card& card) {
  const Index strips = ceil_div(shape.cols, kWarp * (wide ? kWide : 1));
  // Enough blocks that the last, partial wave of them is a small share.
  const Index to_fill_card = ceil_div(32 * card.multiprocessors, max(strips, Index{1}));
  return {args, static_cast<unsigned>(strips),
          static_cast<unsigned>(min(ceil_div(shape.rows, kWarps), to_fill_card))};
}

}  // namespace

void run(const ActivationForward& args, Context& context) {
  const bool wide = is_packable(args.x) && is_packable(args.epilogue);
  const auto parameters = spread(args, args.x, wide, context.card);
  launch(wide ? activation_forward<kWide> : activation_forward<1>,
         Index{parameters.strips} * parameters.blocks_down, kThreads, 0, parameters, context);
}

void run(const ActivationBackward& args, Context& context) {
  const bool wide = is_packable(args);
  auto parameters = spread(args, args.grad_out, wide, context.card);
  parameters.grad_bias = {args.grad_bias, parameters.blocks_down, context};
  launch(wide ? activation_backward<kWide> : activation_backward<1>,
         Index{parameters.strips} * parameters.blocks_down, kThreads,
         kThreads * sizeof(Pack<kWide>), parameters, context);
  finish(parameters.grad_bias, {}, context);
}

}  // namespace ff::cuda
