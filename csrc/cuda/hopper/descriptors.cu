#include "cuda/hopper/descriptors.cuh"

#include <stdexcept>

namespace ff::cuda::hopper {
namespace {

CUtensorMap encoded(const MatrixGrid& grid, int rank, int rows) {
  // Linking to the driver would keep this library from loading where there is none.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const Matrix& matrix = grid.first;
  const auto bytes = [&](Index stride) { return cuuint64_t(2 * max(stride, matrix.cols)); };
  const cuuint64_t sizes[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows),
                              cuuint64_t(grid.heads), cuuint64_t(grid.samples)},
                   strides[] = {bytes(matrix.row_stride), bytes(grid.head_stride),
                                bytes(grid.sample_stride)};
  const cuuint32_t box[] = {64, cuuint32_t(rows), 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  if (!encode ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, matrix.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             // Beside a head's row lies another head's, which another block reads.
             rank == 2 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA error in describing a matrix to TMA");
  }
  return map;
}

}  // namespace

CUtensorMap map_of(const Matrix& matrix, int rows) { return encoded({matrix}, 2, rows); }
CUtensorMap map_of(const MatrixGrid& grid, int rows) { return encoded(grid, 4, rows); }

bool suits_tma(const Matrix& matrix) { return suits_tma(MatrixGrid{matrix, 1, 1}); }

bool suits_tma(const MatrixGrid& grid) {
  const auto suits = [&](Index size, Index stride) {
    return size > 0 && size <= 1 << 30 && stride < Index{1} << 39 &&
           (size == 1 || stride >= grid.first.cols);
  };
  return is_packable(grid) && grid.first.cols > 0 &&
         suits(grid.first.rows, grid.first.row_stride) && suits(grid.heads, grid.head_stride) &&
         suits(grid.samples, grid.sample_stride);
}

}  // namespace ff::cuda::hopper
