// A whole encoder layer, for inference: seven launches of the other files' kernels. A small batch
// is bound by the host, which this way crosses from Python once and allocates once.
#include "cuda/pack.cuh"

namespace ff::cuda {

void run(const EncoderLayer& args, Context& context) {
  const Index tokens = args.x.rows, width = args.x.cols;
  const Index inner = args.query.weight.rows, hidden_width = args.expand.weight.rows;
  if (tokens == 0) return;
  const Index widths =
      3 * round_up(inner, kWide) + 2 * round_up(width, kWide) + round_up(hidden_width, kWide);
  char* memory = reinterpret_cast<char*>(
      context.scratch(tokens * widths * size_of(args.x.dtype) / sizeof(float)));
  const auto take = [&](Index cols) {
    const Matrix matrix{memory, args.x.dtype, tokens, cols, round_up(cols, kWide), 1};
    memory = matrix.at(tokens, 0);
    return matrix;
  };
  const Matrix query = take(inner), key = take(inner), value = take(inner);
  const Matrix branch = take(width), normed = take(width), hidden = take(hidden_width);

  const auto add_norm = [&](const Norm& norm, const Matrix& x, const Matrix& residual,
                            const Matrix& out, const Matrix& sum = {}) {
    run(AddNormForward{x, residual, norm.weight, norm.bias, out, sum, norm.eps, true, {}}, context);
  };
  const auto project = [&](const Matrix& x, const Dense& dense, Epilogue epilogue) {
    epilogue.bias = dense.bias;
    const Projection projection{dense.weight, epilogue};
    run(Linear{x, &projection, 1}, context);
  };

  if (args.norm_first) add_norm(args.norm1, args.x, {}, normed);
  const Projection projections[] = {{args.query.weight, {query, args.query.bias}},
                                    {args.key.weight, {key, args.key.bias}},
                                    {args.value.weight, {value, args.value.bias}}};
  run(Linear{args.norm_first ? normed : args.x, projections, 3}, context);
  // A block reads its own queries before it writes the result over them.
  run(args.self_attention(0, args.sequences, query, key, value), context);
  project(query, args.output, {branch});
  if (args.norm_first) {
    add_norm(args.norm2, branch, args.x, normed, branch);
  } else {
    add_norm(args.norm1, branch, args.x, normed);
  }
  project(normed, args.expand, {.out = hidden, .activation = args.activation});
  if (args.norm_first) {
    project(hidden, args.contract, {.out = args.out, .residual = branch});
  } else {
    project(hidden, args.contract, {branch});
    add_norm(args.norm2, branch, normed, args.out);
  }
}

}  // namespace ff::cuda
