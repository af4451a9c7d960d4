#include "cuda/hopper/descriptors.cuh"

#include <stdexcept>

namespace ff::cuda::hopper {

CUtensorMap map_of(const Matrix& matrix, int rows) {
  // Linking to the driver would keep this library from loading where there is none.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows)},
                   row_bytes = 2 * max(matrix.row_stride, matrix.cols);
  const cuuint32_t box[] = {64, cuuint32_t(rows)}, steps[] = {1, 1};
  CUtensorMap map;
  if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, sizes, &row_bytes,
                        box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA error in describing a matrix to TMA");
  }
  return map;
}

}  // namespace ff::cuda::hopper
