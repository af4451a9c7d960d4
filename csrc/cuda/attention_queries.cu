// The first half of attention's backward: a block keeps a tile of queries and steps through the
// keys.
#include "cuda/attention_backward.cuh"
#include "cuda/column_sums.cuh"

namespace ff::cuda {
namespace {

template <class B>
struct Storage {
  typename B::KeptTile queries, grads;
  typename B::StepTile keys[2], values[2];
};

// Samples and heads that share a bias add to the same gradient. They are dealt to `samples` by
// `heads` owners, which take theirs in turn, and each owner of a shared part has its own copy of
// the sums. If the queries share the bias too, so has each tile of them. Without a gradient for the
// bias, every head is an owner.
struct Parameters {
  AttentionBackward args;
  QueryTerms* terms;
  int samples, heads, tiles;
  Matrix bias_sums;  // one row for each copy
};

// The sum of dO O over a query's row, by the four lanes that share it.
template <int W>
FF_DEVICE float row_product(const Matrix& grad, const Matrix& out, int query) {
  float sum = 0;
  FF_ROLLED
  for (int col = threadIdx.x % 4 * W; col < out.cols && query < out.rows; col += 4 * W) {
    const Fetched<W> grad_bits = fetch<W>(grad, query, col), out_bits = fetch<W>(out, query, col);
    const Pack<W> a = decode(grad_bits, grad.dtype), b = decode(out_bits, out.dtype);
    unrolled<W>([&](int i) { sum += a[i] * b[i]; });
  }
  return sum;
}

// Adds a tile of dS, from shared memory, to this block's sums: as it is, down its columns, or for a
// relative bias down its diagonals.
template <class B>
FF_DEVICE void add_to_bias_sums(const Parameters& parameters, const Head& head,
                                const Scorer<B, false>& scorer, const float* tile, int first_query,
                                int first_key) {
  constexpr int kPitch = Scorer<B, false>::kPitch;
  const MatrixGrid& shape = parameters.args.grad_bias;
  const unsigned owner = blockIdx.x / parameters.tiles;
  const int sample_owner = owner / parameters.heads, head_owner = owner % parameters.heads;
  const bool own_samples = shape.samples > 1, own_heads = shape.heads > 1,
             own_rows = shape.first.rows > 1;
  Index copy = own_samples ? 0 : sample_owner;
  if (!own_heads) copy = copy * parameters.heads + head_owner;
  if (!own_rows) copy = copy * parameters.tiles + blockIdx.x % parameters.tiles;
  // The strides of what is shared are 0.
  float* sums = reinterpret_cast<float*>(parameters.bias_sums.at(copy, 0)) +
                sample_owner * shape.sample_stride + head_owner * shape.head_stride;
  const int rows = min(B::kRows, head.queries.count - first_query),
            cols = min(B::kStep, head.keys.count - first_key);
  if (own_rows) {
    FF_ROLLED
    for (int i = threadIdx.x; i < rows * B::kStep; i += B::kThreads) {
      const int row = i / B::kStep, col = i % B::kStep;
      if (col < cols)
        sums[(first_query + row) * shape.first.row_stride + first_key + col] +=
            tile[row * kPitch + col];
    }
    return;
  }
  const int slant = parameters.args.forward.mask ? 0 : 1;
  sums += slant ? scorer.table_start() + B::kRows - 1 : first_key;
  FF_ROLLED
  for (int line = threadIdx.x - slant * (rows - 1); line < cols; line += B::kThreads) {
    float sum = 0;
    FF_ROLLED
    for (int row = max(0, -line); row < rows && line + slant * row < cols; ++row) {
      sum += tile[row * kPitch + line + slant * row];
    }
    sums[line] += sum;
  }
}

template <class B>
FF_DEVICE void differentiate_tile(const Parameters& parameters, const Head& head, int first_query) {
  using Scores = typename B::Scores;
  const Attention& args = parameters.args.forward;
  auto& shared = *reinterpret_cast<Storage<B>*>(shared_memory());
  float* const floats = floats_after<Storage<B>>();
  const int warp_query = first_query + B::warp_row();
  const Matrix grad_out = head.per_query(parameters.args.grad_out);
  B::start_loading(shared.queries, head.per_query(args.query), first_query);
  B::start_loading(shared.grads, grad_out, first_query);

  // Delta is dO . O, unless a float32 gradient would show the rounding in a half-precision O. Then
  // a first pass over the keys sums it.
  const bool sums_delta =
      parameters.bias_sums && parameters.args.grad_bias.first.dtype != args.out.first.dtype;
  QueryTerms terms[Scores::kOwnRows];
  unrolled<Scores::kOwnRows>([&](int r) {
    const int query = warp_query + Scores::row(r);
    const Matrix out = head.per_query(args.out);
    terms[r] = QueryTerms::without_delta(args, head, query);
    if (sums_delta) return;
    terms[r].delta = is_packable(grad_out) && is_packable(out)
                         ? row_product<kWide>(grad_out, out, query)
                         : row_product<1>(grad_out, out, query);
  });

  const Exponential exp(args);
  const bool has_gradients = parameters.args.grad_query || parameters.bias_sums;
  const Interval seen = head.keys_seen(args, first_query, B::kRows);
  const int start = seen.start(B::kStep), steps = has_gradients ? seen.steps(B::kStep) : 0;
  typename B::Result grad_query;
  FF_ROLLED
  for (int pass = sums_delta ? 0 : 1; pass < 2; ++pass) {
    if (pass == 1) unrolled<Scores::kOwnRows>([&](int r) { terms[r].complete(terms[r].delta); });
    typename B::StepReader keys(head.per_key(args.key), start),
        values(head.per_key(args.value), start);
    const auto load = [&](int stage, int) {
      keys.start_next(shared.keys[stage]);
      values.start_next(shared.values[stage]);
    };
    pipeline<2>(steps, load, [&](int stage, int step) {
      const int first_key = start + step * B::kStep;
      const Scorer<B, false> scorer(args, head, first_query, first_key, floats);
      if (!scorer.load_bias()) return;
      Scores weights, grads;
      B::start_scores(weights, shared.queries, shared.keys[stage]);
      B::await(weights);
      scorer.finish(weights);
      B::start_scores(grads, shared.grads, shared.values[stage]);
      Scores::each([&](int r, int c) { weights(r, c) = exp(weights(r, c), terms[r].shift); });
      B::await(grads);
      scorer.each_with_dropout([&](int r, int c, float kept) { grads(r, c) *= kept; });
      if (pass == 0) {
        Scores::each(
            [&](int r, int c) { terms[r].delta += weights(r, c) * terms[r].factor * grads(r, c); });
        return;
      }
      Scores::each(
          [&](int r, int c) { grads(r, c) = terms[r].gradient(weights(r, c), grads(r, c)); });
      B::start_gathering(grad_query, grads, shared.keys[stage]);
      B::await(grad_query);
      if (!parameters.bias_sums) return;
      __syncthreads();  // dS takes the place of the bias
      grads.write(
          [&](int row, int col) { return floats + (B::warp_row() + row) * scorer.kPitch + col; });
      __syncthreads();
      add_to_bias_sums(parameters, head, scorer, floats, first_query, first_key);
    });
  }

  unrolled<Scores::kOwnRows>(
      [&](int r) { terms[r].store(parameters.terms, args, head, warp_query + Scores::row(r)); });
  if (parameters.args.grad_query) {
    grad_query.each([&](int r, int c) { grad_query(r, c) *= args.scale; });
    grad_query.store(shared.queries, B::warp_row(), head.per_query(parameters.args.grad_query),
                     first_query);
  }
}

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kBlocksAtOnce)
    attention_queries(const __grid_constant__ Parameters parameters) {
  follow_previous_kernel();
  const Attention& args = parameters.args.forward;
  const int owner = blockIdx.x / parameters.tiles;
  const int first_query = (parameters.tiles - 1 - blockIdx.x % parameters.tiles) * B::kRows;
  FF_ROLLED
  for (int sequence = owner / parameters.heads; sequence < args.sequences;
       sequence += parameters.samples) {
    FF_ROLLED
    for (int index = owner % parameters.heads; index < args.query.heads;
         index += parameters.heads) {
      const Head head(args, sequence, index);
      if (first_query >= head.queries.count) continue;
      differentiate_tile<B>(parameters, head, first_query);
      __syncthreads();  // before the next head's queries replace this one's gradient
    }
  }
}

// Chooses the owners, with just enough copies to fill the card, and makes the zeroed sums.
ColumnSums plan_bias_gradient(Parameters& parameters, Context& context) {
  const Attention& args = parameters.args.forward;
  const MatrixGrid& shape = parameters.args.grad_bias;
  const Index matrix = shape.first.rows * shape.first.cols,
              elements = shape.samples * shape.heads * matrix;
  const auto has_stride = [&](Index size, Index stride, Index dense) {
    return size == 1 || elements == 0 || stride == dense;
  };
  require(has_stride(shape.first.cols, shape.first.col_stride, 1) &&
              has_stride(shape.first.rows, shape.first.row_stride, shape.first.cols) &&
              has_stride(shape.heads, shape.head_stride, matrix) &&
              has_stride(shape.samples, shape.sample_stride, shape.heads * matrix) &&
              (shape.samples == 1 || (args.mask && shape.samples == args.sequences)) &&
              (shape.heads == 1 || shape.heads == args.query.heads),
          "grad_bias must be contiguous, and broadcast to the scores");
  const Matrix out{shape.first.data, shape.first.dtype, 1, elements, 0, 1};
  // Softmax ignores what is added to every key alike, so such a bias has a gradient of zero.
  const Index blocks = args.sequences * args.query.heads * parameters.tiles;
  if (shape.first.cols <= 1 || blocks == 0) return {out, 0, context};

  Index copies = shape.first.rows > 1 ? 1 : parameters.tiles;
  Index wanted =
      ceil_div(4 * context.card.multiprocessors, shape.samples * shape.heads * parameters.tiles);
  const auto deal = [&](int& owners) {
    owners = min(Index{owners}, wanted);
    wanted = ceil_div(wanted, owners);
    copies *= owners;
  };
  if (shape.samples == 1) deal(parameters.samples);
  if (shape.heads == 1) deal(parameters.heads);
  const ColumnSums sums(out, copies, context);
  check(cudaMemsetAsync(sums.partials.data, 0, copies * elements * sizeof(float),
                        static_cast<cudaStream_t>(context.stream)),
        "zeroing the bias's gradient");
  parameters.bias_sums = sums.partials;
  return sums;
}

}  // namespace

void run_queries(const AttentionBackward& args, QueryTerms* terms, Context& context) {
  const Attention& forward = args.forward;
  with_head_type(forward, [&]<class T, int kWidth>() {
    using B = Backward<T, kWidth>;
    const int tiles = ceil_div(longest_query(forward), B::kRows);
    Parameters parameters{
        args,  terms, static_cast<int>(forward.sequences), static_cast<int>(forward.query.heads),
        tiles, {}};
    const ColumnSums grad_bias =
        args.grad_bias ? plan_bias_gradient(parameters, context) : ColumnSums{};
    launch(attention_queries<B>, Index{parameters.samples} * parameters.heads * tiles, B::kThreads,
           sizeof(Storage<B>) + Scorer<B, false>::shared_bytes(forward, !!parameters.bias_sums),
           parameters, context);
    finish(grad_bias, {}, context);
  });
}

}  // namespace ff::cuda
