#include "cpu/processor.h"

#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace ff::cpu {

Index l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return min(max(reported, 256 << 10), 2 << 20);
#endif
  return 1 << 20;
}

#if defined(__x86_64__)
bool has_avx512_bf16() { return __builtin_cpu_supports("avx512bf16"); }

bool has_amx() {
  unsigned eax, ebx, ecx, edx;  // Clang's builtin learned this feature only in version 19
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1);
}
#else
bool has_avx512_bf16() { return false; }
bool has_amx() { return false; }
#endif

}  // namespace ff::cpu
