#include "bindings/encoding.h"

namespace ff::bindings {
namespace {

using torch::headeronly::ScalarType;

// A row of `codes`. A weight is known by its place in the list, and -1 is none.
struct Code {
  enum Storage { kAsInput, kInt8, kHalved };

  Index body, norm_first, head_size_or_activation, branch_scale;
  struct Norm {
    Index kind, weight, bias;
  } norms[4];  // the sublayer's own, the branch's, the queries' and the keys'
  struct Product {
    Index weight, bias, is_transposed, storage;
    Index start, stop, parts;  // its outputs are shares `start` to `stop` of `parts`
  } products[4];
};

// A row of `numbers`.
struct Numbers {
  double scale, eps[4];
};

class Weights {
 public:
  Weights(const std::vector<Tensor>& tensors, Dtype usual, Dtype other)
      : tensors_(tensors), usual_(usual), other_(other) {}

  Norm norm(const Code::Norm& code, double eps, Index width) const {
    require(code.kind >= 0 && code.kind <= Norm::kOffsetRms, "codes", "have an unknown norm");
    return {static_cast<Norm::Kind>(code.kind), vector(code.weight, width),
            vector(code.bias, width), static_cast<float>(eps)};
  }

  Matrix vector(Index place, Index size) const {
    const Matrix values = argument(place, 1).vector(size);
    require(!values || suits(values.dtype), "weights", "have another dtype than x");
    return values;
  }

  // Of any number of outputs or inputs, where that is negative.
  Dense dense(const Code::Product& code, Index outputs, Index inputs) const {
    require(code.weight >= 0, "weights", "lack one of a product");
    const Matrix all = matrix(code);
    const bool is_int8 = all.dtype == Dtype::kInt8;
    const bool is_halved = !kOnGpu && code.storage == Code::kHalved && all.dtype == Dtype::kFloat16;
    require(code.start >= 0 && code.start < code.stop && code.stop <= code.parts &&
                all.rows % code.parts == 0,
            "codes", "have a share that does not divide its weight");
    const Index share = all.rows / code.parts, first = code.start * share;
    const Index rows = (code.stop - code.start) * share;
    require((is_int8 || is_halved || suits(all.dtype)) && (inputs < 0 || all.cols == inputs) &&
                rows > 0 && (outputs < 0 || rows == outputs),
            "weights", "do not fit each other");
    return {all.row_range(first, rows), vector(code.bias, all.rows).block(0, first, 1, rows),
            is_int8 ? first : 0};
  }

 private:
  bool suits(Dtype dtype) const { return dtype == usual_ || dtype == other_; }

  Matrix matrix(const Code::Product& code) const {
    if (code.storage == Code::kInt8 && code.weight < std::ssize(tensors_))
      return Backend::int8_weight(tensors_[code.weight]);
    const Matrix stored = argument(code.weight, 2).matrix();
    return code.is_transposed ? stored.transposed() : stored;
  }

  Argument argument(Index place, Index rank) const {
    require(place < std::ssize(tensors_), "codes", "name a weight that is not given");
    const Tensor* tensor = place < 0 ? nullptr : &tensors_[place];
    require(!tensor || (tensor->defined() && tensor->dim() == rank &&
                        tensor->layout() == torch::headeronly::Layout::Strided),
            "weights", "must be dense matrices and vectors");
    return Argument("weights", tensor, Argument::kInput);
  }

