// Tiles of a matrix in shared memory, and the pipeline that keeps them coming.
#pragma once

#include "cuda/pack.cuh"

namespace ff::cuda {

// A tile is stored as panels of at most 128 bytes a row, one after another. Their rows are cut into
// chunks of 16 bytes, which each row stores in an order of its own. The same chunk of eight
// neighbouring rows, which is what ldmatrix reads, then lies in all 32 banks. TMA and wgmma know
// this layout as their 128-byte swizzle, or for a narrow tile their 64-byte one.
template <class T, int kRows_, int kCols_>
struct Tile {
  using Element = T;
  static constexpr int kRows = kRows_, kCols = kCols_;
  static constexpr unsigned kPerChunk = 16 / sizeof(T), kChunks = kCols / kPerChunk;
  static constexpr unsigned kPanelRowBytes = kChunks == 4 ? 64 : 128,
                            kPanelBytes = kRows * kPanelRowBytes;
  static_assert((kChunks == 4 || kChunks % 8 == 0) && kRows % 8 == 0);

  alignas(8 * kPanelRowBytes) T elements[kRows * kCols];

  // In bytes.
  static FF_DEVICE unsigned offset(unsigned row, unsigned col) {
    const unsigned order = kChunks == 4 ? row / 2 % 4 : row % 8, byte = col * unsigned{sizeof(T)};
    return panel_of(byte) + row * kPanelRowBytes + (within_panel(byte) ^ order * 16);
  }

  // The element at `offset` within the block whose corner is (top, left). `top` is a multiple of 8,
  // and `left` shares no bit with the offset's column. In an unrolled loop this is one xor for each
  // `left`, and `top` becomes part of the instruction.
  FF_DEVICE const T* in_block(unsigned top, unsigned left, unsigned offset) const {
    const unsigned byte = left * unsigned{sizeof(T)};
    const char* rows =
        reinterpret_cast<const char*>(elements) + panel_of(byte) + top * kPanelRowBytes;
    return reinterpret_cast<const T*>(rows + (offset ^ within_panel(byte)));
  }

  FF_DEVICE const T* at(unsigned row, unsigned col) const {
    return in_block(0, 0, offset(row, col));
  }
  FF_DEVICE T* at(unsigned row, unsigned col) {
    return const_cast<T*>(static_cast<const Tile*>(this)->at(row, col));
  }

  // One warp copies `kCount` rows, from row `first` on, to the same rows of `to` from row `top` on.
  template <int kCount>
  FF_DEVICE void store_rows(int first, const Matrix& to, Index top) const {
    const int rows = min(to.rows - top, Index{first + kCount}), lane = threadIdx.x % kWarp;
    T* target = reinterpret_cast<T*>(in_global_memory(to.data)) + top * to.row_stride;
    if (is_packable(to)) {
      unrolled<kCount * kChunks / kWarp>([&](int i) {
        const int row = first + (i * kWarp + lane) / kChunks, col = lane % kChunks * kPerChunk;
        if (row < rows && col < to.cols) {
          *reinterpret_cast<uint4*>(target + row * to.row_stride + col) =
              *reinterpret_cast<const uint4*>(at(row, col));
        }
      });
    } else {
      FF_ROLLED
      for (int i = lane; i < kCount * kCols; i += kWarp) {
        const int row = first + i / kCols, col = i % kCols;
        if (row < rows && col < to.cols)
          target[row * to.row_stride + col * to.col_stride] = *at(row, col);
      }
    }
  }

 private:
  static FF_DEVICE unsigned panel_of(unsigned byte) {
    return kChunks > 8 ? byte / 128 * kPanelBytes : 0;
  }
  static FF_DEVICE unsigned within_panel(unsigned byte) { return kChunks > 8 ? byte % 128 : byte; }
};

// Copies successive tiles of a matrix to shared memory, with zeros beyond its edges. They lie one
// below the other, or with kAcross side by side, for at most 2^30 elements. A thread keeps the
// address of its first chunk, so a step costs little more than the copies.
template <class Tile, int kThreads, bool kAcross = false>
class TileReader {
  using T = typename Tile::Element;
  static constexpr int kRowsAtOnce = kThreads / Tile::kChunks, kPerChunk = Tile::kPerChunk;
  static_assert(Tile::kRows % kRowsAtOnce == 0);

 public:
  FF_DEVICE TileReader(const Matrix& from, Index top, Index left = 0)
      : source_(reinterpret_cast<const T*>(from.data) + (top + row()) * from.row_stride +
                (left + col()) * from.col_stride),
        row_stride_(from.row_stride),
        col_stride_(from.col_stride),
        rows_left_(min(from.rows - top, Index{1 << 30}) - row()),
        cols_left_(min(from.cols - left, Index{1 << 30}) - col()),
        is_packable_(is_packable(from)) {}

  FF_DEVICE void start_next(Tile& tile) {
    const T* source = source_;
    const int rows = cols_left_ > 0 ? rows_left_ : 0;
    if (is_packable_) {
      unrolled<Tile::kRows / kRowsAtOnce>([&](int i) {
        const int top = i * kRowsAtOnce;
        copy_async(tile.at(top % 8 + row(), col()) + top / 8 * 8 * Tile::kPanelRowBytes / sizeof(T),
                   source, top < rows);
        source += kRowsAtOnce * row_stride_;
      });
    } else {
      FF_ROLLED
      for (int top = 0; top < Tile::kRows;
           top += kRowsAtOnce, source += kRowsAtOnce * row_stride_) {
        T* chunk = tile.at(top + row(), col());
        FF_ROLLED
        for (int i = 0; i < kPerChunk; ++i)
          chunk[i] = top < rows && i < cols_left_ ? source[i * col_stride_] : T{};
      }
    }
    source_ += kAcross ? Tile::kCols * col_stride_ : Tile::kRows * row_stride_;
    kAcross ? cols_left_ -= Tile::kCols : rows_left_ -= Tile::kRows;
  }

 private:
  static FF_DEVICE int row() { return threadIdx.x / Tile::kChunks; }
  static FF_DEVICE int col() { return threadIdx.x % Tile::kChunks * kPerChunk; }

  const T* source_;
  Index row_stride_, col_stride_;
  int rows_left_, cols_left_;
  bool is_packable_;
};

// Calls use(stage, step) for each step, once what load(stage, step) started has arrived, and while
// the next kStages - 1 loads are under way. Copies started before this call arrive with the first.
// Afterwards shared memory is free for any use.
template <int kStages, class Load, class Use>
FF_DEVICE void pipeline(int steps, Load load, Use use) {
  int stage = 0;
  FF_ROLLED
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      wait_for_copies<kStages - 2>();
      // Every thread's share of this step has arrived, and none still reads the last step's stage.
      __syncthreads();
    }
    if (step + kStages - 1 < steps) load(stage, step + kStages - 1);
    commit_copies();
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if (step >= 0) use(stage, step);
  }
  wait_for_copies<0>();
  __syncthreads();
}

}  // namespace ff::cuda
