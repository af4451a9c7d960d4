// The CPU kernels' arguments, and the table of entry points that each instruction set fills.
#pragma once

#include "cpu/matrix.h"

namespace ff::cpu {

// In the order of fusedformer.reference.activation.ACTIVATIONS.
enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh, kSigmoid };

struct Dropout {
  std::uint64_t seed = 0;
  double probability = 0;

  FF_INLINE explicit operator bool() const { return probability > 0; }
};

struct SoftmaxForward {
  MatrixGrid scores, mask, out;
  MatrixGrid probabilities;  // optional: the result before dropout
  float scale;
  bool is_causal;
  Dropout dropout;
};

struct SoftmaxBackward {
  MatrixGrid grad_out, probabilities;
  MatrixGrid grad_scores, grad_mask;  // each optional, and of the scores' shape
  float scale;
  Dropout dropout;
};

// Packed input is one sample, cut into `sequences` by two arrays of offsets, each counted from its
// first entry. `out` may be `query`.
struct Attention {
  MatrixGrid query, key, value, mask, out;
  MatrixGrid stats;      // each query's largest score and sum of exponentials; optional in forward
  Matrix relative_bias;  // (heads, max_queries + max_keys - 1)
  const Index *query_offsets, *key_offsets;
  Index sequences, max_queries, max_keys;
  float scale;
  bool is_causal;
  Dropout dropout;
};

// Every gradient is optional. Keys and values get one gradient for each query head.
struct AttentionBackward {
  Attention forward;
  MatrixGrid grad_out, grad_query, grad_key, grad_value;
  // Zeroed float32 sums for the mask, or else the relative bias. Head (b, h) adds to the matrix at
  // (b % samples, h % heads), and one thread owns each matrix: no atomics, and the same bits.
  MatrixGrid grad_bias;
};

struct AddNormForward {
  Matrix x, residual, weight, bias, out, sum;
  float eps;
  bool centered;  // LayerNorm, or else RMSNorm
  Dropout dropout;
};

// `grad_sum` is what reaches the returned sum directly. Every result is optional.
struct AddNormBackward {
  Matrix grad_out, grad_sum, sum, weight;
  Matrix grad_x, grad_residual, grad_weight, grad_bias;
  float eps;
  bool centered;
  Dropout dropout;
};

// out = dropout(activation(product + bias) * gate) + residual, where every step is optional.
struct Epilogue {
  Matrix out;
  Matrix bias = {};  // with a row stride of 0
  Matrix pre_activation = {};
  Activation activation = Activation::kNone;
  Matrix gate = {};
  Dropout dropout = {};
  Matrix residual = {};  // `out` itself, to accumulate
  Index first_row = 0;   // of `out` in the whole tensor, for dropout
};

struct Projection {
  Matrix weight;  // (outputs, inputs), with any strides
  Epilogue epilogue;
};

// Several products of one input, which is then packed once.
struct Linear {
  static constexpr int kMostProjections = 3;

  Matrix x;
  const Projection* projections;
  int count;
};

struct FeedForward {
  Matrix x, w1, b1, w2, b2, up, out;
  Matrix pre_activation, gate;  // optional, for backward
  Matrix residual = {};
  Activation activation;
  Dropout dropout;
};

// The derivative of an Epilogue. `grad_pre` may be `grad_out`; the other results are optional.
struct ActivationBackward {
  Matrix grad_out, pre_activation, gate;
  Matrix grad_pre, grad_gate, grad_bias, out;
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
  void (*activation_forward)(const Matrix&, const Epilogue&);
  void (*activation_backward)(const ActivationBackward&);
  double (*multiply_add_loop)(Index iterations);
};

}  // namespace ff::cpu
