// Sums over rows, for the gradients of biases and norm weights: each worker adds up its own rows,
// and the workers' totals are added in order. No atomics, and the same bits on every run.
#pragma once

#include "cpu/block.h"

namespace ff::cpu::FF_ISA {

class ColumnSums {
 public:
  // Nothing is allocated if `result` is absent.
  FF_INLINE ColumnSums(const Matrix& result, Index workers)
      : result_(result), workers_(result ? workers : 0), sums_(2 * workers_, result.cols + 16) {
    zero_block(sums_, 2 * workers_, result.cols);
  }

  // Adds term(from[r][c]...) over `rows` rows, the first of which is row `first_row` of the tensor.
  template <class Term, class... Blocks>
  FF_INLINE void add(Index worker, Index first_row, Index rows, Term term, Blocks... from) const {
    if (!result_) return;
    // Recent rows are summed apart from the total, so that they are not rounded at its magnitude.
    constexpr Index kRun = 128;
    const bool ends_run = (first_row + rows) / kRun != first_row / kRun;
    float *recent = sums_[2 * worker], *total = sums_[2 * worker + 1];
    for (Index c = 0; c < result_.cols; c += kLanes) {
      Vec sum{};
      for (Index r = 0; r < rows; ++r) sum += term(load(from[r] + c)...);
      sum += load(recent + c);
      if (ends_run) store(total + c, load(total + c) + sum);
      store(recent + c, ends_run ? Vec{} : sum);
    }
  }

  FF_INLINE void write() const {
    if (!result_) return;
    for (Index i = 1; i < 2 * workers_; ++i) {
      map_block(
          1, result_.cols, sums_, [](Vec a, Vec b) { return a + b; }, sums_.from(0), sums_.from(i));
    }
    write_block(sums_, result_);
  }

 private:
  Matrix result_;
  Index workers_;
  Buffer sums_;
};

}  // namespace ff::cpu::FF_ISA
