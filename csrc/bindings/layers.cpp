// Decodes what fusedformer.layers.program encodes.
#include "bindings/backend.h"

namespace ff::bindings {
namespace {

using torch::headeronly::ScalarType;

// A row of `codes`. A weight is known by its place in the list, and -1 is none.
struct Code {
  Index body, norm_first, centered, head_size_or_activation, norm_weight, norm_bias;
  struct Product {
    Index weight, bias, is_transposed;
    Index start, stop, parts;  // its outputs are shares `start` to `stop` of `parts`
  } products[4];
};

// A row of `numbers`.
struct Numbers {
  double eps, scale;
};

template <class Row>
const Row* rows_of(const char* name, const Tensor& table, ScalarType type, Index rows) {
  require(table.defined() && table.is_cpu() && table.scalar_type() == type && table.dim() == 2 &&
              table.is_contiguous() && table.size(0) >= rows && table.size(1) * 8 == sizeof(Row),
          name, "is not a table of sublayers");
  return static_cast<const Row*>(table.const_data_ptr());
}

class Weights {
 public:
  Weights(const std::vector<Tensor>& tensors, const Matrix& x) : tensors_(tensors), x_(x) {}

  Norm norm(const Code& code, double eps) const {
    return {vector(code.norm_weight, x_.cols), vector(code.norm_bias, x_.cols),
            static_cast<float>(eps), code.centered != 0};
  }

  // Of any number of outputs, if `outputs` is negative.
  Dense dense(const Code::Product& code, Index outputs, Index inputs) const {
    require(code.weight >= 0, "weights", "lack one of a product");
    Matrix all = argument(code.weight, 2).matrix();
    if (code.is_transposed) all = all.transposed();
    require(code.start >= 0 && code.start < code.stop && code.stop <= code.parts &&
                all.rows % code.parts == 0,
            "codes", "have a share that does not divide its weight");
    const Index share = all.rows / code.parts, first = code.start * share;
    const Index rows = (code.stop - code.start) * share;
    require(
        all.dtype == x_.dtype && all.cols == inputs && rows > 0 && (outputs < 0 || rows == outputs),
        "weights", "do not fit each other");
    return {all.row_range(first, rows), vector(code.bias, all.rows).block(0, first, 1, rows)};
  }

 private:
  Argument argument(Index place, Index rank) const {
    require(place < std::ssize(tensors_), "codes", "name a weight that is not given");
    const Tensor* tensor = place < 0 ? nullptr : &tensors_[place];
    require(!tensor || (tensor->defined() && tensor->dim() == rank &&
                        tensor->layout() == torch::headeronly::Layout::Strided),
            "weights", "must be dense matrices and vectors");
    return Argument("weights", tensor, Argument::kInput);
  }

  Matrix vector(Index place, Index size) const {
    const Matrix values = argument(place, 1).vector(size);
    require(!values || values.dtype == x_.dtype, "weights", "have another dtype than x");
    return values;
  }

