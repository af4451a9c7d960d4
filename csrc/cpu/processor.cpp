#include "cpu/processor.h"

#include <unistd.h>

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ff::cpu {
namespace {

std::atomic<bool> is_int8_dot_allowed = true;

bool has_int8_dot([[maybe_unused]] int lanes) {
#if defined(__x86_64__)
  static const bool has_avx_vnni = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
  }();
  return lanes == 16 ? __builtin_cpu_supports("avx512vnni") : lanes == 8 && has_avx_vnni;
#elif defined(HWCAP_ASIMDDP)
  static const bool has_sdot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  return has_sdot;
#else
  return false;
#endif
}

}  // namespace

bool uses_int8_dot(int lanes) { return is_int8_dot_allowed && has_int8_dot(lanes); }
bool allow_int8_dot(bool is_allowed) { return is_int8_dot_allowed.exchange(is_allowed); }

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
