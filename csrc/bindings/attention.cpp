#include "bindings/backend.h"

namespace ff::bindings {
namespace {

// What forward and backward both take. `bias` is the mask, or for packed input the relative bias.
class Inputs {
 public:
  Inputs(Backend& backend, const Tensor& query, const Tensor& key, const Tensor& value,
         const OptionalTensor& bias, const OptionalTensor& cu_seq_q, const OptionalTensor& cu_seq_k,
         Index max_q, Index max_k)
      : packed(cu_seq_q.has_value()) {
    args.query = FF_INPUT(query).grid(packed);
    const MatrixGrid keys = FF_INPUT(key).grid(packed), values = FF_INPUT(value).grid(packed);
    const Index samples = args.query.samples, heads = args.query.heads;
    const Index query_rows = args.query.first.rows, key_rows = keys.first.rows;
    for (const Index shared : {keys.heads, values.heads}) {
      require(heads == 0 || (shared > 0 && heads % shared == 0), "query",
              "has heads that do not form groups");
    }
    args.key = FF_INPUT(key).grid(samples, keys.heads, key_rows, args.query.first.cols, packed);
    args.value = FF_INPUT(value).grid(samples, values.heads, key_rows, values.first.cols, packed);
    if (!packed) {
      args.mask = FF_MASK(bias).grid(samples, heads, query_rows, key_rows);
      args.sequences = samples;
      args.max_queries = query_rows;
      args.max_keys = key_rows;
      return;
    }
    require(cu_seq_k && cu_seq_k->numel() == cu_seq_q->numel(), "cu_seq_k",
            "must be as long as cu_seq_q");
    require(max_q >= 0 && max_k >= 0, "max_q and max_k", "must not be negative");
    args.query_offsets = backend.offsets("cu_seq_q", *cu_seq_q, query_rows, max_q);
    args.key_offsets = backend.offsets("cu_seq_k", *cu_seq_k, key_rows, max_k);
    // Any upper bound is allowed, and two must add up without overflow.
    for (Index* bound : {&max_q, &max_k}) *bound = min(*bound, Index{1} << 60);
    args.relative_bias = FF_INPUT(bias).matrix(heads, max(0, max_q + max_k - 1));
    args.sequences = cu_seq_q->numel() - 1;
    args.max_queries = max_q;
    args.max_keys = min(max_k, key_rows);
  }

  MatrixGrid per_query(const Argument& tensor, Index cols) const {
    return tensor.grid(args.query.samples, args.query.heads, args.query.first.rows, cols, packed);
  }
  MatrixGrid per_key(const Argument& tensor, Index cols) const {
    const Index heads = kOnGpu ? args.key.heads : args.query.heads;
    return tensor.grid(args.query.samples, heads, args.key.first.rows, cols, packed);
  }

  void complete(const Argument& out, const Argument& stats, double scale, Window window,
                Dropout dropout) {
    args.out = per_query(out, args.value.first.cols);
    args.stats = per_query(stats, 2);
    require(!args.stats || args.stats.first.dtype == Dtype::kFloat32, "stats", "must be float32");
    args.scale = static_cast<float>(scale);
    args.window = window;
    args.dropout = dropout;
  }

  MatrixGrid bias_gradient(const Argument& tensor) const {
    const MatrixGrid grid = tensor.grid();
    if (!grid) return grid;
    const Matrix &sums = grid.first, &like = packed ? args.relative_bias : args.mask.first;
    const bool fits = packed ? sums.rows == 1 && sums.cols == like.cols
                             : (sums.rows == 1 || sums.rows == like.rows) &&
                                   (sums.cols == 1 || sums.cols == like.cols);
    require(like && fits && sums.col_stride <= 1, "grad_bias",
            "must be contiguous matrices of the bias's shape");
    require(kOnGpu || sums.dtype == Dtype::kFloat32, "grad_bias", "must be float32");
    return grid;
  }

  const bool packed;
  Attention args{};
};

void attention_forward(Tensor query, Tensor key, Tensor value, OptionalTensor bias,
                       OptionalTensor cu_seq_q, OptionalTensor cu_seq_k, OptionalTensor seed,
                       Tensor out, OptionalTensor stats, int64_t max_q, int64_t max_k, double scale,
                       bool is_causal, double dropout_p, int64_t left, int64_t right) {
  Backend backend(query);
  Inputs inputs(backend, query, key, value, bias, cu_seq_q, cu_seq_k, max_q, max_k);
  inputs.complete(FF_OUTPUT(out), FF_OUTPUT(stats), scale, window_from(is_causal, left, right),
                  dropout_from(seed, dropout_p));
  backend.run(inputs.args);
}

void attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value,
                        OptionalTensor bias, OptionalTensor cu_seq_q, OptionalTensor cu_seq_k,
                        OptionalTensor seed, Tensor out, Tensor stats, OptionalTensor grad_query,
                        OptionalTensor grad_key, OptionalTensor grad_value,
                        OptionalTensor grad_bias, int64_t max_q, int64_t max_k, double scale,
                        bool is_causal, double dropout_p, int64_t left, int64_t right) {
  Backend backend(query);
  Inputs inputs(backend, query, key, value, bias, cu_seq_q, cu_seq_k, max_q, max_k);
  inputs.complete(FF_INPUT(out), FF_INPUT(stats), scale, window_from(is_causal, left, right),
                  dropout_from(seed, dropout_p));
  const Index key_width = inputs.args.key.first.cols, value_width = inputs.args.value.first.cols;
  backend.run(AttentionBackward{
      .forward = inputs.args,
      .grad_out = inputs.per_query(FF_INPUT(grad_out), value_width),
      .grad_query = inputs.per_query(FF_OUTPUT(grad_query), key_width),
      .grad_key = inputs.per_key(FF_OUTPUT(grad_key), key_width),
      .grad_value = inputs.per_key(FF_OUTPUT(grad_value), value_width),
      .grad_bias = inputs.bias_gradient(FF_OUTPUT(grad_bias)),
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(attention_forward) "(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? cu_seq_q, Tensor? cu_seq_k, Tensor? seed, Tensor(a!) out, Tensor(b!)? stats, int max_q, int max_k, float scale, bool is_causal, float dropout_p, int left, int right) -> ()");
  m.def(FF_OP(attention_backward) "(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? cu_seq_q, Tensor? cu_seq_k, Tensor? seed, Tensor out, Tensor stats, Tensor(a!)? grad_query, Tensor(b!)? grad_key, Tensor(c!)? grad_value, Tensor(d!)? grad_bias, int max_q, int max_k, float scale, bool is_causal, float dropout_p, int left, int right) -> ()");
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(attention_forward), TORCH_BOX(&attention_forward));
  m.impl(FF_OP(attention_backward), TORCH_BOX(&attention_backward));
}

}  // namespace ff::bindings
