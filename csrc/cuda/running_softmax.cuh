// Softmax over keys that arrive a tile at a time, for a warp's rows of queries.
#pragma once

#include "cuda/attention.cuh"

namespace ff::cuda {

// Kept apart, because one log-sum-exp would lose the sum beside a score of finfo.min.
FF_DEVICE void store_statistics(const Attention& args, const Head& head, int query, float largest,
                                float total) {
  if (!args.stats || query >= head.queries.count) return;
  const Matrix stats = head.per_query(args.stats);
  *reinterpret_cast<float*>(stats.at(query, 0)) = largest;
  *reinterpret_cast<float*>(stats.at(query, 1)) = total;
}

template <class B>
class RunningSoftmax {
  using Scores = typename B::Scores;
  using Result = typename B::Result;
  static constexpr int kRows = Scores::kOwnRows;

 public:
  explicit FF_DEVICE RunningSoftmax(const Attention& args) : exp_(args) {
    unrolled<kRows>([&](int r) { largest_[r] = -kInfinity; });
  }

  // Turns a tile's products into weights, which are not yet normalised. What was gathered with
  // earlier weights must then go through `rescale`.
  FF_DEVICE void weigh(Scores& scores, const Scorer<B, false>& scorer) {
    scorer.finish(scores);
    // Any shift near the largest score serves, so it moves only when one is far above it.
    float grown[kRows];
    bool is_moderate = true;
    unrolled<kRows>([&](int r) {
      float halves[2] = {largest_[r], largest_[r]};
      unrolled<Scores::kOwnCols>(
          [&](int c) { halves[c % 2] = fmaxf(halves[c % 2], scores(r, c)); });
      grown[r] = fmaxf(halves[0], halves[1]);
      is_moderate &= exp_.is_moderate(grown[r], largest_[r]);
    });
    has_shifted_ = !__all_sync(kAllLanes, is_moderate);
    if (has_shifted_) {
      unrolled<kRows>([&](int r) {
        grown[r] = quad_max(grown[r]);
        corrections_[r] = exp_(largest_[r], shift_for(grown[r]));
        totals_[r] *= corrections_[r];
        largest_[r] = grown[r];
      });
    }
    float sums[kRows] = {};
    scorer.each_with_dropout([&](int r, int c, float kept) {
      const float weight = exp_(scores(r, c), shift_for(largest_[r]));
      sums[r] += weight;
      scores(r, c) = weight * kept;
    });
    unrolled<kRows>([&](int r) { totals_[r] += sums[r]; });
  }

  FF_DEVICE void rescale(Result& gathered) const {
    if (has_shifted_) Result::each([&](int r, int c) { gathered(r, c) *= corrections_[r]; });
  }

  FF_DEVICE float largest(int r) const { return largest_[r]; }
  FF_DEVICE float total(int r) const { return quad_sum(totals_[r]); }

  // Normalises, and stores the warp's rows by way of the tile that held their queries.
  template <class Tile>
  FF_DEVICE void store(Result& gathered, Tile& tile, const Attention& args, const Head& head,
                       int first_query) const {
    unrolled<kRows>([&](int r) {
      const float sum = total(r), factor = normalizer(sum);
      if (threadIdx.x % 4 == 0)
        store_statistics(args, head, first_query + B::warp_row() + Scores::row(r), largest_[r],
                         sum);
      unrolled<Result::kOwnCols>([&](int c) { gathered(r, c) *= factor; });
    });
    gathered.store(tile, B::warp_row(), head.per_query(args.out), first_query);
  }

 private:
  Exponential exp_;
  float largest_[kRows], corrections_[kRows] = {};
  float totals_[kRows] = {};  // of this lane's columns
  bool has_shifted_ = false;
};

}  // namespace ff::cuda
