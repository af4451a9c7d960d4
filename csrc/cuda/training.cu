// A layer's forward and backward, each as one call. In Python their thirty launches would take the
// host three times as long as an H100 needs for 4,096 of bert-base's tokens.
//
// Under autocast the weights and the residual stream are float32, and all else is `lower`.
#include "cuda/training.h"

#include <array>
#include <vector>

#include "cuda/pack.cuh"

namespace ff::cuda {
namespace {

constexpr int kThreads = 256, kPacksEach = 4, kMostCasts = 2 * WeightGradients::kMostProducts;

// Of matrices whose rows TMA can read.
struct Casts {
  Matrix from[kMostCasts], to[kMostCasts];
  unsigned blocks[kMostCasts];
};

__global__ void __launch_bounds__(kThreads) cast_weights(const __grid_constant__ Casts casts) {
  follow_previous_kernel();
  unsigned index = 0, block = blockIdx.x;
  FF_ROLLED
  while (block >= casts.blocks[index]) block -= casts.blocks[index++];
  const Matrix &from = casts.from[index], &to = casts.to[index];
  const unsigned across = from.cols / kWide, first = block * kThreads * kPacksEach + threadIdx.x;
  Fetched<kWide> bits[kPacksEach];
  const auto each_pack = [&](auto body) {
    unrolled<kPacksEach>([&](int p) {
      const unsigned pack = first + p * kThreads;
      if (pack / across < from.rows) body(p, pack / across, pack % across * kWide);
    });
  };
  each_pack([&](int p, Index row, Index col) {
    bits[p] = fetch<kWide, Dtype::kFloat32>(from, row, col);
  });
  each_pack(
      [&](int p, Index row, Index col) { store(to, row, col, decode(bits[p], Dtype::kFloat32)); });
}

// Hands out dense matrices, one after another.
class Arena {
 public:
  explicit Arena(char* start) : start_(start) {}

  Matrix take(Index rows, Index cols, Dtype dtype) {
    // Without a start it only counts.
    const Matrix taken{start_ ? start_ + bytes_ : nullptr, dtype, rows, cols, cols, 1};
    bytes_ += round_up(rows * cols * size_of(dtype), 256);
    return taken;
  }
  Index bytes() const { return bytes_; }

 private:
  char* start_;
  Index bytes_ = 0;
};

// Calls body(dense) for each product that a sublayer has.
template <class Sublayers, class Body>
void each_dense(Sublayers& sublayers, Body body) {
  for (auto& sublayer : sublayers) {
    for (auto& dense : sublayer.inputs)
      if (dense.weight) body(dense);
    if (sublayer.output.weight) body(sublayer.output);
  }
}

bool normalizes_first(const Sublayer& sublayer) { return sublayer.norm_first && sublayer.norm; }

// What backward reads of one sublayer.
struct Kept {
  Matrix x;      // absent if only `input` is needed
  Matrix input;  // of the first products
  Matrix projected[3], attended, stats;
  Matrix sum;  // before a norm that comes last
};

class Pass {
 public:
  explicit Pass(const TrainedLayer& args)
      : args_(args),
        tokens_(args.layers.x.rows),
        width_(args.layers.x.cols),
        stream_(args.layers.x.dtype),
        sublayers_(args.layers.sublayers, args.layers.sublayers + args.layers.count),
        arena_(args.kept) {
    for (const Sublayer& sublayer : sublayers_) kept_.push_back(lay_out(sublayer));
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
      const Matrix result = i == 0 ? grads.of_x : fresh(width_, stream_);
      backward(i, grads.of_weights[i], grad, result);
      grad = result;
    }
    run(WeightGradients{products_}, context);
  }

 private:
  bool casts() const { return stream_ != args_.lower; }

