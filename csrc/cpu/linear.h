#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

// Two vector multiply-adds a cycle; with few rows, reading the weights takes longer than that.
FF_INLINE double product_cycles(Index rows, Index weights) {
  return static_cast<double>(max(rows, 4)) * weights / (2 * kLanes);
}

// `linear` on a given number of threads.
void multiply(const Linear& args, Index workers);

}  // namespace ff::cpu::FF_ISA
