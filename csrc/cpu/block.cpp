#include "cpu/block.h"

#include "cpu/convert.h"

namespace ff::cpu::FF_ISA {
namespace {

template <Dtype D>
void read_rows(const Matrix from, const Block to) {
  constexpr Index kSize = size_of(D);
  for (Index r = 0; r < from.rows; ++r) {
    const char* row = from.data + r * from.row_stride * kSize;
    Index c = 0;
    for (; c + kLanes <= from.cols; c += kLanes)
      store(to[r] + c, load_as_float<D>(row + c * kSize));
    if (c < from.cols) store(to[r] + c, load_as_float<D>(row + c * kSize, from.cols - c));
  }
}

// Columns are contiguous: transpose squares in registers.
template <Dtype D>
void read_columns(const Matrix from, const Block to) {
  constexpr Index kSize = size_of(D);
  const auto square = [&](Index r, Index c, Index height, Index width) FF_LAMBDA {
    const char* column = from.data + (r + c * from.col_stride) * kSize;
    Vec lines[kLanes];
    FF_UNROLL
    for (int i = 0; i < kLanes; ++i, column += from.col_stride * kSize) {
      lines[i] = i < width ? load_as_float<D>(column, height)
                           : splat(D == Dtype::kBool ? -kInfinity : 0.f);
    }
    transpose(lines);
    float* row = to[r] + c;
    FF_UNROLL
    for (int i = 0; i < kLanes; ++i, row += to.stride) {
      if (i < height) store(row, lines[i]);
    }
  };
  for (Index c = 0; c < from.cols; c += kLanes) {
    const Index width = min(kLanes, from.cols - c);
    for (Index r = 0; r < from.rows; r += kLanes) {
      const Index height = min(kLanes, from.rows - r);
      if (height == kLanes && width == kLanes) {
        square(r, c, kLanes, kLanes);
      } else {
        square(r, c, height, width);
      }
    }
  }
}

template <Dtype D>
void read_scattered(const Matrix from, const Block to) {
  constexpr Index kSize = size_of(D);
  for (Index r = 0; r < from.rows; ++r) {
    for (Index c = 0; c < from.cols; c += kLanes) {
      char gathered[kLanes * kSize] = {};
      for (Index i = 0; i < min(kLanes, from.cols - c); ++i) {
        __builtin_memcpy(gathered + i * kSize, from.at(r, c + i), kSize);
      }
      store(to[r] + c, load_as_float<D>(gathered));
    }
  }
}

template <Dtype D>
void read_any(const Matrix& from, Block to) {
  if (from.col_stride == 1 || from.cols == 1) return read_rows<D>(from, to);
  if (from.row_stride == 1) return read_columns<D>(from, to);
  read_scattered<D>(from, to);
}

template <Dtype D>
void write_rows(const Block from, const Matrix to) {
  constexpr Index kSize = size_of(D);
  for (Index r = 0; r < to.rows; ++r) {
    char* row = to.data + r * to.row_stride * kSize;
    Index c = 0;
    for (; c + kLanes <= to.cols; c += kLanes)
      store_from_float<D>(row + c * kSize, load(from[r] + c));
    if (c < to.cols) store_from_float<D>(row + c * kSize, load(from[r] + c), to.cols - c);
  }
}

template <Dtype D>
void write_scattered(const Block from, const Matrix to) {
  constexpr Index kSize = size_of(D);
  for (Index r = 0; r < to.rows; ++r) {
    for (Index c = 0; c < to.cols; c += kLanes) {
      char converted[kLanes * kSize];
      store_from_float<D>(converted, load(from[r] + c));
      for (Index i = 0; i < min(kLanes, to.cols - c); ++i) {
        __builtin_memcpy(to.at(r, c + i), converted + i * kSize, kSize);
      }
    }
  }
}

}  // namespace

void read_block(const Matrix& from, Block to) {
  if (from.dtype == Dtype::kBool) return read_any<Dtype::kBool>(from, to);
  with_dtype(from.dtype, [&]<Dtype D>() { read_any<D>(from, to); });
}

void write_block(Block from, const Matrix& to) {
  if (reinterpret_cast<char*>(from.data) == to.data) return;
  with_dtype(to.dtype, [&]<Dtype D>() {
    to.col_stride == 1 ? write_rows<D>(from, to) : write_scattered<D>(from, to);
  });
}

void zero_block(Block block, Index rows, Index cols) {
  map_block(rows, cols, block, [] { return Vec{}; });
}

}  // namespace ff::cpu::FF_ISA
