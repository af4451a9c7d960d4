// Both products of a feed-forward, a tile of tokens at a time. The hidden activations of a tile
// stay in cache, and are never written out in full.
#include "cpu/block.h"
#include "cpu/entry_points.h"
#include "cpu/linear.h"

namespace ff::cpu::FF_ISA {

void feed_forward(const FeedForward& args) {
  const Index width = args.w1.rows;
  for_each_token_tile(args.x.rows, width * args.x.cols, width, [&](Index row, Index rows) {
    const auto tile = [&](const Matrix& whole) { return whole.row_range(row, rows); };
    const Buffer buffer(rows, width);
    const Matrix hidden = input_for(args.w2, buffer, rows, width);
    if (args.up) {
      const Projection gate{args.up, {.out = hidden, .pre_activation = tile(args.gate)}};
      linear({tile(args.x), &gate, 1});
    }
    const Projection expand{args.w1,
                            {.out = hidden,
                             .bias = args.b1,
                             .pre_activation = tile(args.pre_activation),
                             .activation = args.activation,
                             .gate = args.up ? hidden : Matrix{},
                             .dropout = args.dropout,
                             .first_row = row}};
    linear({tile(args.x), &expand, 1});
    const Projection contract{args.w2, {.out = tile(args.out), .bias = args.b2}};
    linear({hidden, &contract, 1});
  });
}

}  // namespace ff::cpu::FF_ISA
