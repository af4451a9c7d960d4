// The kernels of the instruction set being compiled.
#pragma once

#include "cpu/kernels.h"

namespace ff::cpu::FF_ISA {

void softmax_forward(const SoftmaxForward& args);
void softmax_backward(const SoftmaxBackward& args);
void attention_forward(const Attention& args);
void attention_backward(const AttentionBackward& args);
void add_norm_forward(const AddNormForward& args);
void add_norm_backward(const AddNormBackward& args);
void cross_entropy(const CrossEntropy& args);
void rotary(const Rotary& args);
void linear(const Linear& args);
void feed_forward(const FeedForward& args);
void int8_quantize(const Int8Quantize& args);
void layers(const Layers& args);
void activation_forward(const ActivationForward& args);
void activation_backward(const ActivationBackward& args);
void sum_columns(const Matrix& x, const Matrix& out);

// Multiplies and adds in registers on every thread, and returns the operations done. Timing it
// gives the machine's limit.
double multiply_add_loop(Index iterations);

}  // namespace ff::cpu::FF_ISA
