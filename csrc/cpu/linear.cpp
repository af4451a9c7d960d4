// x W^T with no stored copy of the weights. Each thread takes a rectangle of the output, prepares
// a block of x that fits in L2, and streams the weights past it one slab of outputs at a time.
#include "cpu/linear.h"

#include "cpu/activation.h"
#include "cpu/entry_points.h"
#include "cpu/linear_dots.h"
#include "cpu/linear_few_rows.h"
#include "cpu/linear_methods.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

// The output, cut into one rectangle for each worker: some rows of x, and one of `across` shares of
// every projection's outputs.
struct Rectangles {
  Index down, across;
  bool is_shared;
  // For each worker, a cache line that starts with the number of its slabs that have been claimed.
  Index (*claimed)[8];

  Index count() const { return down * across; }
  Range rows(Index total, Index worker) const {
    return share(total, worker / across, down, kLanes);
  }
  Range cols(Index total, Index worker, Index unit) const {
    return share(total, worker % across, across, unit);
  }
};

template <class Method>
class BlockProducts {
 public:
  static constexpr Index kSlab = Method::kSlab;

  BlockProducts(const Matrix& x, Blocking block)
      : x_(x),
        block_(block),
        one_pass_(x.cols <= block.depth),
        slab_floats_(Method::sums_per_slab(block.rows)),
        // With several blocks of depth, a group of slabs keeps its sums (1 MB) until the last one.
        group_slabs_(one_pass_ ? 1 : max(1, (1 << 18) / slab_floats_)),
        sums_(group_slabs_ * slab_floats_),
        spare_(2 * kStrip, kSlab),
        method_(block) {}

  // With several blocks of depth, each call prepares x again. That costs as much as ten outputs.
  Index fewest_slabs() const { return one_pass_ ? 1 : 3; }

  void multiply(Range rows, const Projection& projection, Range cols) {
    const Matrix x = x_.row_range(rows.begin, rows.size());
    const Matrix& weight = projection.weight;
    if (one_pass_ && prepared_ != rows.begin) method_.prepare(x);
    prepared_ = rows.begin;
    const Index group = even_block(cols.size(), group_slabs_ * kSlab, kSlab);
    for (Index first = cols.begin; first < cols.end; first += group) {
      const Index last = min(cols.end, first + group);
      for (Index k = 0; k == 0 || k < x.cols; k += block_.depth) {
        const Index count = min(block_.depth, x.cols - k);
        const bool finishes = k + count == x.cols;
        if (!one_pass_) method_.prepare(x.block(0, k, x.rows, count));
        for (Index col = first; col < last; col += kSlab) {
          const Index width = min(kSlab, last - col);
          float* slab = sums_.data() + (col - first) / kSlab * slab_floats_;
          const Matrix next = col + width < last ? weight.block(col + width, k, kSlab, count)
                              : finishes         ? weight.block(last, 0, kSlab, count)
                                                 : weight.block(first, k + count, kSlab, count);
          if (finishes) prefetch(projection.epilogue.bias.block(0, col, 1, width));
          method_.multiply(weight.block(col, k, width, count), next, slab, k > 0);
          if (!finishes) continue;
          method_.for_each_strip(slab, width, spare_,
                                 [&](Index offset, Index height, Block values) {
                                   finish(projection.epilogue, values, rows.begin + offset, col,
                                          height, width, spare_.from(kStrip));
                                 });
        }
      }
    }
  }

 private:
  const Matrix x_;
  const Blocking block_;
  const bool one_pass_;
  const Index slab_floats_, group_slabs_;
  const Scratch sums_;
  const Buffer spare_;
  Method method_;
  Index prepared_ = -1;  // the first row of the block that `method_` holds
};

// A worker's own rectangle, and then what is left of its neighbours'. Slabs are counted through the
// projections, and then down the blocks of rows. An output's bits do not depend on who computes it.
template <class Method>
void multiply_rectangles(const Linear& args, const Rectangles& rectangles, Index worker) {
  constexpr Index kSlab = Method::kSlab;
  const Index tallest = round_up(ceil_div(args.x.rows, rectangles.down), kLanes);
  const Blocking block = Method::blocking(min(args.x.rows, tallest), args.x.cols);
  BlockProducts<Method> products(args.x, block);
  for (Index turn = 0; turn < min(rectangles.count(), 1 + kMostNeighbours); ++turn) {
    const Index owner = (worker + turn) % rectangles.count();
    const Range rows = rectangles.rows(args.x.rows, owner);
    Range cols[Linear::kMostProjections];
    Index slabs_across = 0;
    for (int i = 0; i < args.count; ++i) {
      cols[i] = rectangles.cols(args.projections[i].weight.rows, owner, 16);
      slabs_across += ceil_div(cols[i].size(), kSlab);
    }
    const Index slabs = ceil_div(rows.size(), block.rows) * slabs_across;
    const Index fewest = rectangles.is_shared ? products.fewest_slabs() : slabs;
    for (Range mine; claim_half(rectangles.claimed[owner][0], slabs, fewest, slabs_across, mine);) {
      const Index row = rows.begin + mine.begin / slabs_across * block.rows;
      Index first = mine.begin % slabs_across, last = first + mine.size();
      for (int i = 0; i < args.count; ++i) {
        const Range part{cols[i].begin + max(first, 0) * kSlab,
                         min(cols[i].end, cols[i].begin + last * kSlab)};
        if (part.size() > 0)
          products.multiply({row, min(rows.end, row + block.rows)}, args.projections[i], part);
        first -= ceil_div(cols[i].size(), kSlab);
        last -= ceil_div(cols[i].size(), kSlab);
      }
    }
  }
}

