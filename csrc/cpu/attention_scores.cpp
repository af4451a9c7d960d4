#include "cpu/attention.h"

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

}  // namespace

Head::Head(const Attention& args, Index sequence, Index head)
    : sample(args.query_offsets ? 0 : sequence),
      index(head),
      queries(rows_of(args.query_offsets, sequence, args.query)),
      keys(rows_of(args.key_offsets, sequence, args.key)),
      query(per_query(args.query)),
      key(per_key(args.key, head / (args.query.heads / args.key.heads))),
      value(per_key(args.value, head / (args.query.heads / args.value.heads))),
      bias(args.relative_bias
               ? relative_matrix(args.relative_bias.row_range(head, 1), args.max_queries)
               : args.mask.at(sample, head)),
      dropout_row((sample * args.query.heads + head) * args.query.first.rows + queries.begin) {}

ScoreTile::ScoreTile(const Attention& args)
    : scores(kQueryTile, kKeyTile),
      args_(args),
      transposed_keys_(args.key.first.cols, kKeyTile),
      bias_buffer_(kQueryTile, kKeyTile) {}

Range ScoreTile::visible_keys(const Head& head, Range queries, Range keys) {
  queries_ = queries;
  keys_ = keys;
  Index begin = 0, end = args_.is_causal ? min(keys.end, queries.end) - keys.begin : keys.size();
  bias_ = {};
  if (head.bias && end > 0) {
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
  if (!has_keys_)
    read_block(head.key.row_range(keys_.begin, keys_.size()).transposed(), transposed_keys_);
  has_keys_ = true;
  multiply_tiles(query.matrix(rows, head.key.cols),
                 transposed_keys_.from(0, visible_.begin - keys_.begin), cols, scores, false,
                 prefetcher);
  for (Index r = 0; r < rows; ++r) {
    const Index seen = args_.is_causal ? min(cols, queries_.begin + r + 1 - visible_.begin) : cols;
    largest[r] = scale_and_mask(scores[r], bias_[r], args_.scale, seen, cols, scores[r]);
  }
}

}  // namespace ff::cpu::FF_ISA
