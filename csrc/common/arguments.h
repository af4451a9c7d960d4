// The arguments of the kernels that the CPU and CUDA both have.
#pragma once

#include "common/matrix.h"

namespace ff {

// In the order of fusedformer.reference.activation.ACTIVATIONS.
enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh, kSigmoid };

struct Dropout {
  const std::uint64_t* seed =
      nullptr;        // in the device's memory, so a graph's replay sees a new one
  int threshold = 0;  // a random 24-bit number below this drops its element
  float scale = 1;    // for the others

  FF_INLINE explicit operator bool() const { return seed != nullptr; }
};

// Cumulative sequence lengths.
struct Offsets {
  const void* data = nullptr;
  Index stride = 1;
  bool is_int64 = true;

  Offsets() = default;
  FF_INLINE Offsets(const Index* values) : data(values) {}
  FF_INLINE explicit operator bool() const { return data != nullptr; }
  FF_INLINE Offsets from(Index i) const {
    Offsets rest = *this;
    if (data) rest.data = static_cast<const char*>(data) + i * stride * (is_int64 ? 8 : 4);
    return rest;
  }
  FF_INLINE Index operator[](Index i) const {
    return is_int64 ? static_cast<const std::int64_t*>(data)[i * stride]
                    : static_cast<const std::int32_t*>(data)[i * stride];
  }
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

// Packed input is one sample, cut into `sequences` by two arrays of offsets, which a CPU counts
// from their first entry. `out` may be `query`.
struct Attention {
  MatrixGrid query, key, value, mask, out;
  MatrixGrid stats;      // each query's largest score and sum of exponentials; optional in forward
  Matrix relative_bias;  // (heads, max_queries + max_keys - 1)
  Offsets query_offsets, key_offsets;
  Index sequences, max_queries, max_keys;
  float scale;
  bool is_causal;
  Dropout dropout;
};

// Every gradient is optional. On a CPU, keys and values get one gradient for each query head.
struct AttentionBackward {
  Attention forward;
  MatrixGrid grad_out, grad_query, grad_key, grad_value;
  // For the mask, or else the relative bias. On a GPU it is contiguous, and has that one's shape.
  // On a CPU it is zeroed float32 sums: head (b, h) adds to the matrix at (b % samples, h % heads),
  // and one thread owns each matrix, so there are no atomics and the bits repeat.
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

struct ActivationForward {
  Matrix x;
  Epilogue epilogue;
};

struct Projection {
  Matrix weight;  // (outputs, inputs), with any strides
  Epilogue epilogue;
};

// Several products of one input, which is then read once.
struct Linear {
  static constexpr int kMostProjections = 3;

  Matrix x;
  const Projection* projections;
  int count;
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
  bool centered;
};

// x + body(x), with its norm before the body or after the addition.
struct Sublayer {
  enum Body { kSelfAttention, kCrossAttention, kFeedForward };

  Body body;
  Norm norm;
  bool norm_first;
  Dense inputs[3];  // queries, keys and values; or the expansion, and any gate
  Dense output;
  Activation activation;
  Index head_size;
  float scale;
  bool is_causal;
  MatrixGrid mask;
  Matrix relative_bias;  // (heads, 2 * length - 1)
};

// The rows of x are `sequences` of `length` tokens each, or of at most that many, cut by `offsets`.
struct Layers {
  Matrix x, memory, out;
  const Sublayer* sublayers;
  Index count, widest_attention, widest_feed_forward;
  Offsets offsets;
  Index sequences, length;
  // From this self-attention on, only each sequence's first token is computed. Negative for none.
  Index pooled;
  Offsets first_offsets;  // 0, 1, 2, ...
};

// Copies the first row of each of out.rows sequences.
struct FirstRows {
  Matrix x, out;
  Offsets offsets;
  Index length;
};

}  // namespace ff
