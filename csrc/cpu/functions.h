// exp, whose coefficients are a minimax fit, and the activations on a register. All keep NaN.
#pragma once

#include "common/activation.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

// exp(x) for x up to 88, to about one ulp. Results that would be subnormal are zero.
FF_INLINE Vec exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer n and leaves n + 127, an exponent field, in the low
  // bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec biased = x * 1.44269504f + kRounder;
  const Vec n = biased - kRounder;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  const Vec exp_r = polynomial(r, 1.f, 1.f, 4.999999345e-1f, 1.666652063e-1f, 4.166838794e-2f,
                               8.368717302e-3f, 1.381460931e-3f);
  return x < -87.f ? Vec{} : exp_r * bit_cast<Vec>(bit_cast<Bits>(biased) << 23);
}

struct VectorMath {
  using Value = Vec;
  static FF_INLINE Vec exp(Vec x) { return FF_ISA::exp(x); }
  static FF_INLINE Vec abs(Vec x) { return FF_ISA::abs(x); }
  static FF_INLINE Vec reciprocal(Vec x) { return 1.f / x; }
};

using Activated = Activations<VectorMath>::Result;

template <Activation A>
FF_INLINE Activated activate(Vec x) {
  return Activations<VectorMath>::apply<A>(x);
}

// Calls body.operator()<A>() with `activation` as a constant.
template <class Body>
FF_INLINE void with_activation(Activation activation, Body body) {
  with_constant<kActivations>(static_cast<int>(activation) + 1, [&]<int N>() {
    body.template operator()<static_cast<Activation>(N - 1)>();
  });
}

}  // namespace ff::cpu::FF_ISA
