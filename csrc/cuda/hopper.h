// Hopper's products. They are built for sm_90a where CUTLASS's headers are found, as FF_HOPPER
// says.
#pragma once

#include <atomic>

#include "cuda/kernels.h"

namespace ff::cuda::hopper {

// Whether the launchers hand these the products that they can take.
inline std::atomic<bool> is_enabled = false;

// Operands are aligned half-precision rows, the activation is GELU or ReLU, and there is no gate,
// dropout or residual. Backward reads a weight that lies the other way, and leaves out grad_bias.
void run(const Matrix& x, const Projection& projection, Context& context);
void run(const HiddenBackward& args, Context& context);

}  // namespace ff::cuda::hopper
