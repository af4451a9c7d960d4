// What the attention kernels share: finding a sequence, and turning products into scores.
#pragma once

#include "common/softmax.h"
#include "cuda/attention_products.cuh"

namespace ff::cuda {

// A block keeps kRows queries (or keys) and steps through the keys (or queries) kStep at a time.
// Each warp has kWarpRows of the rows to itself, so softmax needs nothing from another warp.
template <class T_, int kWidth_, int kWarps, int kStep_, int kBlocksAtOnce_ = 2>
struct Blocking : Products<T_, kStep_> {
  using T = T_;
  using Products<T, kStep_>::kWarpRows;
  static constexpr int kWidth = kWidth_, kStep = kStep_, kBlocksAtOnce = kBlocksAtOnce_;
  static constexpr int kThreads = kWarps * kWarp, kRows = kWarps * kWarpRows;
  static constexpr bool kTakesBias = true, kTakesDropout = true;
  using KeptTile = Tile<T, kRows, kWidth>;
  using StepTile = Tile<T, kStep, kWidth>;
  using StepReader = TileReader<StepTile, kThreads>;
  using Scores = WarpMatrix<kWarpRows, kStep>;
  using Result = WarpMatrix<kWarpRows, kWidth>;

  static FF_DEVICE int warp_row() { return threadIdx.x / kWarp * kWarpRows; }

  static FF_DEVICE void start_loading(KeptTile& tile, const Matrix& from, int top) {
    TileReader<KeptTile, kThreads>(from, top).start_next(tile);
  }
};

// Checks what the bindings leave to the backend, and calls body.operator()<T, kWidth>().
// Narrower heads are padded with zeros in shared memory.
template <class Body>
void with_head_type(const Attention& args, Body body) {
  const Dtype dtype = args.query.first.dtype;
  const Index width = max(args.query.first.cols, args.value.first.cols);
  require(args.key.first.dtype == dtype && args.value.first.dtype == dtype &&
              args.out.first.dtype == dtype,
          "query, key, value and out must have one dtype");
  require(args.key.heads == args.value.heads, "key and value must have as many heads");
  require(width <= kWidestHead, "head sizes above 128 have no CUDA kernel");
  require(max(args.max_queries, args.max_keys) <= 1 << 29,
          "sequences may have at most 2^29 tokens");
  const auto with_type = [&]<class T>() {
    if (width <= 32) {
      body.template operator()<T, 32>();
    } else if (width <= 64) {
      body.template operator()<T, 64>();
    } else {
      body.template operator()<T, 128>();
    }
  };
  dtype == Dtype::kFloat32 ? with_type.template operator()<float>()
                           : with_half_type(dtype, with_type);
}

// The most queries that a sequence can have.
inline Index longest_query(const Attention& args) {
  return min(args.max_queries, args.query.first.rows);
}

struct Span {
  Index first;
  int count;

  // Offsets are clamped, so bad ones stay in bounds.
  FF_DEVICE Span(const Offsets& offsets, int sequence, Index longest, Index tokens)
      : first(0), count(longest) {
    if (!offsets) return;
    const auto clamped = [&](int i) { return min(max(offsets[i], Index{0}), tokens); };
    first = clamped(sequence);
    count = min(max(clamped(sequence + 1) - first, Index{0}), longest);
  }
};

// Empty unless begin < end.
struct Interval {
  int begin, end;

  // The tiles of `step` that cover it: where the first one starts, and how many there are.
  FF_DEVICE int start(int step) const { return begin / step * step; }
  FF_DEVICE int steps(int step) const { return max(0, end - start(step) + step - 1) / step; }
};

// One head of one sequence.
struct Head {
  int sample, head, key_head;
  Span queries, keys;

  FF_DEVICE Head(const Attention& args, int sequence, int head)
      : sample(args.query_offsets ? 0 : sequence),
        head(head),
        key_head(head /
                 (static_cast<unsigned>(args.query.heads) / static_cast<unsigned>(args.key.heads))),
        queries(args.query_offsets, sequence, args.max_queries, args.query.first.rows),
        keys(args.key_offsets, sequence, args.max_keys, args.key.first.rows) {}

