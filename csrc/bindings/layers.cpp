// The op of fusedformer.layers.program.
#include "bindings/encoding.h"

namespace ff::bindings {
namespace {

// A row of `masks`. Its tensors are known by their place in `inputs`.
struct MaskCode {
  Index bias, cos, sin, is_causal, left, right;

  Mask decoded(const std::vector<Tensor>& inputs) const {
    const auto input = [&](Index place) {
      require(place < std::ssize(inputs), "masks", "name an input that is not given");
      return place < 0 ? nullptr : &inputs[place];
    };
    return {input(bias), input(cos), input(sin), window_from(is_causal, left, right)};
  }
};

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
  Layers args = tokens_of(backend, x, cu_seq, longest);
  const Index mask_count = masks.size() * sizeof(Index) / sizeof(MaskCode);
  require(mask_count > 0, "masks", "must have a row");
  require(sharers > 0 && args.sequences % sharers == 0, "sharers", "must divide the sequences");
  args.sharers = sharers;
  args.memory = FF_INPUT(memory).matrix();
  require(!memory || (memory->dim() == 3 && memory->size(0) == args.sequences / sharers &&
                      args.memory.dtype == args.x.dtype && args.memory.rows > 0),
          "memory", "must have x's samples and dtype");

  std::vector<Sublayer> sublayers = decode(weights, codes, numbers, begin, end, args);
  for (Index i = begin, attentions = 0; i < end; ++i) {
    Sublayer& sublayer = sublayers[i - begin];
    if (!sublayer.attends()) continue;
    require(pooled < 0 || i <= pooled, "pooled", "must be the last attention");
    if (!caches.empty()) {
      require(attentions < std::ssize(caches) && spans.size() == 2 * caches.size(), "caches",
              "must be one for each attention");
      attach(caches[attentions], spans[2 * attentions], spans[2 * attentions + 1], args, sublayer);
    }
    const auto* rows = reinterpret_cast<const MaskCode*>(masks.data());
    apply(rows[attentions++ % mask_count].decoded(inputs), args, false, sublayer);
  }
  args.sublayers = sublayers.data();
  args.count = end - begin;
  args.pooled = pooled < 0 ? -1 : pooled - begin;
  if (pooled >= 0) {
    require(pooled >= begin && pooled < end &&
                sublayers[args.pooled].body == Sublayer::kSelfAttention &&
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
