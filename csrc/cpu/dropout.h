// Dropout on registers of a row.
#pragma once

#include "common/dropout.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

class RowDropout {
 public:
  FF_INLINE RowDropout(const Dropout& dropout, Index row)
      : random_(dropout ? *dropout.seed : 0, row),
        threshold_(dropout.threshold),
        scale_(dropout.scale) {}

  // What to multiply columns `col` onwards by: 0 or 1 / (1 - p).
  FF_INLINE Vec operator()(Index col) const {
    const Bits columns = bit_cast<Bits>(lane_index()) + static_cast<std::uint32_t>(col);
    return random_(columns) < threshold_ ? Vec{} : splat(scale_);
  }

  // `from` and `to` start at column `first_col`.
  FF_INLINE void apply(const float* from, float* to, Index first_col, Index cols) const {
    const RowDropout keep = *this;  // a local, which the stores cannot alias
    for (Index c = 0; c < cols; c += kLanes) store(to + c, load(from + c) * keep(first_col + c));
  }

 private:
  RowGenerator random_;
  std::uint32_t threshold_;
  float scale_;
};

}  // namespace ff::cpu::FF_ISA