  FF_DEVICE Matrix per_query(const MatrixGrid& grid) const {
    return grid.at(sample, head).row_range(queries.first, queries.count);
  }
  FF_DEVICE Matrix per_key(const MatrixGrid& grid) const {
    return grid.at(sample, key_head).row_range(keys.first, keys.count);
  }
  // A query's number among all of the call's.
  FF_DEVICE Index flat(const Attention& args, int query) const {
    return (sample * args.query.heads + head) * args.query.first.rows + queries.first + query;
  }
  FF_DEVICE Band<int> band(const Attention& args) const {
    return args.window.band(queries.count, keys.count);
  }
  // What the window lets some of `count` queries see, and who sees some of `count` keys.
  FF_DEVICE Interval keys_seen(const Attention& args, int first, int count) const {
    const Band<int> seen = band(args);
    return {max(0, first + seen.lowest),
            min(keys.count, min(first + count, queries.count) + seen.highest)};
  }
  FF_DEVICE Interval queries_seeing(const Attention& args, int first, int count) const {
    const Band<int> seen = band(args);
    return {max(0, first - seen.highest), min(queries.count, first + count - seen.lowest)};
  }
};

FF_INLINE bool has_bias(const Attention& args) { return args.mask || args.relative_bias; }

// Without a bias, a positive scale can wait until the exponential, which multiplies anyway.
FF_INLINE bool scales_late(const Attention& args) { return !has_bias(args) && args.scale > 1e-30f; }

// exp(score - shift), in the units that `Scorer` leaves.
class Exponential {
 public:
  explicit FF_DEVICE Exponential(const Attention& args)
      : factor_(scales_late(args) ? args.scale * kLog2e : kLog2e) {}
  // Subtracting first keeps a bias of finfo.min finite, and gives the shifting score a weight of
  // exactly 1.
  FF_DEVICE float operator()(float score, float shift) const {
    return fast_exp2((score - shift) * factor_);
  }

  // Whether that is at most 16.
  FF_DEVICE bool is_moderate(float score, float shift) const {
    return !((score - shift) * factor_ > 4);
  }

 private:
  float factor_;
};

// Scores for tiles of kQueries by kKeys, which a warp holds with the keys as rows if kByKeys.
// Any bias passes through shared memory as floats, so that one unrolled loop adds every kind.
template <class B, bool kByKeys>
class Scorer {
 public:
  static constexpr int kQueries = kByKeys ? B::kStep : B::kRows,
                       kKeys = kByKeys ? B::kRows : B::kStep;
  static constexpr int kPitch = kKeys + 4;  // spreads the rows over the banks
  using Scores = typename B::Scores;

  // `whole_tile` asks for room for every element, whatever the bias needs.
  static Index shared_bytes(const Attention& args, bool whole_tile = false) {
    const bool is_matrix = args.mask && args.mask.first.row_stride != 0;
    return sizeof(float) * (is_matrix || whole_tile ? kQueries * kPitch
                            : has_bias(args)        ? kQueries + kKeys
                                                    : 0);
  }

  FF_DEVICE Scorer(const Attention& args, const Head& head, int first_query, int first_key,
                   float* bias)
      : args_(args), head_(head), first_query_(first_query), first_key_(first_key), bias_(bias) {}

  // The whole block brings in the tile's bias. Returns false if that hides every key.
  FF_DEVICE bool load_bias() const {
    if (!has_bias(args_)) return true;
    bool visible = false;
    if (args_.mask) {
      const Matrix mask = args_.mask.at(head_.sample, head_.head);
      visible = is_packable(mask) ? copy_mask<kWide>(mask) : copy_mask<1>(mask);
    } else {
      FF_ROLLED
      for (int i = threadIdx.x; i < kQueries + kKeys - 1; i += B::kThreads) {
        const Index col = table_start() + i;
        if (col < 0 || col >= args_.relative_bias.cols) continue;
        bias_[i] = load<1>(args_.relative_bias, head_.head, col)[0];
        visible = true;
      }
    }
    return __syncthreads_or(visible);
  }

  // Where the tile's first diagonal, at its last query and first key, lies in a relative bias.
  FF_DEVICE Index table_start() const {
    return args_.max_queries - kQueries + (first_key_ - first_query_);
  }

