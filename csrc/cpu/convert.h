// Loads and stores that convert between a storage type and float32.
#pragma once

#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

// GCC splits a generic widening into halves, where x86 has one instruction.
FF_INLINE Bits widen(Halves x) {
#if defined(__AVX512F__)
  return bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(x)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

FF_INLINE Bits widen(Bytes x) {
#if defined(__AVX512F__)
  return bit_cast<Bits>(_mm512_maskz_cvtepu8_epi32(0xffff, bit_cast<__m128i>(x)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<long long>(x))));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

FF_INLINE Halves to_bfloat16(Vec x) {
  const Bits bits = bit_cast<Bits>(x);
  const Bits nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0u, Halves);
}

FF_INLINE Vec from_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(bit_cast<float16x4_t>(x));
#else
  const Bits bits = widen(x), magnitude = bits & 0x7fffu;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Vec subnormal = __builtin_convertvector(bit_cast<IntVec>(magnitude), Vec) * 0x1p-24f;
  const Bits result = magnitude < 0x400u     ? bit_cast<Bits>(subnormal)
                      : magnitude >= 0x7c00u ? normal | 0x7f800000u
                                             : normal;
  return bit_cast<Vec>(result | (bits & 0x8000u) << 16);
#endif
}

FF_INLINE Halves to_float16(Vec x) {
#if defined(__AVX512F__)
  return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<Halves>(vcvt_f16_f32(x));
#else
  const Vec magnitude = abs(x);
  const Bits bits = bit_cast<Bits>(magnitude);
  const Bits normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // One unit in the last place of 0.5 is float16's smallest value, so this addition rounds.
  const Bits subnormal = bit_cast<Bits>(magnitude + 0.5f) - 0x3f000000u;
  const Bits special = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits result = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : special;
  return __builtin_convertvector(result | ((bit_cast<Bits>(x) >> 16) & 0x8000u), Halves);
#endif
}

constexpr int gathered_quads(int i) { return i % (kLanes / 4) * 4 + i / (kLanes / 4); }

// The low bytes of the lanes of four registers, in order.
FF_INLINE Bits low_bytes(const Bits (&x)[4]) {
#if defined(__AVX512F__)
  const auto low = [&](int i) FF_LAMBDA { return bit_cast<__m512i>(x[i] & 0xffu); };
  const __m512i bytes =
      _mm512_packus_epi16(_mm512_packus_epi32(low(0), low(1)), _mm512_packus_epi32(low(2), low(3)));
#elif defined(__AVX2__)
  const auto low = [&](int i) FF_LAMBDA { return bit_cast<__m256i>(x[i] & 0xffu); };
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packus_epi32(low(0), low(1)), _mm256_packus_epi32(low(2), low(3)));
#elif defined(__x86_64__)
  const auto low = [&](int i) FF_LAMBDA { return bit_cast<__m128i>(x[i] & 0xffu); };
  const __m128i bytes =
      _mm_packus_epi16(_mm_packs_epi32(low(0), low(1)), _mm_packs_epi32(low(2), low(3)));
#elif defined(__aarch64__)
  const auto halves = [&](int i) FF_LAMBDA {
    return bit_cast<uint8x16_t>(
        vuzp1q_u16(bit_cast<uint16x8_t>(x[i]), bit_cast<uint16x8_t>(x[i + 1])));
  };
  const uint8x16_t bytes = vuzp1q_u8(halves(0), halves(2));
#else
  Bytes bytes[4];
  FF_UNROLL
  for (int i = 0; i < 4; ++i) bytes[i] = __builtin_convertvector(x[i], Bytes);
#endif
  // x86 packs each 16 bytes of a register by themselves.
  const Vec packed = load(&bytes);
  return bit_cast<Bits>(shuffle<gathered_quads>(packed, packed));
}

template <Dtype D>
FF_INLINE Vec load_as_float(const char* from, Index count = kLanes) {
  if constexpr (D == Dtype::kFloat32) {
    return load_bytes<Vec>(from, 4 * count);
  } else if constexpr (D == Dtype::kBFloat16) {
    return bit_cast<Vec>(widen(load_bytes<Halves>(from, 2 * count)) << 16);
  } else if constexpr (D == Dtype::kFloat16) {
    return from_float16(load_bytes<Halves>(from, 2 * count));
  } else {
    return widen(load_bytes<Bytes>(from, count)) != 0 ? Vec{} : splat(-kInfinity);
  }
}

template <Dtype D>
FF_INLINE void store_from_float(char* to, Vec value, Index count = kLanes) {
  if constexpr (D == Dtype::kFloat32) {
    store_bytes(to, value, 4 * count);
  } else {
    store_bytes(to, D == Dtype::kBFloat16 ? to_bfloat16(value) : to_float16(value), 2 * count);
  }
}

// Calls body.operator()<D>() with a floating-point `dtype` as a constant.
template <class Body>
FF_INLINE void with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body.template operator()<Dtype::kFloat32>();
  if (dtype == Dtype::kBFloat16) return body.template operator()<Dtype::kBFloat16>();
  body.template operator()<Dtype::kFloat16>();
}

}  // namespace ff::cpu::FF_ISA
