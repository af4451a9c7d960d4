// Counter-based dropout: whether (row, column) is kept is a hash of the seed and those two numbers,
// so backward recomputes the mask. fusedformer/reference/dropout.py is the definition.
#pragma once

#include "common/arguments.h"

namespace ff {

// These take a word, or a register of them.
template <class Words>
FF_INLINE Words odd_hash(Words x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return (x ^ (x >> 15)) | 1;
}

template <class Words>
FF_INLINE Words column_key(std::uint64_t seed, Words columns) {
  return odd_hash(columns ^ ~std::uint32_t(seed >> 32));
}

FF_INLINE std::uint32_t row_key(std::uint64_t seed, Index row) {
  return odd_hash(std::uint32_t(row ^ seed) + std::uint32_t(row >> 32) * 0x7feb352du);
}

class RowGenerator {
 public:
  RowGenerator() = default;
  FF_INLINE RowGenerator(std::uint64_t seed, Index row) : seed_(seed), key_(row_key(seed, row)) {}

  template <class Words>
  FF_INLINE Words operator()(Words columns) const {
    return column_key(seed_, columns) * key_;
  }

 private:
  std::uint64_t seed_;
  std::uint32_t key_;
};

}  // namespace ff
