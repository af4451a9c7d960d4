#include "cuda/launch.cuh"

#include <stdexcept>
#include <string>

namespace ff::cuda {

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error in ") + what + ": " +
                             cudaGetErrorString(status));
  }
}

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

const char* problem_with(const void* kernel) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

Card card_of(int device) {
  thread_local int known_device;
  thread_local Card known = {};
  if (known.multiprocessors == 0 || device != known_device) {
    const auto attribute = [&](cudaDeviceAttr name) {
      int value;
      check(cudaDeviceGetAttribute(&value, name, device), "reading the card's properties");
      return value;
    };
    known = {attribute(cudaDevAttrMultiProcessorCount),
             attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
             attribute(cudaDevAttrComputeCapabilityMajor)};
    known_device = device;
  }
  return known;
}

}  // namespace ff::cuda
