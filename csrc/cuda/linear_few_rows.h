#pragma once

#include "cuda/kernels.h"

namespace ff::cuda {

// Whether `run_few_rows` can take a half-precision product, and is the quickest at it.
bool has_few_rows(const Linear& args);
void run_few_rows(const Linear& args, Context& context);

}  // namespace ff::cuda
