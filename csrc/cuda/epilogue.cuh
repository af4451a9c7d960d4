// What follows a product, and its derivative, on a thread's values. Our own product applies these
// before its result leaves the chip, and the elementwise kernels apply them to cuBLAS's.
#pragma once

#include "common/activation.h"
#include "cuda/place.cuh"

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

// Its operands travel from when it is made, so a caller makes it before the values are ready.
template <class Place>
class Finisher {
 public:
  FF_DEVICE Finisher(const Epilogue& epilogue, const Place& place, bool is_wanted = true)
      : epilogue_(epilogue), place_(place) {
    if (!is_wanted) return;
    if (!Place::kHasBias && epilogue.bias) bias_ = place.fetch(epilogue.bias);
    if (epilogue.gate) gate_ = place.fetch(epilogue.gate);
    if (epilogue.residual) residual_ = place.fetch(epilogue.residual);
  }

  FF_DEVICE void finish(Pack<Place::kSize> x) const {
    const Epilogue& e = epilogue_;
    if (!Place::kHasBias && e.bias) x = x + place_.decode(bias_, e.bias);
    if (e.pre_activation) place_.store(e.pre_activation, x);
    activate(e.activation, x, [&](int i, float value, float) { x[i] = value; });
    if (e.gate) x = x * place_.decode(gate_, e.gate);
    if (e.dropout) place_.each_kept(e.dropout, [&](int i, float kept) { x[i] *= kept; });
    if (e.residual) x = x + place_.decode(residual_, e.residual);
    place_.store(e.out, x);
  }

 private:
  const Epilogue& epilogue_;
  Place place_;
  typename Place::Bits bias_, gate_, residual_;
};

// Stores the gradients that follow from read(), and returns that of the pre-activation. The caller
// fetches that, so that it can do so early.
template <class Place, class Read>
FF_DEVICE Pack<Place::kSize> differentiate(const ActivationBackward& args, const Place& place,
                                           const typename Place::Bits& pre, Read read) {
  typename Place::Bits gate_bits;
  if (args.gate) gate_bits = place.fetch(args.gate);
  Pack<Place::kSize> values, slopes;
  activate(args.activation, place.decode(pre, args.pre_activation),
           [&](int i, float value, float slope) { values[i] = value, slopes[i] = slope; });
  if (args.dropout)
    place.each_kept(args.dropout, [&](int i, float kept) { values[i] *= kept, slopes[i] *= kept; });
  const Pack<Place::kSize> grad = read();
  slopes = slopes * grad;
  if (args.gate) {
    if (args.grad_gate) place.store(args.grad_gate, grad * values);
    const Pack<Place::kSize> gate = place.decode(gate_bits, args.gate);
    values = values * gate;
    slopes = slopes * gate;
  }
  if (args.grad_pre) place.store(args.grad_pre, slopes);
  if (args.out) place.store(args.out, values);
  return slopes;
}

}  // namespace ff::cuda
