// A few rows of x times weights that are stored (inputs, outputs), as when GPT-2 decodes. That is
// bound by memory, so the weights go from there to registers once, in long runs, with no panel.
#pragma once

#include "cpu/activation.h"
#include "cpu/convert.h"
#include "cpu/linear_methods.h"

namespace ff::cpu::FF_ISA {

class FewRows {
 public:
  // With more, arithmetic takes longer than memory, and tiles on panels are faster.
  static constexpr Index kMostRows = 23;

  explicit FewRows(const Matrix& x)
      : rows_(x.rows),
        depth_(x.cols),
        x_(rows_, depth_),
        partial_(rows_, kMostCols),
        total_(rows_, kMostCols) {
    read_block(x, x_);
  }

  void multiply(const Projection& projection, Range outputs, Index first_row) const {
    const Buffer spare(kStrip, kSlab);
    const Index width = even_block(outputs.size(), kMostCols, kSlab);
    for (Index first = outputs.begin; first < outputs.end; first += width) {
      const Index cols = min(width, outputs.end - first);
      add_up(projection.weight.row_range(first, cols).transposed());
      for (Index row = 0; row < rows_; row += kStrip) {
        for (Index col = 0; col < cols; col += kSlab) {
          finish(projection.epilogue, total_.from(row, col), first_row + row, first + col,
                 min(kStrip, rows_ - row), min(kSlab, cols - col), spare);
        }
      }
    }
  }

 private:
  // 8 x 2 weights and their sums fill 19 of 32 registers; 8 x 1 fill 10 of 16.
  static constexpr int kSteps = 8, kVectors = kRegisters / 16;
  // As in a tile, sums start from zero every `kRun` terms.
  static constexpr Index kRun = 128, kSlab = 64, kMostCols = 2048;

  void add_up(const Matrix& weights) const {
    zero_block(total_, rows_, weights.cols);
    for (Index first = 0; first < depth_; first += kRun) {
      zero_block(partial_, rows_, weights.cols);
      with_dtype(weights.dtype, [&]<Dtype D>() {
        const Index last = min(depth_, first + kRun);
        Index k = first;
        for (; k + kSteps <= last; k += kSteps) sweep<D, kSteps>(weights, k);
        for (; k < last; ++k) sweep<D, 1>(weights, k);
      });
      map_block(
          rows_, weights.cols, total_, [](Vec a, Vec b) { return a + b; }, Block(total_),
          Block(partial_));
    }
  }

  // Adds the terms of `Steps` rows of weights, from row k.
  template <Dtype D, int Steps>
  void sweep(const Matrix& weights, Index k) const {
    const Index stride = weights.row_stride * size_of(D), rows = rows_, cols = weights.cols;
    const char* const start = weights.at(k, 0);
    const Block x = x_.from(0, k), partial = partial_;
    const auto add_columns = [&]<int Vectors>(Index col, Index count) FF_LAMBDA {
      Vec w[Steps][Vectors];
      FF_UNROLL
      for (int i = 0; i < Steps; ++i) {
        FF_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const char* from = start + i * stride + (col + v * kLanes) * size_of(D);
          w[i][v] = load_as_float<D>(from, count);
          if (v * kLanes * size_of(D) % 64 == 0) request(from, Steps * stride);
        }
      }
      for (Index r = 0; r < rows; ++r) {
        FF_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          float* to = partial[r] + col + v * kLanes;
          Vec sum = load(to);
          FF_UNROLL
          for (int i = 0; i < Steps; ++i) sum += splat(x[r][i]) * w[i][v];
          store(to, sum);
        }
      }
    };
    Index col = 0;
    for (; col + kVectors * kLanes <= cols; col += kVectors * kLanes)
      add_columns.template operator()<kVectors>(col, kLanes);
    for (; col < cols; col += kLanes)
      add_columns.template operator()<1>(col, min(kLanes, cols - col));
  }

  Index rows_, depth_;
  Buffer x_, partial_, total_;
};

}  // namespace ff::cpu::FF_ISA