void multiply_pairs(const Linear& args, const Rectangles& rectangles, Index worker) {
  const auto as_pairs = [](const Matrix& x) {
    return Matrix{x.data, Dtype::kFloat32, x.rows, x.cols / 2, x.row_stride / 2, 1};
  };
  Projection projections[Linear::kMostProjections];
  for (int i = 0; i < args.count; ++i)
    projections[i] = {as_pairs(args.projections[i].weight), args.projections[i].epilogue};
  multiply_rectangles<WeightsInPlace<kMayMultiplyPairs>>(
      {as_pairs(args.x), projections, args.count}, rectangles, worker);
}

template <class Method>
void multiply_few_rows(const Linear& args, const Rectangles& rectangles, Index worker) {
  const Range rows = rectangles.rows(args.x.rows, worker);
  if (rows.size() == 0) return;
  const Method method(args.x.row_range(rows.begin, rows.size()));
  for (int i = 0; i < args.count; ++i) {
    const Projection& projection = args.projections[i];
    method.multiply(projection, rectangles.cols(projection.weight.rows, worker, 32), rows.begin);
  }
}

Index total_outputs(const Linear& args) {
  Index outputs = 0;
  for (int i = 0; i < args.count; ++i) outputs += args.projections[i].weight.rows;
  return outputs;
}

// Every thread reads its own rows of x and of the weights: cut the output to make those fewest.
// A short query is thus split by outputs alone, and no weight is read twice.
Index row_parts(Index rows, Index outputs, Index workers) {
  const auto cost = [&](Index parts) {
    return ceil_div(rows, parts) + ceil_div(outputs * parts, workers);
  };
  Index best = 1;
  for (Index parts = 2; parts <= workers; ++parts) {
    if (workers % parts == 0 && cost(parts) < cost(best)) best = parts;
  }
  return best;
}

}  // namespace

void linear(const Linear& args) {
  if (args.x.rows == 0) return;
  const Index outputs = total_outputs(args);
  const Index tiles = ceil_div(args.x.rows, 16) * ceil_div(outputs, 16);
  const double cycles = product_cycles(args.x.rows, outputs * args.x.cols);
  const Index workers = workers_for(cycles, tiles);
  const Index down = row_parts(args.x.rows, outputs, workers);
  bool contiguous = true, transposed = true, pairs = has_pairs(args.x);
  for (int i = 0; i < args.count; ++i) {
    contiguous &= args.projections[i].weight.col_stride == 1;
    transposed &= args.projections[i].weight.row_stride == 1;
    pairs &= has_pairs(args.projections[i].weight);
  }
  // For each output, transposing the results costs a block's height, and the weights their depth.
  const Index height = min(args.x.rows / down, 384);
  const bool in_place = contiguous && height < max(kLanes, 2 * args.x.cols);
  const bool few_rows = transposed && args.x.rows <= FewRows::kMostRows;
  // Tiles can give a token four lanes only if the depth divides by four.
  const bool has_quads = args.x.cols % (pairs ? 8 : 4) == 0;
  const bool dots = contiguous && args.x.rows <= (has_quads ? 1 : Dots::kMostRows);
  const auto multiply = [&] {
    if (dots) return &multiply_few_rows<Dots>;
    if (in_place) return pairs ? &multiply_pairs : &multiply_rectangles<WeightsInPlace<false>>;
    return few_rows ? &multiply_few_rows<FewRows> : &multiply_rectangles<WeightsInPanels>;
  }();
  const bool is_helped = may_be_helped() && !dots && !few_rows && cycles > 16 * kCyclesPerWorker;
  const Index threads = is_helped ? 2 : workers;
  const Scratch counters(16 * workers);
  const Rectangles rectangles{down, workers / down, threads > 1,
                              reinterpret_cast<Index(*)[8]>(counters.data())};
  for (Index worker = 0; worker < workers; ++worker) rectangles.claimed[worker][0] = 0;
  parallel(threads, [&](Index thread) { multiply(args, rectangles, thread % workers); });
}

}  // namespace ff::cpu::FF_ISA
