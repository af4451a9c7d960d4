// The activations and their slopes, for a CPU's register and for a GPU thread's float alike.
// The coefficients are minimax fits, and every function keeps NaN.
#pragma once

#include "common/arguments.h"

namespace ff {

// c0 + c1 x + c2 x^2 + ...
template <class Value, class... Higher>
FF_INLINE Value polynomial(Value x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant - Value{};
  } else {
    return polynomial(x, higher...) * x + constant;
  }
}

// `Math` gives the type Value, and exp, abs and reciprocal on it.
template <class Math>
class Activations {
  using Value = typename Math::Value;

 public:
  // A caller that uses only the value pays only for the value.
  struct Result {
    Value value, slope;
  };

  template <Activation A>
  static FF_INLINE Result apply(Value x) {
    const Value zero{}, one = 1.f - zero;
    if constexpr (A == Activation::kGelu) {
      const Value cdf = normal_cdf(x);
      return {x * cdf, cdf + x * 0.398942280f * Math::exp(-0.5f * x * x)};
    } else if constexpr (A == Activation::kGeluTanh) {
      // 0.5 (1 + tanh u) is sigmoid(2u), which does not cancel for negative x.
      constexpr float kLinear = 2 * 0.7978845608028654, kCubic = 2 * 0.7978845608028654 * 0.044715;
      const Result s = sigmoid(x * (kLinear + kCubic * x * x));
      const Value scaled_slope = s.slope * x;
      return {x * s.value, s.value + kLinear * scaled_slope + 3 * kCubic * scaled_slope * x * x};
    } else if constexpr (A == Activation::kRelu) {
      return {zero > x ? zero : x, x <= 0.f ? zero : one};
    } else if constexpr (A == Activation::kSilu) {
      const Result s = sigmoid(x);
      return {x * s.value, s.value + x * s.slope};
    } else if constexpr (A == Activation::kQuickGelu) {
      const Result s = sigmoid(1.702f * x);
      return {x * s.value, s.value + 1.702f * (x * s.slope)};
    } else if constexpr (A == Activation::kTanh) {
      return tanh(x);
    } else if constexpr (A == Activation::kSigmoid) {
      return sigmoid(x);
    } else {
      return {x, one};
    }
  }

 private:
  // The standard normal distribution function, 0.5 + 0.5 erf(x / sqrt 2), to 1e-7. The tail's
  // logarithm is nearly a parabola, so one polynomial covers it and falls to -inf beyond the fit.
  static FF_INLINE Value normal_cdf(Value x) {
    const Value tail =
        0.5f * Math::exp(polynomial(Math::abs(x), 0.f, -7.978874103e-1f, -3.182750077e-1f,
                                    -3.647500332e-2f, 5.040483430e-3f, -2.171560933e-4f,
                                    -7.438684169e-5f, 1.506286735e-5f, -8.916019813e-7f));
    return x < 0.f ? tail : 1.f - tail;
  }

  static FF_INLINE Result sigmoid(Value x) {
    const Value e = Math::exp(-Math::abs(x)), above_half = Math::reciprocal(1.f + e);
    return {x < 0.f ? e * above_half : above_half, e * above_half * above_half};
  }

  static FF_INLINE Result tanh(Value x) {
    const Result s = sigmoid(x + x);
    const Value square = x * x;
    // Near zero, 2 sigmoid(2x) - 1 cancels.
    const Value small = x + x * square *
                                polynomial(square, -3.333328194e-1f, 1.333144208e-1f,
                                           -5.373970500e-2f, 2.063905267e-2f, -5.704946622e-3f);
    return {Math::abs(x) < 0.625f ? small : 2.f * s.value - 1.f, 4.f * s.slope};
  }
};

}  // namespace ff
