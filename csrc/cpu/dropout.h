// Counter-based dropout: whether (row, column) is kept is a hash of the seed and those two numbers,
// so backward recomputes the mask. fusedformer/reference/dropout.py is the definition.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

template <class Word>
FF_INLINE Word mix(Word x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

class RowDropout {
 public:
  FF_INLINE RowDropout(const Dropout& dropout, Index row) {
    using Word = std::uint32_t;
    const double p = dropout.probability;
    first_key_ = mix(mix(Word(row) ^ Word(dropout.seed)) + Word(row >> 32));
    second_key_ = mix(first_key_ ^ Word(dropout.seed >> 32));
    threshold_ = static_cast<int>(p * (1 << 24));
    scale_ = p < 1 ? static_cast<float>(1 / (1 - p)) : 0.f;
  }

  // What to multiply columns `col` onwards by: 0 or 1 / (1 - p).
  FF_INLINE Vec operator()(Index col) const {
    const Bits columns = bit_cast<Bits>(lane_index()) + static_cast<std::uint32_t>(col);
    const Bits random = mix((columns ^ first_key_) * 0x7feb352du + second_key_);
    return bit_cast<IntVec>(random >> 8) < threshold_ ? Vec{} : splat(scale_);
  }

  // `from` and `to` start at column `first_col`.
  FF_INLINE void apply(const float* from, float* to, Index first_col, Index cols) const {
    const RowDropout keep = *this;  // a local, which the stores cannot alias
    for (Index c = 0; c < cols; c += kLanes) store(to + c, load(from + c) * keep(first_col + c));
  }

 private:
  std::uint32_t first_key_, second_key_;
  int threshold_;
  float scale_;
};

}  // namespace ff::cpu::FF_ISA
