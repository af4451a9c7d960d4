// The second half of attention's backward: a block keeps a tile of keys and values, and steps
// through the queries of every head that shares them.
#include "cuda/attention_backward.cuh"

namespace ff::cuda {
namespace {

// The kernel is at the register limit, and from sm_100 on ptxas needs shorter steps not to spill.
#if __CUDA_ARCH__ >= 1000
template <class B>
using OnThisCard =
    Blocking<typename B::T, B::kWidth, 4, sizeof(typename B::T) == 2 ? B::kStep / 2 : B::kStep>;
#else
template <class B>
using OnThisCard = B;
#endif

template <class B>
struct Storage {
  typename B::KeptTile keys, values;
  typename B::StepTile queries[2], grads[2];
  QueryTerms terms[2][B::kStep];
};

struct Parameters {
  AttentionBackward args;
  const QueryTerms* terms;
  unsigned tiles;
};

template <class Planned>
__global__ void __launch_bounds__(Planned::kThreads, Planned::kBlocksAtOnce)
    attention_keys(const __grid_constant__ Parameters parameters) {
  follow_previous_kernel();
  using B = OnThisCard<Planned>;
  using Scores = typename B::Scores;
  const Attention& args = parameters.args.forward;
  auto& shared = *reinterpret_cast<Storage<B>*>(shared_memory());
  const unsigned flat_head = blockIdx.x / parameters.tiles, key_heads = args.key.heads;
  const int group = static_cast<unsigned>(args.query.heads) / key_heads;
  const int first_key = blockIdx.x % parameters.tiles * B::kRows;
  Head head(args, flat_head / key_heads, flat_head % key_heads * group);
  if (first_key >= head.keys.count) return;
  B::start_loading(shared.keys, head.per_key(args.key), first_key);
  B::start_loading(shared.values, head.per_key(args.value), first_key);

  const Interval seeing = head.queries_seeing(args, first_key, B::kRows);
  const int start = seeing.start(B::kStep), steps = seeing.steps(B::kStep);
  typename B::Result grad_key, grad_value;
  FF_ROLLED
  for (; head.head < (head.key_head + 1) * group; ++head.head) {
    typename B::StepReader queries(head.per_query(args.query), start);
    typename B::StepReader grad_out(head.per_query(parameters.args.grad_out), start);
    const auto load = [&](int stage, int step) {
      const int query = start + step * B::kStep + threadIdx.x;
      queries.start_next(shared.queries[stage]);
      grad_out.start_next(shared.grads[stage]);
      if (threadIdx.x < B::kStep) {
        copy_async(&shared.terms[stage][threadIdx.x], parameters.terms + head.flat(args, query),
                   query < head.queries.count);
      }
    };
    pipeline<2>(steps, load, [&](int stage, int step) {
      const Scorer<B, true> scorer(args, head, start + step * B::kStep, first_key,
                                   floats_after<Storage<B>>());
      if (!scorer.load_bias()) return;
      Scores weights, grads;
      B::start_scores(weights, shared.keys, shared.queries[stage]);
      B::start_scores(grads, shared.values, shared.grads[stage]);
      B::await(weights, grads);
      differentiate_by_keys(args, scorer, weights, grads,
                            [&](int query) { return shared.terms[stage][query]; });
      B::start_gathering(grad_value, weights, shared.grads[stage]);
      B::start_gathering(grad_key, grads, shared.queries[stage]);
      B::await(grad_value, grad_key);
    });
  }

  // Found again, because keeping its keys through the loop would spill.
  const Head owner(args, flat_head / key_heads, head.head - 1);
  if (parameters.args.grad_key) {
    grad_key.each([&](int r, int c) { grad_key(r, c) *= args.scale; });
    grad_key.store(shared.keys, B::warp_row(), owner.per_key(parameters.args.grad_key), first_key);
  }
  if (parameters.args.grad_value) {
    grad_value.store(shared.values, B::warp_row(), owner.per_key(parameters.args.grad_value),
                     first_key);
  }
}

}  // namespace

void run(const AttentionBackward& args, Context& context) {
  const Attention& forward = args.forward;
  for (const MatrixGrid* grad :
       {&args.grad_out, &args.grad_query, &args.grad_key, &args.grad_value}) {
    require(!*grad || grad->first.dtype == forward.query.first.dtype,
            "gradients must have the query's dtype");
  }
  require(forward.query.heads > 0 || forward.key.heads == 0,
          "keys without query heads have no CUDA kernel");
  const Index queries = forward.query.samples * forward.query.heads * forward.query.first.rows;
  auto* terms =
      reinterpret_cast<QueryTerms*>(context.scratch(queries * sizeof(QueryTerms) / sizeof(float)));
#ifdef FF_HOPPER
  if (hopper::runs_on(context.card) && hopper::takes(args))
    return hopper::run(args, terms, context);
#endif
  run_queries(args, terms, context);
  if (!args.grad_key && !args.grad_value) return;
  with_head_type(forward, [&]<class T, int kWidth>() {
    using B = Backward<T, kWidth>;
    const Index tiles = ceil_div(forward.max_keys, B::kRows);
    launch(attention_keys<B>, forward.sequences * forward.key.heads * tiles, B::kThreads,
           sizeof(Storage<B>) + Scorer<B, true>::shared_bytes(forward),
           Parameters{args, terms, static_cast<unsigned>(tiles)}, context);
  });
}

}  // namespace ff::cuda
