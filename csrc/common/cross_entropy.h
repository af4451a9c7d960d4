// A row's cross-entropy, from the sums that a kernel has made over its logits.
#pragma once

#include "common/arguments.h"

namespace ff {

// The row's target distribution gives class c the mass `on_target * (c is the target) + on_each *
// w[c]`, for class weights w. The loss is the sum of mass * -log(probability), and its gradient is
// `probability * total - mass`.
struct TargetMass {
  float on_target, on_each, total;

  // Without smoothing `sum_of_weights` does not matter.
  FF_INLINE TargetMass(const CrossEntropy& args, float target_weight, float sum_of_weights)
      : on_target((1 - args.smoothing) * target_weight),
        on_each(args.smoothing / args.logits.cols),
        total(on_target + on_each * sum_of_weights) {}

  // A gap is how far a logit lies below the largest. `log_sum` is log(sum(exp(-gap))).
  FF_INLINE float loss(float target_gap, float weighted_gaps, float log_sum) const {
    return on_target * target_gap + on_each * weighted_gaps + total * log_sum;
  }
};

inline constexpr float kNotANumber = __builtin_nanf("");

}  // namespace ff
