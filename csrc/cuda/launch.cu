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

void allow_shared_bytes(const void* kernel, Index bytes, const Card& card) {
  if (bytes <= 48 << 10) return;
  // The card's limit and not this call's need, so that another thread's call cannot lower it.
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes),
      "asking for shared memory");
}

Index resident_blocks(const void* kernel, int threads, Index shared_bytes, const Card& card) {
  allow_shared_bytes(kernel, shared_bytes, card);
  int each;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
        "sizing a grid");
  return Index{max(each, 1)} * card.multiprocessors;
}

Card card_of(int device) {
  thread_local int known_device;
  thread_local Card known = {};
  if (known.multiprocessors == 0 || device != known_device) {
    // A new thread has no context until this binds one, and TMA descriptors cannot be made without.
    check(cudaSetDevice(device), "selecting the card");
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
