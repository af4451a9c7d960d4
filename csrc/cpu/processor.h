// What the kernels need to know about the processor, beyond its instruction set.
#pragma once

#include "common/matrix.h"

namespace ff::cpu {

// The size of one core's second-level cache.
Index l2_cache_bytes();

bool has_avx512_bf16();
bool has_amx();

}  // namespace ff::cpu
