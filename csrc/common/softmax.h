// What makes a row whose every key is masked give zeros.
#pragma once

#include "common/matrix.h"

namespace ff {

// What to subtract before exp. Such a row must give exp(-inf - 0), not exp(-inf + inf).
template <class T>
FF_INLINE T shift_for(T largest) {
  return largest == -kInfinity ? T{} : largest;
}

// What to multiply by afterwards. Such a row sums to zero.
FF_INLINE float normalizer(float sum) { return sum == 0 ? 0.f : 1 / sum; }

}  // namespace ff
