// Sharing a product among threads: each has a rectangle of the output, and then helps with others.
#pragma once

#include "common/arguments.h"
#include "cpu/memory.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {

FF_INLINE Index total_outputs(const Linear& args) {
  Index outputs = 0;
  for (int i = 0; i < args.count; ++i) outputs += args.projections[i].weight.rows;
  return outputs;
}

// A rectangle is some rows of x, and one of `across` shares of every projection's outputs.
class Rectangles {
 public:
  Rectangles(const Linear& args, double cycles)
      : rows_(args.x.rows),
        count_(workers_for(cycles, ceil_div(rows_, 16) * ceil_div(total_outputs(args), 16))),
        down_(row_parts(total_outputs(args))),
        is_helped_(may_be_helped() && cycles > 16 * kCyclesPerWorker),
        counters_(16 * count_) {
    for (Index worker = 0; worker < count_; ++worker) claimed(worker) = 0;
  }

  Index usual_height() const { return rows_ / down_; }
  Index tallest() const { return min(rows_, round_up(ceil_div(rows_, down_), kLanes)); }
  Range rows(Index worker) const { return share(rows_, worker / across(), down_, kLanes); }
  Range cols(Index total, Index worker, Index unit) const {
    return share(total, worker % across(), across(), unit);
  }

  // Calls work(worker). If that claims its slabs, a thread that stands by may call it as well.
  template <class Work>
  void run(bool claims, Work work) const {
    parallel(claims && is_helped_ ? 2 : count_, [&](Index thread) { work(thread % count_); });
  }

  // Calls body(rows, projection, cols) for a worker's own rectangle, and then for what is left of
  // its neighbours'. Slabs of outputs are counted through the projections, and then down the blocks
  // of rows. An output's bits do not depend on who computes it.
  template <class Body>
  void for_each_claim(const Linear& args, Index worker, Index block_rows, Index slab,
                      Index fewest_slabs, Body body) const {
    for (Index turn = 0; turn < min(count_, 1 + kMostNeighbours); ++turn) {
      const Index owner = (worker + turn) % count_;
      const Range owned = rows(owner);
      Range outputs[Linear::kMostProjections];
      Index slabs_across = 0;
      for (int i = 0; i < args.count; ++i) {
        outputs[i] = cols(args.projections[i].weight.rows, owner, 16);
        slabs_across += ceil_div(outputs[i].size(), slab);
      }
      const Index slabs = ceil_div(owned.size(), block_rows) * slabs_across;
      const Index fewest = is_helped_ || count_ > 1 ? fewest_slabs : slabs;
      for (Range mine; claim_half(claimed(owner), slabs, fewest, slabs_across, mine);) {
        const Index row = owned.begin + mine.begin / slabs_across * block_rows;
        Index first = mine.begin % slabs_across, last = first + mine.size();
        for (int i = 0; i < args.count; ++i) {
          const Range part{outputs[i].begin + max(first, 0) * slab,
                           min(outputs[i].end, outputs[i].begin + last * slab)};
          if (part.size() > 0)
            body(Range{row, min(owned.end, row + block_rows)}, args.projections[i], part);
          first -= ceil_div(outputs[i].size(), slab);
          last -= ceil_div(outputs[i].size(), slab);
        }
      }
    }
  }

 private:
  Index across() const { return count_ / down_; }
  // How many of a worker's slabs have been claimed. Each count has a cache line to itself.
  Index& claimed(Index worker) const {
    return reinterpret_cast<Index*>(counters_.data())[8 * worker];
  }

  // Every thread reads its own rows of x and of the weights: cut the output to make those fewest.
  // A short query is thus split by outputs alone, and no weight is read twice.
  Index row_parts(Index outputs) const {
    const auto cost = [&](Index parts) {
      return ceil_div(rows_, parts) + ceil_div(outputs * parts, count_);
    };
    Index best = 1;
    for (Index parts = 2; parts <= count_; ++parts) {
      if (count_ % parts == 0 && cost(parts) < cost(best)) best = parts;
    }
    return best;
  }

  const Index rows_, count_, down_;
  const bool is_helped_;
  const Scratch counters_;
};

}  // namespace ff::cpu::FF_ISA
