// What the kernels that chain products share.
#pragma once

#include "cpu/block.h"
#include "cpu/processor.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {

// Two vector multiply-adds a cycle; with few rows, reading the weights takes longer than that.
FF_INLINE double product_cycles(Index rows, Index weights) {
  return static_cast<double>(max(rows, 4)) * weights / (2 * kLanes);
}

// Whether a product reads this operand as pairs of bfloat16, at twice the rate of float32.
FF_INLINE bool has_pairs(const Matrix& x) {
  return kMayMultiplyPairs && x.dtype == Dtype::kBFloat16 && x.col_stride == 1 && x.cols % 2 == 0 &&
         x.row_stride % 2 == 0 && has_avx512_bf16();
}

// Scratch memory as the input of a product with `weight`: in float32, unless pairs are faster.
FF_INLINE Matrix input_for(const Matrix& weight, Block scratch, Index rows, Index cols) {
  Matrix input = scratch.matrix(rows, cols);
  if (has_pairs(weight)) input.dtype = Dtype::kBFloat16;
  return input;
}

// Calls body(first row, rows) for tiles of tokens whose `width` intermediate values stay in cache.
// Threads that have enough tokens, or small weights, take their own tiles and meet only at the end.
// Otherwise the tiles come one by one, and the kernels that `body` calls share each among the
// threads.
template <class Body>
FF_INLINE void for_each_token_tile(Index tokens, Index weights, Index width, Body body) {
  const Index workers = workers_for(product_cycles(tokens, weights), tokens);
  const Index enough = weights <= (1 << 16) ? 16 : 128;
  const Index owners = tokens >= workers * enough ? workers : 1;
  // 256 KB of values, or as many tokens as it takes to pay for streaming the weights.
  const Index most = max(owners == workers ? 192 : 384, (1 << 16) / max(width, 1));
  const auto own_tiles = [&](Index worker) {
    const Range mine = share(tokens, worker, owners, 4);
    const Index height = even_block(mine.size(), most, kLanes);
    for (Index row = mine.begin; row < mine.end; row += height)
      body(row, min(height, mine.end - row));
  };
  parallel(owners, own_tiles, run_workers_that_help);
}

}  // namespace ff::cpu::FF_ISA
