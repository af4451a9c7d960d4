// Two ways to multiply a block of x by a slab of weights. Each prepares x once, adds slabs into
// `sums` in a layout of its own, and hands back a finished slab in strips of rows.
#pragma once

#include "cpu/processor.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace ff::cpu::FF_ISA {

// Rows of x that go through the epilogue together.
inline constexpr Index kStrip = 16;

struct Blocking {
  Index rows, depth;
};

// For weights with contiguous rows, as nn.Linear stores them. The tokens go into the vector lanes
// and each weight is broadcast from where it lies, so only x and the results are transposed.
// Tokens that would leave lanes empty take four lanes each, as quads: 20 tokens cost 20, not 32.
// With `Pairs`, x and the weights are bfloat16, viewed as float32 matrices of half the depth.
template <bool Pairs>
class WeightsInPlace {
 public:
  static constexpr Index kSlab = 8 * kTileRows;

  // The block of x passes every six rows of weights, so it must stay in L2 beside them.
  static FF_INLINE Blocking blocking(Index rows, Index depth) {
    const Index height = even_block(rows, kMostRows, kLanes);
    return {height, even_block(depth, l2_cache_bytes() * 9 / 16 / (4 * height), kLanes)};
  }

  static FF_INLINE Index sums_per_slab(Index rows) { return (rows + 4 * kMostQuadRows) * kSlab; }

  explicit WeightsInPlace(Blocking most)
      : packed_(most.rows * most.depth),
        quad_rows_(kQuadsPerVector, most.depth),
        converted_(kTileRows, most.depth) {}

  void prepare(const Matrix& x) {
    // One vector of tokens has too few accumulators to hide the multiply-add's latency.
    const Index left_over = x.rows < 2 * kLanes ? x.rows : x.rows % kLanes;
    const bool nearly_full =
        kLanes > 4 && x.rows > kLanes && padded(x.rows) - x.rows < kQuadsPerVector;
    const Index in_quads = nearly_full || x.cols % 4 != 0 ? 0 : left_over;
    panel_count_ = steps_ = 0;
    add_panels(x, {0, x.rows - in_quads}, 1);
    add_panels(x, {x.rows - in_quads, x.rows}, 4);
  }

  void multiply(const Matrix& weights, const Matrix&, float* sums, bool accumulate) const {
    for (Index row = 0; row < weights.rows; row += kTileRows) {
      Matrix tile = weights.row_range(row, min(kTileRows, weights.rows - row));
      Prefetcher prefetcher(weights.row_range(row + tile.rows, kTileRows), steps_);
      if (tile.dtype != Dtype::kFloat32) {
        read_block(tile, converted_);
        tile = converted_.matrix(tile.rows, tile.cols);
      }
      for (Index i = 0; i < panel_count_; ++i) {
        const Panel& panel = panels_[i];
        multiply_tiles(tile, panel.x, panel.x.stride, panel.totals(sums).from(row), accumulate,
                       &prefetcher, panel.quads, Pairs);
      }
    }
  }

  // Calls body(first row, rows, results) for every strip of a finished slab.
  template <class Body>
  void for_each_strip(float* sums, Index cols, Block spare, Body body) const {
    for (Index i = 0; i < panel_count_; ++i) {
      const Panel& panel = panels_[i];
      for (Index row = 0; row < panel.tokens.size(); row += kStrip) {
        const Index rows = min(kStrip, panel.tokens.size() - row);
        if (panel.quads) {
          unpack_quads(panel.totals(sums), rows, cols, spare);
        } else {
          read_block(panel.totals(sums).from(0, row).matrix(cols, rows).transposed(), spare);
        }
        body(panel.tokens.begin + row, rows, spare);
      }
    }
  }

 private:
  static constexpr Index kMostRows = 192, kMostQuadRows = 2 * kLanes;
  static constexpr int kQuadsPerVector = kLanes / 4;

  // Up to a tile's width of tokens, transposed.
  struct Panel {
    Range tokens;
    bool quads;
    Block x;
    Index first_lane;

    FF_INLINE Block totals(float* sums) const { return {sums + first_lane * kSlab, x.stride}; }
  };

