// What attention's forward and backward share: one head's operands, and its tiles of scores.
#pragma once

#include "cpu/kernels.h"
#include "cpu/softmax.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace ff::cpu::FF_ISA {

// A tile of 48 x 128 scores is 24 KB, and stays in L1 from the first product to the second.
inline constexpr Index kQueryTile = 48;
inline constexpr Index kKeyTile = 128;
// So few do not pay for transposing the keys.
inline constexpr Index kFewQueries = 8;

// One head of one sequence. Dense and packed input differ only here.
struct Head {
  Head(const Attention& args, Index sequence, Index head);

  // This head's rows of a tensor laid out like the queries, or like the keys.
  FF_INLINE Matrix per_query(const MatrixGrid& grid) const {
    return grid.at(sample, index).row_range(queries.begin, queries.size());
  }
  FF_INLINE Matrix per_key(const MatrixGrid& grid, Index head) const {
    return grid.at(sample, head).row_range(keys.begin, keys.size());
  }

  // What the window lets some of these queries see, and who sees some of these keys.
  FF_INLINE Range keys_seen(Range by) const {
    return {max(0, by.begin + band.lowest), min(keys.size(), by.end + band.highest)};
  }
  FF_INLINE Range queries_seeing(Range seen) const {
    return {max(0, seen.begin - band.highest), min(queries.size(), seen.end - band.lowest)};
  }

  Index sample, index;
  Range queries, keys;
  Band<Index> band;
  Matrix query, key, value;
  Matrix bias;        // (queries, keys): the mask, or the relative bias with a row stride of -1
  Index dropout_row;  // of the first query
};

// A (1, max_queries + max_keys - 1) table as the (queries, keys) matrix that it stands for.
FF_INLINE Matrix relative_matrix(const Matrix& table, Index max_queries) {
  return {table.at(0, max_queries - 1), table.dtype, 0, 0, -table.col_stride, table.col_stride};
}

FF_INLINE double attention_cycles(const Attention& args) {
  const Matrix& query = args.query.first;
  const double rows = 1. * args.query.samples * args.query.heads * query.rows;
  const double per_key = (query.cols + args.value.first.cols) / (2. * kLanes) + 1;
  return (rows + 4. * args.sequences * args.query.heads) * (args.max_keys * per_key + 100);
}

// Computes scaled and masked scores, a tile at a time.
class ScoreTile {
 public:
  // Backward must find the very scores that forward found. Inference may sum them in another order.
  explicit ScoreTile(const Attention& args, bool is_inference = false);

  // Moves to a tile, and narrows its keys to those that some query of it can see. That leaves
  // none if the tile is fully masked.
  Range visible_keys(const Head& head, Range queries, Range keys);

  // Fills `scores` and `largest` for the visible keys, from the tile's queries.
  void compute(const Head& head, Block query, Prefetcher* prefetcher = nullptr);

  // Call when the keys passed to visible_keys change.
  FF_INLINE void forget_keys() { has_keys_ = false; }

  Buffer scores;
  float largest[padded(kQueryTile)] = {};

 private:
  const Attention& args_;
  bool is_inference_;
  Buffer transposed_keys_, bias_buffer_;
  Block bias_;
  Range queries_{}, keys_{}, visible_{};
  bool has_keys_ = false;
};

}  // namespace ff::cpu::FF_ISA
