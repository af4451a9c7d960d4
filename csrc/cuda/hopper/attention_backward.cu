// Flash attention's backward on wgmma and TMA, without a bias.
#include "cuda/attention_backward.cuh"

#include <algorithm>

#include "cuda/hopper/bands.cuh"

namespace ff::cuda::hopper {
namespace {

// The queries' kernel reads the forward's result where the keys' kernel reads the terms.
enum { kQuery, kGrad, kKey, kValue, kOut, kTerms = kOut };

struct BackwardParameters {
  Source sources[5];
  Attention args;
  Schedule schedule;
  MatrixGrid results[2];
  QueryTerms* terms;
};

template <class Work>
void launch_backward(const AttentionBackward& args, const MatrixGrid& fifth,
                     const MatrixGrid& first_result, const MatrixGrid& second_result,
                     QueryTerms* terms, const Context& context) {
  using B = typename Work::B;
  const Attention& forward = args.forward;
  constexpr int kQueries = B::kByKeys ? B::kStep : kBand, kKeys = B::kByKeys ? kBand : B::kStep;
  launch_attention<Work>({{Source::per_query(forward.query, forward, kQueries),
                           Source::per_query(args.grad_out, forward, kQueries),
                           Source::per_key(forward.key, forward, kKeys),
                           Source::per_key(forward.value, forward, kKeys),
                           Source::per_query(fifth, forward, kQueries)},
                          forward,
                          {},
                          {first_result, second_result},
                          terms},
                         context);
}

// Calls body(slot, first) for each step, once it has arrived.
template <int kStep, class Steps, class Body>
FF_DEVICE void each_step(Cursor<Steps>& cursor, int first, int steps, Body body) {
  FF_ROLLED
  for (; steps > 0; --steps, first += kStep) {
    const auto place = cursor.next();
    cursor.ring.wait_until_filled(place);
    body(cursor.ring[place], first);
    cursor.ring.release(place);
  }
}

template <class T, int kWidth>
class OfQueries {
 public:
  using B = Banding<T, kWidth, 64>;
  using Parameters = BackwardParameters;
  struct Band {
    typename B::BandTile queries, grads, outs;
  };
  struct Slot {
    typename B::StepTile keys, values;
  };
  using Bands = Ring<Band, kWidth == 64 ? 6 : 2>;
  using Steps = Ring<Slot, kWidth == 64 ? 4 : 3>;
  static constexpr int kSlotsInStep = 1;

  static FF_DEVICE void load_band(const Parameters& parameters, Band& band, Barrier& filled,
                                  const Head& head, int first) {
    parameters.sources[kQuery].copy_queries(band.queries, filled, head, first);
    parameters.sources[kGrad].copy_queries(band.grads, filled, head, first);
    parameters.sources[kOut].copy_queries(band.outs, filled, head, first);
  }
  static FF_DEVICE void load_step(const Parameters& parameters, Slot& slot, Barrier& filled,
                                  const Head& head, int first, int) {
    parameters.sources[kKey].copy_keys(slot.keys, filled, head, first);
    parameters.sources[kValue].copy_keys(slot.values, filled, head, first);
  }

  FF_DEVICE OfQueries(const Parameters& parameters, Band& band, const Head& head, int first_query)
      : parameters_(parameters), band_(band), first_query_(first_query) {
    unrolled<kOwnRows>(
        [&](int r) { terms_[r] = QueryTerms::without_delta(parameters.args, head, query(r)); });
  }

  FF_DEVICE void begin() {
    unrolled<kOwnRows>([&](int r) {
      float sum = 0;
      unrolled<kWidth / 4 / kWide>([&](int i) {
        const int row = query(r) - first_query_,
                  col = (threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8) * kWide;
        const Pack<kWide> products = pack_at(band_.grads, row, col) * pack_at(band_.outs, row, col);
        unrolled<kWide>([&](int j) { sum += products[j]; });
      });
      terms_[r].complete(sum);
    });
  }

  FF_DEVICE void take_steps(Cursor<Steps>& cursor, const Head head, int first, int steps) {
    const Attention& args = parameters_.args;
    const Exponential exp(args);
    each_step<B::kStep>(cursor, first, steps, [&](const Slot& slot, int first_key) {
      const Scorer<B, false> scorer(args, head, first_query_, first_key, nullptr);
      Scores weights, grads;
      start_group_scores(weights, band_.queries, slot.keys);
      start_group_scores(grads, band_.grads, slot.values);
      wait_for_products<1>();
      pin(weights.blocks[0]);
      scorer.finish(weights);
      Scores::each([&](int r, int c) { weights(r, c) = exp(weights(r, c), terms_[r].shift); });
      pin(weights.blocks[0]);
      wait_for_products<0>();
      pin(grads.blocks[0]);
      scorer.each_with_dropout([&](int r, int c, float kept) {
        weights(r, c) = terms_[r].gradient(weights(r, c), grads(r, c) * kept);
      });
      start_group_gathering(grad_query_, Weights<T, B::kStep>(weights), slot.keys);
      wait_for_products<0>();
      pin(grad_query_.blocks[0]);
    });
  }

