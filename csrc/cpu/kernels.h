// The CPU's own kernels' arguments, and the table of entry points that each instruction set fills.
#pragma once

#include "common/arguments.h"

namespace ff::cpu {

struct FeedForward {
  Matrix x, w1, b1, w2, b2, up, out;
  Matrix pre_activation, gate;  // optional, for backward
  Matrix residual = {};
  Activation activation;
  Dropout dropout;
};

struct Dense {
  Matrix weight, bias;
};

struct Norm {
  Matrix weight, bias;
  float eps;
};

// The rows of x are `sequences` of `length` tokens each, or of at most that many, cut by `offsets`.
struct EncoderLayer {
  Matrix x, out;
  Dense query, key, value, output, expand, contract;
  Norm norm1, norm2;
  MatrixGrid mask;
  Matrix relative_bias;  // (heads, 2 * length - 1)
  const Index* offsets;
  Index sequences, length, head_size;
  float scale;
  bool is_causal, norm_first;
  Activation activation;
};

struct Kernels {
  void (*softmax_forward)(const SoftmaxForward&);
  void (*softmax_backward)(const SoftmaxBackward&);
  void (*attention_forward)(const Attention&);
  void (*attention_backward)(const AttentionBackward&);
  void (*add_norm_forward)(const AddNormForward&);
  void (*add_norm_backward)(const AddNormBackward&);
  void (*linear)(const Linear&);
  void (*feed_forward)(const FeedForward&);
  void (*encoder_layer)(const EncoderLayer&);
  void (*activation_forward)(const ActivationForward&);
  void (*activation_backward)(const ActivationBackward&);
  double (*multiply_add_loop)(Index iterations);
};

}  // namespace ff::cpu
