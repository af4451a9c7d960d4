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
  const Index col = first_col + threadIdx.x % kAcross;
  const float* partials = reinterpret_cast<const float*>(sums.partials.data);
  Pack<1> sum = {};
  for (Index row = threadIdx.x / kAcross; col < sums.out.cols && row < sums.partials.rows;
       row += kThreads / kAcross) {
    sum[0] += partials[row * sums.partials.row_stride + col];
  }
  store_partials<kThreads, kAcross>(sum, reinterpret_cast<float*>(shared_memory()), sums.out, 0,
                                    first_col);
}

template <int kAcross>
void launch_sums(const ColumnSums& first, const ColumnSums& second, Context& context) {
  const Index blocks = ceil_div(first.out.cols, kAcross);
  launch(column_sums<kAcross>, second ? 2 * blocks : blocks, kThreads, kThreads * sizeof(float),
         Parameters{{first, second}, static_cast<unsigned>(blocks)}, context);
}

}  // namespace

ColumnSums::ColumnSums(const Matrix& out, Index partial_rows, Context& context) : out(out) {
  if (!out) return;
  char* memory = reinterpret_cast<char*>(context.scratch(partial_rows * out.cols));
  partials = {memory, Dtype::kFloat32, partial_rows, out.cols, out.cols, 1};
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
