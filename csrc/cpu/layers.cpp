// The layer loop on a CPU, whose threads stay awake from its first kernel to its last.
#include "common/layers.h"

#include "cpu/block.h"
#include "cpu/entry_points.h"
#include "cpu/linear.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

struct Runner {
  class Buffer {
   public:
    Buffer(Runner&, Index rows, Index cols) : block_(rows, cols), rows_(rows), cols_(cols) {}

    Matrix values() const { return block_.matrix(rows_, cols_); }
    Matrix input_for(const Matrix& weight) const {
      return FF_ISA::input_for(weight, block_, rows_, cols_);
    }

   private:
    FF_ISA::Buffer block_;
    Index rows_, cols_;
  };

  template <class Body>
  void for_each_tile(Index tokens, Index weights, Index width, Body body) {
    for_each_token_tile(tokens, weights, width, body);
  }

  void run(const Linear& args) { linear(args); }
  void run(const AddNormForward& args) { add_norm_forward(args); }
  void run(const Attention& args) { attention_forward(args); }
  void run(const Rotary& args) { rotary(args); }
  void run(const ActivationForward& args) { activation_forward(args); }
  void run(const CachedRows& args) {
    const MatrixGrid& shape = args.to[0];
    const Index heads = shape.samples * shape.heads;
    const Index workers = workers_for(1. * args.from[0].rows * args.from[0].cols, heads);
    parallel(workers, [&](Index worker) {
      const FF_ISA::Buffer spare(args.tokens_each(), shape.first.cols);
      const Range own = share(2 * heads, worker, workers);
      for (Index i = own.begin; i < own.end; ++i) {
        const Index side = i % 2, sample = i / 2 / shape.heads, head = i / 2 % shape.heads;
        write_block(view_block(args.source(side, sample, head), spare),
                    args.target(side, sample, head));
      }
    });
  }
  void run(const PooledRows& args) {
    const FF_ISA::Buffer row(1, args.x.cols);
    for (Index i = 0; i < args.out.rows; ++i) {
      read_block(args.x.row_range(args.row_of(i), 1), row);
      write_block(row, args.out.row_range(i, 1));
    }
  }
};

Index first_token(const Layers& args, Index sequence) {
  return args.offsets ? args.offsets[sequence] : sequence * args.length;
}

void run_sequences(const Layers& args, Range sequences) {
  const Index first = first_token(args, sequences.begin),
              tokens = first_token(args, sequences.end) - first;
  if (tokens == 0) return;
  const Index sources = args.memory.rows / (args.sequences / args.sharers);
  const Matrix memory = args.memory.row_range(sequences.begin / args.sharers * sources,
                                              sequences.size() / args.sharers * sources);
  const Matrix out = args.pooled < 0 ? args.out.row_range(first, tokens)
                                     : args.out.row_range(sequences.begin, sequences.size());
  Runner runner;
  LayerLoop(runner, args, sequences.begin, sequences.size(), first, args.x.row_range(first, tokens),
            memory, out)
      .run();
}

void run_groups(void* context) {
  const Layers& args = *static_cast<const Layers*>(context);
  // Whole sequences, in near-equal groups whose Q, K and V are about as large as an L3 cache.
  const Index group = even_block(args.x.rows, thread_count() <= 2 ? 1536 : 3072);
  for (Index begin = 0, end = 0; begin < args.sequences; begin = end) {
    const Index limit = (first_token(args, begin) / group + 1) * group;
    while ((end += args.sharers) < args.sequences && first_token(args, end) < limit) {
    }
    run_sequences(args, {begin, end});
  }
}

}  // namespace

void layers(const Layers& args) {
  const Index widest = max(args.widest_feed_forward, args.widest_attention);
  const double cycles = product_cycles(args.x.rows, widest * args.x.cols);
  keep_workers_awake(workers_for(cycles, thread_count()), run_groups, const_cast<Layers*>(&args));
}

}  // namespace ff::cpu::FF_ISA
