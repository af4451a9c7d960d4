// The register tiles under every matrix product.
#pragma once

#include "cpu/block.h"

namespace ff::cpu::FF_ISA {

// 6 x 4 accumulators, 4 operands and a broadcast fill 29 of 32 registers; 6 x 2 fill 15 of 16.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kRegisters / 8;
inline constexpr int kTileCols = kTileVectors * kLanes;

// Requests rows of memory for later, a cache line at a time, spread evenly over a tile's steps.
// Weights come from DRAM, and this is what overlaps their transfer with the arithmetic.
class Prefetcher {
 public:
  FF_INLINE Prefetcher() = default;
  FF_INLINE Prefetcher(const Matrix& rows, Index steps)
      : line_(reinterpret_cast<std::uintptr_t>(rows.data)),
        row_bytes_(round_up(rows.cols * size_of(rows.dtype), kLine)),
        row_end_(line_ + row_bytes_),
        gap_(rows.row_stride * size_of(rows.dtype) - row_bytes_),
        rate_(rows.col_stride == 1 ? rows.rows * row_bytes_ / max(steps, 1) : 0) {}

  FF_INLINE void step() {
    for (credit_ += rate_; credit_ > 0; credit_ -= kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(line_));
      line_ += kLine;
      if (line_ == row_end_) {
        line_ += gap_;
        row_end_ = line_ + row_bytes_;
      }
    }
  }

 private:
  static constexpr Index kLine = 64;
  // Integers, because the rows may lie past the end of a tensor. Prefetching never faults.
  std::uintptr_t line_ = 0, row_bytes_ = 0, row_end_ = 0, gap_ = 0;
  Index rate_ = 0, credit_ = 0;  // in bytes
};

FF_INLINE void prefetch(const Matrix& rows) { Prefetcher(rows, 1).step(); }

// c (+)= a b. Each element of the float32 matrix `a`, read where it lies, is broadcast against
// `cols` columns of a row of b.
void multiply_tiles(const Matrix& a, Block b, Index cols, Block c, bool accumulate,
                    Prefetcher* prefetcher = nullptr);

// The same in its other forms. With `quads`, four consecutive elements of `a` are broadcast at a
// time, for a b too narrow to fill vectors: each column of b and c takes four lanes, for four
// consecutive rows or partial sums. With `pairs`, each element of a and b is two bfloat16 values.
// The rows of `a` must be contiguous.
void multiply_tiles(const Matrix& a, Block b, Index lanes, Block c, bool accumulate,
                    Prefetcher* prefetcher, bool quads, bool pairs);

// How often those two call the prefetcher, for a b of `depth` rows. A tile of 12 sums takes so few
// cycles a step that calling it every fourth one would cost 4%.
inline constexpr Index kRowsPerPrefetch = kTileVectors > 2 ? 4 : 16;
FF_INLINE Index prefetch_steps(Index rows, Index depth, Index cols) {
  return ceil_div(rows, kTileRows) * ceil_div(cols, kTileCols) * (depth / kRowsPerPrefetch);
}

}  // namespace ff::cpu::FF_ISA
