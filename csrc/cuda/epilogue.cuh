// What follows a product, and its derivative, on one pack. Our own product applies these before its
// result leaves the chip, and the elementwise kernels apply them to cuBLAS's.
#pragma once

#include "common/activation.h"
#include "cuda/pack.cuh"

namespace ff::cuda {

struct ThreadMath {
  using Value = float;
  static FF_INLINE float exp(float x) { return fast_exp2(x * kLog2e); }
  static FF_INLINE float abs(float x) { return fabsf(x); }
  static FF_INLINE float reciprocal(float x) { return fast_reciprocal(x); }
};

// Calls body(index, value, slope) for each element.
template <int W, class Body>
FF_DEVICE void activate(Activation activation, const Pack<W> x, Body body) {
  const auto all = [&]<Activation A>() {
    unrolled<W>([&](int i) {
      const auto result = Activations<ThreadMath>::apply<A>(x[i]);
      body(i, result.value, result.slope);
    });
  };
  using enum Activation;
  switch (activation) {
    case kNone:
      return all.template operator()<kNone>();
    case kGelu:
      return all.template operator()<kGelu>();
    case kGeluTanh:
      return all.template operator()<kGeluTanh>();
    case kRelu:
      return all.template operator()<kRelu>();
    case kSilu:
      return all.template operator()<kSilu>();
    case kTanh:
      return all.template operator()<kTanh>();
    case kQuickGelu:
      return all.template operator()<kQuickGelu>();
    default:
      return all.template operator()<kSigmoid>();
  }
}

inline bool is_packable(const Epilogue& e) {
  return are_packable(e.out, e.bias, e.pre_activation, e.gate, e.residual);
}

inline bool is_packable(const ActivationBackward& e) {
  return are_packable(e.grad_out, e.pre_activation, e.gate, e.grad_pre, e.grad_gate, e.out);
}

template <int W>
FF_DEVICE void apply(const Epilogue& epilogue, Pack<W> x, Index row, Index col) {
  if (epilogue.bias) {
    const Pack<W> bias = load<W>(epilogue.bias, 0, col);
    unrolled<W>([&](int i) { x[i] += bias[i]; });
  }
  if (epilogue.pre_activation) store(epilogue.pre_activation, row, col, x);
  activate(epilogue.activation, x, [&](int i, float value, float) { x[i] = value; });
  if (epilogue.gate) {
    const Pack<W> gate = load<W>(epilogue.gate, row, col);
    unrolled<W>([&](int i) { x[i] *= gate[i]; });
  }
  drop(x, epilogue.dropout, generator_for(epilogue.dropout, row), col);
  if (epilogue.residual) {
    const Pack<W> residual = load<W>(epilogue.residual, row, col);
    unrolled<W>([&](int i) { x[i] += residual[i]; });
  }
  store(epilogue.out, row, col, x);
}

// Stores the gradients that follow from `grad`, and adds that of the bias to `grad_bias`.
template <int W>
FF_DEVICE void differentiate(const ActivationBackward& args, const Pack<W>& grad,
                             const Pack<W>& pre, Index row, Index col, Pack<W>& grad_bias) {
  Pack<W> values, slopes, factors, result;
  activate(args.activation, pre, [&](int i, float value, float slope) {
    values[i] = value, slopes[i] = slope, factors[i] = 1;
  });
  drop(factors, args.dropout, generator_for(args.dropout, row), col);
  if (args.grad_gate) {
    unrolled<W>([&](int i) { result[i] = grad[i] * factors[i] * values[i]; });
    store(args.grad_gate, row, col, result);
  }
  if (args.gate) {
    const Pack<W> gate = load<W>(args.gate, row, col);
    unrolled<W>([&](int i) { factors[i] *= gate[i]; });
  }
  unrolled<W>([&](int i) { grad_bias[i] += result[i] = grad[i] * factors[i] * slopes[i]; });
  if (args.grad_pre) store(args.grad_pre, row, col, result);
  if (args.out) {
    unrolled<W>([&](int i) { result[i] = values[i] * factors[i]; });
    store(args.out, row, col, result);
  }
}

}  // namespace ff::cuda
