// Starting a kernel, and the little that every kernel uses.
#pragma once

#include <limits>

#include "cuda/hardware.cuh"
#include "cuda/hopper/products.h"
#include "cuda/kernels.h"

namespace ff::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr float kLog2e = 1.4426950408889634f;

// Beside the 64-bit ones, which cost a GPU twice as much.
using ff::max;
using ff::min;
FF_INLINE constexpr int min(int a, int b) { return a < b ? a : b; }
FF_INLINE constexpr int max(int a, int b) { return a > b ? a : b; }

// Throws unless `status` is success.
void check(cudaError_t status, const char* what);
// Throws what becomes a ValueError in Python, unless `condition` holds.
void require(bool condition, const char* problem);
// Why the current device cannot run `kernel`, or null.
const char* problem_with(const void* kernel);

void allow_shared_bytes(const void* kernel, Index bytes, const Card& card);
// How many blocks the card runs at once.
Index resident_blocks(const void* kernel, int threads, Index shared_bytes, const Card& card);

// Grids are flat, because a second axis ends at 65,535. Every kernel calls follow_previous_kernel.
template <class Parameters>
void launch(void (*kernel)(Parameters), Index blocks, dim3 threads, Index shared_bytes,
            const Parameters& parameters, const Context& context) {
  if (blocks == 0) return;
  require(blocks <= std::numeric_limits<int>::max(), "the input needs more than 2^31 blocks");
  allow_shared_bytes(reinterpret_cast<const void*>(kernel), shared_bytes, context.card);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap;
  config.numAttrs = context.card.generation >= 9 && hopper::is_enabled;
  check(start(kernel, config, parameters), "launching a kernel");
}

}  // namespace ff::cuda
