// Products of so few rows that their time is latency. A block takes a few outputs, so that every
// multiprocessor has some, and its warps share out the depth. Operands go from memory straight to
// the tensor cores' registers, all of a warp's at once where they fit.
#include "cuda/epilogue.cuh"
#include "cuda/linear_few_rows.h"
#include "cuda/warp_product.cuh"

namespace ff::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kRows = 16;
// A quad reads 32 neighbouring terms of a row. The order of a sum's terms is free, so each lane
// takes eight in one access, and uses them for two instructions.
constexpr int kTerms = 4 * kWide;

struct Parameters {
  Matrix x;
  Projection projections[Linear::kMostProjections];
  unsigned down;
};

template <class T, int kCols>
__global__ void __launch_bounds__(kThreads, 2)
    few_rows(const __grid_constant__ Parameters parameters) {
  constexpr int kStepsAtOnce = kCols == 8 ? 6 : 3;
  const Matrix& x = parameters.x;
  const int top = blockIdx.x % parameters.down * kRows, depth = x.cols;
  int left = blockIdx.x / parameters.down * kCols, index = 0;
  while (left >= parameters.projections[index].weight.rows)
    left -= round_up(parameters.projections[index++].weight.rows, kCols);
  const Matrix& weight = parameters.projections[index].weight;
  const Epilogue& epilogue = parameters.projections[index].epilogue;

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  // Past an edge the last row is read again, for sums that are never stored.
  const auto row_of = [&](const Matrix& m, Index row) {
    return reinterpret_cast<const T*>(address<kWide>(m, min(row, m.rows - 1), 0, sizeof(T)));
  };
  const T *inputs[2], *weights[kCols / 8];
  unrolled<2>([&](int i) { inputs[i] = row_of(x, top + 8 * i + lane / 4); });
  unrolled<kCols / 8>([&](int n) {
    weights[n] = row_of(weight, left + 8 * n + lane / 4);
    for (int k = (warp * 4 + lane % 4) * 32; k < depth; k += kWarps * 4 * 32)
      prefetch_to_l2(weights[n] + k);
  });
  follow_previous_kernel();

  const int own_row = threadIdx.x / kCols, own_col = threadIdx.x % kCols;
  const InRow<1> place{min(Index{top + own_row}, x.rows - 1),
                       min(Index{left + own_col}, weight.rows - 1)};
  const bool finishes = own_row < kRows && top + own_row < x.rows && left + own_col < weight.rows;
  const Finisher finisher(epilogue, place, finishes);

  WarpMatrix<kRows, kCols> sums;
  FF_ROLLED
  for (int first = warp * kTerms; first < depth; first += kStepsAtOnce * kWarps * kTerms) {
    uint4 a[kStepsAtOnce][2], b[kStepsAtOnce][kCols / 8];
    unrolled<kStepsAtOnce>([&](int step) {
      const int k = first + step * kWarps * kTerms + lane % 4 * kWide;
      const auto read = [&](const T* row) { return k < depth ? read_chunk(row + k) : uint4{}; };
      unrolled<kCols / 8>([&](int n) { b[step][n] = read(weights[n]); });
      unrolled<2>([&](int i) { a[step][i] = read(inputs[i]); });
    });
    unrolled<kStepsAtOnce>([&](int step) {
      const uint4 upper = a[step][0], lower = a[step][1];
      unrolled<kCols / 8>([&](int n) {
        multiply_add<T>(sums.blocks[0][n], {upper.x, lower.x, upper.y, lower.y}, b[step][n].x,
                        b[step][n].y);
        multiply_add<T>(sums.blocks[0][n], {upper.z, lower.z, upper.w, lower.w}, b[step][n].z,
                        b[step][n].w);
      });
    });
  }

  float* partials = reinterpret_cast<float*>(shared_memory());
  sums.write([&](int row, int col) { return partials + (warp * kRows + row) * kCols + col; });
  __syncthreads();
  if (!finishes) return;
  Pack<1> sum = {};
  unrolled<kWarps>([&](int i) { sum[0] += partials[i * kRows * kCols + threadIdx.x]; });
  finisher.finish(sum);
}

template <class T, int kCols>
void launch_few_rows(const Linear& args, Context& context) {
  Parameters parameters{args.x, {}, static_cast<unsigned>(ceil_div(args.x.rows, kRows))};
  Index across = 0;
  for (int i = 0; i < args.count; ++i) {
    parameters.projections[i] = args.projections[i];
    across += ceil_div(args.projections[i].weight.rows, kCols);
  }
  launch(few_rows<T, kCols>, parameters.down * across, kThreads,
         kWarps * kRows * kCols * sizeof(float), parameters, context);
}

Index outputs_of(const Linear& args) {
  Index outputs = 0;
  for (int i = 0; i < args.count; ++i) outputs += args.projections[i].weight.rows;
  return outputs;
}

}  // namespace

bool has_few_rows(const Linear& args) {
  for (int i = 0; i < args.count; ++i) {
    if (!is_packable(args.projections[i].weight)) return false;
  }
  return args.x.rows <= 32 && is_packable(args.x) && outputs_of(args) <= 1 << 30;
}

bool beats_any_tile(const Linear& args, const Card& card) {
  return has_few_rows(args) &&
         (args.x.rows <= kRows || outputs_of(args) <= 8 * card.multiprocessors);
}

void run_few_rows(const Linear& args, Context& context) {
  const bool is_narrow =
      ceil_div(args.x.rows, kRows) * outputs_of(args) <= 8 * context.card.multiprocessors;
  with_half_type(args.x.dtype, [&]<class T>() {
    is_narrow ? launch_few_rows<T, 8>(args, context) : launch_few_rows<T, 16>(args, context);
  });
}

}  // namespace ff::cuda
