// One register of floats, through the compiler's vector extensions. With convert.h and int8_dot.h,
// this is the only place that knows which instruction set is being compiled.
#pragma once

#include <utility>

#include "common/matrix.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FF_LAMBDA __attribute__((always_inline))
#define FF_UNROLL _Pragma("GCC unroll 32")

namespace ff::cpu::FF_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

FF_INLINE constexpr Index padded(Index count) { return round_up(count, kLanes); }

template <class To, class From>
FF_INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

// Subtracting zero, unlike adding it, is exact for -0 and so compiles to a bare broadcast.
FF_INLINE Vec splat(float value) { return value - Vec{}; }

template <class V = Vec>
FF_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// Four floats, repeated to fill the register. On x86 this costs no more than any other load.
FF_INLINE Vec splat_quad(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  return load(from);
#endif
}

// Prefetches what lies `ahead` bytes on. In integers, because that may be past a tensor's end.
FF_INLINE void request(const char* from, Index ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + ahead));
}

// A typed store, which the compiler knows cannot change a pointer or a loop bound.
FF_INLINE void store(float* to, Vec value) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = value;
}

// Fewer than `Size` bytes, in pieces of constant sizes, which need no call of memcpy.
template <int Size>
FF_INLINE void copy_few(void* to, const void* from, Index bytes) {
  if constexpr (constexpr int kPiece = Size / 2; kPiece > 0) {
    const Index done = bytes & -Size;
    if (bytes & kPiece)
      __builtin_memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done,
                       kPiece);
    copy_few<kPiece>(to, from, bytes);
  }
}

// The first `bytes` of a register, the rest zero. No other memory is touched.
template <class V>
FF_INLINE V load_bytes(const void* from, Index bytes) {
  if (bytes == sizeof(V)) return load<V>(from);
#if defined(__AVX512F__)
  const __m512i wide = _mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
  return load<V>(&wide);
#else
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const IntVec wanted = IntVec{0, 4, 8, 12, 16, 20, 24, 28} < static_cast<int>(bytes);
    return bit_cast<V>(
        _mm256_maskload_ps(static_cast<const float*>(from), bit_cast<__m256i>(wanted)));
  }
#endif
  V value{};
  copy_few<sizeof(V)>(&value, from, bytes);
  return value;
#endif
}

template <class V>
FF_INLINE void store_bytes(void* to, V value, Index bytes) {
  if (bytes == sizeof(V)) {
    __builtin_memcpy(to, &value, sizeof value);
    return;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 32) {
    _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, bit_cast<__m256i>(value));
  } else {
    _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, bit_cast<__m512i>(value));
  }
#else
  copy_few<sizeof(V)>(to, &value, bytes);
#endif
}

FF_INLINE IntVec lane_index() {
  return []<int... I>(std::integer_sequence<int, I...>)
             FF_LAMBDA { return IntVec{I...}; }(std::make_integer_sequence<int, kLanes>{});
}

// `value` in the first `count` lanes, and `fill` in the rest.
FF_INLINE Vec first_lanes(Vec value, Index count, float fill = 0) {
  return lane_index() < static_cast<int>(count) ? value : splat(fill);
}

// Returns `b` if either is NaN, like the x86 instruction.
FF_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Keeps a product from being fused into the addition that follows. Where `product - sum` should
// cancel exactly, the product must be rounded as it was in the sum.
FF_INLINE Vec rounded(Vec product) {
#if defined(__x86_64__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// sum + a b. With 16 registers as assembly, or GCC would move an unrolled tile's sums around.
FF_INLINE Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

// sum + a0 b0 + a1 b1, where each lane of a and b holds two bfloat16 values. As assembly, so that
// the rest of the AVX-512 code need not require the extension.
inline constexpr bool kMayMultiplyPairs = kLanes == 16;
FF_INLINE Vec add_pair_products(Vec sum, [[maybe_unused]] Vec a, [[maybe_unused]] Vec b) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  return sum;
}

FF_INLINE Vec abs(Vec x) { return bit_cast<Vec>(bit_cast<Bits>(x) & 0x7fffffffu); }

// Lane i of the result is lane Pick(i) of `a` followed by `b`.
template <auto Pick>
FF_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) FF_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick(I)...);
#else
    return __builtin_shuffle(a, b, IntVec{Pick(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int Span>
constexpr int even_groups(int i) {
  return i & Span ? kLanes + i - Span : i;
}
template <int Span>
constexpr int odd_groups(int i) {
  return i & Span ? kLanes + i : i + Span;
}
template <int Span>
constexpr int swapped_groups(int i) {
  return i ^ Span;
}
template <int Half>
constexpr int interleaved(int i) {
  return i % 2 * kLanes + Half * kLanes / 2 + i / 2;
}

// One butterfly stage of a transpose: swaps a's odd groups of `Span` lanes with b's even ones.
template <int Span>
FF_INLINE void exchange(Vec& a, Vec& b) {
  const Vec even = shuffle<even_groups<Span>>(a, b);
  b = shuffle<odd_groups<Span>>(a, b);
  a = even;
}

// Transposes a square whose elements are groups of `Unit` lanes.
template <int Unit = 1, int Span = kLanes / 2>
FF_INLINE void transpose(Vec (&rows)[kLanes / Unit]) {
  if constexpr (Span >= Unit) {
    FF_UNROLL
    for (int i = 0; i < kLanes / Unit; ++i) {
      if (!(i & (Span / Unit))) exchange<Span>(rows[i], rows[i | (Span / Unit)]);
    }
    transpose<Unit, Span / 2>(rows);
  }
}

// Adds up the register's groups of `Group` lanes.
template <int Group, int Span = kLanes / 2>
FF_INLINE Vec fold_lanes(Vec x) {
  if constexpr (Span < Group) {
    return x;
  } else {
    return fold_lanes<Group, Span / 2>(x + shuffle<swapped_groups<Span>>(x, x));
  }
}

FF_INLINE float sum_lanes(Vec x) { return fold_lanes<1>(x)[0]; }

template <int Span = kLanes / 2>
FF_INLINE float max_lane(Vec x) {
  x = larger(x, shuffle<swapped_groups<Span>>(x, x));
  if constexpr (Span > 1) return max_lane<Span / 2>(x);
  return x[0];
}

// Lane i of each group of four in the result is the sum of that group in the i-th argument.
FF_INLINE Vec sum_quads(Vec a, Vec b, Vec c, Vec d) {
  exchange<1>(a, b);
  exchange<1>(c, d);
  Vec ab = a + b, cd = c + d;
  exchange<2>(ab, cd);
  return ab + cd;
}

// Sums the first `count` lanes of term(0), term(kLanes), ... Short runs that start from zero keep
// rounding errors from growing with the length, and two of them hide the addition's latency.
template <class Term>
FF_INLINE float sum_row(Index count, Term term) {
  constexpr Index kRun = 64 * kLanes;
  Vec total{};
  Index i = 0;
  while (i + 2 * kLanes <= count) {
    Vec even{}, odd{};
    for (const Index end = min(count, i + kRun); i + 2 * kLanes <= end; i += 2 * kLanes) {
      even += term(i);
      odd += term(i + kLanes);
    }
    total += even + odd;
  }
  for (; i < count; i += kLanes) total += first_lanes(term(i), count - i);
  return sum_lanes(total);
}

// Calls body.operator()<N>() with the run-time `count`, from 1 to Most, as a constant.
template <int Most, class Body>
FF_INLINE void with_constant(Index count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

}  // namespace ff::cpu::FF_ISA
