// Attention's gradients, from probabilities recomputed a tile at a time. With P the probabilities:
//   dV = P^T dO    dP = dO V^T    dS = P (dP - delta)    dQ = dS K    dK = dS^T Q
// where a query's delta is the sum over its keys of P dP, which equals dO . O.
#include "cpu/attention.h"
#include "cpu/dropout.h"
#include "cpu/entry_points.h"

namespace ff::cpu::FF_ISA {
namespace {

// The part of one head's score matrix that a task covers, and which gradients it completes.
struct Task {
  Range queries, keys;
  bool for_queries, for_keys;
  Matrix grad_bias = {};  // (queries, keys), with strides that fold it onto the bias
};

class BackwardWorker {
 public:
  BackwardWorker(const AttentionBackward& args, Index most_queries)
      : args_(args),
        forward_(args.forward),
        key_width_(forward_.key.first.cols),
        value_width_(forward_.value.first.cols),
        tile_(forward_),
        grad_scores_(kQueryTile, kKeyTile),
        query_(kQueryTile, key_width_),
        grad_out_(kQueryTile, value_width_),
        out_(kQueryTile, value_width_),
        key_(kKeyTile, key_width_),
        transposed_values_(value_width_, kKeyTile),
        grad_query_(args.grad_query ? most_queries : 0, key_width_),
        grad_key_(kKeyTile, key_width_),
        grad_value_(kKeyTile, value_width_),
        delta_(1, min(forward_.max_queries, forward_.query.first.rows)) {}

  void run(const Head& head, Task task) {
    task.for_queries &= !!args_.grad_query;
    if (task.for_queries) zero_block(grad_query_, task.queries.size(), key_width_);
    if (head.key.rows > kKeyTile) compute_deltas(head, task.queries);
    for (Index first = task.keys.begin; first < task.keys.end; first += kKeyTile) {
      run_keys(head, task, {first, min(task.keys.end, first + kKeyTile)});
    }
    if (task.for_queries) write_scaled(grad_query_, head.per_query(args_.grad_query), task.queries);
  }

 private:
  void run_keys(const Head& head, const Task& task, Range keys) {
    const bool for_key = task.for_keys && args_.grad_key,
               for_value = task.for_keys && args_.grad_value;
    const bool needs_scores = for_key || task.for_queries || task.grad_bias;
    tile_.forget_keys();
    zero_block(grad_key_, keys.size(), key_width_);
    zero_block(grad_value_, keys.size(), value_width_);
    bool has_operands = false;
    const Range seeing = head.queries_seeing(keys);
    const Index end = min(task.queries.end, seeing.end);
    for (Index first = max(task.queries.begin, seeing.begin); first < end; first += kQueryTile) {
      const Range queries{first, min(end, first + kQueryTile)};
      const Range visible = tile_.visible_keys(head, queries, keys);
      if (visible.size() == 0) continue;
      if (!has_operands) {
        read_block(head.key.row_range(keys.begin, keys.size()), key_);
        read_block(head.value.row_range(keys.begin, keys.size()).transposed(), transposed_values_);
        has_operands = true;
      }
      const Index rows = queries.size(), cols = visible.size(), offset = visible.begin - keys.begin;
      read_block(head.query.row_range(first, rows), query_);
      read_block(head.per_query(args_.grad_out).row_range(first, rows), grad_out_);
      tile_.compute(head, query_);
      if (needs_scores) {
        multiply_tiles(grad_out_.matrix(rows, value_width_), transposed_values_.from(0, offset),
                       cols, grad_scores_, false);
      }
      for (Index r = 0; r < rows; ++r) differentiate_row(head, r, first + r, visible, needs_scores);

      const Matrix weights = tile_.scores.matrix(rows, cols),
                   grad = grad_scores_.matrix(rows, cols);
      if (task.grad_bias) add_to(task.grad_bias.block(first, visible.begin, rows, cols));
      if (for_value)
        multiply_tiles(weights.transposed(), grad_out_, value_width_, grad_value_.from(offset),
                       true);
      if (for_key)
        multiply_tiles(grad.transposed(), query_, key_width_, grad_key_.from(offset), true);
      if (task.for_queries) {
        multiply_tiles(grad, key_.from(offset), key_width_,
                       grad_query_.from(first - task.queries.begin), true);
      }
    }
    if (for_key) write_scaled(grad_key_, head.per_key(args_.grad_key, head.index), keys);
    if (for_value) {
      write_block(grad_value_,
                  head.per_key(args_.grad_value, head.index).row_range(keys.begin, keys.size()));
    }
  }

  void compute_deltas(const Head& head, Range queries) {
    for (Index first = queries.begin; first < queries.end; first += kQueryTile) {
      const Index rows = min(kQueryTile, queries.end - first);
      const Block grad =
          view_block(head.per_query(args_.grad_out).row_range(first, rows), grad_out_);
      const Block out = view_block(head.per_query(forward_.out).row_range(first, rows), out_);
      for (Index r = 0; r < rows; ++r) {
        delta_[0][first + r] =
            sum_row(value_width_, [&](Index c) { return load(grad[r] + c) * load(out[r] + c); });
      }
    }
  }