  FF_DEVICE void store(const Head& head) {
    const Attention& args = parameters_.args;
    unrolled<kOwnRows>([&](int r) { terms_[r].store(parameters_.terms, args, head, query(r)); });
    if (!parameters_.results[0]) return;
    grad_query_.each([&](int r, int c) { grad_query_(r, c) *= args.scale; });
    grad_query_.store(band_.queries, B::warp_row(), head.per_query(parameters_.results[0]),
                      first_query_);
  }

 private:
  using Scores = typename B::Scores;
  static constexpr int kOwnRows = Scores::kOwnRows;

  FF_DEVICE int query(int r) const { return first_query_ + B::warp_row() + Scores::row(r); }

  static FF_DEVICE Pack<kWide> pack_at(const typename B::BandTile& tile, int row, int col) {
    const uint4 words = *reinterpret_cast<const uint4*>(tile.at(row, col));
    return decode(Fetched<kWide>{words.x, words.y, words.z, words.w}, kDtype<T>);
  }

  const Parameters& parameters_;
  Band& band_;
  const int first_query_;
  QueryTerms terms_[kOwnRows];
  typename B::Result grad_query_;
};

template <class T, int kWidth>
class OfKeys {
 public:
  // Two sums leave registers for half a step.
  using B = Banding<T, kWidth, 32, true>;
  using Parameters = BackwardParameters;
  struct Band {
    typename B::BandTile keys, values;
  };
  struct Slot {
    typename B::StepTile queries, grads;
    Tile<T, B::kStep, 64> terms;  // at the start of each row
  };
  using Bands = Ring<Band, 2 * B::kGroups>;
  using Steps = Ring<Slot, ((220 << 10) - sizeof(Bands)) / sizeof(Slot)>;
  static constexpr int kSlotsInStep = 1;

  static FF_DEVICE void load_band(const Parameters& parameters, Band& band, Barrier& filled,
                                  const Head& head, int first) {
    parameters.sources[kKey].copy_keys(band.keys, filled, head, first);
    parameters.sources[kValue].copy_keys(band.values, filled, head, first);
  }
  static FF_DEVICE void load_step(const Parameters& parameters, Slot& slot, Barrier& filled,
                                  const Head& head, int first, int) {
    parameters.sources[kQuery].copy_queries(slot.queries, filled, head, first);
    parameters.sources[kGrad].copy_queries(slot.grads, filled, head, first);
    parameters.sources[kTerms].copy_queries(slot.terms, filled, head, first);
  }

  FF_DEVICE OfKeys(const Parameters& parameters, Band& band, const Head&, int first_key)
      : parameters_(parameters), band_(band), first_key_(first_key) {}

  FF_DEVICE void begin() {}

  FF_DEVICE void take_steps(Cursor<Steps>& cursor, const Head& head, int first, int steps) {
    const Attention& args = parameters_.args;
    each_step<B::kStep>(cursor, first, steps, [&](const Slot& slot, int first_query) {
      typename B::Scores weights, grads;
      start_group_scores(weights, band_.keys, slot.queries);
      start_group_scores(grads, band_.values, slot.grads);
      Products<T, B::kStep>::await(weights, grads);
      differentiate_by_keys(
          args, Scorer<B, true>(args, head, first_query, first_key_, nullptr), weights, grads,
          [&](int query) { return *reinterpret_cast<const QueryTerms*>(slot.terms.at(query, 0)); });
      start_group_gathering(grad_value_, Weights<T, B::kStep>(weights), slot.grads);
      start_group_gathering(grad_key_, Weights<T, B::kStep>(grads), slot.queries);
      Products<T, B::kStep>::await(grad_value_, grad_key_);
    });
  }

  FF_DEVICE void store(const Head& head) {
    const auto& [of_keys, of_values] = parameters_.results;
    if (of_keys) {
      grad_key_.each([&](int r, int c) { grad_key_(r, c) *= parameters_.args.scale; });
      grad_key_.store(band_.keys, B::warp_row(), head.per_key(of_keys), first_key_);
    }
    if (of_values)
      grad_value_.store(band_.values, B::warp_row(), head.per_key(of_values), first_key_);
  }

 private:
  const Parameters& parameters_;
  Band& band_;
  const int first_key_;
  typename B::Result grad_key_, grad_value_;
};

}  // namespace

bool takes(const AttentionBackward& args) {
  return takes(args.forward) && suits_tma(args.grad_out) && suits_tma(args.forward.out);
}

void run(const AttentionBackward& args, QueryTerms* terms, Context& context) {
  const Attention& forward = args.forward;
  // To TMA, a query's terms are a row of so many half-precision elements.
  constexpr Index kCols = sizeof(QueryTerms) / 2;
  const Index rows = forward.query.first.rows, heads = forward.query.heads;
  const MatrixGrid as_grid{{reinterpret_cast<char*>(terms), Dtype::kFloat16, rows, kCols, kCols, 1},
                           forward.query.samples,
                           heads,
                           heads * rows * kCols,
                           rows * kCols};
  with_head_type(forward, [&]<class T, int kWidth>() {
    if constexpr (sizeof(T) == 2) {
      constexpr int kPadded = std::max(kWidth, 64);
      launch_backward<OfQueries<T, kPadded>>(args, forward.out, args.grad_query, {}, terms,
                                             context);
      if (!args.grad_key && !args.grad_value) return;
      launch_backward<OfKeys<T, kPadded>>(args, as_grid, args.grad_key, args.grad_value, terms,
                                          context);
    }
  });
}

}  // namespace ff::cuda::hopper
