// The two passes over a row of scores, shared by softmax and attention.
#pragma once

#include "common/softmax.h"
#include "cpu/functions.h"

namespace ff::cpu::FF_ISA {

// to = scores * scale + bias in the first `visible` columns, and -inf from there to `cols`.
// `bias` may be null. Returns the largest value.
FF_INLINE float scale_and_mask(const float* scores, const float* bias, float scale, Index visible,
                               Index cols, float* to) {
  const auto biased = [&](Index c) FF_LAMBDA {
    return bias ? load(scores + c) * scale + load(bias + c) : load(scores + c) * scale;
  };
  Vec largest = splat(-kInfinity);
  Index c = 0;
  for (; c + kLanes <= visible; c += kLanes) {
    const Vec value = biased(c);
    store(to + c, value);
    largest = larger(value, largest);
  }
  if (c < visible) {
    const Vec value = first_lanes(biased(c), visible - c, -kInfinity);
    store(to + c, value);
    largest = larger(value, largest);
    c += kLanes;
  }
  for (; c < cols; c += kLanes) store(to + c, splat(-kInfinity));
  return max_lane(largest);
}

// Replaces the row by exp(row - largest), and returns its sum.
FF_INLINE float exponentiate(float* row, Index cols, float largest) {
  const float shift = shift_for(largest);
  return sum_row(cols, [&](Index c) FF_LAMBDA {
    const Vec value = exp(load(row + c) - shift);
    store(row + c, value);
    return value;
  });
}

}  // namespace ff::cpu::FF_ISA
