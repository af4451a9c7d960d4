#include "cpu/attention.h"
#include "cpu/linear_dots.h"

namespace ff::cpu::FF_ISA {
namespace {

Range rows_of(const Offsets& offsets, Index sequence, const MatrixGrid& grid) {
  return offsets ? Range{offsets[sequence] - offsets[0], offsets[sequence + 1] - offsets[0]}
                 : Range{0, grid.first.rows};
}

// Whether a vector's width of keys, of which `count` exist, is masked for all of `rows` queries.
bool all_masked(Block bias, Index rows, Index count) {
  Vec any_visible{};
  for (Index r = 0; r < rows; ++r) {
    any_visible = load(bias[r]) == -kInfinity ? any_visible : splat(1);
    if (any_visible[0] != 0) return false;
  }
  return sum_lanes(first_lanes(any_visible, min(count, kLanes))) == 0;
}

// Puts -inf in the first `hidden` columns, and returns the largest of the others.
float hide_first(float* scores, Index hidden, Index cols) {
  Vec largest = splat(-kInfinity);
  for (Index c = 0; c < cols; c += kLanes) {
    const Vec value =
        lane_index() < static_cast<int>(hidden - c) ? splat(-kInfinity) : load(scores + c);
    store(scores + c, value);
    largest = larger(value, largest);
  }
  return max_lane(largest);
}

}  // namespace

Head::Head(const Attention& args, Index sequence, Index head)
    : sample(args.query_offsets ? 0 : sequence),
      index(head),
      queries(rows_of(args.query_offsets, sequence, args.query)),
      keys(rows_of(args.key_offsets, sequence, args.key)),
      band(args.window.band(queries.size(), keys.size())),
      query(per_query(args.query)),
      key(per_key(args.key, head / (args.query.heads / args.key.heads))),
      value(per_key(args.value, head / (args.query.heads / args.value.heads))),
      bias(args.relative_bias
               ? relative_matrix(args.relative_bias.row_range(head, 1), args.max_queries)
               : args.mask.at(sample, head)),
      dropout_row((sample * args.query.heads + head) * args.query.first.rows + queries.begin) {}

ScoreTile::ScoreTile(const Attention& args, bool is_inference)
    : scores(kQueryTile, kKeyTile),
      args_(args),
      is_inference_(is_inference),
      transposed_keys_(args.key.first.cols, kKeyTile),
      bias_buffer_(kQueryTile, kKeyTile) {}

Range ScoreTile::visible_keys(const Head& head, Range queries, Range keys) {
  queries_ = queries;
  keys_ = keys;
  const Range seen = head.keys_seen(queries);
  Index begin = max(0, seen.begin - keys.begin) / kLanes * kLanes;
  Index end = min(keys.end, seen.end) - keys.begin;
  bias_ = {};
  if (head.bias && end > begin) {
    const Block bias =
        view_block(head.bias.block(queries.begin, keys.begin, queries.size(), end), bias_buffer_);
    const Index rows = bias.stride == 0 ? 1 : queries.size();
    while (begin < end && all_masked(bias.from(0, begin), rows, end - begin)) begin += kLanes;
    while (begin < end) {
      const Index last = (end - 1) / kLanes * kLanes;
      if (!all_masked(bias.from(0, last), rows, end - last)) break;
      end = last;
    }
    bias_ = bias.from(0, begin);
  }
  return visible_ = {keys.begin + begin, keys.begin + max(begin, end)};
}

void ScoreTile::compute(const Head& head, Block query, Prefetcher* prefetcher) {
  const Index rows = queries_.size(), cols = visible_.size();
  if (is_inference_ && head.query.rows <= kFewQueries && head.key.col_stride == 1) {
    Dots::multiply(query, rows, head.key.row_range(visible_.begin, cols), scores);
  } else {
    if (!has_keys_)
      read_block(head.key.row_range(keys_.begin, keys_.size()).transposed(), transposed_keys_);
    has_keys_ = true;
    multiply_tiles(query.matrix(rows, head.key.cols),
                   transposed_keys_.from(0, visible_.begin - keys_.begin), cols, scores, false,
                   prefetcher);
  }
  for (Index r = 0; r < rows; ++r) {
    const Index diagonal = queries_.begin + r - visible_.begin;
    const Index begin = diagonal + head.band.lowest,
                end = min(cols, diagonal + head.band.highest + 1);
    largest[r] = scale_and_mask(scores[r], bias_[r], args_.scale, end, cols, scores[r]);
    if (begin > 0) largest[r] = hide_first(scores[r], min(begin, cols), cols);
  }
}

}  // namespace ff::cpu::FF_ISA
