// A layer's forward and backward, each as one call. In Python their thirty launches would take the
// host three times as long as an H100 needs for 4,096 of bert-base's tokens.
//
// Under autocast the residual stream may be float32, and so may the weights. All else is `lower`.
#include "cuda/training.h"

#include <optional>
#include <utility>

#include "cuda/pack.cuh"
#include "cuda/trained_products.h"

namespace ff::cuda {
namespace {

constexpr int kOutput = 3;  // its place among a sublayer's products

const Dense& dense_at(const Sublayer& sublayer, int place) {
  return place == kOutput ? sublayer.output : sublayer.inputs[place];
}

bool normalizes_first(const Sublayer& sublayer) { return sublayer.norm_first && sublayer.norm; }

// What backward reads of one sublayer.
struct Kept {
  Matrix x;      // absent if only `input` is needed
  Matrix input;  // of the first products
  Matrix projected[3], attended, stats;
  Matrix unnormed[2];  // queries and keys, if they have a norm
  Matrix sum;          // before a norm that comes last
};

class Pass {
 public:
  explicit Pass(const TrainedLayer& args)
      : args_(args),
        tokens_(args.layers.x.rows),
        width_(args.layers.x.cols),
        stream_(args.layers.x.dtype),
        sublayers_(args.layers.sublayers),
        arena_(args.kept) {
    for (Index i = 0; i < args.layers.count; ++i) lay_out(i);
  }

  Index kept_bytes() const { return arena_.bytes(); }

  void forward(Context& context) {
    start(context);
    Matrix x = args_.layers.x;
    for (Index i = 0; i < args_.layers.count; ++i) {
      const Matrix out = i + 1 == args_.layers.count ? args_.layers.out
                         : kept_[i + 1].x            ? kept_[i + 1].x
                                                     : fresh(width_, stream_);
      forward(i, x, out);
      x = out;
    }
  }

  void backward(const LayerGradients& grads, Context& context) {
    start(context);
    of_cached_ = grads.of_cached;
    Matrix grad = grads.of_out;
    for (Index i = args_.layers.count - 1; i >= 0; --i) {
      for (int place = 0; place <= kOutput; ++place) {
        product(i, place).wanted = dense_at(grads.of_weights[i], place);
        product(i, place).wanted_of_adapter = grads.of_adapters[i].adapters[place];
      }
      const Matrix result = i == 0 ? grads.of_x : fresh(width_, stream_);
      backward(i, grads.of_weights[i], grad, result);
      grad = result;
    }
    products_->finish_gradients();
  }

 private:
  bool casts() const { return stream_ != args_.lower; }

  TrainedProduct& product(Index index, int place) { return all_[4 * index + place]; }
  Siblings only(Index index, int place) { return {&product(index, place), 1}; }
  Siblings inputs(Index index) {
    const Dense* dense = sublayers_[index].inputs;
    return {&product(index, 0), dense[2].weight ? 3u : dense[1].weight ? 2u : 1u};
  }

  const Norm& head_norm(Index index, int place) const {
    return place == 0 ? sublayers_[index].query_norm : sublayers_[index].key_norm;
  }

  void lay_out(Index index) {
    const auto take = [&](Index cols, Dtype dtype) { return arena_.take(tokens_, cols, dtype); };
    const Sublayer& sublayer = sublayers_[index];
    Kept& kept = kept_[index];
    if (index == 0) {
      kept.x = args_.layers.x;
    } else if (normalizes_first(sublayer) || !casts()) {
      kept.x = take(width_, stream_);
    }
    kept.input = normalizes_first(sublayer) || casts() ? take(width_, args_.lower) : kept.x;
    for (int i = 0; i < 3 && sublayer.inputs[i].weight; ++i) {
      const Index cols = sublayer.inputs[i].weight.rows;
      const Matrix given = i > 0 && index == 0 ? args_.cached[i - 1] : Matrix{};
      kept.projected[i] = given ? given : take(cols, args_.lower);
      if (i < 2 && head_norm(index, i)) kept.unnormed[i] = take(cols, args_.lower);
    }
    if (sublayer.attends()) {
      kept.attended = take(kept.projected[0].cols, args_.lower);
      kept.stats = take(2 * kept.attended.cols / sublayer.head_size, Dtype::kFloat32);
    }
    if (!sublayer.norm_first) kept.sum = take(width_, stream_);
    Matrix low;
    for (int place = 0; place <= kOutput; ++place) {
      const Adapter& adapter = args_.extras[index].adapters[place];
      if (adapter.down) low = take(padded_rank(adapter), args_.lower);
      product(index, place) = {dense_at(sublayer, place), adapter, low};
    }
  }