  void add_panels(const Matrix& x, Range tokens, Index lanes_each) {
    const Index count = ceil_div(tokens.size() * lanes_each, kTileCols);
    for (Index i = 0; i < count; ++i) {
      const Range part = share(tokens.size(), i, count, kLanes / lanes_each);
      const Index first = tokens.begin + part.begin;
      Panel& panel = panels_[panel_count_++];
      panel = {{first, first + part.size()},
               lanes_each == 4,
               {packed_.data() + first * x.cols, padded(part.size() * lanes_each)},
               tokens.begin + part.begin * lanes_each};
      steps_ += prefetch_steps(1, x.cols / lanes_each, 1);
      if (panel.quads) {
        pack_quads(x.row_range(first, part.size()), panel.x);
      } else {
        read_block(x.row_range(first, part.size()).transposed(), panel.x);
      }
    }
  }

  void pack_quads(const Matrix& x, Block to) const {
    for (Index row = 0; row < x.rows; row += kQuadsPerVector) {
      const Index rows = min(kQuadsPerVector, x.rows - row);
      const Block from = view_block(x.row_range(row, rows), quad_rows_);
      for (Index k = 0; k < x.cols; k += kLanes) {
        Vec lines[kQuadsPerVector];
        FF_UNROLL
        for (int i = 0; i < kQuadsPerVector; ++i) lines[i] = i < rows ? load(from[i] + k) : Vec{};
        transpose<4>(lines);
        FF_UNROLL
        for (int i = 0; i < kQuadsPerVector; ++i) {
          if (k + 4 * i < x.cols) store(to[k / 4 + i] + 4 * row, lines[i]);
        }
      }
    }
  }

  // Adds up each token's four partial sums while transposing.
  static void unpack_quads(Block totals, Index rows, Index cols, Block to) {
    for (Index row = 0; row < rows; row += kQuadsPerVector) {
      for (Index col = 0; col < cols; col += kLanes) {
        const auto total = [&](Index i)
                               FF_LAMBDA { return load(totals[min(col + i, cols - 1)] + 4 * row); };
        Vec lines[kQuadsPerVector];
        FF_UNROLL
        for (int i = 0; i < kQuadsPerVector; ++i) {
          lines[i] = sum_quads(total(4 * i), total(4 * i + 1), total(4 * i + 2), total(4 * i + 3));
        }
        transpose<4>(lines);
        FF_UNROLL
        for (int i = 0; i < kQuadsPerVector; ++i) store(to[row + i] + col, lines[i]);
      }
    }
  }

  Scratch packed_;
  Buffer quad_rows_, converted_;
  Panel panels_[(kMostRows + 4 * kMostQuadRows) / kTileCols + 2];
  Index panel_count_ = 0, steps_ = 0;
};

// For any other layout (GPT-2's weights, and both products of a backward pass), and for many more
// tokens than weights. A slab of weights is copied into a panel, and x is broadcast against it.
class WeightsInPanels {
 public:
  static constexpr Index kSlab = 64;

  // A shallow product is bound by writing its result, which is faster across a few rows at a time.
  static Blocking blocking(Index rows, Index depth) {
    return {even_block(rows, depth <= 8 ? 12 : 384, kTileRows), even_block(depth, 256, kLanes)};
  }

  static FF_INLINE Index sums_per_slab(Index rows) { return rows * kSlab; }

  explicit WeightsInPanels(Blocking most)
      : x_(most.rows, most.depth), panels_(most.depth * kTileCols) {}

  void prepare(const Matrix& x) {
    rows_ = x.rows;
    read_block(x, x_);
  }

  void multiply(const Matrix& weights, const Matrix& next, float* sums, bool accumulate) const {
    Prefetcher prefetcher(next.col_stride == 1 ? next : next.transposed(),
                          prefetch_steps(rows_, weights.cols, weights.rows));
    // A panel is one tile wide, so that it takes every set of L1 and not a part of them.
    const Block panel{panels_.data(), kTileCols};
    for (Index first = 0; first < weights.rows; first += kTileCols) {
      const Index width = min(kTileCols, weights.rows - first);
      read_block(weights.row_range(first, width).transposed(), panel);
      multiply_tiles(x_.matrix(rows_, weights.cols), panel, width, {sums + first, kSlab},
                     accumulate, &prefetcher);
    }
  }

  template <class Body>
  void for_each_strip(float* sums, Index, Block, Body body) const {
    for (Index row = 0; row < rows_; row += kStrip) {
      body(row, min(kStrip, rows_ - row), Block{sums + row * kSlab, kSlab});
    }
  }

 private:
  Buffer x_;
  Scratch panels_;
  Index rows_ = 0;
};

}  // namespace ff::cpu::FF_ISA