  const std::vector<Tensor>& tensors_;
  Dtype usual_, other_;
};

Sublayer decode(const Code& code, const Numbers& numbers, const Weights& weights, Layers& args) {
  require(code.body >= 0 && code.body <= Sublayer::kHead, "codes", "have an unknown body");
  Sublayer sublayer{};
  sublayer.body = static_cast<Sublayer::Body>(code.body);
  sublayer.norm = weights.norm(code.norms[0], numbers.eps[0], args.x.cols);
  sublayer.branch_norm = weights.norm(code.norms[1], numbers.eps[1], args.x.cols);
  sublayer.branch_scale = weights.vector(code.branch_scale, args.x.cols);
  sublayer.norm_first = code.norm_first;
  require(!sublayer.branch_norm || (sublayer.norm_first && !sublayer.branch_scale), "codes",
          "have a norm on the branch beside a scale or a later norm");
  sublayer.inputs[0] = weights.dense(code.products[0], -1, args.x.cols);
  if (sublayer.body == Sublayer::kHead) return sublayer;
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
  require(!is_cross || !args.offsets, "memory", "must be padded");
  const Index source = !is_cross ? args.x.cols : args.memory ? args.memory.cols : -1;
  sublayer.inputs[1] = weights.dense(code.products[1], -1, source);
  const Index keys = sublayer.inputs[1].weight.rows, size = code.head_size_or_activation;
  sublayer.inputs[2] = weights.dense(code.products[2], keys, source);
  require(size > 0 && size <= Backend::kWidestHead && keys % size == 0 && inner % keys == 0,
          "codes", "have a head size that does not divide the queries and the keys");
  sublayer.head_size = size;
  sublayer.query_norm = weights.norm(code.norms[2], numbers.eps[2], size);
  sublayer.key_norm = weights.norm(code.norms[3], numbers.eps[3], size);
  sublayer.scale = static_cast<float>(numbers.scale);
  args.widest_attention = max(args.widest_attention, inner);
  return sublayer;
}

}  // namespace

Layers tokens_of(Backend& backend, const Tensor& x, const OptionalTensor& cu_seq, Index longest) {
  Layers args{};
  args.x = FF_INPUT(x).matrix();
  require(x.dim() == 3 && args.x.cols > 0, "x", "must be (samples, tokens, width)");
  args.sequences = x.size(0);
  args.length = x.size(1);
  args.sharers = 1;
  if (cu_seq) {
    require(longest > 0 && longest <= args.x.rows, "longest", "must be a number of x's tokens");
    args.offsets = backend.offsets("cu_seq", *cu_seq, args.x.rows, longest);
    args.sequences = cu_seq->numel() - 1;
    args.length = longest;
  }
  return args;
}

std::vector<Sublayer> decode(const std::vector<Tensor>& weights, const Tensor& codes,
                             const Tensor& numbers, Index begin, Index end, Layers& args,
                             Dtype other) {
  require(begin >= 0 && begin < end, "begin and end", "must enclose a sublayer");
  const Code* code = rows_of<Code>("codes", codes, ScalarType::Long, end);
  const Numbers* number = rows_of<Numbers>("numbers", numbers, ScalarType::Double, end);
  const Weights given(weights, args.x.dtype, other);
  std::vector<Sublayer> sublayers;
  sublayers.reserve(end - begin);
  for (Index i = begin; i < end; ++i) {
    sublayers.push_back(decode(code[i], number[i], given, args));
    require(sublayers.back().body != Sublayer::kHead || (i > begin && i + 1 == end), "codes",
            "may have a head only after the last layer");
  }
  return sublayers;
}

Index sharers_of(const Sublayer& attention, const Layers& args) {
  return attention.body == Sublayer::kCrossAttention ? args.sharers : 1;
}

Index new_keys(const Sublayer& attention, const Layers& args) {
  return attention.body == Sublayer::kCrossAttention
             ? args.memory.rows / max(1, args.sequences / args.sharers)
             : args.length;
}

void apply(const Mask& mask, const Layers& args, bool angles_may_repeat, Sublayer& attention) {
  const Index size = attention.head_size, heads = attention.output.weight.cols / size;
  const bool is_cross = attention.body == Sublayer::kCrossAttention;
  attention.window = mask.window;
  if (args.offsets) {
    attention.relative_bias =
        Argument("bias", mask.bias, Argument::kInput).matrix(heads, 2 * args.length - 1);
  } else {
    const Index sharers = sharers_of(attention, args);
    const Index keys =
        attention.cached_keys ? attention.cached_keys.first.rows : new_keys(attention, args);
    require(!is_cross || keys > 0, "memory", "must be given, or cached");
    attention.mask = Argument("bias", mask.bias, Argument::kMask)
                         .grid(args.sequences / sharers, heads, sharers * args.length, keys);
  }
  const Argument cos("cos", mask.cos, Argument::kInput), sin("sin", mask.sin, Argument::kInput);
  const bool repeats = angles_may_repeat && !args.offsets && cos.matrix().rows == args.length;
  attention.cos = cos.matrix(repeats ? args.length : args.x.rows, size);
  attention.sin = sin.matrix(attention.cos.rows, size);
  require(attention.cos ? attention.sin && size % 2 == 0 && !is_cross
                        : !attention.query_norm && !attention.key_norm,
          "masks", "have angles that do not suit their attention");
}

}  // namespace ff::bindings