  void start(Context& context) {
    context_ = &context;
    products_.emplace(all_, args_.lower, context);
  }

  Matrix fresh(Index cols, Dtype dtype) { return fresh_matrix(tokens_, cols, dtype, *context_); }

  template <class Arguments>
  void queue(const Arguments& args) {
    run(args, *context_);
  }

  void add_norm(const Norm& norm, const Matrix& x, const Matrix& residual, const Matrix& out,
                const Matrix& sum, const Dropout& dropout) {
    queue(AddNormForward{x, residual, norm.weight, norm.bias, out, sum, norm.eps,
                         norm.kind == Norm::kLayer, dropout});
  }

  void norm_backward(const Norm& norm, const Norm& wanted, AddNormBackward args) {
    args.weight = norm.weight;
    args.grad_weight = wanted.weight;
    args.grad_bias = wanted.bias;
    args.eps = norm.eps;
    args.centered = norm.kind == Norm::kLayer;
    queue(args);
  }

  MatrixGrid by_heads(const Matrix& all, Index size) const {
    return MatrixGrid::of_heads(all, args_.layers.offsets ? 1 : args_.layers.sequences, size);
  }

  Attention attention_of(Index index) const {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const Layers& layers = args_.layers;
    const Index size = sublayer.head_size;
    return {.query = by_heads(kept.projected[0], size),
            .key = by_heads(kept.projected[1], size),
            .value = by_heads(kept.projected[2], size),
            .mask = sublayer.mask,
            .out = by_heads(kept.attended, size),
            .stats = by_heads(kept.stats, 2),
            .relative_bias = sublayer.relative_bias,
            .query_offsets = layers.offsets,
            .key_offsets = layers.offsets,
            .sequences = layers.sequences,
            .max_queries = layers.length,
            .max_keys = layers.length,
            .scale = sublayer.scale,
            .window = sublayer.window,
            .dropout = args_.extras[index].within};
  }

  void forward(Index index, const Matrix& x, const Matrix& out) {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const Dropout& dropout = args_.extras[index].after;
    if (normalizes_first(sublayer)) {
      add_norm(sublayer.norm, x, {}, kept.input, {}, {});
    } else if (casts()) {
      queue(ActivationForward{x, {kept.input}});
    }
    products_->reduce(kept.input, inputs(index));
    const Matrix inner = sublayer.attends() ? attend(index) : expand(index);
    const Siblings output = only(index, kOutput);
    products_->reduce(inner, output);
    if (sublayer.norm_first && !casts())
      return products_->multiply(inner, output, {{.out = out, .dropout = dropout, .residual = x}});
    const Matrix branch = fresh(width_, args_.lower);
    products_->multiply(inner, output, {{branch}});
    sublayer.norm_first
        ? queue(ActivationForward{branch, {.out = out, .dropout = dropout, .residual = x}})
        : add_norm(sublayer.norm, branch, x, out, kept.sum, dropout);
  }

