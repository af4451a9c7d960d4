// Kernels compute on blocks: float32 rows that can be read a whole vector at a time. Every dtype,
// stride and ragged edge is dealt with here, once, on the way in and out.
#pragma once

#include "cpu/memory.h"
#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

struct Block {
  float* data = nullptr;
  Index stride = 0;

  FF_INLINE float* operator[](Index row) const { return data + row * stride; }
  FF_INLINE Block from(Index row, Index col = 0) const {
    return {data + row * stride + col, stride};
  }
  FF_INLINE Matrix matrix(Index rows, Index cols) const {
    return {reinterpret_cast<char*>(data), Dtype::kFloat32, rows, cols, stride, 1};
  }
};

// A block in scratch memory.
class Buffer : public Block {
 public:
  FF_INLINE Buffer(Index rows, Index cols) : scratch_(rows * stride_for(cols)) {
    data = scratch_.data();
    stride = stride_for(cols);
  }

 private:
  // Rows a multiple of 1 KB apart would share a few cache sets.
  static FF_INLINE Index stride_for(Index cols) {
    return padded(cols) + (padded(cols) % 256 == 0 ? 16 : 0);
  }

  Scratch scratch_;
};

// Copies a matrix in, filling each row's last vector with zeros (a bool mask's with -inf).
void read_block(const Matrix& from, Block to);
void write_block(Block from, const Matrix& to);
void zero_block(Block block, Index rows, Index cols);

// Whether rows can be used a whole vector at a time where they lie. A ragged last vector reaches
// into the next row, so that takes `rows_after` more in the same tensor, and a caller that ignores
// those lanes when it reads, and writes its rows once and in order.
FF_INLINE bool is_block(const Matrix& x, Index rows_after) {
  return x.has_float_rows() &&
         (x.cols % kLanes == 0 || (x.row_stride == x.cols && rows_after * x.cols >= kLanes));
}

// The matrix itself where it already is a block, or else a copy in `spare`. Read-only.
FF_INLINE Block view_block(const Matrix& from, Block spare, Index rows_after = 0) {
  if (is_block(from, rows_after)) return {reinterpret_cast<float*>(from.data), from.row_stride};
  if (from.row_stride == 0 && from.rows > 0) {
    read_block(from.row_range(0, 1), spare);
    return {spare.data, 0};
  }
  read_block(from, spare);
  return spare;
}

// Where to compute a result: in the matrix itself where it is a block, or else in `spare`.
// write_block then has nothing left to do in the first case.
FF_INLINE Block result_block(const Matrix& to, Block spare, Index rows_after = 0) {
  return is_block(to, rows_after) ? Block{reinterpret_cast<float*>(to.data), to.row_stride} : spare;
}

// to[r][c] = body(from[r][c]...), a vector at a time.
template <class Body, class... Blocks>
FF_INLINE void map_block(Index rows, Index cols, Block to, Body body, Blocks... from) {
  for (Index r = 0; r < rows; ++r) {
    for (Index c = 0; c < cols; c += kLanes) store(to[r] + c, body(load(from[r] + c)...));
  }
}

// How many rows a row-wise kernel takes at a time: enough to overlap the latencies of short rows,
// and few enough that every pass over them stays in L1.
inline constexpr Index kMaxStripRows = 16;
FF_INLINE Index strip_rows(Index cols) { return max(1, min(kMaxStripRows, 1024 / max(cols, 1))); }

// A transposed input is read in squares, so it is worth leaving L1 to take a whole one's rows.
template <class... Others>
FF_INLINE Index strip_rows(const Matrix& first, const Others&... others) {
  const auto is_transposed = [](const Matrix& x)
                                 FF_LAMBDA { return x.row_stride == 1 && x.col_stride > 1; };
  const bool by_squares =
      (is_transposed(first) || ... || is_transposed(others)) && first.cols <= 1 << 16;
  return by_squares ? kMaxStripRows : strip_rows(first.cols);
}

}  // namespace ff::cpu::FF_ISA
