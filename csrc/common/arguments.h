// The arguments of the kernels that the CPU and CUDA both have.
#pragma once

#include "common/matrix.h"

namespace ff {

// In the order of fusedformer.reference.activation.ACTIVATIONS.
enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh, kSigmoid, kQuickGelu };
inline constexpr int kActivations = static_cast<int>(Activation::kQuickGelu) + 1;

struct Dropout {
  // In the device's memory, so a graph's replay sees a new one.
  const std::uint64_t* seed = nullptr;
  std::uint32_t threshold = 0;  // a random word below this drops its element
  float scale = 1;              // for the others

  FF_INLINE explicit operator bool() const { return seed != nullptr; }
};

// Cumulative sequence lengths, or any other vector of integers.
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

// Each row's loss, and `factors` times its gradient, which is optional and may be `logits`. A row
// whose target is ignored gets zeros and is not read. One whose target is no class gets NaN.
struct CrossEntropy {
  Matrix logits;
  Offsets targets;
  Matrix class_weights, factors;  // optional
  Matrix losses, grad;
  Index ignore_index;
  float smoothing;
};

// A query sees the keys for which lowest <= key - query <= highest.
template <class Int>
struct Band {
  Int lowest, highest;
};

// The causal mask lines up the first query with the first key, as SDPA does. The window lines up
// the last ones, as FlashAttention does, and reaches `left` and `right` keys from there. With 2
// queries, 5 keys and a window of (1, 0), query 0 sees keys 2 and 3.
struct Window {
  bool is_causal = false;
  int left = -1, right = -1;  // negative for no limit

  template <class Int>
  FF_INLINE Band<Int> band(Int queries, Int keys) const {
    const Int highest = right < 0 || right >= queries ? keys : keys - queries + right;
    return {left < 0 || left >= keys ? -queries : keys - queries - left,
            is_causal && highest > 0 ? 0 : highest};
  }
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
  Window window;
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
  float weight_offset = 0;  // Gemma stores its weights less 1
};

// Rotary positions. A row of x is a token's heads, each of cos.cols elements, and its angles are
// row `token % cos.rows`. A head's halves (a, b) become (a cos - b sin, b cos + a sin), after an
// RMSNorm if there is a weight. `out` may be x.
struct Rotary {
  Matrix x, cos, sin, weight, out;
  float eps, weight_offset;
  bool is_transposed;  // which carries a gradient back through the rotation
};

// `grad_sum` is what reaches the returned sum directly. Every result is optional.
struct AddNormBackward {
  Matrix grad_out, grad_sum = {}, sum, weight = {};
  Matrix grad_x, grad_residual = {}, grad_weight = {}, grad_bias = {};
  float eps = 0;
  bool centered = false;
  Dropout dropout = {};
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
  Index first_output = 0;  // where `weight` is some of the rows of an int8 one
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
  Index first_output = 0;
};

struct Norm {
  enum Kind { kNone, kLayer, kRms, kOffsetRms };

  Kind kind;
  Matrix weight, bias;
  float eps;

  FF_INLINE explicit operator bool() const { return kind != kNone; }
  FF_INLINE float weight_offset() const { return kind == kOffsetRms; }
};

// x + branch_scale * branch_norm(body(x)), with `norm` before the body or after the addition.
struct Sublayer {
  // A head can only come last. Its result is inputs[0](norm(x)), of any width.
  enum Body { kSelfAttention, kCrossAttention, kFeedForward, kHead };

  FF_INLINE bool attends() const { return body < kFeedForward; }

  Body body;
  Norm norm, branch_norm, query_norm, key_norm;
  bool norm_first;
  Matrix branch_scale;
  Dense inputs[3];  // queries, keys and values; or the expansion, and any gate
  Dense output;
  Activation activation;
  Index head_size;
  float scale;
  Window window;
  Matrix cos, sin;  // a row for each token
  MatrixGrid mask;
  Matrix relative_bias;  // (heads, 2 * length - 1)
  // With a cache, all the keys and values that are seen. This call's become their last rows.
  MatrixGrid cached_keys, cached_values;
};

// The rows of x are `sequences` of `length` tokens each, or of at most that many, cut by `offsets`.
struct Layers {
  Matrix x, memory, out;
  const Sublayer* sublayers;
  Index count, widest_attention, widest_feed_forward;
  Offsets offsets;
  Index sequences, length;
  // So many neighbouring sequences, as a text's beams, read one sample of the memory. They are then
  // one sample of queries. There is no `memory` once its keys are cached.
  Index sharers;
  // From this self-attention on, one token of each sequence is computed. Negative for none.
  Index pooled;
  bool pools_last;         // or else the first
  Offsets pooled_offsets;  // 0, 1, 2, ...
  Matrix pooled_cos, pooled_sin;
};

// Copies keys and values, whose rows are tokens, to the last rows of each head of a cache.
struct CachedRows {
  Matrix from[2];
  MatrixGrid to[2];

  FF_INLINE Index tokens_each() const { return from[0].rows / to[0].samples; }
  FF_INLINE Matrix source(Index side, Index sample, Index head) const {
    const Index size = to[0].first.cols;
    return from[side].block(sample * tokens_each(), head * size, tokens_each(), size);
  }
  FF_INLINE Matrix target(Index side, Index sample, Index head) const {
    return to[side].at(sample, head).row_range(to[0].first.rows - tokens_each(), tokens_each());
  }
};

// Copies the first or the last row of each of out.rows sequences.
struct PooledRows {
  Matrix x, out;
  Offsets offsets;  // counted from their first entry
  Index length;
  bool is_last;

  // Clamped, so that an empty sequence or a bad offset stays in bounds.
  FF_INLINE Index row_of(Index sequence) const {
    const Index edge = sequence + is_last;
    const Index row = (offsets ? offsets[edge] - offsets[0] : edge * length) - is_last;
    return max(0, min(row, x.rows - 1));
  }
};

}  // namespace ff
