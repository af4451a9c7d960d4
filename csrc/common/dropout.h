// Counter-based dropout: whether (row, column) is kept is a hash of the seed and those two numbers,
// so backward recomputes the mask. fusedformer/reference/dropout.py is the definition.
#pragma once

#include "common/arguments.h"

namespace ff {

class RowGenerator {
  using Word = std::uint32_t;

 public:
  RowGenerator() = default;
  FF_INLINE RowGenerator(std::uint64_t seed, Index row)
      : first_key_(mix(mix(Word(row) ^ Word(seed)) + Word(row >> 32))),
        second_key_(mix(first_key_ ^ Word(seed >> 32))) {}

  // 24 random bits for a column, or for each of a register of them.
  template <class Words>
  FF_INLINE Words operator()(Words columns) const {
    return mix((columns ^ first_key_) * 0x7feb352du + second_key_) >> 8;
  }

 private:
  template <class Words>
  static FF_INLINE Words mix(Words x) {
    x = (x ^ (x >> 16)) * 0x21f0aaadu;
    x = (x ^ (x >> 15)) * 0x735a2d97u;
    return x ^ (x >> 15);
  }

  Word first_key_, second_key_;
};

}  // namespace ff
