#include "cpu/softmax.h"

#include "cpu/block.h"
#include "cpu/dropout.h"
#include "cpu/entry_points.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

// A few rows of one matrix of the grid.
struct Strip {
  Index sample, head, row, rows;
  Index flat_row;  // counted through the whole grid
  Index after;     // how many more rows of this matrix the same worker takes

  Matrix of(const MatrixGrid& grid) const { return grid.at(sample, head).row_range(row, rows); }
};

// Calls body(strip, first spare block, second spare block) for all of the grid, in parallel.
template <class Body>
void for_each_strip(const MatrixGrid& grid, Body body) {
  const Index rows = grid.first.rows, cols = grid.first.cols;
  const Index total = grid.samples * grid.heads * rows, height = strip_rows(grid.first);
  if (total == 0 || cols == 0) return;
  const Index workers = workers_for(total * (30 + 15. * cols / kLanes), total);
  parallel(workers, [&](Index worker) {
    const Buffer first(height, cols), second(height, cols);
    const Range mine = share(total, worker, workers);
    for (Index flat = mine.begin; flat < mine.end;) {
      const Index matrix = flat / rows, row = flat % rows;
      const Index count = min(height, min(rows - row, mine.end - flat));
      body(Strip{matrix / grid.heads, matrix % grid.heads, row, count, flat,
                 min(rows - row, mine.end - flat) - count},
           first, second);
      flat += count;
    }
  });
}

}  // namespace

void softmax_forward(const SoftmaxForward& args) {
  const Index cols = args.scores.first.cols;
  for_each_strip(args.scores, [&](const Strip& strip, Block work, Block spare) {
    const Block scores = view_block(strip.of(args.scores), work, strip.after);
    const Block bias = args.mask ? view_block(strip.of(args.mask), spare, strip.after) : Block{};
    const auto visible = [&](Index r) {
      return args.is_causal ? min(cols, strip.row + r + 1) : cols;
    };
    float largest[kMaxStripRows], sum[kMaxStripRows];
    // Last row first: broadcast scores are a single row, which is work[0].
    for (Index r = strip.rows - 1; r >= 0; --r) {
      largest[r] = scale_and_mask(scores[r], bias[r], args.scale, visible(r), visible(r), work[r]);
    }
    for (Index r = 0; r < strip.rows; ++r) sum[r] = exponentiate(work[r], visible(r), largest[r]);

    const Matrix out = strip.of(args.out);
    const Block result = result_block(out, work, args.dropout ? 0 : strip.after);
    for (Index r = 0; r < strip.rows; ++r) {
      const float factor = normalizer(sum[r]);
      Index c = 0;
      for (const Index end = visible(r); c < end; c += kLanes)
        store(result[r] + c, load(work[r] + c) * factor);
      for (; c < cols; c += kLanes) store(result[r] + c, splat(0 * factor));
    }
    if (args.probabilities) write_block(result, strip.of(args.probabilities));
    for (Index r = 0; args.dropout && r < strip.rows; ++r) {
      RowDropout(args.dropout, strip.flat_row + r).apply(result[r], result[r], 0, cols);
    }
    write_block(result, out);
  });
}

void softmax_backward(const SoftmaxBackward& args) {
  const Index cols = args.probabilities.first.cols;
  for_each_strip(args.grad_out, [&](const Strip& strip, Block grad, Block spare) {
    const Block probabilities = view_block(strip.of(args.probabilities), spare, strip.after);
    const Block given = view_block(strip.of(args.grad_out), grad, strip.after);
    // Last row first: a broadcast gradient is a single row, which is grad[0].
    for (Index r = strip.rows - 1; r >= 0; --r) {
      const float *g = given[r], *p = probabilities[r];
      if (args.dropout) {
        RowDropout(args.dropout, strip.flat_row + r).apply(g, grad[r], 0, cols);
        g = grad[r];
      }
      const float mean = sum_row(cols, [&](Index c) { return load(g + c) * load(p + c); });
      for (Index c = 0; c < cols; c += kLanes)
        store(grad[r] + c, load(p + c) * (load(g + c) - mean));
    }
    if (args.grad_mask) write_block(grad, strip.of(args.grad_mask));
    if (args.grad_scores) {
      const Matrix out = strip.of(args.grad_scores);
      const Block result = result_block(out, grad, strip.after);
      map_block(strip.rows, cols, result, [scale = args.scale](Vec g) { return g * scale; }, grad);
      write_block(result, out);
    }
  });
}

}  // namespace ff::cpu::FF_ISA
