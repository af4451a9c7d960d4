#include "cuda/launch.cuh"

#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <tuple>

#include "common/errors.h"

namespace ff::cuda {
namespace {

__global__ void nothing() { follow_previous_kernel(); }

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error in ") + what + ": " +
                             cudaGetErrorString(status));
  }
}

void require(bool condition, const char* problem) {
  if (!condition) refuse(problem);
}

const char* problem_with(const void* kernel) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

void allow_shared_bytes(const void* kernel, Index bytes, const Card& card) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (bytes <= 48 << 10 || allowed.contains({kernel, card.index})) return;
  // The card's limit and not this call's need, so that another thread's call cannot lower it.
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes),
      "asking for shared memory");
  allowed.insert({kernel, card.index});
}

Index resident_blocks(const void* kernel, int threads, Index shared_bytes, const Card& card) {
  allow_shared_bytes(kernel, shared_bytes, card);
  thread_local std::map<std::tuple<const void*, int, int, Index>, int> known;
  int& each = known[{kernel, card.index, threads, shared_bytes}];
  if (each == 0)
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
          "sizing a grid");
  return Index{max(each, 1)} * card.multiprocessors;
}

Card card_of(int device) {
  thread_local Card known = {};
  // The tests' emulator has no index, and plays several cards.
  if (known.multiprocessors == 0 || device != known.index || device < 0) {
    // A new thread has no context until this binds one, and TMA descriptors cannot be made without.
    check(cudaSetDevice(device), "selecting the card");
    const auto attribute = [&](cudaDeviceAttr name) {
      int value;
      check(cudaDeviceGetAttribute(&value, name, device), "reading the card's properties");
      return value;
    };
    // A card may run code that the driver has compiled from an older generation's.
    cudaFuncAttributes code = {};
    cudaFuncGetAttributes(&code, reinterpret_cast<const void*>(nothing));
    known = {
        device, attribute(cudaDevAttrMultiProcessorCount),
        attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        code.ptxVersion < 90 ? code.ptxVersion / 10 : attribute(cudaDevAttrComputeCapabilityMajor)};
  }
  return known;
}

}  // namespace ff::cuda