  Matrix attend(Index index) {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const auto raw = [&](int i) { return kept.unnormed[i] ? kept.unnormed[i] : kept.projected[i]; };
    products_->multiply(kept.input, inputs(index), {{raw(0)}, {raw(1)}, {kept.projected[2]}});
    for (int i = 0; sublayer.cos && i < 2; ++i) {
      const Norm& norm = head_norm(index, i);
      queue(Rotary{raw(i), sublayer.cos, sublayer.sin, norm.weight, kept.projected[i], norm.eps, 0,
                   false});
    }
    queue(attention_of(index));
    return kept.attended;
  }

  Matrix expand(Index index) {
    const Kept& kept = kept_[index];
    const Matrix &pre = kept.projected[0], &gate = kept.projected[1];
    const Matrix hidden = fresh(pre.cols, args_.lower);
    if (gate) products_->multiply(kept.input, only(index, 1), {{gate}});
    products_->multiply(kept.input, only(index, 0),
                        {{.out = hidden,
                          .pre_activation = pre,
                          .activation = sublayers_[index].activation,
                          .gate = gate,
                          .dropout = args_.extras[index].within}});
    return hidden;
  }

  // `wanted` has the places of the norms' gradients. So has `result`, of x's, if it is wanted.
  void backward(Index index, const Sublayer& wanted, const Matrix& grad, const Matrix& result) {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const Dropout& dropout = args_.extras[index].after;

    // What reaches the body's result, and what passes it by.
    Matrix of_branch = grad, of_residual = grad;
    const bool differ = dropout || casts();
    if (!sublayer.norm_first) {
      of_branch = fresh(width_, args_.lower);
      of_residual = differ ? fresh(width_, stream_) : of_branch;
      norm_backward(sublayer.norm, wanted.norm,
                    {.grad_out = grad,
                     .sum = kept.sum,
                     .grad_x = of_branch,
                     .grad_residual = differ ? of_residual : Matrix{},
                     .dropout = dropout});
    } else if (differ) {
      of_branch = fresh(width_, args_.lower);
      queue(ActivationForward{grad, {.out = of_branch, .dropout = dropout}});
    }

    const Siblings first = inputs(index);
    product(index, kOutput).grad = of_branch;
    for (TrainedProduct& each : first) each.grad = fresh(each.dense.weight.rows, args_.lower);
    sublayer.attends() ? attend_backward(index, wanted) : expand_backward(index);

    const bool is_direct = !normalizes_first(sublayer) && !casts();
    const bool is_needed =
        result || (normalizes_first(sublayer) && (wanted.norm.weight || wanted.norm.bias));
    const Matrix of_input = is_needed && !is_direct ? fresh(width_, args_.lower) : result;
    products_->go_back(first, is_direct ? of_residual : Matrix{}, of_input);
    products_->note(kept.input, first);
    if (is_direct || !is_needed) return;
    normalizes_first(sublayer)
        ? norm_backward(
              sublayer.norm, wanted.norm,
              {.grad_out = of_input, .grad_sum = of_residual, .sum = kept.x, .grad_x = result})
        : queue(ActivationForward{of_input, {.out = result, .residual = of_residual}});
  }

  void attend_backward(Index index, const Sublayer& wanted) {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const Matrix of_attended = fresh(kept.attended.cols, args_.lower);
    products_->go_back(only(index, kOutput), {}, of_attended);
    products_->note(kept.attended, only(index, kOutput));
    const Index size = sublayer.head_size;
    const auto grad = [&](int place) { return product(index, place).grad; };
    queue(AttentionBackward{attention_of(index),
                            by_heads(of_attended, size),
                            by_heads(grad(0), size),
                            by_heads(grad(1), size),
                            by_heads(grad(2), size),
                            {}});
    for (int i = 1; index == 0 && i < 3; ++i) {
      if (const Matrix& more = of_cached_[i - 1])
        queue(ActivationForward{more, {.out = grad(i), .residual = grad(i)}});
    }
    const auto head_by_head = [&](const Matrix& m) {
      return Matrix{m.data, m.dtype, m.rows * m.cols / size, size, size, 1};
    };
    for (int i = 0; sublayer.cos && i < 2; ++i) {
      const Matrix of_normed = kept.unnormed[i] ? fresh(grad(i).cols, args_.lower) : grad(i);
      queue(Rotary{grad(i), sublayer.cos, sublayer.sin, {}, of_normed, 0, 0, true});
      if (!kept.unnormed[i]) continue;
      norm_backward(head_norm(index, i), i == 0 ? wanted.query_norm : wanted.key_norm,
                    {.grad_out = head_by_head(of_normed),
                     .sum = head_by_head(kept.unnormed[i]),
                     .grad_x = head_by_head(grad(i))});
    }
  }

