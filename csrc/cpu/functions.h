// exp and the activations. The coefficients are minimax fits, and every function keeps NaN.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

// c0 + c1 x + c2 x^2 + ...
template <class... Higher>
FF_INLINE Vec polynomial(Vec x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return polynomial(x, higher...) * x + constant;
  }
}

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

// The standard normal distribution function, 0.5 + 0.5 erf(x / sqrt 2), to 1e-7. The tail's
// logarithm is nearly a parabola, so one polynomial covers it and falls to -inf beyond the fit.
FF_INLINE Vec normal_cdf(Vec x) {
  const Vec tail = 0.5f * exp(polynomial(abs(x), 0.f, -7.978874103e-1f, -3.182750077e-1f,
                                         -3.647500332e-2f, 5.040483430e-3f, -2.171560933e-4f,
                                         -7.438684169e-5f, 1.506286735e-5f, -8.916019813e-7f));
  return x < 0.f ? tail : 1.f - tail;
}

// A caller that uses only the value pays only for the value.
struct Activated {
  Vec value, slope;
};

FF_INLINE Activated sigmoid(Vec x) {
  const Vec e = exp(-abs(x)), above_half = 1.f / (1.f + e);
  return {x < 0.f ? e * above_half : above_half, e * above_half * above_half};
}

FF_INLINE Activated tanh(Vec x) {
  const Activated s = sigmoid(x + x);
  const Vec square = x * x;
  // Near zero, 2 sigmoid(2x) - 1 cancels.
  const Vec small = x + x * square *
                            polynomial(square, -3.333328194e-1f, 1.333144208e-1f, -5.373970500e-2f,
                                       2.063905267e-2f, -5.704946622e-3f);
  return {abs(x) < 0.625f ? small : 2.f * s.value - 1.f, 4.f * s.slope};
}

template <Activation A>
FF_INLINE Activated activate(Vec x) {
  if constexpr (A == Activation::kGelu) {
    const Vec cdf = normal_cdf(x);
    return {x * cdf, cdf + x * 0.398942280f * exp(-0.5f * x * x)};
  } else if constexpr (A == Activation::kGeluTanh) {
    // 0.5 (1 + tanh u) is sigmoid(2u), which does not cancel for negative x.
    constexpr float kLinear = 2 * 0.7978845608028654, kCubic = 2 * 0.7978845608028654 * 0.044715;
    const Activated s = sigmoid(x * (kLinear + kCubic * x * x));
    const Vec scaled_slope = s.slope * x;
    return {x * s.value, s.value + kLinear * scaled_slope + 3 * kCubic * scaled_slope * x * x};
  } else if constexpr (A == Activation::kRelu) {
    return {larger(Vec{}, x), x <= 0.f ? Vec{} : splat(1)};
  } else if constexpr (A == Activation::kSilu) {
    const Activated s = sigmoid(x);
    return {x * s.value, s.value + x * s.slope};
  } else if constexpr (A == Activation::kTanh) {
    return tanh(x);
  } else if constexpr (A == Activation::kSigmoid) {
    return sigmoid(x);
  } else {
    return {x, splat(1)};
  }
}

// Calls body.operator()<A>() with `activation` as a constant.
template <class Body>
FF_INLINE void with_activation(Activation activation, Body body) {
  with_constant<static_cast<int>(Activation::kSigmoid) + 1>(
      static_cast<int>(activation) + 1,
      [&]<int N>() { body.template operator()<static_cast<Activation>(N - 1)>(); });
}

}  // namespace ff::cpu::FF_ISA
