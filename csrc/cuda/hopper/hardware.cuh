// The instructions of sm_90a. The tests' emulator replaces this file.
//
// With wgmma, four warps, a group, multiply 64 rows at once and go on while the tensor cores work.
// Each warp holds 16 rows of the sums, laid out as for mma.sync. TMA copies a box of a matrix to
// shared memory by itself, and reports to a barrier there.
#pragma once

#include <cuda.h>

#include "cuda/hardware.cuh"

namespace ff::cuda::hopper {

FF_DEVICE constexpr bool has_wgmma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return true;
#else
  return false;
#endif
}

// Before the first product, and after any other instruction has written its registers.
FF_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FF_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest `kPending` commits.
template <int kPending>
FF_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across the instructions above.
template <int N>
FF_DEVICE void pin(float (&sums)[N][4]) {
  FF_UNROLL
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}
FF_DEVICE void pin(std::uint32_t& pair) { asm volatile("" : "+r"(pair)); }

#define FF_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define FF_MORE_32(i) FF_SUMS_8(i), FF_SUMS_8(i + 1), FF_SUMS_8(i + 2), FF_SUMS_8(i + 3)
#define FF_SUMS_32 FF_MORE_32(0)
#define FF_SUMS_64 FF_SUMS_32, FF_MORE_32(4)
#define FF_SUMS_128 FF_SUMS_64, FF_MORE_32(8), FF_MORE_32(12)
#define FF_SUMS_192 FF_SUMS_128, FF_MORE_32(16), FF_MORE_32(20)
#define FF_FROM_0 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FF_FROM_16 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FF_FROM_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FF_FROM_48 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FF_FROM_64 "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define FF_FROM_80 "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FF_NAMES_32 FF_FROM_0
#define FF_NAMES_64 FF_NAMES_32 "," FF_FROM_16
#define FF_NAMES_128 FF_NAMES_64 "," FF_FROM_32 "," FF_FROM_48
#define FF_NAMES_192 FF_NAMES_128 "," FF_FROM_64 "," FF_FROM_80
// `rest` names the operands after the sums, whose numbers depend on the width.
#define FF_WGMMA_OF(type, width, rest, ...)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type \
               " {" FF_NAMES_##width "}, " rest ";"                                \
               : FF_SUMS_##width                                                   \
               : __VA_ARGS__)
#define FF_WGMMA(width, ...)                                  \
  if constexpr (8 * N == width && std::is_same_v<T, __half>)  \
    FF_WGMMA_OF("f16", width, __VA_ARGS__);                   \
  if constexpr (8 * N == width && !std::is_same_v<T, __half>) \
  FF_WGMMA_OF("bf16", width, __VA_ARGS__)

// Starts sums (64 x 8N) = a (64 x 16) b^T, plus the sums if kAdds. A factor that is by depth
// is stored transposed.
template <class T, bool kAdds, bool kFirstByDepth = false, bool kSecondByDepth = false, int N>
FF_DEVICE void start_product(float (&sums)[N][4], std::uint64_t a, std::uint64_t b) {
  static_assert(N == 4 || N == 8 || N == 16 || N == 24);
#define FF_INPUTS "l"(a), "l"(b), "n"(int{kAdds}), "n"(int{kFirstByDepth}), "n"(int{kSecondByDepth})
  FF_WGMMA(32, "%16, %17, %18, 1, 1, %19, %20", FF_INPUTS);
  FF_WGMMA(64, "%32, %33, %34, 1, 1, %35, %36", FF_INPUTS);
  FF_WGMMA(128, "%64, %65, %66, 1, 1, %67, %68", FF_INPUTS);
  FF_WGMMA(192, "%96, %97, %98, 1, 1, %99, %100", FF_INPUTS);
#undef FF_INPUTS
}

// Starts sums += a b, with `a` in registers.
template <class T, int N>
FF_DEVICE void start_product(float (&sums)[N][4], const std::uint32_t (&a)[4], std::uint64_t b) {
  static_assert(N == 4 || N == 8 || N == 16);
#define FF_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  FF_WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, 1", FF_INPUTS);
  FF_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", FF_INPUTS);
  FF_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", FF_INPUTS);
#undef FF_INPUTS
}

// The inverse of load_matrices.
FF_DEVICE void store_matrices(void* row, const std::uint32_t* from) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

// Calls body(index) with a constant below N. Were the branches alike, the compiler would merge
// them, and index an array in memory and not in registers.
template <int N, class Body>
FF_DEVICE void choose(int index, Body body) {
  if constexpr (N == 1) {
    body(0);
  } else if (index == N - 1) {
    body(N - 1);
    asm volatile("// %0" ::"n"(N));
  } else {
    choose<N - 1>(index, body);
  }
}

// For each thread of the calling group.
template <int kCount>
FF_DEVICE void keep_registers() {
  if constexpr (kCount < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

// Between groups 0 and 1.
FF_DEVICE void wait_for_turn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
}
FF_DEVICE void give_turn_to(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory");
}

FF_DEVICE void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

FF_DEVICE void prefetch_box(const CUtensorMap& map, int row, int col) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col),
               "r"(row)
               : "memory");
}

// After ordinary accesses to shared memory that TMA will overwrite.
FF_DEVICE void order_before_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// In shared memory. A phase ends once enough threads have arrived, and all the bytes that they
// expect.
class Barrier {
 public:
  FF_DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  // For TMA.
  static FF_DEVICE void publish_initialization() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::
                     : "memory");
  }

  FF_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Once for all lanes.
  FF_DEVICE void arrive_as_warp(bool is_due = true) {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(threadIdx.x % 32 | !is_due)
        : "memory");
  }

  // Until the latest phase of this parity has ended. Before the first, an odd one counts as ended.
  FF_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "@!p bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Starts a copy that reports here.
  FF_DEVICE void start_copy(const void* to, const CUtensorMap& map, int row, int col) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
        "l"(&map), "r"(col), "r"(row), "r"(address())
        : "memory");
  }
  // The same for a grid of matrices.
  FF_DEVICE void start_copy(const void* to, const CUtensorMap& map, int sample, int head, int row,
                            int col) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
        "l"(&map), "r"(col), "r"(row), "r"(head), "r"(sample), "r"(address())
        : "memory");
  }

 private:
  FF_DEVICE std::uint32_t address() const { return shared_address(&state_); }

  std::uint64_t state_;
};

}  // namespace ff::cuda::hopper
