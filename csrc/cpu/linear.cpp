// x W^T with no stored copy of the weights. Each thread takes a rectangle of the output, prepares
// a block of x that fits in L2, and streams the weights past it one slab of outputs at a time.
#include "cpu/linear.h"

#include "cpu/activation.h"
#include "cpu/entry_points.h"
#include "cpu/int8_linear.h"
#include "cpu/linear_dots.h"
#include "cpu/linear_few_rows.h"
#include "cpu/linear_methods.h"
#include "cpu/rectangles.h"

namespace ff::cpu::FF_ISA {
namespace {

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

template <class Method>
void multiply_rectangles(const Linear& args, const Rectangles& rectangles, Index worker) {
  const Blocking block = Method::blocking(rectangles.tallest(), args.x.cols);
  BlockProducts<Method> products(args.x, block);
  rectangles.for_each_claim(args, worker, block.rows, Method::kSlab, products.fewest_slabs(),
                            [&](Range rows, const Projection& projection, Range cols) {
                              products.multiply(rows, projection, cols);
                            });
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
  const Range rows = rectangles.rows(worker);
  if (rows.size() == 0) return;
  const Method method(args.x.row_range(rows.begin, rows.size()));
  for (int i = 0; i < args.count; ++i) {
    const Projection& projection = args.projections[i];
    method.multiply(projection, rectangles.cols(projection.weight.rows, worker, 32), rows.begin);
  }
}

void float_linear(const Linear& args) {
  const double cycles = product_cycles(args.x.rows, total_outputs(args) * args.x.cols);
  const Rectangles rectangles(args, cycles);
  bool contiguous = true, transposed = true, pairs = has_pairs(args.x);
  for (int i = 0; i < args.count; ++i) {
    contiguous &= args.projections[i].weight.col_stride == 1;
    transposed &= args.projections[i].weight.row_stride == 1;
    pairs &= has_pairs(args.projections[i].weight);
  }
  // For each output, transposing the results costs a block's height, and the weights their depth.
  const Index height = min(rectangles.usual_height(), 384);
  const bool in_place = contiguous && height < max(kLanes, 2 * args.x.cols);
  const bool few_rows = transposed && args.x.rows <= FewRows::kMostRows;
  if (few_rows && !contiguous) {
    const Index workers = workers_for(cycles, thread_count());
    if (FewRows::shares_depth(args, workers)) return FewRows::multiply_sharing_depth(args, workers);
  }
  // Tiles can give a token four lanes only if the depth divides by four.
  const bool has_quads = args.x.cols % (pairs ? 8 : 4) == 0;
  const bool dots = contiguous && args.x.rows <= (has_quads ? 1 : Dots::kMostRows);
  const auto multiply = [&] {
    if (dots) return &multiply_few_rows<Dots>;
    if (in_place) return pairs ? &multiply_pairs : &multiply_rectangles<WeightsInPlace<false>>;
    return few_rows ? &multiply_few_rows<FewRows> : &multiply_rectangles<WeightsInPanels>;
  }();
  rectangles.run(!dots && !few_rows, [&](Index worker) { multiply(args, rectangles, worker); });
}

bool is_int8(const Projection& projection) { return projection.weight.dtype == Dtype::kInt8; }

bool prepare_x_alike(const Projection& a, const Projection& b) {
  return is_int8(a) == is_int8(b) && (!is_int8(a) || quantize_x_alike(a.weight, b.weight));
}

}  // namespace

void linear(const Linear& args) {
  if (args.x.rows == 0) return;
  for (int first = 0, last = 0; first < args.count; first = last) {
    const Projection& leader = args.projections[first];
    while (++last < args.count && prepare_x_alike(leader, args.projections[last])) {
    }
    (is_int8(leader) ? int8_linear : float_linear)({args.x, &leader, last - first});
  }
}

}  // namespace ff::cpu::FF_ISA