  void expand_backward(Index index) {
    TrainedProduct &expansion = product(index, 0), &output = product(index, kOutput);
    const Matrix& pre = kept_[index].projected[0];
    const bool needs_hidden = output.wanted.weight || output.wanted_of_adapter.down;
    ActivationBackward epilogue{.grad_out = {},
                                .pre_activation = pre,
                                .gate = kept_[index].projected[1],
                                .grad_pre = expansion.grad,
                                .grad_gate = product(index, 1).grad,
                                .grad_bias = std::exchange(expansion.wanted.bias, {}),
                                .out = needs_hidden ? fresh(pre.cols, args_.lower) : Matrix{},
                                .activation = sublayers_[index].activation,
                                .dropout = args_.extras[index].within};
    if (output.adapter.down) {
      products_->go_back(only(index, kOutput), {}, epilogue.grad_out = expansion.grad);
      queue(epilogue);
    } else {
      queue(HiddenBackward{output.grad, output.dense.weight.transposed(), epilogue});
    }
    products_->note(epilogue.out, only(index, kOutput));
  }

  const TrainedLayer& args_;
  const Index tokens_, width_;
  const Dtype stream_;
  const Sublayer* sublayers_;
  Arena arena_;
  Kept kept_[2] = {};
  TrainedProduct all_[8] = {};
  std::optional<TrainedProducts> products_;
  Context* context_ = nullptr;
  const Matrix* of_cached_ = nullptr;
};

void check(const TrainedLayer& args, const Card& card) {
  const Matrix& x = args.layers.x;
  require(args.lower == x.dtype || x.dtype == Dtype::kFloat32, "x must be float32, or not be cast");
  require(suits_backward(x, card), "the tokens must be such that TMA can read them");
  for (const Sublayer& sublayer : std::span(args.layers.sublayers, args.layers.count)) {
    require(
        (sublayer.body == Sublayer::kSelfAttention || sublayer.body == Sublayer::kFeedForward) &&
            !sublayer.branch_norm && !sublayer.branch_scale &&
            sublayer.norm.kind != Norm::kOffsetRms &&
            sublayer.query_norm.kind != Norm::kOffsetRms &&
            sublayer.key_norm.kind != Norm::kOffsetRms && (sublayer.norm || sublayer.norm_first),
        "the layer has a part that only the ops can train");
    for (int place = 0; place <= kOutput; ++place) {
      const auto& [weight, bias, _] = dense_at(sublayer, place);
      if (!weight) continue;
      require(weight.rows % kWide == 0 && weight.cols % kWide == 0 &&
                  suits_backward(stored(weight), card) && is_packable(bias),
              "the weights must be such that TMA can read them");
      require(place == kOutput ||
                  (weight.col_stride == 1) == (sublayer.inputs[0].weight.col_stride == 1),
              "the weights of one input must have one layout");
    }
  }
}

}  // namespace

Index kept_bytes(const TrainedLayer& args) { return Pass(args).kept_bytes(); }

void run(const TrainedLayer& args, Context& context) {
  check(args, context.card);
  Pass(args).forward(context);
}

void run(const LayerGradients& args, Context& context) {
  check(args.forward, context.card);
  Pass(args.forward).backward(args, context);
}

}  // namespace ff::cuda
