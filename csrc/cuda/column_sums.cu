#include "cuda/column_sums.cuh"

namespace ff::cuda {
namespace {

struct Parameters {
  ColumnSums sums[2];
  unsigned blocks_each;
};

constexpr int kThreads = 256;

// A block takes kAcross columns, and its other threads share out the rows.
template <int kAcross>
__global__ void __launch_bounds__(kThreads)
    column_sums(const __grid_constant__ Parameters parameters) {
  follow_previous_kernel();
  const ColumnSums& sums = parameters.sums[blockIdx.x / parameters.blocks_each];
  const Index first_col = Index{blockIdx.x % parameters.blocks_each} * kAcross;
  const Pack<1> sum = sum_rows<1, Dtype::kFloat32>(
      sums.partials, threadIdx.x / kAcross, kThreads / kAcross, first_col + threadIdx.x % kAcross);
  store_partials<kThreads, kAcross>(sum, reinterpret_cast<float*>(shared_memory()), sums.out, 0,
                                    first_col);
}

struct FirstStage {
  Matrix x, partials;
  unsigned strips;
};

// A warp spans a strip of columns, and the blocks that share the strip have a row of partials each.
template <int W>
__global__ void __launch_bounds__(kThreads) partial_sums(const __grid_constant__ FirstStage stage) {
  follow_previous_kernel();
  constexpr int kWarps = kThreads / kWarp;
  const Index first_col = Index{blockIdx.x % stage.strips} * kWarp * W,
              part = blockIdx.x / stage.strips;
  const Pack<W> sum =
      sum_rows<W, kAny>(stage.x, part * kWarps + threadIdx.x / kWarp, stage.partials.rows * kWarps,
                        first_col + threadIdx.x % kWarp * W);
  store_partials<kThreads, kWarp>(sum, reinterpret_cast<float*>(shared_memory()), stage.partials,
                                  part, first_col);
}

template <int kAcross>
void launch_sums(const ColumnSums& first, const ColumnSums& second, Context& context) {
  const Index blocks = ceil_div(first.out.cols, kAcross);
  launch(column_sums<kAcross>, second ? 2 * blocks : blocks, kThreads, kThreads * sizeof(float),
         Parameters{{first, second}, static_cast<unsigned>(blocks)}, context);
}

}  // namespace

ColumnSums::ColumnSums(const Matrix& out, Index partial_rows, Context& context) : out(out) {
  if (out) partials = fresh_matrix(partial_rows, out.cols, Dtype::kFloat32, context);
}

void run(const SumOfRows& args, Context& context) {
  const bool wide = is_packable(args.x);
  const Index strips = ceil_div(args.x.cols, kWarp * (wide ? kWide : 1));
  if (strips == 0) return;
  const ColumnSums sums(
      args.out, min(ceil_div(args.x.rows, 32), ceil_div(4 * context.card.multiprocessors, strips)),
      context);
  launch(wide ? partial_sums<kWide> : partial_sums<1>, strips * sums.partials.rows, kThreads,
         kThreads * sizeof(Pack<kWide>), FirstStage{args.x, sums.partials, unsigned(strips)},
         context);
  finish(sums, {}, context);
}

void finish(const ColumnSums& first, const ColumnSums& second, Context& context) {
  if (!first) {
    if (second) finish(second, {}, context);
  } else if (first.partials.rows > 16) {
    launch_sums<8>(first, second, context);  // 32 bytes, the least that memory delivers
  } else {
    launch_sums<kThreads>(first, second, context);
  }
}

}  // namespace ff::cuda
