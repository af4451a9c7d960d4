#include "bindings/backend.h"

namespace ff::bindings {
namespace {

Dense dense(const Matrix& weight, const Argument& bias) {
  return {weight, bias.vector(weight.rows)};
}

Dense third(const Dense& stacked, Index index) {
  const Index rows = stacked.weight.rows / 3;
  return {stacked.weight.row_range(index * rows, rows),
          stacked.bias.block(0, index * rows, 1, rows)};
}

// Without `wk` and `wv`, `wq` and `bq` hold all three projections, as in nn.MultiheadAttention.
void encoder_layer(Tensor x, Tensor wq, OptionalTensor bq, OptionalTensor wk, OptionalTensor bk,
                   OptionalTensor wv, OptionalTensor bv, Tensor wo, OptionalTensor bo,
                   OptionalTensor gain1, OptionalTensor shift1, Tensor w1, OptionalTensor b1,
                   Tensor w2, OptionalTensor b2, OptionalTensor gain2, OptionalTensor shift2,
                   OptionalTensor relative_bias, OptionalTensor mask, OptionalTensor cu_seq,
                   Tensor out, int64_t longest, int64_t head_size, double scale, bool is_causal,
                   double eps1, double eps2, int64_t activation, bool norm_first) {
  Backend backend(x);
  require(x.dim() == 3, "x", "must be (samples, tokens, width)");
  require(wk.has_value() == wv.has_value(), "wk and wv", "go together");
  EncoderLayer args{};
  args.x = FF_INPUT(x).matrix();
  const Index width = args.x.cols, stacked = FF_INPUT(wq).matrix().rows;
  const Index inner = wk ? stacked : stacked / 3, hidden = FF_INPUT(w1).matrix().rows;
  require(head_size > 0 && inner % head_size == 0, "head_size",
          "must divide the width of the queries");
  if (wk) {
    args.query = dense(FF_INPUT(wq).matrix(inner, width), FF_INPUT(bq));
    args.key = dense(FF_INPUT(wk).matrix(inner, width), FF_INPUT(bk));
    args.value = dense(FF_INPUT(wv).matrix(inner, width), FF_INPUT(bv));
  } else {
    const Dense all = dense(FF_INPUT(wq).matrix(3 * inner, width), FF_INPUT(bq));
    args.query = third(all, 0);
    args.key = third(all, 1);
    args.value = third(all, 2);
  }
  args.output = dense(FF_INPUT(wo).matrix(width, inner), FF_INPUT(bo));
  args.expand = dense(FF_INPUT(w1).matrix(hidden, width), FF_INPUT(b1));
  args.contract = dense(FF_INPUT(w2).matrix(width, hidden), FF_INPUT(b2));
  args.norm1 = {FF_INPUT(gain1).vector(width), FF_INPUT(shift1).vector(width),
                static_cast<float>(eps1)};
  args.norm2 = {FF_INPUT(gain2).vector(width), FF_INPUT(shift2).vector(width),
                static_cast<float>(eps2)};
  args.out = FF_OUTPUT(out).matrix(args.x.rows, width);
  args.sequences = x.size(0);
  args.length = x.size(1);
  if (cu_seq) {
    require(longest >= 0, "longest", "must not be negative");
    args.offsets = backend.offsets("cu_seq", *cu_seq, args.x.rows, longest);
    args.sequences = cu_seq->numel() - 1;
    args.length = longest;
    args.relative_bias = FF_INPUT(relative_bias).matrix(inner / head_size, 2 * longest - 1);
  } else {
    require(!relative_bias, "relative_bias", "needs cu_seq");
    args.mask = FF_MASK(mask).grid(args.sequences, inner / head_size, args.length, args.length);
  }
  args.head_size = head_size;
  args.scale = static_cast<float>(scale);
  args.is_causal = is_causal;
  args.activation = activation_from(activation);
  args.norm_first = norm_first;
  backend.run(args);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(
      FF_OP(encoder_layer) "(Tensor x, Tensor wq, Tensor? bq, Tensor? wk, Tensor? bk, Tensor? wv, "
      "Tensor? bv, Tensor wo, Tensor? bo, Tensor? gain1, Tensor? shift1, Tensor w1, Tensor? b1, "
      "Tensor w2, Tensor? b2, Tensor? gain2, Tensor? shift2, Tensor? relative_bias, Tensor? mask, "
      "Tensor? cu_seq, "
      "Tensor(a!) out, int longest, int head_size, float scale, bool is_causal, float eps1, float eps2, "
      "int activation, bool norm_first) -> ()");
}

FF_IMPLEMENTATIONS(m) { m.impl(FF_OP(encoder_layer), TORCH_BOX(&encoder_layer)); }

}  // namespace ff::bindings