  Kept lay_out(const Sublayer& sublayer) {
    const auto take = [&](Index cols, Dtype dtype) { return arena_.take(tokens_, cols, dtype); };
    Kept kept{};
    if (kept_.empty()) {
      kept.x = args_.layers.x;
    } else if (normalizes_first(sublayer) || !casts()) {
      kept.x = take(width_, stream_);
    }
    kept.input = normalizes_first(sublayer) || casts() ? take(width_, args_.lower) : kept.x;
    for (int i = 0; i < 3 && sublayer.inputs[i].weight; ++i) {
      const Matrix given = i > 0 && kept_.empty() ? args_.cached[i - 1] : Matrix{};
      kept.projected[i] = given ? given : take(sublayer.inputs[i].weight.rows, args_.lower);
    }
    if (sublayer.attends()) {
      kept.attended = take(kept.projected[0].cols, args_.lower);
      kept.stats = take(2 * kept.attended.cols / sublayer.head_size, Dtype::kFloat32);
    }
    if (!sublayer.norm_first) kept.sum = take(width_, stream_);
    return kept;
  }

  Matrix fresh(Index cols, Dtype dtype) {
    float* memory = context_->scratch(tokens_ * cols * size_of(dtype) / 4);
    return Arena(reinterpret_cast<char*>(memory)).take(tokens_, cols, dtype);
  }

  // Casting again for backward takes less than keeping the casts would cost in memory.
  void start(Context& context) {
    context_ = &context;
    if (!casts()) return;
    Casts casts{};
    Index count = 0, blocks = 0;
    std::array<Matrix*, kMostCasts> owners;
    Arena sizes(nullptr);
    each_dense(sublayers_, [&](Dense& dense) {
      for (Matrix* m : {&dense.weight, &dense.bias}) {
        if (!*m) continue;
        const Matrix from = casts.from[count] = stored(*m);
        sizes.take(from.rows, from.cols, args_.lower);
        blocks += casts.blocks[count] =
            ceil_div(from.rows * from.cols / kWide, kThreads * kPacksEach);
        owners[count++] = m;
      }
    });
    Arena arena(reinterpret_cast<char*>(context.scratch(sizes.bytes() / 4)));
    for (Index i = 0; i < count; ++i) {
      Matrix& to = casts.to[i] = arena.take(casts.from[i].rows, casts.from[i].cols, args_.lower);
      if (to.rows == 1) to.row_stride = 0;  // as a bias has it
      *owners[i] = owners[i]->col_stride == 1 ? to : to.transposed();
    }
    launch(cast_weights, blocks, kThreads, 0, casts, context);
  }

  template <class Arguments>
  void queue(const Arguments& args) {
    run(args, *context_);
  }

  void multiply(const Matrix& x, const Dense& dense, Epilogue epilogue) {
    epilogue.bias = dense.bias;
    const Projection projection{dense.weight, epilogue};
    queue(Linear{x, &projection, 1});
  }

  void add_norm(const Norm& norm, const Matrix& x, const Matrix& residual, const Matrix& out,
                const Matrix& sum, const Dropout& dropout) {
    queue(AddNormForward{x, residual, norm.weight, norm.bias, out, sum, norm.eps,
                         norm.kind == Norm::kLayer, dropout});
  }

  void rotate(const Sublayer& attention, const Matrix* projected, bool goes_back) {
    for (int i = 0; attention.cos && i < 2; ++i)
      queue(Rotary{projected[i], attention.cos, attention.sin, {}, projected[i], 0, 0, goes_back});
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
            .dropout = args_.dropouts[index].within};
  }

  void forward(Index index, const Matrix& x, const Matrix& out) {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const Dropout& dropout = args_.dropouts[index].after;
    if (normalizes_first(sublayer)) {
      add_norm(sublayer.norm, x, {}, kept.input, {}, {});
    } else if (casts()) {
      queue(ActivationForward{x, {kept.input}});
    }
    const Matrix inner = sublayer.attends() ? attend(index) : expand(index);
    if (sublayer.norm_first && !casts())
      return multiply(inner, sublayer.output, {.out = out, .dropout = dropout, .residual = x});
    const Matrix branch = fresh(width_, args_.lower);
    multiply(inner, sublayer.output, {branch});
    sublayer.norm_first
        ? queue(ActivationForward{branch, {.out = out, .dropout = dropout, .residual = x}})
        : add_norm(sublayer.norm, branch, x, out, kept.sum, dropout);
  }

