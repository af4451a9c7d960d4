// A few rows of x times weights that are stored (inputs, outputs), as when GPT-2 decodes. That is
// bound by memory, so the weights go from there to registers once, in long runs, with no panel.
#pragma once

#include "cpu/activation.h"
#include "cpu/convert.h"
#include "cpu/linear_methods.h"

namespace ff::cpu::FF_ISA {

class FewRows {
 public:
  // With more, arithmetic takes longer than memory, and tiles on panels are faster.
  static constexpr Index kMostRows = 23;

  explicit FewRows(const Matrix& x)
      : rows_(x.rows),
        depth_(x.cols),
        x_(rows_, depth_),
        partial_(rows_, kMostCols),
        total_(rows_, kMostCols) {
    read_block(x, x_);
  }

  void multiply(const Projection& projection, Range outputs, Index first_row) const {
    each_part(projection.weight, outputs, [&](Range part) {
      finish_all(projection.epilogue, total_, {first_row, first_row + rows_}, part);
    });
  }

  // Whether workers should share out the depth. A share of few outputs is a short run in each row
  // of weights, and the processor then fetches its neighbours' runs too.
  static bool shares_depth(const Linear& args, Index workers) {
    const Matrix& weight = args.projections[0].weight;
    return workers > 1 && args.x.cols >= workers * kRun &&
           weight.rows * size_of(weight.dtype) < workers * (16 << 10);
  }

  static void multiply_sharing_depth(const Linear& args, Index workers) {
    const Index rows = args.x.rows;
    Index widest = 0;
    for (int i = 0; i < args.count; ++i) widest = max(widest, args.projections[i].weight.rows);
    const Buffer sums(args.count * workers * rows, widest);
    const auto sums_of = [&](int projection, Index worker) {
      return sums.from((projection * workers + worker) * rows);
    };
    parallel(workers, [&](Index worker) {
      const Range depth = share(args.x.cols, worker, workers, kSteps);
      const FewRows method(args.x.block(0, depth.begin, rows, depth.size()));
      for (int i = 0; i < args.count; ++i) {
        const Matrix& weight = args.projections[i].weight;
        method.each_part(weight.block(0, depth.begin, weight.rows, depth.size()), {0, weight.rows},
                         [&](Range part) {
                           map_block(
                               rows, part.size(), sums_of(i, worker).from(0, part.begin),
                               [](Vec x) { return x; }, Block(method.total_));
                         });
      }
    });
    const Index finishers = workers_for(4. * args.count * rows * widest, workers);
    parallel(finishers, [&](Index finisher) {
      for (int i = 0; i < args.count; ++i) {
        const Range part = share(args.projections[i].weight.rows, finisher, finishers, kSlab);
        const Block total = sums_of(i, 0).from(0, part.begin);
        for (Index worker = 1; worker < workers; ++worker)
          add(total, sums_of(i, worker).from(0, part.begin), rows, part.size());
        finish_all(args.projections[i].epilogue, total, {0, rows}, part);
      }
    });
  }

 private:
  // 8 x 2 weights and their sums fill 19 of 32 registers; 6 x 2 fill 15 of 16.
  static constexpr int kSteps = kRegisters == 32 ? 8 : 6, kVectors = 2;
  // As in a tile, sums start from zero every `kRun` terms.
  static constexpr Index kRun = 128 / kSteps * kSteps, kSlab = 64, kMostCols = 3072;

  // Calls body(some of the outputs) while their sums are in `total_`.
  template <class Body>
  void each_part(const Matrix& weight, Range outputs, Body body) const {
    const Index width = even_block(outputs.size(), kMostCols, kSlab);
    for (Index first = outputs.begin; first < outputs.end; first += width) {
      const Index cols = min(width, outputs.end - first);
      add_up(weight.row_range(first, cols).transposed());
      body(Range{first, first + cols});
    }
  }

  static void finish_all(const Epilogue& epilogue, Block sums, Range rows, Range cols) {
    const Buffer spare(kStrip, kSlab);
    for (Index row = 0; row < rows.size(); row += kStrip) {
      for (Index col = 0; col < cols.size(); col += kSlab) {
        finish(epilogue, sums.from(row, col), rows.begin + row, cols.begin + col,
               min(kStrip, rows.size() - row), min(kSlab, cols.size() - col), spare);
      }
    }
  }

  static void add(Block to, Block from, Index rows, Index cols) {
    map_block(rows, cols, to, [](Vec a, Vec b) { return a + b; }, to, from);
  }

  void add_up(const Matrix& weights) const {
    zero_block(total_, rows_, weights.cols);
    for (Index first = 0; first < depth_; first += kRun) {
      zero_block(partial_, rows_, weights.cols);
      with_dtype(weights.dtype, [&]<Dtype D>() {
        const Index last = min(depth_, first + kRun);
        Index k = first;
        for (; k + kSteps <= last; k += kSteps) sweep<D, kSteps>(weights, k);
        for (; k < last; ++k) sweep<D, 1>(weights, k);
      });
      add(total_, partial_, rows_, weights.cols);
    }
  }

  // Adds the terms of `Steps` rows of weights, from row k.
  template <Dtype D, int Steps>
  void sweep(const Matrix& weights, Index k) const {
    const Index stride = weights.row_stride * size_of(D), rows = rows_, cols = weights.cols;
    const char* const start = weights.at(k, 0);
    const Block x = x_.from(0, k), partial = partial_;
    const auto add_columns = [&]<int Vectors>(Index col, Index count) FF_LAMBDA {
      Vec w[Steps][Vectors];
      FF_UNROLL
      for (int i = 0; i < Steps; ++i) {
        FF_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const char* from = start + i * stride + (col + v * kLanes) * size_of(D);
          w[i][v] = load_as_float<D>(from, count);
          if (v * kLanes * size_of(D) % 64 == 0) request(from, Steps * stride);
        }
      }
      for (Index r = 0; r < rows; ++r) {
        float* const to = partial[r] + col;
        Vec sums[Vectors];
        FF_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[v] = load(to + v * kLanes);
        FF_UNROLL
        for (int i = 0; i < Steps * Vectors; ++i)
          sums[i % Vectors] += splat(x[r][i / Vectors]) * w[i / Vectors][i % Vectors];
        FF_UNROLL
        for (int v = 0; v < Vectors; ++v) store(to + v * kLanes, sums[v]);
      }
    };
    Index col = 0;
    for (; col + kVectors * kLanes <= cols; col += kVectors * kLanes)
      add_columns.template operator()<kVectors>(col, kLanes);
    for (; col < cols; col += kLanes)
      add_columns.template operator()<1>(col, min(kLanes, cols - col));
  }

  Index rows_, depth_;
  Buffer x_, partial_, total_;
};

}  // namespace ff::cpu::FF_ISA
