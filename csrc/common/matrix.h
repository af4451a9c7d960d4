// Non-owning views of strided memory: all that a kernel knows about a tensor.
#pragma once

#include <cstdint>

// Code shared between instruction sets must never be emitted out of line: the linker would keep
// one copy, perhaps an AVX-512 one, for all callers.
#ifdef __CUDACC__
#define FF_INLINE __host__ __device__ __forceinline__
#else
#define FF_INLINE inline __attribute__((always_inline))
#endif

namespace ff {

using Index = std::int64_t;

inline constexpr float kInfinity = __builtin_inff();

FF_INLINE constexpr Index min(Index a, Index b) { return a < b ? a : b; }
FF_INLINE constexpr Index max(Index a, Index b) { return a > b ? a : b; }
FF_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FF_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// kAbsent marks an optional argument that was not given. kBool is a mask, read as 0 or -inf.
// kInt8 is a weight as cpu/int8_weight.h lays it out, which has no strides.
enum class Dtype { kAbsent, kFloat32, kBFloat16, kFloat16, kBool, kInt8 };

FF_INLINE constexpr Index size_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kBool ? 1 : 2;
}

// Strides count elements. A stride of 0 broadcasts.
struct Matrix {
  char* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  Index rows = 0, cols = 0;
  Index row_stride = 0, col_stride = 0;

  FF_INLINE explicit operator bool() const { return dtype != Dtype::kAbsent; }
  FF_INLINE char* at(Index row, Index col) const {
    return data + (row * row_stride + col * col_stride) * size_of(dtype);
  }
  FF_INLINE Matrix block(Index row, Index col, Index height, Index width) const {
    return {at(row, col), dtype, height, width, row_stride, col_stride};
  }
  FF_INLINE Matrix row_range(Index row, Index height) const { return block(row, 0, height, cols); }
  FF_INLINE Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }
  FF_INLINE bool has_float_rows() const { return dtype == Dtype::kFloat32 && col_stride == 1; }
};

// A (samples, heads) grid of matrices of one shape.
struct MatrixGrid {
  Matrix first;
  Index samples = 0, heads = 0;
  Index sample_stride = 0, head_stride = 0;

  // From a row for each token, with its heads side by side.
  static FF_INLINE MatrixGrid of_heads(const Matrix& all, Index samples, Index head_size) {
    const Index tokens = all.rows / samples;
    return {all.block(0, 0, tokens, head_size), samples, all.cols / head_size,
            tokens * all.row_stride, head_size};
  }

  FF_INLINE explicit operator bool() const { return static_cast<bool>(first); }
  FF_INLINE Matrix at(Index sample, Index head) const {
    Matrix matrix = first;
    matrix.data += (sample * sample_stride + head * head_stride) * size_of(first.dtype);
    return matrix;
  }
  FF_INLINE MatrixGrid sample_range(Index sample, Index count) const {
    return {at(sample, 0), count, heads, sample_stride, head_stride};
  }
};

}  // namespace ff
