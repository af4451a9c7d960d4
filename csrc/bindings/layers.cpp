// Decodes what fusedformer.layers.program encodes.
#include "bindings/backend.h"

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

// What a call gives one attention. Its tensors are known by their place in `inputs`.
struct Mask {
  Index bias, cos, sin, is_causal, left, right;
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

  Norm norm(const Code::Norm& code, double eps, Index width) const {
    require(code.kind >= 0 && code.kind <= Norm::kOffsetRms, "codes", "have an unknown norm");
    return {static_cast<Norm::Kind>(code.kind), vector(code.weight, width),
            vector(code.bias, width), static_cast<float>(eps)};
  }

  Matrix vector(Index place, Index size) const {
    const Matrix values = argument(place, 1).vector(size);
    require(!values || values.dtype == x_.dtype, "weights", "have another dtype than x");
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
    require((is_int8 || is_halved || all.dtype == x_.dtype) && (inputs < 0 || all.cols == inputs) &&
                rows > 0 && (outputs < 0 || rows == outputs),
            "weights", "do not fit each other");
    return {all.row_range(first, rows), vector(code.bias, all.rows).block(0, first, 1, rows),
            is_int8 ? first : 0};
  }

 private:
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
  const Matrix& x_;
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

Index sharers_of(const Sublayer& attention, const Layers& args) {
  return attention.body == Sublayer::kCrossAttention ? args.sharers : 1;
}

// The keys of each sample that this call projects.
Index new_keys(const Sublayer& attention, const Layers& args) {
  return attention.body == Sublayer::kCrossAttention
             ? args.memory.rows / max(1, args.sequences / args.sharers)
             : args.length;
}

// A cache has the heads of keys and then those of values. Its rows `start` to `stop` are seen.
void attach(const Tensor& cache, Index start, Index stop, const Layers& args, Sublayer& attention) {
  MatrixGrid grid = Argument("caches", &cache, Argument::kState).grid();
  const Index size = attention.head_size, heads = attention.inputs[1].weight.rows / size;
  require(!args.offsets && grid.first.dtype == args.x.dtype && grid.first.cols == size &&
              grid.heads == 2 * heads &&
              grid.samples == args.sequences / sharers_of(attention, args),
          "caches", "do not fit their attentions");
  require(start >= 0 && start < stop && stop <= grid.first.rows &&
              stop - start >= new_keys(attention, args),
          "spans", "do not fit their caches");
  grid.first = grid.first.row_range(start, stop - start);
  grid.heads = heads;
  attention.cached_keys = attention.cached_values = grid;
  attention.cached_values.first = grid.at(0, heads);
}

// For packed tokens, the mask's bias is a table of relative positions.
void apply(const Mask& mask, const std::vector<Tensor>& inputs, const Layers& args,
           Sublayer& attention) {
  const auto input = [&](Index place, Argument::Use use = Argument::kInput) {
    require(place < std::ssize(inputs), "masks", "name an input that is not given");
    return Argument("inputs", place < 0 ? nullptr : &inputs[place], use);
  };
  const Index size = attention.head_size, heads = attention.output.weight.cols / size;
  const bool is_cross = attention.body == Sublayer::kCrossAttention;
  attention.window = window_from(mask.is_causal, mask.left, mask.right);
  if (args.offsets) {
    attention.relative_bias = input(mask.bias).matrix(heads, 2 * args.length - 1);
  } else {
    const Index sharers = sharers_of(attention, args);
    const Index keys =
        attention.cached_keys ? attention.cached_keys.first.rows : new_keys(attention, args);
    require(!is_cross || keys > 0, "memory", "must be given, or cached");
    attention.mask = input(mask.bias, Argument::kMask)
                         .grid(args.sequences / sharers, heads, sharers * args.length, keys);
  }
  attention.cos = input(mask.cos).matrix(args.x.rows, size);
  attention.sin = input(mask.sin).matrix(args.x.rows, size);
  require(attention.cos ? attention.sin && size % 2 == 0 && !is_cross
                        : !attention.query_norm && !attention.key_norm,
          "masks", "have angles that do not suit their attention");
}

// Runs sublayers `begin` to `end`. Their attentions take the rows of `masks` in turn, and start
// again at the first. From sublayer `pooled` on, unless that is negative, only each sequence's
// first or last token is computed. There are no `caches`, or one for each attention, with two
// `spans`.
void layers(Tensor x, std::vector<Tensor> weights, Tensor codes, Tensor numbers, int64_t begin,
            int64_t end, std::vector<Tensor> inputs, std::vector<int64_t> masks,
            OptionalTensor cu_seq, int64_t longest, OptionalTensor memory, int64_t sharers,
            std::vector<Tensor> caches, std::vector<int64_t> spans, int64_t pooled, bool pools_last,
            OptionalTensor pooled_offsets, OptionalTensor pooled_cos, OptionalTensor pooled_sin,
            Tensor out) {
  Backend backend(x);
  Layers args{};
  args.x = FF_INPUT(x).matrix();
  require(x.dim() == 3 && args.x.cols > 0, "x", "must be (samples, tokens, width)");
  require(begin >= 0 && begin < end, "begin and end", "must enclose a sublayer");
  const Code* code = rows_of<Code>("codes", codes, ScalarType::Long, end);
  const Numbers* number = rows_of<Numbers>("numbers", numbers, ScalarType::Double, end);
  const Index mask_count = masks.size() * sizeof(Index) / sizeof(Mask);
  require(mask_count > 0, "masks", "must have a row");
  args.sequences = x.size(0);
  args.length = x.size(1);
  if (cu_seq) {
    require(longest > 0 && longest <= args.x.rows, "longest", "must be a number of x's tokens");
    args.offsets = backend.offsets("cu_seq", *cu_seq, args.x.rows, longest);
    args.sequences = cu_seq->numel() - 1;
    args.length = longest;
  }
  require(sharers > 0 && args.sequences % sharers == 0, "sharers", "must divide the sequences");
  args.sharers = sharers;
  args.memory = FF_INPUT(memory).matrix();
  require(!memory || (memory->dim() == 3 && memory->size(0) == args.sequences / sharers &&
                      args.memory.dtype == args.x.dtype && args.memory.rows > 0),
          "memory", "must have x's samples and dtype");

  const Weights given(weights, args.x);
  std::vector<Sublayer> sublayers;
  sublayers.reserve(end - begin);
  for (Index i = begin, attentions = 0; i < end; ++i) {
    Sublayer& sublayer = sublayers.emplace_back(decode(code[i], number[i], given, args));
    require(sublayer.body != Sublayer::kHead || (i > begin && i + 1 == end), "codes",
            "may have a head only after the last layer");
    if (!sublayer.attends()) continue;
    require(pooled < 0 || i <= pooled, "pooled", "must be the last attention");
    if (!caches.empty()) {
      require(attentions < std::ssize(caches) && spans.size() == 2 * caches.size(), "caches",
              "must be one for each attention");
      attach(caches[attentions], spans[2 * attentions], spans[2 * attentions + 1], args, sublayer);
    }
    apply(reinterpret_cast<const Mask*>(masks.data())[attentions++ % mask_count], inputs, args,
          sublayer);
  }
  args.sublayers = sublayers.data();
  args.count = end - begin;
  args.pooled = pooled < 0 ? -1 : pooled - begin;
  if (pooled >= 0) {
    require(pooled >= begin && pooled < end && code[pooled].body == Sublayer::kSelfAttention &&
                cu_seq.has_value() == pooled_offsets.has_value() && args.length > 0,
            "pooled", "must be a self-attention, with offsets if the tokens are packed");
    require(!cu_seq || pooled_offsets->numel() == cu_seq->numel(), "pooled_offsets",
            "must be as long as cu_seq");
    if (cu_seq)
      args.pooled_offsets = backend.offsets("pooled_offsets", *pooled_offsets, args.sequences, 1);
    const Sublayer& attention = sublayers[args.pooled];
    args.pools_last = pools_last;
    args.pooled_cos = FF_INPUT(pooled_cos).matrix(args.sequences, attention.head_size);
    args.pooled_sin = FF_INPUT(pooled_sin).matrix(args.sequences, attention.head_size);
    require(!attention.cos || (pooled_cos && pooled_sin), "pooled", "needs its tokens' angles");
  }
  const Sublayer& last = sublayers.back();
  args.out = FF_OUTPUT(out).matrix(
      pooled < 0 ? args.x.rows : args.sequences,
      last.body == Sublayer::kHead ? last.inputs[0].weight.rows : args.x.cols);
  require(args.out.dtype == args.x.dtype, "out", "must have x's dtype");
  backend.run(args);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(
      layers) "(Tensor x, Tensor[] weights, Tensor codes, Tensor numbers, int begin, int end, "
              "Tensor[] inputs, int[] masks, Tensor? cu_seq, int longest, Tensor? memory, "
              "int sharers, Tensor(b!)[] caches, int[] spans, "
              "int pooled, bool pools_last, Tensor? pooled_offsets, Tensor? pooled_cos, "
              "Tensor? pooled_sin, Tensor(a!) out) -> ()");
}

// For any device: Python does not look at each weight, and a stray one must come back as an error.
STABLE_TORCH_LIBRARY_IMPL(fusedformer, CompositeExplicitAutograd, m) {
  m.impl(FF_OP(layers), TORCH_BOX(&layers));
}

}  // namespace ff::bindings
