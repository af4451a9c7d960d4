// Hopper's products and attention. They are built for sm_90a if sm_90 is wanted, as FF_HOPPER says.
#pragma once

#include <atomic>

#include "cuda/kernels.h"

namespace ff::cuda::hopper {

// Whether the launchers hand these the calls that they can take, and let launches overlap.
inline std::atomic<bool> is_enabled = false;

inline bool runs_on(const Card& card) { return is_enabled && card.generation == 9; }

// A tile of the result.
struct Plan {
  int rows, cols;
};
// For tests and tuning: what this thread's products use instead of their own choice, unless it is
// zeros.
inline thread_local Plan forced_plan = {};

// All operands have one half-precision dtype, and aligned rows. The weights may instead all have
// aligned columns, and in backward they must.
void run(const Linear& args, Context& context);
void run(const HiddenBackward& args, Context& context);
void run(const SumOfProducts& args, Context& context);
void run(const WeightGradients& args, Context& context);

bool takes(const Attention& args);
bool takes(const AttentionBackward& args);
void run(const Attention& args, Context& context);

}  // namespace ff::cuda::hopper
