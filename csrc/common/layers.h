// The loop over a stack's sublayers, for inference on the CPU and with CUDA. The arithmetic is the
// other kernels'. What this adds is that Python is left once, and that what passes between kernels
// stays in reused scratch memory.
//
// Only attention mixes tokens. So all that lies between two attentions (the output projection, the
// feed-forward, the norms and the next projections) runs on one tile of tokens after another.
//
// A Runner has run(...) for each kernel's arguments, for_each_tile(tokens, weights, width, body),
// and a type Buffer(runner, rows, cols), whose `values()` and `input_for(weight)` are matrices.
#pragma once

#include "common/arguments.h"

namespace ff {

template <class Runner>
class LayerLoop {
 public:
  // For `count` sequences from `first` on. Their tokens, from `first_token` on, are the rows of
  // `x`.
  LayerLoop(Runner& runner, const Layers& args, Index first, Index count, Index first_token,
            const Matrix& x, const Matrix& memory, const Matrix& out)
      : runner_(runner),
        args_(args),
        first_(first),
        count_(count),
        first_token_(first_token),
        x_(x),
        memory_(memory),
        out_(out),
        stream_(runner, x.rows, x.cols),
        pooled_(runner, args.pooled < 0 ? 0 : count, x.cols),
        query_(runner, x.rows, args.widest_attention),
        key_(runner, max(x.rows, memory.rows), args.widest_attention),
        value_(runner, max(x.rows, memory.rows), args.widest_attention) {}

  void run() {
    Matrix x = x_, stream = as_stream(stream_);
    // Sublayer `begin` is an attention that has left its result in place of its queries.
    for (Index begin = -1, end = 0;; begin = end++) {
      while (end < args_.count && !args_.sublayers[end].attends()) ++end;
      const bool is_last = end == args_.count, pools = end == args_.pooled;
      const Index from = max(begin, 0);
      for_each_tile(x.rows, from, end, [&](Index row, Index rows) {
        Matrix tile = x.row_range(row, rows);
        for (Index i = from; i < end; ++i) {
          const Matrix sum = (is_last && i + 1 == end ? out_ : stream).row_range(row, rows);
          finish(args_.sublayers[i], tile, row, sum);
          tile = sum;
        }
        if (is_last) return;
        const Sublayer& next = args_.sublayers[end];
        project(next, tile, row, !pools, next.body == Sublayer::kSelfAttention);
        if (!next.cos) return;
        const Matrix cos = next.cos.row_range(first_token_ + row, rows),
                     sin = next.sin.row_range(first_token_ + row, rows);
        if (!pools) rotate(queries(next, row, rows), cos, sin, next.query_norm);
        rotate(per_key(key_, next, row, rows), cos, sin, next.key_norm);
      });
      if (is_last) return;

      const Sublayer& attention = args_.sublayers[end];
      const bool is_cross = attention.body == Sublayer::kCrossAttention;
      const Index keys = is_cross ? memory_.rows : x.rows;
      if (end > from) x = stream;
      if (is_cross && keys > 0) {
        for_each_tile(keys, end, end, [&](Index row, Index rows) {
          project_normed(attention, memory_.row_range(row, rows), row, false, true);
        });
      } else if (pools) {
        stream = as_stream(pooled_);
        runner_.run(
            PooledRows{x, stream, args_.offsets.from(first_), args_.length, args_.pools_last});
        x = stream;
        project(attention, x, 0, true, false);
        if (attention.cos) {
          rotate(queries(attention, 0, count_), args_.pooled_cos.row_range(first_, count_),
                 args_.pooled_sin.row_range(first_, count_), attention.query_norm);
        }
      }
      const Attention call = attention_of(attention, x.rows, keys, pools);
      if (attention.cached_keys && keys > 0) {
        runner_.run(
            CachedRows{{per_key(key_, attention, 0, keys), per_key(value_, attention, 0, keys)},
                       {call.key, call.value}});
      }
      runner_.run(call);
    }
  }

 private:
  using Buffer = typename Runner::Buffer;

  // After a norm, the residual stream is itself a product's input.
  Matrix as_stream(const Buffer& buffer) const {
    const Sublayer& first = args_.sublayers[0];
    return first.norm_first ? buffer.values() : buffer.input_for(first.output.weight);
  }

  Matrix queries(const Sublayer& attention, Index row, Index rows) const {
    const Matrix all = query_.input_for(args_.sublayers[0].output.weight);
    return all.block(row, 0, rows, attention.output.weight.cols);
  }

  static Matrix per_key(const Buffer& buffer, const Sublayer& attention, Index row, Index rows) {
    return buffer.values().block(row, 0, rows, attention.inputs[1].weight.rows);
  }

  // Tiles are sized for the widest of sublayers `from` to `last`.
  template <class Body>
  void for_each_tile(Index tokens, Index from, Index last, Body body) {
    Index width = 0, weights = 0;
    for (Index i = from; i <= min(last, args_.count - 1); ++i) {
      const Matrix& weight = args_.sublayers[i].output.weight;
      const Index products = args_.sublayers[i].body == Sublayer::kFeedForward ? 1 : 3;
      width = max(width, weight.cols);
      weights = max(weights, products * weight.rows * weight.cols);
    }
    runner_.for_each_tile(tokens, weights, width, body);
  }

  void add_norm(const Norm& norm, const Matrix& x, const Matrix& residual, const Matrix& out) {
    runner_.run(AddNormForward{x,
                               residual,
                               norm.weight,
                               norm.bias,
                               out,
                               {},
                               norm.eps,
                               norm.kind == Norm::kLayer,
                               {},
                               norm.weight_offset()});
  }

