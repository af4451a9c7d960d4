// Both products of a feed-forward, a tile of tokens at a time. The hidden activations of a tile
// stay in cache, in float32, and are never written out in full.
#include "cpu/block.h"
#include "cpu/entry_points.h"
#include "cpu/linear.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

void feed_forward_rows(const FeedForward& args, Range rows, Index workers) {
  // 256 KB of hidden values, or as many tokens as it takes to pay for streaming the weights.
  const Index width = args.w1.rows;
  const Index height = even_block(rows.size(), max(192, (1 << 16) / max(width, 1)), kLanes);
  const Buffer buffer(height, width);
  for (Index row = rows.begin; row < rows.end; row += height) {
    const Index count = min(height, rows.end - row);
    const auto tile = [&](const Matrix& whole) { return whole.row_range(row, count); };
    const Matrix hidden = buffer.matrix(count, width);
    if (args.up) {
      const Projection gate{args.up, {.out = hidden, .pre_activation = tile(args.gate)}};
      multiply({tile(args.x), &gate, 1}, workers);
    }
    const Projection expand{args.w1,
                            {.out = hidden,
                             .bias = tile(args.b1),
                             .pre_activation = tile(args.pre_activation),
                             .activation = args.activation,
                             .gate = args.up ? hidden : Matrix{},
                             .dropout = args.dropout,
                             .first_row = row}};
    multiply({tile(args.x), &expand, 1}, workers);
    const Projection contract{args.w2, {.out = tile(args.out), .bias = tile(args.b2)}};
    multiply({hidden, &contract, 1}, workers);
  }
}

}  // namespace

void feed_forward(const FeedForward& args) {
  const Index rows = args.x.rows, weights = args.w1.rows * args.w1.cols;
  const Index workers = workers_for(product_cycles(rows, weights), max(rows, args.w1.rows));
  // Threads that have enough tokens, or small weights, each take their own and never meet.
  const Index enough = weights <= (1 << 16) ? 16 : 128;
  if (rows < workers * enough) return feed_forward_rows(args, {0, rows}, workers);
  parallel(workers,
           [&](Index worker) { feed_forward_rows(args, share(rows, worker, workers), 1); });
}

}  // namespace ff::cpu::FF_ISA