  Matrix attend(Index index) {
    const Dense* dense = sublayers_[index].inputs;
    const Kept& kept = kept_[index];
    Projection projections[3];
    for (int i = 0; i < 3; ++i)
      projections[i] = {dense[i].weight, {kept.projected[i], dense[i].bias}};
    queue(Linear{kept.input, projections, 3});
    rotate(sublayers_[index], kept.projected, false);
    queue(attention_of(index));
    return kept.attended;
  }

  Matrix expand(Index index) {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const Matrix &pre = kept.projected[0], &gate = kept.projected[1];
    const Matrix hidden = fresh(pre.cols, args_.lower);
    if (gate) multiply(kept.input, sublayer.inputs[1], {gate});
    multiply(kept.input, sublayer.inputs[0],
             {.out = hidden,
              .pre_activation = pre,
              .activation = sublayer.activation,
              .gate = gate,
              .dropout = args_.dropouts[index].within});
    return hidden;
  }

  // Notes a product for the launch that computes all the weights' gradients.
  std::span<const ProductBackward> note(const Matrix& x, const Dense& dense, const Matrix& grad,
                                        const Dense& gradients) {
    products_.push_back({x, dense.weight, grad, gradients.weight, gradients.bias});
    return {&products_.back(), 1};
  }

  // `wanted` has the places of the weights' gradients. So has `result`, of x's, if it is wanted.
  void backward(Index index, const Sublayer& wanted, const Matrix& grad, const Matrix& result) {
    const Sublayer& sublayer = sublayers_[index];
    const Kept& kept = kept_[index];
    const Dropout& dropout = args_.dropouts[index].after;
    const auto norm_backward = [&](AddNormBackward args) {
      args.weight = sublayer.norm.weight;
      args.grad_weight = wanted.norm.weight;
      args.grad_bias = wanted.norm.bias;
      args.eps = sublayer.norm.eps;
      args.centered = sublayer.norm.kind == Norm::kLayer;
      queue(args);
    };

    // What reaches the body's result, and what passes it by.
    Matrix of_branch = grad, of_residual = grad;
    const bool differ = dropout || casts();
    if (!sublayer.norm_first) {
      of_branch = fresh(width_, args_.lower);
      of_residual = differ ? fresh(width_, stream_) : of_branch;
      norm_backward({.grad_out = grad,
                     .sum = kept.sum,
                     .grad_x = of_branch,
                     .grad_residual = differ ? of_residual : Matrix{},
                     .dropout = dropout});
    } else if (differ) {
      of_branch = fresh(width_, args_.lower);
      queue(ActivationForward{grad, {.out = of_branch, .dropout = dropout}});
    }

    Matrix of_projected[3];
    Index count = 0;
    for (; count < 3 && kept.projected[count]; ++count)
      of_projected[count] = fresh(kept.projected[count].cols, args_.lower);
    Dense gradients[3] = {wanted.inputs[0], wanted.inputs[1], wanted.inputs[2]};
    if (sublayer.attends()) {
      attend_backward(index, wanted, of_branch, of_projected);
    } else {
      expand_backward(index, wanted, of_branch, of_projected);
      gradients[0].bias = {};  // which that has summed
    }
    for (Index i = 0; i < count; ++i)
      note(kept.input, sublayer.inputs[i], of_projected[i], gradients[i]);

    const auto products = std::span(products_).last(count);
    if (!result && !(normalizes_first(sublayer) && (wanted.norm.weight || wanted.norm.bias)))
      return;
    if (!normalizes_first(sublayer) && !casts())
      return queue(InputGradient{products, of_residual, result});
    const Matrix of_input = fresh(width_, args_.lower);
    queue(InputGradient{products, {}, of_input});
    normalizes_first(sublayer)
        ? norm_backward(
              {.grad_out = of_input, .grad_sum = of_residual, .sum = kept.x, .grad_x = result})
        : queue(ActivationForward{of_input, {.out = result, .residual = of_residual}});
  }

