// Sums over rows in two stages, without atomics, so that the bits repeat. Each block of a kernel
// leaves its own sums in one row of `partials`, and a second kernel adds up those rows.
#pragma once

#include "cuda/pack.cuh"

namespace ff::cuda {

struct ColumnSums {
  Matrix partials, out;  // both absent if the sums are not wanted

  ColumnSums() = default;
  // `out` is one row, or absent.
  ColumnSums(const Matrix& out, Index partial_rows, Context& context);

  FF_INLINE explicit operator bool() const { return static_cast<bool>(out); }
};

// The second stage. Two sums of one shape can share a launch.
void finish(const ColumnSums& first, const ColumnSums& second, Context& context);

// Rows `first`, `first + step` and so on, with several of them on their way at once.
template <int W, Dtype kKnown, int kAtOnce = W == 1 ? 16 : 4>
FF_DEVICE Pack<W> sum_rows(const Matrix& x, Index first, Index step, Index col) {
  Pack<W> sum = {};
  FF_ROLLED
  for (; col < x.cols && first < x.rows; first += kAtOnce * step) {
    Fetched<W> bits[kAtOnce] = {};
    unrolled<kAtOnce>([&](int i) {
      if (first + i * step < x.rows) bits[i] = fetch<W, kKnown>(x, first + i * step, col);
    });
    unrolled<kAtOnce>([&](int i) { sum = sum + decode(bits[i], dtype_of<kKnown>(x)); });
  }
  return sum;
}

// The first stage, where thread t of the block has summed the pack of columns t % kAcross.
// `exchange` is shared memory for a pack from each thread.
template <int kThreads, int kAcross, int W>
FF_DEVICE void store_partials(const Pack<W>& own, float* exchange, const Matrix& partials,
                              Index row, Index first_col) {
  store_floats(exchange + threadIdx.x * W, own);
  __syncthreads();
  for (int col = threadIdx.x; col < kAcross * W && first_col + col < partials.cols;
       col += kThreads) {
    Pack<1> sum = {};
    unrolled<kThreads / kAcross>([&](int i) { sum[0] += exchange[i * kAcross * W + col]; });
    store(partials, row, first_col + col, sum);
  }
}

}  // namespace ff::cuda
