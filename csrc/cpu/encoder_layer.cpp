// A whole encoder layer, for inference. The arithmetic is the other kernels'. What this adds is
// that their results stay in reused scratch memory, and that the caller crosses from Python once.
#include "cpu/block.h"
#include "cpu/entry_points.h"
#include "cpu/linear.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

void add_norm(const Norm& norm, const Matrix& x, const Matrix& residual, const Matrix& out,
              const Matrix& sum = {}) {
  add_norm_forward({x, residual, norm.weight, norm.bias, out, sum, norm.eps, true, {}});
}

Projection projection(const Dense& dense, const Matrix& out) {
  return {dense.weight, {out, dense.bias}};
}

void project_qkv(const EncoderLayer& args, Matrix x, const Matrix (&qkv)[3]) {
  const Buffer normed(args.norm_first ? x.rows : 0, x.cols);
  if (args.norm_first) {
    const Matrix input = input_for(args.query.weight, normed, x.rows, x.cols);
    add_norm(args.norm1, x, {}, input);
    x = input;
  }
  const Projection projections[] = {projection(args.query, qkv[0]), projection(args.key, qkv[1]),
                                    projection(args.value, qkv[2])};
  linear({x, projections, 3});
}

// Everything after attention, which treats each token by itself.
void finish_tokens(const EncoderLayer& args, const Matrix& x, const Matrix& context,
                   const Matrix& out) {
  const Buffer first(x.rows, x.cols), second(x.rows, x.cols);
  const Matrix branch = first.matrix(x.rows, x.cols);
  const Matrix normed = input_for(args.expand.weight, second, x.rows, x.cols);
  const Projection output = projection(args.output, branch);
  linear({context, &output, 1});
  FeedForward block{};
  block.x = normed;
  block.w1 = args.expand.weight;
  block.b1 = args.expand.bias;
  block.w2 = args.contract.weight;
  block.b2 = args.contract.bias;
  block.activation = args.activation;
  if (args.norm_first) {
    add_norm(args.norm2, branch, x, normed, branch);
    block.out = out;
    block.residual = branch;
    feed_forward(block);
  } else {
    add_norm(args.norm1, branch, x, normed);
    block.out = branch;
    feed_forward(block);
    add_norm(args.norm2, branch, normed, out);
  }
}

Index first_token(const EncoderLayer& args, Index sequence) {
  return args.offsets ? args.offsets[sequence] : sequence * args.length;
}

void run_sequences(const EncoderLayer& args, Range sequences) {
  const Index first = first_token(args, sequences.begin),
              tokens = first_token(args, sequences.end) - first;
  if (tokens == 0) return;
  const Matrix x = args.x.row_range(first, tokens), out = args.out.row_range(first, tokens);
  const Index width = args.query.weight.rows, weights = width * x.cols;
  const Buffer query(tokens, width), key(tokens, width), value(tokens, width);
  const Matrix qkv[] = {input_for(args.output.weight, query, tokens, width),
                        key.matrix(tokens, width), value.matrix(tokens, width)};
  for_each_token_tile(tokens, 3 * weights, width, [&](Index row, Index rows) {
    project_qkv(
        args, x.row_range(row, rows),
        {qkv[0].row_range(row, rows), qkv[1].row_range(row, rows), qkv[2].row_range(row, rows)});
  });
  attention_forward(args.self_attention(sequences.begin, sequences.size(), qkv[0], qkv[1], qkv[2]));
  const Index hidden = args.expand.weight.rows;
  for_each_token_tile(tokens, hidden * x.cols, hidden, [&](Index row, Index rows) {
    finish_tokens(args, x.row_range(row, rows), qkv[0].row_range(row, rows),
                  out.row_range(row, rows));
  });
}

void run_groups(void* context) {
  const EncoderLayer& args = *static_cast<const EncoderLayer*>(context);
  // Whole sequences, in near-equal groups whose Q, K and V are about as large as an L3 cache.
  const Index group = even_block(args.x.rows, thread_count() <= 2 ? 1536 : 3072);
  for (Index begin = 0, end = 0; begin < args.sequences; begin = end) {
    const Index limit = (first_token(args, begin) / group + 1) * group;
    while (++end < args.sequences && first_token(args, end) < limit) {
    }
    run_sequences(args, {begin, end});
  }
}

}  // namespace

void encoder_layer(const EncoderLayer& args) {
  const double cycles = product_cycles(args.x.rows, args.expand.weight.rows * args.x.cols);
  keep_workers_awake(workers_for(cycles, thread_count()), run_groups,
                     const_cast<EncoderLayer*>(&args));
}

}  // namespace ff::cpu::FF_ISA
