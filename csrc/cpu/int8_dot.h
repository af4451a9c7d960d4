// The one step of an int8 product: each 32-bit lane adds the products of four unsigned weights and
// four inputs from -127 to 127. Every form is exact.
//
// A form keeps four inputs as `kWords` words, which `word<I>` makes from their bytes. `add` is
// given those words in every lane. It yields the sum for inputs that are larger by `kInputOffset`.
#pragma once

#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

using Int16s = std::int16_t __attribute__((vector_size(4 * kLanes)));
using Uint16s = std::uint16_t __attribute__((vector_size(4 * kLanes)));

struct SignedInputs {
  static constexpr int kWords = 1, kInputOffset = 0;
  static constexpr bool kSetsAside = false;

  template <int>
  static FF_INLINE Bits word(Bits bytes) {
    return bytes;
  }
};

struct UnsignedInputs : SignedInputs {
  static constexpr int kInputOffset = 128;

  template <int>
  static FF_INLINE Bits word(Bits bytes) {
    return bytes ^ 0x80808080u;
  }
};

// As assembly, because GCC otherwise reorders a tile's additions and spills its sums.
FF_INLINE Bits accumulate(Bits sum, Bits term) {
#if defined(__AVX2__)
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
#elif defined(__x86_64__)
  asm("paddd %1, %0" : "+x"(sum) : "x"(term));
#else
  sum += term;
#endif
  return sum;
}

// The lanes' even or odd bytes, each widened to a signed or an unsigned 16 bits.
template <class Wide, int Odd>
FF_INLINE Wide widened_bytes(Bits bytes) {
  return bit_cast<Wide>(bit_cast<Uint16s>(bytes) << (Odd ? 0 : 8)) >> 8;
}

// a0 b0 + a1 b1, where each lane holds two 16-bit values.
FF_INLINE Bits pair_products(Bits a, Bits b) {
#if defined(__AVX512F__)
  return bit_cast<Bits>(_mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
#elif defined(__x86_64__)
  return bit_cast<Bits>(_mm_madd_epi16(bit_cast<__m128i>(a), bit_cast<__m128i>(b)));
#else
  const auto high = [](Bits x) FF_LAMBDA { return bit_cast<IntVec>(x) >> 16; };
  return bit_cast<Bits>(high(a) * high(b) + high(a << 16) * high(b << 16));
#endif
}

// `NativeDot` needs the processor's own instruction, and `PlainDot` only this instruction set. The
// first is assembly, so that the other kernels need not require the extension.
#if defined(__AVX2__)
struct NativeDot : SignedInputs {
  static constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

  static FF_INLINE Bits add(Bits sum, const Bits (&x)[1], Bits weights) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x[0]));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(x[0]));
#endif
    return sum;
  }
};

// vpmaddubsw adds two neighbouring products in 16 bits, and saturates if their inputs add up to
// more than 128 either way. About one pair in fifty does. Its second input is set aside, for a step
// of its own: (100, 90) becomes (100, 0) and later (0, 90). Moving every input's sign to its weight
// would be exact too, but takes a fourth instruction in each step, and a third more time.
struct PlainDot : SignedInputs {
  static constexpr bool kSetsAside = true;
  static constexpr int kTileRows = 4, kTileVectors = kRegisters / 8;

  static FF_INLINE Bits aside(Bits bytes) {
    const Int16s sums = widened_bytes<Int16s, 0>(bytes) + widened_bytes<Int16s, 1>(bytes);
    return bytes & bit_cast<Bits>((sums > 128) | (sums < -128)) & 0xff00ff00u;
  }
  static FF_INLINE unsigned nonzero_lanes(Bits x) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask(bit_cast<__m512i>(x), bit_cast<__m512i>(x));
#else
    return _mm256_movemask_ps(bit_cast<__m256>(x != 0));
#endif
  }
  static FF_INLINE Bits add(Bits sum, const Bits (&x)[1], Bits weights) {
#if defined(__AVX512F__)
    const auto pairs = _mm512_maddubs_epi16(bit_cast<__m512i>(weights), bit_cast<__m512i>(x[0]));
#else
    const auto pairs = _mm256_maddubs_epi16(bit_cast<__m256i>(weights), bit_cast<__m256i>(x[0]));
#endif
    return accumulate(sum, pair_products(bit_cast<Bits>(pairs), Bits{} + 0x10001u));
  }
};
#elif defined(__aarch64__)
struct NativeDot : UnsignedInputs {
  static constexpr int kTileRows = 6, kTileVectors = 4;

  static FF_INLINE Bits add(Bits sum, const Bits (&x)[1], Bits weights) {
    asm(".arch armv8.2-a+dotprod\n udot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(x[0]), "w"(weights));
    return sum;
  }
};

struct PlainDot : UnsignedInputs {
  static constexpr int kTileRows = 4, kTileVectors = 4;

  static FF_INLINE Bits add(Bits sum, const Bits (&x)[1], Bits weights) {
    const uint8x16_t a = bit_cast<uint8x16_t>(x[0]), b = bit_cast<uint8x16_t>(weights);
    const uint32x4_t low = vpaddlq_u16(vmull_u8(vget_low_u8(a), vget_low_u8(b)));
    return sum + bit_cast<Bits>(vpaddq_u32(low, vpaddlq_u16(vmull_high_u8(a, b))));
  }
};
#else
struct PlainDot : SignedInputs {
  static constexpr int kWords = 2, kTileRows = 4, kTileVectors = 2;

  template <int I>
  static FF_INLINE Bits word(Bits bytes) {
    return bit_cast<Bits>(widened_bytes<Int16s, I>(bytes));
  }
  static FF_INLINE Bits add(Bits sum, const Bits (&x)[2], Bits weights) {
    const Bits even = bit_cast<Bits>(widened_bytes<Uint16s, 0>(weights));
    const Bits odd = bit_cast<Bits>(widened_bytes<Uint16s, 1>(weights));
    return accumulate(accumulate(sum, pair_products(x[0], even)), pair_products(x[1], odd));
  }
};
using NativeDot = PlainDot;
#endif

}  // namespace ff::cpu::FF_ISA
