// What the kernels need to know about the processor, beyond its instruction set.
#pragma once

#include "common/matrix.h"

namespace ff::cpu {

// The size of one core's second-level cache.
Index l2_cache_bytes();

bool has_avx512_bf16();
bool has_amx();

// Whether int8 products use the processor's dot-product instruction, on vectors of so many lanes.
bool uses_int8_dot(int lanes);
// For comparing them with the form that other processors get. Returns the earlier setting.
bool allow_int8_dot(bool is_allowed);

}  // namespace ff::cpu
