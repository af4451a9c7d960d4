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
  ForwardWorker(const Attention& args, Index chunk, bool is_inference)
      : args_(args),
        tile_(args, is_inference),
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

    // After a key that has most of the weight, each later term of a sum rounds at that key's size.
    // With several tiles, backward's deltas amplify that, so training sums fewer terms at a time.
    const Index run = args_.stats && head.key.rows > kKeyTile ? 16 : kKeyTile;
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
        for (Index key = 0; key < visible.size(); key += run) {
          const Index terms = min(run, visible.size() - key);
          multiply_tiles(tile_.scores.from(0, key).matrix(queries.size(), terms),
                         value.from(visible.begin - keys.begin + key), width, out_.from(row), true,
                         &next_values);
        }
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

void run_heads(const Attention& args) {
  const Index heads = args.sequences * args.query.heads;
  const Index longest = min(args.max_queries, args.query.first.rows);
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
    ForwardWorker worker(args, chunk, !args.stats && !args.dropout);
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

// With one query a head, the heads that share their keys become the rows of one, which reads them
// once.
Attention with_heads_as_rows(Attention args) {
  const Index group = args.query.heads / args.key.heads;
  if (args.query.first.rows > 1 || args.key.heads != args.value.heads) return args;
  for (MatrixGrid* grid : {&args.query, &args.mask, &args.out}) {
    grid->first.rows = group;
    grid->first.row_stride = grid->head_stride;
    grid->heads = args.key.heads;
    grid->head_stride *= group;
  }
  args.max_queries = group;
  return args;
}

// Each worker takes a share of every head's keys. Their results are then weighted and added.
void run_shares_of_keys(const Attention& args, Index workers) {
  const Index heads = args.sequences * args.query.heads, rows = args.query.first.rows,
              width = args.out.first.cols;
  const Buffer outs(workers * heads * rows, width), stats(workers * heads * rows, 2);
  parallel(workers, [&](Index worker) {
    const Range keys = share(args.key.first.rows, worker, workers, kLanes);
    const auto own = [&](Block all, Index cols) {
      return MatrixGrid{all.from(worker * heads * rows).matrix(rows, cols), args.sequences,
                        args.query.heads, args.query.heads * rows * all.stride, rows * all.stride};
    };
    Attention part = args;
    part.key.first = args.key.first.row_range(keys.begin, keys.size());
    part.value.first = args.value.first.row_range(keys.begin, keys.size());
    part.mask.first = args.mask.first.block(0, keys.begin, rows, keys.size());
    part.out = own(outs, width);
    part.stats = own(stats, 2);
    ForwardWorker forward(part, rows, true);
    for (Index i = 0; i < heads; ++i) {
      const Head head(part, i / args.query.heads, i % args.query.heads);
      forward.run(head, {0, rows}, head);
    }
  });
  const Buffer sum(1, width);
  for (Index i = 0; i < heads * rows; ++i) {
    const auto stats_of = [&](Index worker) { return stats[worker * heads * rows + i]; };
    Vec largest = splat(-kInfinity), total{};
    for (Index worker = 0; worker < workers; ++worker)
      largest = larger(splat(stats_of(worker)[0]), largest);
    zero_block(sum, 1, width);
    for (Index worker = 0; worker < workers; ++worker) {
      const Vec weight = exp(stats_of(worker)[0] - shift_for(largest)) * stats_of(worker)[1];
      total += weight;
      map_block(
          1, width, sum, [&](Vec so_far, Vec x) { return so_far + weight * x; }, Block(sum),
          outs.from(worker * heads * rows + i));
    }
    map_block(
        1, width, sum, [factor = normalizer(total[0])](Vec x) { return x * factor; }, Block(sum));
    const Index head = i / rows;
    write_block(
        sum, args.out.at(head / args.query.heads, head % args.query.heads).row_range(i % rows, 1));
  }
}

}  // namespace

void attention_forward(const Attention& given) {
  if (given.sequences * given.query.heads == 0 ||
      min(given.max_queries, given.query.first.rows) == 0)
    return;
  const Window window = given.window;
  const bool is_decoding = given.query.first.rows <= kFewQueries && !given.query_offsets &&
                           !given.stats && !given.dropout && !given.relative_bias &&
                           !window.is_causal && window.left < 0 && window.right < 0;
  if (!is_decoding) return run_heads(given);
  const Attention args = with_heads_as_rows(given);
  const Index heads = args.sequences * args.query.heads;
  const Index workers = workers_for(attention_cycles(args), args.key.first.rows / 64);
  const bool is_uneven =
      heads % workers != 0 && heads < 8 * workers && args.query.first.rows <= kQueryTile;
  is_uneven ? run_shares_of_keys(args, workers) : run_heads(args);
}

}  // namespace ff::cpu::FF_ISA
