// The CPU's own kernels' arguments, and the table of entry points that each instruction set fills.
#pragma once

#include "common/arguments.h"

namespace ff::cpu {

struct FeedForward {
  Matrix x, w1, b1, w2, b2, up, out;
  Matrix pre_activation, gate;  // optional, for backward
  Activation activation;
  Dropout dropout;
};

// Rows of x as an int8 product sees them. Each row of `values` is as long as the padded depth.
struct Int8Quantize {
  Matrix x;
  const float *shifts, *factors;
  char* values;
  float* scales;
};

struct Kernels {
  int lanes;
  void (*softmax_forward)(const SoftmaxForward&);
  void (*softmax_backward)(const SoftmaxBackward&);
  void (*attention_forward)(const Attention&);
  void (*attention_backward)(const AttentionBackward&);
  void (*add_norm_forward)(const AddNormForward&);
  void (*add_norm_backward)(const AddNormBackward&);
  void (*cross_entropy)(const CrossEntropy&);
  void (*rotary)(const Rotary&);
  void (*linear)(const Linear&);
  void (*feed_forward)(const FeedForward&);
  void (*int8_quantize)(const Int8Quantize&);
  void (*layers)(const Layers&);
  void (*activation_forward)(const ActivationForward&);
  void (*activation_backward)(const ActivationBackward&);
  void (*sum_columns)(const Matrix& x, const Matrix& out);
  double (*multiply_add_loop)(Index iterations);
};

}  // namespace ff::cpu