  // Turns row r of the scores into the weights that met the values, and dP into dS.
  void differentiate_row(const Head& head, Index r, Index query, Range keys, bool needs_scores) {
    const Matrix stats = head.per_query(forward_.stats);
    // Stored apart: a single log-sum-exp would lose the sum beside a score as large as finfo.min.
    const float largest = load<float>(stats.at(query, 0)), sum = load<float>(stats.at(query, 1));
    const Index cols = keys.size();
    float *weights = tile_.scores[r], *grad = grad_scores_[r];
    const float sum_here = exponentiate(weights, cols, largest), factor = normalizer(sum);
    const bool holds_all_weight = sum_here >= sum || head.key.rows <= kKeyTile;

    Vec keep[kKeyTile / kLanes];
    const bool drops = !!forward_.dropout;
    if (drops) {
      const RowDropout dropout(forward_.dropout, head.dropout_row + query);
      for (Index c = 0; c < cols; c += kLanes) keep[c / kLanes] = dropout(keys.begin + c);
    }
    if (needs_scores) {
      const auto grad_probability = [&](Index c) FF_LAMBDA {
        return drops ? rounded(load(grad + c) * keep[c / kLanes]) : load(grad + c);
      };
      // Summing P dP itself avoids the rounding in O, and gives a lone key exactly no gradient.
      // Dividing last keeps out the rounding of `factor`, which every key would share.
      const auto term = [&](Index c) { return load(weights + c) * grad_probability(c); };
      const float delta = !holds_all_weight ? delta_[0][query]
                          : sum_here == 0   ? 0
                                            : sum_row(cols, term) / sum_here;
      for (Index c = 0; c < cols; c += kLanes)
        store(grad + c, load(weights + c) * factor * (grad_probability(c) - delta));
    }
    for (Index c = 0; c < cols; c += kLanes) {
      const Vec probability = load(weights + c) * factor;
      store(weights + c, drops ? probability * keep[c / kLanes] : probability);
    }
  }

  // Adds the tile's dS to a float32 gradient whose rows may overlap.
  void add_to(const Matrix& total) const {
    for (Index r = 0; r < total.rows; ++r) {
      const float* grad = grad_scores_[r];
      float* row = reinterpret_cast<float*>(total.at(r, 0));
      if (total.col_stride == 0) {
        *row += sum_row(total.cols, [&](Index c) { return load(grad + c); });
        continue;
      }
      for (Index c = 0; c < total.cols; c += kLanes) {
        const Index bytes = sizeof(float) * min(kLanes, total.cols - c);
        store_bytes(row + c, load_bytes<Vec>(row + c, bytes) + load(grad + c), bytes);
      }
    }
  }

  void write_scaled(Block grad, const Matrix& to, Range rows) const {
    map_block(
        rows.size(), key_width_, grad, [scale = forward_.scale](Vec x) { return x * scale; }, grad);
    write_block(grad, to.row_range(rows.begin, rows.size()));
  }

  const AttentionBackward& args_;
  const Attention& forward_;
  const Index key_width_, value_width_;
  ScoreTile tile_;
  Buffer grad_scores_, query_, grad_out_, out_, key_, transposed_values_;
  Buffer grad_query_, grad_key_, grad_value_, delta_;
};

// One pass over each head gives all its gradients. Heads that add to the same part of the bias's
// gradient run in order, on one thread.
void by_heads(const AttentionBackward& args, Index workers, Index longest) {
  const Attention& forward = args.forward;
  const Index sample_groups = args.grad_bias ? args.grad_bias.samples : forward.sequences;
  const Index head_groups = args.grad_bias ? args.grad_bias.heads : forward.query.heads;
  TaskQueue queue(sample_groups * head_groups);
  parallel(workers, [&](Index) {
    BackwardWorker worker(args, longest);
    for (Index group; queue.take(group);) {
      const Index first_sample = group / head_groups, first_head = group % head_groups;
      Matrix grad_bias = args.grad_bias.at(first_sample, first_head);
      if (forward.relative_bias) grad_bias = relative_matrix(grad_bias, forward.max_queries);
      for (Index sample = first_sample; sample < forward.sequences; sample += sample_groups) {
        for (Index index = first_head; index < forward.query.heads; index += head_groups) {
          const Head head(forward, sample, index);
          worker.run(head, {{0, head.query.rows}, {0, head.key.rows}, true, true, grad_bias});
        }
      }
    }
  });
}

// Too few heads for the threads: split each into shares of keys (for dK and dV) and shares of
// queries (for dQ). Seven products rather than five, but no two tasks write the same place.
void by_shares(const AttentionBackward& args, Index workers, Index longest) {
  const Attention& forward = args.forward;
  const Index shares = workers, heads = forward.query.heads;
  TaskQueue queue(forward.sequences * heads * 2 * shares);
  parallel(workers, [&](Index) {
    BackwardWorker worker(args, ceil_div(ceil_div(longest, kQueryTile), shares) * kQueryTile);
    for (Index task; queue.take(task);) {
      const Index flat_head = task / (2 * shares), part = task % shares;
      const Head head(forward, flat_head / heads, flat_head % heads);
      const Range queries{0, head.query.rows}, keys{0, head.key.rows};
      if (task / shares % 2 == 0) {
        worker.run(head, {queries, share(keys.end, part, shares, kKeyTile), false, true});
      } else if (args.grad_query) {
        worker.run(head, {share(queries.end, part, shares, kQueryTile), keys, true, false});
      }
    }
  });
}

}  // namespace

void attention_backward(const AttentionBackward& args) {
  const Attention& forward = args.forward;
  const Index heads = forward.sequences * forward.query.heads;
  if (heads == 0) return;
  const Index longest = min(forward.max_queries, forward.query.first.rows);
  const Index key_tiles = ceil_div(forward.max_keys, kKeyTile);
  const Index workers = workers_for(3 * attention_cycles(forward), heads * max(1, key_tiles));
  const bool idles = 7 * heads < 5 * workers;
  (idles && !args.grad_bias ? by_shares : by_heads)(args, workers, longest);
}

}  // namespace ff::cpu::FF_ISA