  // In place, while the projection's result is still in cache.
  void rotate(const Matrix& x, const Matrix& cos, const Matrix& sin, const Norm& norm) {
    runner_.run(Rotary{x, cos, sin, norm.weight, x, norm.eps, norm.weight_offset(), false});
  }

  static Projection projection_of(const Dense& dense, Epilogue epilogue) {
    epilogue.bias = dense.bias;
    return {dense.weight, epilogue, dense.first_output};
  }

  void multiply(const Matrix& x, const Dense& dense, const Epilogue& epilogue) {
    const Projection projection = projection_of(dense, epilogue);
    runner_.run(Linear{x, &projection, 1});
  }

  // Calls body with the sublayer's input: x, after any norm that comes first.
  template <class Body>
  void with_input(const Sublayer& sublayer, const Matrix& x, Body body) {
    if (!sublayer.norm_first || !sublayer.norm) return body(x);
    const Buffer buffer(runner_, x.rows, x.cols);
    const Matrix normed = buffer.input_for(sublayer.inputs[0].weight);
    add_norm(sublayer.norm, x, {}, normed);
    body(normed);
  }

  void project(const Sublayer& attention, const Matrix& x, Index row, bool query, bool keys) {
    with_input(attention, x,
               [&](const Matrix& input) { project_normed(attention, input, row, query, keys); });
  }

  void project_normed(const Sublayer& attention, const Matrix& x, Index row, bool query,
                      bool keys) {
    const Matrix q = queries(attention, row, x.rows);
    const Dense* dense = attention.inputs;
    const Projection all[] = {projection_of(dense[0], {q}),
                              projection_of(dense[1], {per_key(key_, attention, row, x.rows)}),
                              projection_of(dense[2], {per_key(value_, attention, row, x.rows)})};
    runner_.run(Linear{x, query ? all : all + 1, query + 2 * keys});
  }

  // All of a sublayer that follows its attention, or all of a feed-forward. `sum` may be x.
  void finish(const Sublayer& sublayer, const Matrix& x, Index row, const Matrix& sum) {
    if (sublayer.body == Sublayer::kHead) {
      return with_input(sublayer, x,
                        [&](const Matrix& input) { multiply(input, sublayer.inputs[0], {sum}); });
    }
    if (sublayer.attends()) return add_output(sublayer, queries(sublayer, row, x.rows), x, sum);
    const Buffer buffer(runner_, x.rows, sublayer.output.weight.cols);
    const Matrix hidden = buffer.input_for(sublayer.output.weight);
    with_input(sublayer, x, [&](const Matrix& input) {
      const Dense &expand = sublayer.inputs[0], &up = sublayer.inputs[1];
      // Each element of the gate is read just before its place is written.
      if (up.weight) multiply(input, up, {hidden});
      multiply(input, expand,
               {.out = hidden,
                .activation = sublayer.activation,
                .gate = up.weight ? hidden : Matrix{}});
    });
    add_output(sublayer, hidden, x, sum);
  }

  void add_output(const Sublayer& sublayer, const Matrix& inner, const Matrix& x,
                  const Matrix& sum) {
    const Matrix& scale = sublayer.branch_scale;
    if (sublayer.norm_first && !sublayer.branch_norm)
      return multiply(inner, sublayer.output, {.out = sum, .gate = scale, .residual = x});
    const Buffer buffer(runner_, x.rows, x.cols);
    const Matrix branch = buffer.values();
    multiply(inner, sublayer.output, {.out = branch, .gate = scale});
    if (!sublayer.norm_first) return add_norm(sublayer.norm, branch, x, sum);
    add_norm(sublayer.branch_norm, branch, {}, branch);
    runner_.run(ActivationForward{branch, {.out = sum, .residual = x}});
  }

  // The result replaces the queries: a kernel reads its own before it writes over them.
  Attention attention_of(const Sublayer& attention, Index rows, Index keys, bool pools) const {
    const Index sharers = attention.body == Sublayer::kCrossAttention ? args_.sharers : 1;
    const Index first = first_ / sharers, count = count_ / sharers;
    const Index samples = args_.offsets ? 1 : count, size = attention.head_size;
    const Index heads = attention.output.weight.cols / size;
    Attention args{};
    args.query = args.out = MatrixGrid::of_heads(queries(attention, 0, rows), samples, size);
    args.key = MatrixGrid::of_heads(per_key(key_, attention, 0, keys), samples, size);
    args.value = MatrixGrid::of_heads(per_key(value_, attention, 0, keys), samples, size);
    if (attention.cached_keys) {
      args.key = attention.cached_keys.sample_range(first, samples);
      args.value = attention.cached_values.sample_range(first, samples);
    }
    args.mask = attention.mask;
    const bool pools_last = pools && args_.pools_last;
    args.mask.first =
        attention.mask.at(first, 0).row_range(pools_last ? args_.length - 1 : 0, rows / samples);
    args.relative_bias = attention.relative_bias;
    args.query_offsets = (pools ? args_.pooled_offsets : args_.offsets).from(first_);
    args.key_offsets = args_.offsets.from(first_);
    args.sequences = count;
    args.max_keys = args_.offsets ? args_.length : args.key.first.rows;
    args.max_queries = pools ? 1 : sharers * args_.length;
    if (pools && args.relative_bias)
      args.relative_bias =
          args.relative_bias.block(0, pools_last ? 0 : args_.length - 1, heads, args_.length);
    args.scale = attention.scale;
    args.window = attention.window;
    args.window.is_causal &= !pools_last;
    return args;
  }

  Runner& runner_;
  const Layers& args_;
  const Index first_, count_, first_token_;
  const Matrix x_, memory_, out_;
  const Buffer stream_, pooled_, query_, key_, value_;
};

}  // namespace ff
