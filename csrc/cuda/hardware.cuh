// All that only a GPU can do, beyond CUDA's barriers and shuffles. The tests' emulator replaces
// this one file, and compiles the rest for the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <cstdint>
#include <type_traits>

#define FF_DEVICE __device__ __forceinline__
#define FF_UNROLL _Pragma("unroll")
#define FF_ROLLED _Pragma("unroll 1")

namespace ff::cuda {

template <class Parameters>
cudaError_t start(void (*kernel)(Parameters), const cudaLaunchConfig_t& config,
                  const Parameters& parameters) {
  return cudaLaunchKernelEx(&config, kernel, parameters);
}

inline void* driver_function(const char* name) {
  return dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
}

FF_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

// From sm_90 on, a kernel may start before the one ahead of it has ended, which hides its launch.
// So it must call this before it reads or writes global memory. The next kernel may then start.
FF_DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

FF_DEVICE void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// For sm_100, nvcc otherwise allows that a pointer in a kernel's parameters leads to shared memory.
FF_DEVICE char* in_global_memory(char* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// For sm_100, nvcc would split this into four where the words are used apart.
FF_DEVICE uint4 read_chunk(const void* global) {
  uint4 bits;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(global)
               : "memory");
  return bits;
}

// Given a branch, nvcc would move the work for `bits` into it, and a lone warp would wait at each.
FF_DEVICE void write_chunk(bool is_wanted, void* global, uint4 bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          global),
      "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(int{is_wanted})
      : "memory");
}

// Within 2 ulp, with subnormal results flushed to zero. The host never calls these two.
__host__ FF_DEVICE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
#endif
  return x;
}

// Within 1 ulp.
__host__ FF_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
#endif
  return x;
}

FF_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes to shared memory, or to write zeros there if `exists` is false.
FF_DEVICE void copy_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies.
FF_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `kPending` groups.
template <int kPending>
FF_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // wgmma may read them
#endif
}

// Four 8x8 matrices of 16-bit values, one to a register. Each lane names one of their 32 rows.
template <bool kTransposed>
FF_DEVICE void load_matrices(std::uint32_t (&to)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// sum (16x8) += a (16x16) b (16x8), each spread over the warp.
template <class T>
FF_DEVICE void multiply_add(float (&sum)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                            std::uint32_t b1) {
#define FF_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    FF_MMA("f16");
  } else {
    FF_MMA("bf16");
  }
#undef FF_MMA
}

}  // namespace ff::cuda
