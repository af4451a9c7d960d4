// Attention with an online softmax. A thread takes a chunk of one head's queries and walks the keys
// a tile at a time, rescaling its running output whenever a query's largest score grows.
#include "cpu/attention.h"
#include "cpu/dropout.h"
#include "cpu/entry_points.h"

namespace ff::cpu::FF_ISA {
namespace {

// Enough queries to pay for transposing each tile of keys.
constexpr Index kLargestChunk = 8 * kQueryTile;

class ForwardWorker {
 public:
  ForwardWorker(const Attention& args, Index chunk)
      : args_(args),
        tile_(args),
        query_(chunk, args.query.first.cols),
        value_(kKeyTile, args.value.first.cols),
        out_(chunk, args.value.first.cols),
        stats_(2, chunk) {}

  // `next` is the head that this thread will probably take next. A head's rows are short and far
  // apart, and were often written by another core, so the hardware does not fetch them in time.
  void run(const Head& head, Range chunk, const Head& next) {
    const Index rows = chunk.size(), width = head.value.cols;
    float *largest = stats_[0], *sum = stats_[1];
    read_block(head.query.row_range(chunk.begin, rows), query_);
    zero_block(out_, rows, width);
    for (Index r = 0; r < rows; r += kLanes) {
      store(largest + r, splat(-kInfinity));
      store(sum + r, Vec{});
    }

    const auto [first_seen, key_count] = head.keys_seen(chunk);
    for (Index first_key = first_seen / kLanes * kLanes; first_key < key_count;
         first_key += kKeyTile) {
      const Range keys{first_key, min(key_count, first_key + kKeyTile)};
      tile_.forget_keys();
      Block value;
      const Head& owner = keys.end < key_count ? head : next;
      const Index ahead = keys.end < key_count ? keys.end : 0,
                  count = min(kKeyTile, owner.key.rows - ahead);
      Prefetcher next_keys(owner.key.row_range(ahead, count),
                           prefetch_steps(rows, head.key.cols, keys.size()));
      Prefetcher next_values(owner.value.row_range(ahead, count),
                             prefetch_steps(rows, keys.size(), width));
      for (Index row = 0; row < rows; row += kQueryTile) {
        const Range queries{chunk.begin + row, min(chunk.end, chunk.begin + row + kQueryTile)};
        const Range visible = tile_.visible_keys(head, queries, keys);
        if (visible.size() == 0) continue;
        tile_.compute(head, query_.from(row), &next_keys);
        update_softmax(row, queries.size(), visible, head.dropout_row + queries.begin);
        if (!value.data)
          value = values(head.value.row_range(keys.begin, keys.size()), rows <= kTileRows);
        multiply_tiles(tile_.scores.matrix(queries.size(), visible.size()),
                       value.from(visible.begin - keys.begin), width, out_.from(row), true,
                       &next_values);
      }
    }

    const Matrix out = head.per_query(args_.out).row_range(chunk.begin, rows);
    const Block result = result_block(out, out_);
    Prefetcher next_queries(next.query.row_range(0, min(rows, next.query.rows)), rows);
    for (Index r = 0; r < rows; ++r) {
      next_queries.step();
      map_block(
          1, width, result.from(r), [factor = normalizer(sum[r])](Vec x) { return x * factor; },
          out_.from(r));
    }
    write_block(result, out);
    if (args_.stats)
      write_block(stats_, head.per_query(args_.stats).row_range(chunk.begin, rows).transposed());
  }

 private:
  // Values that are read many times are copied, because a head's rows lie far apart.
  Block values(const Matrix& rows, bool read_once) const {
    if (read_once) return view_block(rows, value_);
    read_block(rows, value_);
    return value_;
  }

  // Turns the tile's scores into weights, and rescales what its queries have gathered so far.
  void update_softmax(Index row, Index rows, Range keys, Index dropout_row) {
    float *largest = stats_[0] + row, *sum = stats_[1] + row;
    float correction[padded(kQueryTile)];
    for (Index r = 0; r < rows; r += kLanes) {
      const Vec before = load(largest + r), now = larger(load(tile_.largest + r), before);
      store(largest + r, now);
      store(correction + r, exp(before - shift_for(now)));
    }
    for (Index r = 0; r < rows; ++r) {
      float* weights = tile_.scores[r];
      const float factor = correction[r];
      if (factor != 1 && sum[r] != 0) {
        const Block out = out_.from(row + r);
        map_block(1, args_.value.first.cols, out, [factor](Vec x) { return x * factor; }, out);
      }
      sum[r] = sum[r] * factor + exponentiate(weights, keys.size(), largest[r]);
      if (args_.dropout)
        RowDropout(args_.dropout, dropout_row + r).apply(weights, weights, keys.begin, keys.size());
    }
  }

  const Attention& args_;
  ScoreTile tile_;
  Buffer query_, value_, out_, stats_;
};

}  // namespace

void attention_forward(const Attention& args) {
  const Index heads = args.sequences * args.query.heads;
  const Index longest = min(args.max_queries, args.query.first.rows);
  if (heads == 0 || longest == 0) return;
  const Index workers = workers_for(attention_cycles(args), heads * ceil_div(longest, kQueryTile));
  // Smaller chunks when there are too few heads to give every thread several tasks.
  const Index wanted_chunks = workers == 1 ? 1 : ceil_div(4 * workers, heads);
  const Index chunk =
      even_block(longest, min(kLargestChunk, ceil_div(longest, wanted_chunks)), kQueryTile);
  const Index chunks = ceil_div(longest, chunk);
  // Neighbouring heads share cache lines and pages: take as many together as balance allows.
  const Index batch = max(1, min(args.query.heads * chunks, heads * chunks / (8 * workers)));
  const auto head_at = [&](Index i) {
    return Head(args, i / args.query.heads, i % args.query.heads);
  };
  TaskQueue queue(ceil_div(heads * chunks, batch));
  parallel(workers, [&](Index) {
    ForwardWorker worker(args, chunk);
    for (Index task; queue.take(task);) {
      for (Index i = task * batch; i < min(heads * chunks, (task + 1) * batch); ++i) {
        const Head head = head_at(i / chunks), next = head_at(min(heads - 1, (i + 1) / chunks));
        const Index first = (chunks - 1 - i % chunks) * chunk;  // the longest causal rows first
        if (first < head.query.rows)
          worker.run(head, {first, min(head.query.rows, first + chunk)}, next);
      }
    }
  });
}

}  // namespace ff::cpu::FF_ISA
