#pragma once

#include "cuda/kernels.h"

namespace ff::cuda {

// Whether `run_few_rows` can take a half-precision product, and is the quickest at it.
bool has_few_rows(const Linear& args);
// Even Hopper's. A second band of rows reads the weights again, which pays only if they are few.
bool beats_any_tile(const Linear& args, const Card& card);
void run_few_rows(const Linear& args, Context& context);

}  // namespace ff::cuda
