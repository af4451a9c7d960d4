// A very few rows of x times weights with contiguous rows. Tiles would leave most lanes empty, so
// here the lanes run along the depth, and each output ends in a sum across a vector.
#pragma once

#include "cpu/activation.h"
#include "cpu/convert.h"

namespace ff::cpu::FF_ISA {

class Dots {
 public:
  static constexpr int kMostRows = kRegisters / 8;

  explicit Dots(const Matrix& x) : rows_(x.rows), x_(rows_, x.cols) { read_block(x, x_); }

  void multiply(const Projection& projection, Range outputs, Index first_row) const {
    const Buffer results(kMostRows, kSlab), spare(kMostRows, kSlab);
    for (Index first = outputs.begin; first < outputs.end; first += kSlab) {
      const Matrix weights = projection.weight.row_range(first, min(kSlab, outputs.end - first));
      multiply(x_, rows_, weights, results);
      finish(projection.epilogue, results, first_row, first, rows_, weights.rows, spare);
    }
  }

  // results = x weights^T. The rows of x are zero from their end to their last vector's.
  static void multiply(Block x, Index rows, const Matrix& weights, Block results) {
    for (Index row = 0; row < rows; row += kMostRows) {
      with_dtype(weights.dtype, [&]<Dtype D>() {
        with_constant<kMostRows>(min(kMostRows, rows - row), [&]<int Rows>() {
          for (Index col = 0; col < weights.rows; col += kOutputs)
            dot<D, Rows>(x.from(row), weights, col, results.from(row));
        });
      });
    }
  }

 private:
  static constexpr int kOutputs = 4;
  // As in a tile, each lane's sums start from zero every 128 terms.
  static constexpr Index kRun = 128 * kLanes, kSlab = 256;

  // Outputs past the last repeat it, into columns that nothing reads.
  template <Dtype D, int Rows>
  static FF_INLINE void dot(Block x, const Matrix& weights, Index col, Block results) {
    const char* rows[kOutputs];
    FF_UNROLL
    for (int i = 0; i < kOutputs; ++i) rows[i] = weights.at(min(col + i, weights.rows - 1), 0);
    const Index ahead = kOutputs * weights.row_stride * size_of(D), depth = weights.cols;
    Vec totals[Rows] = {};
    for (Index k = 0; k < depth;) {
      Vec sums[Rows][kOutputs] = {};
      const auto step = [&](Index count) FF_LAMBDA {
        FF_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          const Vec weight = load_as_float<D>(rows[i] + k * size_of(D), count);
          request(rows[i] + k * size_of(D), ahead);
          FF_UNROLL
          for (int r = 0; r < Rows; ++r) sums[r][i] += load(x[r] + k) * weight;
        }
        k += count;
      };
      const Index end = min(depth, k + kRun);
      while (k + kLanes <= end) step(kLanes);
      if (k < end) step(end - k);
      FF_UNROLL
      for (int r = 0; r < Rows; ++r)
        totals[r] += sum_quads(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    }
    FF_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec outputs = fold_lanes<4>(totals[r]);
      __builtin_memcpy(results[r] + col, &outputs, kOutputs * sizeof(float));
    }
  }

  Index rows_;
  Buffer x_;
};

}  // namespace ff::cpu::FF_ISA