  void attend_backward(Index index, const Sublayer& wanted, const Matrix& grad,
                       const Matrix* of_projected) {
    const Sublayer& sublayer = sublayers_[index];
    const Matrix &attended = kept_[index].attended, of_attended = fresh(attended.cols, args_.lower);
    queue(InputGradient{note(attended, sublayer.output, grad, wanted.output), {}, of_attended});
    const Index size = sublayer.head_size;
    queue(AttentionBackward{attention_of(index),
                            by_heads(of_attended, size),
                            by_heads(of_projected[0], size),
                            by_heads(of_projected[1], size),
                            by_heads(of_projected[2], size),
                            {}});
    for (int i = 1; index == 0 && i < 3; ++i) {
      if (const Matrix& more = of_cached_[i - 1])
        queue(ActivationForward{more, {.out = of_projected[i], .residual = of_projected[i]}});
    }
    rotate(sublayer, of_projected, true);
  }

  void expand_backward(Index index, const Sublayer& wanted, const Matrix& grad,
                       const Matrix* of_projected) {
    const Sublayer& sublayer = sublayers_[index];
    const Matrix &pre = kept_[index].projected[0], &gate = kept_[index].projected[1];
    const Matrix hidden = wanted.output.weight ? fresh(pre.cols, args_.lower) : Matrix{};
    queue(HiddenBackward{grad,
                         sublayer.output.weight.transposed(),
                         {.grad_out = {},
                          .pre_activation = pre,
                          .gate = gate,
                          .grad_pre = of_projected[0],
                          .grad_gate = of_projected[1],
                          .grad_bias = wanted.inputs[0].bias,
                          .out = hidden,
                          .activation = sublayer.activation,
                          .dropout = args_.dropouts[index].within}});
    note(hidden, sublayer.output, grad, wanted.output);
  }

  const TrainedLayer& args_;
  const Index tokens_, width_;
  const Dtype stream_;
  std::vector<Sublayer> sublayers_;
  Arena arena_;
  std::vector<Kept> kept_;
  std::vector<ProductBackward> products_;
  Context* context_ = nullptr;
  const Matrix* of_cached_ = nullptr;
};

void check(const TrainedLayer& args, const Card& card) {
  const Matrix& x = args.layers.x;
  require(args.lower == x.dtype || x.dtype == Dtype::kFloat32, "x must be float32, or not be cast");
  require(args.layers.count <= 2 && suits_backward(x, card),
          "the layer must have two sublayers, and tokens that TMA can read");
  const std::span sublayers(args.layers.sublayers, args.layers.count);
  for (const Sublayer& sublayer : sublayers) {
    require(
        (sublayer.body == Sublayer::kSelfAttention || sublayer.body == Sublayer::kFeedForward) &&
            !sublayer.branch_norm && !sublayer.branch_scale && !sublayer.query_norm &&
            !sublayer.key_norm && sublayer.norm.kind != Norm::kOffsetRms &&
            (sublayer.norm || sublayer.norm_first),
        "the layer has a part that only the ops can train");
    for (const Dense& dense : sublayer.inputs) {
      require(!dense.weight ||
                  (dense.weight.col_stride == 1) == (sublayer.inputs[0].weight.col_stride == 1),
              "the weights of one input must have one layout");
    }
  }
  each_dense(sublayers, [&](const Dense& dense) {
    require(dense.weight.rows % kWide == 0 && dense.weight.cols % kWide == 0 &&
                dense.weight.rows * dense.weight.cols < Index{1} << 32 &&
                suits_backward(stored(dense.weight), card) && is_packable(dense.bias),
            "the weights must be such that TMA can read them");
  });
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