  const std::vector<Tensor>& tensors_;
  const Matrix& x_;
};

Sublayer decode(const Code& code, const Numbers& numbers, const Weights& weights, Layers& args) {
  require(code.body >= 0 && code.body <= Sublayer::kFeedForward, "codes", "have an unknown body");
  Sublayer sublayer{};
  sublayer.body = static_cast<Sublayer::Body>(code.body);
  sublayer.norm = weights.norm(code, numbers.eps);
  sublayer.norm_first = code.norm_first;
  sublayer.inputs[0] = weights.dense(code.products[0], -1, args.x.cols);
  const Index inner = sublayer.inputs[0].weight.rows;
  sublayer.output = weights.dense(code.products[3], args.x.cols, inner);
  if (sublayer.body == Sublayer::kFeedForward) {
    if (code.products[1].weight >= 0)
      sublayer.inputs[1] = weights.dense(code.products[1], inner, args.x.cols);
    sublayer.activation = activation_from(code.head_size_or_activation);
    args.widest_feed_forward = max(args.widest_feed_forward, inner);
    return sublayer;
  }
  const bool is_cross = sublayer.body == Sublayer::kCrossAttention;
  require(!is_cross || (args.memory && !args.offsets), "memory", "must be given, and padded");
  for (const int i : {1, 2}) {
    sublayer.inputs[i] =
        weights.dense(code.products[i], inner, is_cross ? args.memory.cols : args.x.cols);
  }
  sublayer.head_size = code.head_size_or_activation;
  require(sublayer.head_size > 0 && sublayer.head_size <= Backend::kWidestHead &&
              inner % sublayer.head_size == 0,
          "codes", "have a head size that does not divide the queries");
  sublayer.scale = static_cast<float>(numbers.scale);
  args.widest_attention = max(args.widest_attention, inner);
  return sublayer;
}

// Runs sublayers `begin` to `end`. With `cu_seq`, `bias` is a table of relative positions. From
// sublayer `pooled` on, unless that is negative, only each sequence's first token is computed.
void layers(Tensor x, std::vector<Tensor> weights, Tensor codes, Tensor numbers, int64_t begin,
            int64_t end, OptionalTensor bias, OptionalTensor cu_seq, OptionalTensor memory,
            OptionalTensor memory_bias, int64_t longest, bool is_causal, bool memory_is_causal,
            int64_t pooled, OptionalTensor first_offsets, Tensor out) {
  Backend backend(x);
  Layers args{};
  args.x = FF_INPUT(x).matrix();
  require(x.dim() == 3 && args.x.cols > 0, "x", "must be (samples, tokens, width)");
  require(begin >= 0 && begin < end, "begin and end", "must enclose a sublayer");
  const Code* code = rows_of<Code>("codes", codes, ScalarType::Long, end);
  const Numbers* number = rows_of<Numbers>("numbers", numbers, ScalarType::Double, end);
  args.sequences = x.size(0);
  args.length = x.size(1);
  if (cu_seq) {
    require(longest > 0 && longest <= args.x.rows, "longest", "must be a number of x's tokens");
    args.offsets = backend.offsets("cu_seq", *cu_seq, args.x.rows, longest);
    args.sequences = cu_seq->numel() - 1;
    args.length = longest;
  }
  args.memory = FF_INPUT(memory).matrix();
  require(!memory || (memory->dim() == 3 && memory->size(0) == args.sequences &&
                      args.memory.dtype == args.x.dtype && args.memory.rows > 0),
          "memory", "must have x's samples and dtype");

  const Weights given(weights, args.x);
  std::vector<Sublayer> sublayers;
  sublayers.reserve(end - begin);
  for (Index i = begin; i < end; ++i) {
    Sublayer& sublayer = sublayers.emplace_back(decode(code[i], number[i], given, args));
    if (sublayer.body == Sublayer::kFeedForward) continue;
    require(pooled < 0 || i <= pooled, "pooled", "must be the last attention");
    const Index heads = sublayer.output.weight.cols / sublayer.head_size;
    const bool is_cross = sublayer.body == Sublayer::kCrossAttention;
    sublayer.is_causal = is_cross ? memory_is_causal : is_causal;
    if (is_cross) {
      sublayer.mask =
          FF_MASK(memory_bias).grid(args.sequences, heads, args.length, memory->size(1));
    } else if (cu_seq) {
      sublayer.relative_bias = FF_INPUT(bias).matrix(heads, 2 * longest - 1);
    } else {
      sublayer.mask = FF_MASK(bias).grid(args.sequences, heads, args.length, args.length);
    }
  }
  args.sublayers = sublayers.data();
  args.count = end - begin;
  args.pooled = pooled < 0 ? -1 : pooled - begin;
  if (pooled >= 0) {
    require(pooled >= begin && pooled < end && code[pooled].body == Sublayer::kSelfAttention &&
                cu_seq.has_value() == first_offsets.has_value() && args.length > 0,
            "pooled", "must be a self-attention, with offsets if the tokens are packed");
    require(!cu_seq || first_offsets->numel() == cu_seq->numel(), "first_offsets",
            "must be as long as cu_seq");
    if (cu_seq)
      args.first_offsets = backend.offsets("first_offsets", *first_offsets, args.sequences, 1);
  }
  args.out = FF_OUTPUT(out).matrix(pooled < 0 ? args.x.rows : args.sequences, args.x.cols);
  require(args.out.dtype == args.x.dtype, "out", "must have x's dtype");
  backend.run(args);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(
      layers) "(Tensor x, Tensor[] weights, Tensor codes, Tensor numbers, int begin, int end, "
              "Tensor? bias, Tensor? cu_seq, Tensor? memory, Tensor? memory_bias, int longest, "
              "bool is_causal, bool memory_is_causal, int pooled, Tensor? first_offsets, "
              "Tensor(a!) out) -> ()");
}

// For any device: Python does not look at each weight, and a stray one must come back as an error.
STABLE_TORCH_LIBRARY_IMPL(fusedformer, CompositeExplicitAutograd, m) {
  m.impl(FF_OP(layers), TORCH_BOX(&layers));
}

}  // namespace ff::bindings
