// Flash attention's forward, for dense and packed input.
#include "cuda/running_softmax.cuh"

namespace ff::cuda {
namespace {

// While one block's warps take exponentials, other blocks keep the tensor cores busy.
template <class T, int kWidth>
using Forward =
    std::conditional_t<std::is_same_v<T, float>, Blocking<T, kWidth, 4, kWidth <= 64 ? 32 : 16>,
                       Blocking<T, kWidth, 4, 64, kWidth <= 64 ? 3 : 2>>;

template <class B>
struct Storage {
  typename B::KeptTile queries;
  typename B::StepTile keys[2], values[2];
};

// A head is cut into `parts` tiles of queries. With `pieces` it has one query, and is cut into
// shares of its keys instead, whose results `join_pieces` puts together.
struct Parameters {
  Attention args;
  unsigned parts;
  float* pieces;
};

// Before normalisation.
struct Piece {
  float largest, total, values[kWidestHead];
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kBlocksAtOnce)
    attention_forward(const __grid_constant__ Parameters parameters) {
  follow_previous_kernel();
  using Scores = typename B::Scores;
  using Result = typename B::Result;
  const Attention& args = parameters.args;
  auto& shared = *reinterpret_cast<Storage<B>*>(shared_memory());
  const unsigned flat_head = blockIdx.x / parameters.parts, heads = args.query.heads;
  const int parts = parameters.parts, part = blockIdx.x % parts;
  const Head head(args, flat_head / heads, flat_head % heads);
  // The longest causal rows start first.
  const int first_query = parameters.pieces ? 0 : (parts - 1 - part) * B::kRows;
  if (first_query >= head.queries.count) return;
  const Interval seen = head.keys_seen(args, first_query, B::kRows);
  int start = seen.start(B::kStep), steps = seen.steps(B::kStep);
  if (parameters.pieces) {
    const int share = (steps + parts - 1) / parts;
    start += part * share * B::kStep;
    steps = max(0, min(share, steps - part * share));
  }
  // A warp past the last query only helps to load. Of a causal tile, each sees its own part.
  const int warp_query = first_query + B::warp_row();
  const int joint_query = first_query + B::warp_row() / B::kJointRows * B::kJointRows;
  const int warp_keys =
      joint_query < head.queries.count ? head.keys_seen(args, joint_query, B::kJointRows).end : 0;

  typename B::StepReader keys(head.per_key(args.key), start);
  typename B::StepReader values(head.per_key(args.value), start);
  Result gathered;
  RunningSoftmax<B> softmax(args);

  B::start_loading(shared.queries, head.per_query(args.query), first_query);
  const auto load = [&](int stage, int) {
    keys.start_next(shared.keys[stage]);
    values.start_next(shared.values[stage]);
  };
  pipeline<2>(steps, load, [&](int stage, int step) {
    const int first_key = start + step * B::kStep;
    const Scorer<B, false> scorer(args, head, first_query, first_key, floats_after<Storage<B>>());
    if (!scorer.load_bias() || first_key >= warp_keys) return;
    Scores scores;
    B::start_scores(scores, shared.queries, shared.keys[stage]);
    B::await(scores);
    softmax.weigh(scores, scorer);
    softmax.rescale(gathered);
    B::start_gathering(gathered, scores, shared.values[stage]);
    B::await(gathered);
  });

  if (warp_query >= head.queries.count) return;
  if (!parameters.pieces) return softmax.store(gathered, shared.queries, args, head, first_query);
  const float total = softmax.total(0);
  if (threadIdx.x >= 4) return;
  Piece& piece = reinterpret_cast<Piece*>(parameters.pieces)[blockIdx.x];
  if (threadIdx.x == 0) piece.largest = softmax.largest(0), piece.total = total;
  unrolled<Result::kOwnCols>([&](int c) { piece.values[Result::col(c)] = gathered(0, c); });
}

// A block for each head, and a thread for each column of its one row.
__global__ void __launch_bounds__(kWidestHead)
    join_pieces(const __grid_constant__ Parameters parameters) {
  follow_previous_kernel();
  const Attention& args = parameters.args;
  const unsigned heads = args.query.heads;
  const Head head(args, blockIdx.x / heads, blockIdx.x % heads);
  if (head.queries.count == 0) return;
  const Piece* pieces =
      reinterpret_cast<const Piece*>(parameters.pieces) + Index{blockIdx.x} * parameters.parts;
  const bool has_column = threadIdx.x < args.out.first.cols;
  const Exponential exp(args);
  float largest = -kInfinity, total = 0, gathered = 0;
  for (unsigned i = 0; i < parameters.parts; ++i) largest = fmaxf(largest, pieces[i].largest);
  for (unsigned i = 0; i < parameters.parts; ++i) {
    const float correction = exp(pieces[i].largest, shift_for(largest));
    total += pieces[i].total * correction;
    if (has_column) gathered += pieces[i].values[threadIdx.x] * correction;
  }
  if (has_column)
    store(head.per_query(args.out), 0, threadIdx.x, Pack<1>{gathered * normalizer(total)});
  if (threadIdx.x == 0) store_statistics(args, head, 0, largest, total);
}

// One query a head would leave most of the card idle, so its keys are shared out.
Index key_shares(const Attention& args, Index heads, const Card& card) {
  constexpr Index kMostShares = 32, kLeastKeys = 128;
  if (longest_query(args) != 1) return 1;
  return min(min(ceil_div(4 * card.multiprocessors, heads), args.max_keys / kLeastKeys),
             kMostShares);
}

template <class B>
void run_with(const Attention& args, Index heads, Context& context) {
  const Index shares = key_shares(args, heads, context.card);
  const Index parts = shares > 1 ? shares : ceil_div(longest_query(args), B::kRows);
  float* pieces =
      shares > 1 ? context.scratch(heads * parts * sizeof(Piece) / sizeof(float)) : nullptr;
  const Parameters parameters{args, static_cast<unsigned>(parts), pieces};
  launch(attention_forward<B>, heads * parts, B::kThreads,
         sizeof(Storage<B>) + Scorer<B, false>::shared_bytes(args), parameters, context);
  if (pieces) launch(join_pieces, heads, kWidestHead, 0, parameters, context);
}

}  // namespace

void run(const Attention& args, Context& context) {
  const Index heads = args.sequences * args.query.heads;
  if (heads == 0) return;
#ifdef FF_HOPPER
  if (hopper::runs_on(context.card) && hopper::takes(args)) return hopper::run(args, context);
#endif
  with_head_type(
      args, [&]<class T, int kWidth>() { run_with<Forward<T, kWidth>>(args, heads, context); });
}

const char* tensor_core_problem() {
  return problem_with(reinterpret_cast<const void*>(join_pieces));
}

}  // namespace ff::cuda
