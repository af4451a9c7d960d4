#include "cpu/entry_points.h"

#include "cpu/simd.h"

namespace ff::cpu::FF_ISA {

extern const Kernels kKernels{
    kLanes,
    softmax_forward,
    softmax_backward,
    attention_forward,
    attention_backward,
    add_norm_forward,
    add_norm_backward,
    cross_entropy,
    rotary,
    linear,
    feed_forward,
    int8_quantize,
    layers,
    activation_forward,
    activation_backward,
    sum_columns,
    multiply_add_loop,
};

}  // namespace ff::cpu::FF_ISA