  // Scales the warp's products, adds the bias, and gives -inf to what is hidden or does not exist.
  FF_DEVICE void finish(Scores& scores) const {
    if (B::kTakesBias && has_bias(args_)) {
      const int pitch = !args_.mask ? -1 : args_.mask.first.row_stride != 0 ? kPitch : 0;
      const float* origin = bias_ + (args_.mask ? 0 : kQueries - 1);
      Scores::each([&](int r, int c) {
        scores(r, c) = fmaf(scores(r, c), args_.scale, origin[query(r, c) * pitch + key(r, c)]);
      });
    } else if (B::kTakesBias && !scales_late(args_)) {
      Scores::each([&](int r, int c) { scores(r, c) *= args_.scale; });
    }
    const int queries = head_.queries.count - first_query_, keys = head_.keys.count - first_key_;
    // Within the tile, a key lies from `trail` to `lead` ahead of a query that sees it.
    const Band<int> band = head_.band(args_);
    const int trail = first_query_ - first_key_ + band.lowest,
              lead = first_query_ - first_key_ + band.highest;
    // Forward without a bias has only zeros in the rows after the last query, and never stores
    // them.
    const bool is_cut = (queries < kQueries && B::kTakesBias) || keys < kKeys;
    const bool hides_ahead = lead < kKeys - 1, hides_behind = trail > 1 - kQueries;
    // Hides each row's columns from or before edge(query, key), counted from this lane's first.
    const auto hide = [&](bool is_end, auto edge) {
      unrolled<Scores::kOwnRows>([&](int r) {
        const int first = edge(query(r, 0), key(r, 0));
        unrolled<Scores::kOwnCols>([&](int c) {
          scores(r, c) =
              (Scores::col(c) - Scores::col(0) >= first) == is_end ? -kInfinity : scores(r, c);
        });
      });
    };
    if (kByKeys ? hides_ahead : hides_behind)
      hide(false, [&](int q, int k) { return kByKeys ? k - q - lead : q - k + trail; });
    if (is_cut || (kByKeys ? hides_behind : hides_ahead)) {
      hide(true, [&](int q, int k) {
        return kByKeys ? (k < keys ? min(queries, k - trail + 1) - q : 0)
                       : (q < queries ? min(keys, q + lead + 1) - k : 0);
      });
    }
  }

  // Calls body(r, c, what dropout multiplies that element by). Work that reads an element before
  // and after dropout belongs in one body: across the branch, the compiler would keep both values.
  template <class Body>
  FF_DEVICE void each_with_dropout(Body body) const {
    const auto sweep = [&](auto factors_of_col) {
      unrolled<Scores::kOwnCols>([&](int c) {
        const auto factor = factors_of_col(c);
        unrolled<Scores::kOwnRows>([&](int r) { body(r, c, factor(r)); });
      });
    };
    if (!B::kTakesDropout || !args_.dropout)
      return sweep([](int) { return [](int) { return 1.f; }; });
    const std::uint64_t seed = *args_.dropout.seed;
    const auto key_of = [&](bool is_query, int place) {
      return is_query ? row_key(seed, head_.flat(args_, first_query_ + place))
                      : column_key(seed, unsigned(first_key_ + place));
    };
    // A warp's lanes share out the hashes of its columns.
    static_assert(!B::kTakesDropout || B::kStep <= 2 * kWarp);
    std::uint32_t of_rows[Scores::kOwnRows], of_cols[2];
    unrolled<Scores::kOwnRows>(
        [&](int r) { of_rows[r] = key_of(!kByKeys, B::warp_row() + Scores::row(r)); });
    unrolled<2>([&](int i) { of_cols[i] = key_of(kByKeys, threadIdx.x % kWarp * 2 + i); });
    sweep([&](int c) {
      return [&, of_col = from_lane(of_cols[c % 2], Scores::col(c) / 2)](int r) {
        return keep_factor(args_.dropout, of_rows[r] * of_col);
      };
    });
  }

  // An element's place in the tile.
  static FF_DEVICE int query(int r, int c) {
    return kByKeys ? Scores::col(c) : B::warp_row() + Scores::row(r);
  }
  static FF_DEVICE int key(int r, int c) {
    return kByKeys ? B::warp_row() + Scores::row(r) : Scores::col(c);
  }

 private:
  // Returns whether this thread saw a visible key. What lies beyond the edges is left unwritten.
  template <int W>
  FF_DEVICE bool copy_mask(const Matrix& mask) const {
    const int rows = mask.row_stride == 0 ? 1 : min(kQueries, head_.queries.count - first_query_);
    const int col = threadIdx.x % (kKeys / W) * W;
    bool visible = false;
    if (col >= head_.keys.count - first_key_) return false;
    FF_ROLLED
    for (int row = threadIdx.x / (kKeys / W); row < rows; row += B::kThreads / (kKeys / W)) {
      const Pack<W> bias =
          decode_mask(fetch_mask<W>(mask, first_query_ + row, first_key_ + col), mask.dtype);
      store_floats(bias_ + row * kPitch + col, bias);
      unrolled<W>([&](int i) { visible |= bias[i] != -kInfinity; });
    }
    return visible;
  }

  const Attention& args_;
  const Head& head_;
  int first_query_, first_key_;
  float* bias_;
};

// Shared memory is a `Storage`, and then the Scorer's floats.
template <class Storage>
FF_DEVICE float* floats_after() {
  return reinterpret_cast<float*>(shared_memory() + sizeof(Storage));
}

}  // namespace ff::cuda
