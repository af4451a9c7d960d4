// Stands in for csrc/cuda/hardware.cuh, and for what nvcc builds in. Memory is touched here and not
// in the scheduler, so that the sanitizers see it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "emulator.h"

#define FF_DEVICE inline
#define FF_UNROLL
#define FF_ROLLED
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

namespace ff::cuda {

static const uint3 &threadIdx = emulator::thread_index, &blockIdx = emulator::block_index;
static const dim3 &blockDim = emulator::block_size, &gridDim = emulator::grid_size;

inline float __uint_as_float(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline std::uint32_t __float_as_uint(float x) { return std::bit_cast<std::uint32_t>(x); }

inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}

inline bool __syncthreads_or(bool vote, emulator::Site site = {}) {
  return emulator::join_block(site, vote);
}

inline void __syncthreads(emulator::Site site = {}) {
  if (!emulator::is_removed(site)) emulator::join_block(site, false);
}

inline void __syncwarp(emulator::Site site = {}) {
  if (!emulator::is_removed(site)) emulator::join_warp([](emulator::Lane*) {});
}

inline unsigned lane_index() { return (threadIdx.y * blockDim.x + threadIdx.x) % 32; }

inline float __shfl_sync(unsigned mask, float x, unsigned source, unsigned width = 32) {
  if (mask != 0xffffffff) emulator::fail("only whole warps can shuffle here");
  emulator::Lane& lane = emulator::own_lane();
  lane.given[0] = __float_as_uint(x);
  lane.given[1] = lane_index() / width * width + source % width;
  emulator::join_warp(emulator::shuffle);
  return __uint_as_float(lane.result[0]);
}

inline float __shfl_xor_sync(unsigned mask, float x, unsigned distance) {
  return __shfl_sync(mask, x, lane_index() ^ distance);
}

inline bool __all_sync(unsigned mask, bool vote) {
  float all = vote;
  for (int distance = 1; distance < 32; distance *= 2) all *= __shfl_xor_sync(mask, all, distance);
  return all != 0;
}

template <class Parameters>
cudaError_t start(void (*kernel)(Parameters), const cudaLaunchConfig_t& config,
                  const Parameters& parameters) {
  static_assert(sizeof(Parameters) <= 4096 && std::is_trivially_copyable_v<Parameters>);
  return emulator::launch(reinterpret_cast<const void*>(kernel), config,
                          [&] { kernel(parameters); });
}

inline char* shared_memory() { return emulator::shared; }

inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::shared + emulator::kSharedStart;
}

using emulator::driver_function;

// Launches do not overlap here. A test of the machine code sees that every kernel waits.
inline void follow_previous_kernel() {}

inline void prefetch_to_l2(const void* line) {
  static_cast<void>(*static_cast<const volatile char*>(line));
}

inline char* in_global_memory(char* pointer) { return pointer; }

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? 0.f : x; }
inline float fast_exp2(float x) { return flushed(std::exp2(x)); }
inline float fast_reciprocal(float x) { return flushed(1 / x); }

inline uint4 read_chunk(const void* from) {
  if (reinterpret_cast<std::uintptr_t>(from) % 16) emulator::fail("a 16-byte access is misaligned");
  return *static_cast<const uint4*>(from);
}

inline void write_chunk(bool is_wanted, void* to, uint4 bits) {
  if (is_wanted) *static_cast<uint4*>(to) = bits;
}

inline void copy_async(void* to, const void* from, bool exists) {
  read_chunk(to);
  std::memset(to, 0xff, 16);
  emulator::queue_copy(to, exists ? read_chunk(from) : uint4{});
}

using emulator::commit_copies;

template <int kPending>
void wait_for_copies(emulator::Site site = {}) {
  if (!emulator::is_removed(site)) emulator::land_copies(kPending);
}

template <bool kTransposed>
void load_matrices(std::uint32_t (&to)[4], const void* row) {
  emulator::Lane& lane = emulator::own_lane();
  const uint4 bytes = read_chunk(row);
  std::memcpy(lane.given, &bytes, 16);
  emulator::join_warp(kTransposed ? emulator::load_matrices_transposed : emulator::load_matrices);
  std::memcpy(to, lane.result, 16);
}

template <class T>
void multiply_add(float (&sum)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                  std::uint32_t b1) {
  emulator::Lane& lane = emulator::own_lane();
  std::memcpy(lane.given, a, 16);
  lane.given[4] = b0;
  lane.given[5] = b1;
  std::memcpy(lane.given + 6, sum, 16);
  emulator::join_warp(std::is_same_v<T, __half> ? emulator::multiply_half
                                                : emulator::multiply_bfloat16);
  std::memcpy(sum, lane.result, 16);
}

}  // namespace ff::cuda
