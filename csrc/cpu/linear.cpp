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

// One thread's rectangle: `rows` of x, and one of `parts` shares of every projection's outputs.
template <class Method>
void multiply_rectangle(const Linear& args, Range rows, Index part, Index parts) {
  constexpr Index kSlab = Method::kSlab;
  const Index depth = args.x.cols;
  const Blocking block = Method::blocking(rows.size(), depth);
  // With several blocks of depth, a group of slabs keeps its sums (1 MB) until the last one.
  const bool one_pass = depth <= block.depth;
  const Index slab_floats = Method::sums_per_slab(block.rows);
  const Index group_slabs = one_pass ? 1 : max(1, (1 << 18) / slab_floats);
  const Scratch sums(group_slabs * slab_floats);
  const Buffer spare(2 * kStrip, kSlab);
  Method method(block);

  for (Index row = rows.begin; row < rows.end; row += block.rows) {
    const Matrix x = args.x.row_range(row, min(block.rows, rows.end - row));
    if (one_pass) method.prepare(x);
    for (int i = 0; i < args.count; ++i) {
      const Matrix& weight = args.projections[i].weight;
      const Range cols = share(weight.rows, part, parts, 16);
      const Index group = even_block(cols.size(), group_slabs * kSlab, kSlab);
      for (Index first = cols.begin; first < cols.end; first += group) {
        const Index last = min(cols.end, first + group);
        for (Index k = 0; k == 0 || k < depth; k += block.depth) {
          const Index count = min(block.depth, depth - k);
          const bool finishes = k + count == depth;
          if (!one_pass) method.prepare(x.block(0, k, x.rows, count));
          for (Index col = first; col < last; col += kSlab) {
            const Index width = min(kSlab, last - col);
            float* slab = sums.data() + (col - first) / kSlab * slab_floats;
            const Matrix next = col + width < last ? weight.block(col + width, k, kSlab, count)
                                : finishes         ? weight.block(last, 0, kSlab, count)
                                                   : weight.block(first, k + count, kSlab, count);
            if (finishes) prefetch(args.projections[i].epilogue.bias.block(0, col, 1, width));
            method.multiply(weight.block(col, k, width, count), next, slab, k > 0);
            if (!finishes) continue;
            method.for_each_strip(slab, width, spare,
                                  [&](Index offset, Index height, Block values) {
                                    finish(args.projections[i].epilogue, values, row + offset, col,
                                           height, width, spare.from(kStrip));
                                  });
          }
        }
      }
    }
  }
}

void multiply_pairs(const Linear& args, Range rows, Index part, Index parts) {
  const auto as_pairs = [](const Matrix& x) {
    return Matrix{x.data, Dtype::kFloat32, x.rows, x.cols / 2, x.row_stride / 2, 1};
  };
  Projection projections[Linear::kMostProjections];
  for (int i = 0; i < args.count; ++i)
    projections[i] = {as_pairs(args.projections[i].weight), args.projections[i].epilogue};
  multiply_rectangle<WeightsInPlace<kMayMultiplyPairs>>({as_pairs(args.x), projections, args.count},
                                                        rows, part, parts);
}

template <class Method>
void multiply_few_rows(const Linear& args, Range rows, Index part, Index parts) {
  const Method method(args.x.row_range(rows.begin, rows.size()));
  for (int i = 0; i < args.count; ++i) {
    const Projection& projection = args.projections[i];
    method.multiply(projection, share(projection.weight.rows, part, parts, 32), rows.begin);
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
  const Index outputs = total_outputs(args);
  const Index tiles = ceil_div(args.x.rows, 16) * ceil_div(outputs, 16);
  const Index workers = workers_for(product_cycles(args.x.rows, outputs * args.x.cols), tiles);
  const Index down = row_parts(args.x.rows, outputs, workers), across = workers / down;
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
    if (in_place) return pairs ? &multiply_pairs : &multiply_rectangle<WeightsInPlace<false>>;
    return few_rows ? &multiply_few_rows<FewRows> : &multiply_rectangle<WeightsInPanels>;
  }();
  parallel(workers, [&](Index worker) {
    const Range rows = share(args.x.rows, worker / across, down, kLanes);
    if (rows.size() > 0) multiply(args, rows, worker % across, across);
  });
}

}  // namespace ff::cpu::FF_ISA
