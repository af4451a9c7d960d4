// Flash attention's forward on wgmma and TMA, without a bias.
//
// A block stays for the whole call, and one of its threads keeps loading ahead. Queries come in
// bands of 64, which the groups of warps take in rotation. The neighbouring bands of one head, a
// tile, share one pass over its keys. So groups work together on a long sequence, and side by side
// on short ones.
#include <algorithm>
#include <numeric>

#include "cuda/hopper/ring.cuh"
#include "cuda/running_softmax.cuh"

namespace ff::cuda::hopper {
namespace {

constexpr int kBand = 64;

// Some neighbouring bands of one head, or none.
struct Job {
  Head head;
  int first_query, bands;
};
using Jobs = Ring<Job[kWarp], 2>;

template <class T_, int kWidth_, int kStep_>
struct Banding {
  using T = T_;
  static constexpr int kWidth = kWidth_, kStep = kStep_, kRows = kBand;
  static constexpr int kGroups = kWidth == 64 ? 3 : 2, kThreads = (kGroups + 1) * kGroup;
  static constexpr int kRegisters = kGroups == 3 ? 160 : 232,
                       kLoaderRegisters = kGroups == 3 ? 32 : 40;
  // Dropout needs more registers than long steps leave.
  static constexpr bool kTakesBias = false, kTakesDropout = kStep == 64;
  using Scores = WarpMatrix<16, kStep>;
  using Result = WarpMatrix<16, kWidth>;
  using StepTile = Tile<T, kStep, kWidth>;
  using Queries = Ring<Tile<T, kBand, kWidth>, 2 * kGroups>;
  // Keys and values alternate.
  using Steps = Ring<StepTile, ((kWidth == 64 ? 160 : 128) << 10) / sizeof(StepTile)>;

  struct Storage {
    Queries queries;
    Steps steps;
    Jobs jobs;
  };

  static FF_DEVICE int warp_row() { return threadIdx.x % kGroup / kWarp * 16; }
};

// How TMA reads the heads of one operand, with zeros after each sequence's last token.
//
// A packed sequence has no edge of its own, so its map has a second axis of tokens, and starts
// `longest` tokens early. Token i of the sequence that ends at `end` is then row `longest - count +
// i` of matrix `end`, and the rows end where the sequence does.
struct Source {
  CUtensorMap map;
  int longest;  // or 0 for dense input

  Source(MatrixGrid grid, const Offsets& offsets, Index most_tokens, int box_rows)
      : longest(offsets ? min(most_tokens, grid.first.rows) : 0) {
    if (offsets) {
      grid.samples = grid.first.rows + 1;
      grid.sample_stride = grid.first.row_stride;
      grid.first = grid.first.row_range(-longest, longest);
    }
    map = map_of(grid, box_rows);
  }

  template <class Tile>
  FF_DEVICE void start_copy(Tile& tile, Barrier& filled, int sample, int head, Span tokens,
                            int first) const {
    const int row = longest ? longest - tokens.count + first : first,
              matrix = longest ? int(tokens.first) + tokens.count : sample;
    unrolled<Tile::kCols / 64>([&](int panel) {
      filled.start_copy(tile.at(0, 64 * panel), map, matrix, head, row, 64 * panel);
    });
  }
};

// Blocks take units in turn. A unit is a tile, or with a causal mask a long tile and a short one.
struct Schedule {
  unsigned units, units_per_head;
  int tiles_per_head, bands_per_tile;
};

struct Parameters {
  Source query, key, value;
  Attention args;
  Schedule schedule;
};

FF_DEVICE int jobs_of_block(const Parameters& parameters) {
  const int units = (parameters.schedule.units - blockIdx.x + gridDim.x - 1) / gridDim.x;
  return units << parameters.args.window.is_causal;
}

// Finding a sequence takes longer than attending to a short one, so each lane of a warp finds one.
FF_DEVICE void list_jobs(const Parameters& parameters, Jobs& jobs) {
  const Attention& args = parameters.args;
  const Schedule& schedule = parameters.schedule;
  const int lane = threadIdx.x % kWarp, count = jobs_of_block(parameters);
  const unsigned heads = args.query.heads, pairs = args.window.is_causal;
  Jobs::Place place;
  FF_ROLLED
  for (int index = lane; index - lane < count; index += kWarp, place += 1) {
    jobs.wait_until_emptied(place);
    if (index < count) {
      const unsigned unit = blockIdx.x + (index >> pairs) * gridDim.x,
                     flat_head = unit / schedule.units_per_head;
      const int near = unit % schedule.units_per_head, far = schedule.tiles_per_head - 1 - near;
      const bool is_second = index & pairs;
      const Head head(args, flat_head / heads, flat_head % heads);
      const int first_query = (is_second ? near : far) * schedule.bands_per_tile * kBand;
      const int queries = is_second && near == far ? 0 : head.queries.count - first_query;
      jobs[place][lane] = {head, first_query,
                           min(schedule.bands_per_tile, (queries + kBand - 1) / kBand)};
    }
    jobs.publish(place);
  }
}

// By a whole warp, or by its first lane alone.
template <bool kIsAlone, class Body>
FF_DEVICE void each_job(const Parameters& parameters, Jobs& jobs, Body body) {
  FF_ROLLED
  for (unsigned index = 0, count = jobs_of_block(parameters); index < count; ++index) {
    const Jobs::Place place{index / kWarp % 2, index / kWarp / 2 % 2};
    if (index % kWarp == 0) jobs.wait_until_filled(place);
    if (const Job& job = jobs[place][index % kWarp]; job.bands > 0) body(job);
    if (index % kWarp < kWarp - 1) continue;
    if (!kIsAlone) __syncwarp();  // implied where the lanes run in step
    jobs.release(place);
  }
}

template <class B>
FF_DEVICE void load(const Parameters& parameters, typename B::Storage& shared) {
  typename B::Queries::Place band;
  typename B::Steps::Place step;
  each_job<true>(parameters, shared.jobs, [&](const Job& job) {
    const auto& [head, first_query, bands] = job;
    FF_ROLLED
    for (int i = 0; i < bands; ++i, band += 1) {
      parameters.query.start_copy(shared.queries[band], shared.queries.begin_filling(band),
                                  head.sample, head.head, head.queries, first_query + i * kBand);
    }
    const Interval seen = head.keys_seen(parameters.args, first_query, bands * kBand);
    FF_ROLLED
    for (int i = 0; i < 2 * seen.steps(B::kStep); ++i, step += 1) {
      (i % 2 ? parameters.value : parameters.key)
          .start_copy(shared.steps[step], shared.steps.begin_filling(step), head.sample,
                      head.key_head, head.keys, seen.start(B::kStep) + i / 2 * B::kStep);
    }
  });
}

template <class B>
class Group {
  using T = typename B::T;
  using Place = typename B::Steps::Place;

 public:
  FF_DEVICE Group(const Attention& args, typename B::Storage& shared, int index)
      : args_(args), shared_(shared), bands_until_own_(index), band_{unsigned(index)} {}

  FF_DEVICE void take_part(const Job& job) {
    const Head& head = job.head;
    const int bands = warp_uniform(job.bands);
    const Interval all = head.keys_seen(args_, job.first_query, bands * kBand);
    const int steps = warp_uniform(all.steps(B::kStep)), own = bands_until_own_;
    bands_until_own_ += (own < bands ? B::kGroups : 0) - bands;
    if (own >= bands) return skip(steps);

    const int first_query = job.first_query + own * kBand;
    const Interval seen = head.keys_seen(args_, first_query, kBand);
    const int own_steps = warp_uniform(seen.steps(B::kStep)),
              before = own_steps ? warp_uniform(seen.begin / B::kStep - all.begin / B::kStep) : 0;
    RunningSoftmax<B> softmax(args_);
    typename B::Result gathered;
    skip(before);
    shared_.queries.wait_until_filled(band_);
    if (own_steps > 0)
      attend(head, first_query, seen.start(B::kStep), own_steps, softmax, gathered);
    skip(steps - before - own_steps);
    softmax.store(gathered, shared_.queries[band_], args_, head, first_query);
    order_before_copies();
    __syncwarp();  // implied by the warp's last store
    shared_.queries.release(band_);
    band_ += B::kGroups;
  }

 private:
  // The tensor cores gather one step's values while the next step's exponentials are taken.
  FF_DEVICE void attend(const Head head, int first_query, int first_key, int steps,
                        RunningSoftmax<B>& softmax, typename B::Result& gathered) {
    typename B::Scores scores;
    Weights<T, B::kStep> weights;
    const auto start_scores = [&](Place keys) {
      shared_.steps.wait_until_filled(keys);
      start_group_scores(scores, shared_.queries[band_], shared_.steps[keys]);
    };
    // Also waits for that step's values. Without a loop after them, ptxas would put off the
    // exponentials until the gathering has ended.
    const auto weigh = [&](Place keys) {
      pin(scores.blocks[0]);
      shared_.steps.release(keys);
      softmax.weigh(scores, Scorer<B, false>(args_, head, first_query, first_key, nullptr));
      pin(scores.blocks[0]);
      first_key += B::kStep;
      const Place values = next();
      shared_.steps.wait_until_filled(values);
      return values;
    };
    const auto finish_gathering = [&](Place values) {
      wait_for_products<0>();
      pin(gathered.blocks[0]);
      shared_.steps.release(values);
    };

    const Place first = next();
    start_scores(first);
    wait_for_products<0>();
    Place values = weigh(first);
    weights = Weights<T, B::kStep>(scores);
    FF_ROLLED
    while (--steps > 0) {
      const Place keys = next(), gathering = values;
      start_scores(keys);
      start_group_gathering(gathered, weights, shared_.steps[gathering]);
      wait_for_products<1>();
      values = weigh(keys);
      finish_gathering(gathering);
      softmax.rescale(gathered);
      weights = Weights<T, B::kStep>(scores);
    }
    start_group_gathering(gathered, weights, shared_.steps[values]);
    finish_gathering(values);
  }

  // A slot is refilled only once every group has let go of it.
  FF_DEVICE void skip(int steps) {
    FF_ROLLED
    for (int i = 0; i < 2 * steps; ++i) {
      const Place place = next();
      shared_.steps.wait_until_filled(place);
      shared_.steps.release(place);
    }
  }

  FF_DEVICE Place next() {
    const Place place = step_;
    step_ += 1;
    return place;
  }

  const Attention& args_;
  typename B::Storage& shared_;
  int bands_until_own_;
  typename B::Queries::Place band_;
  Place step_;
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, 1)
    attention(const __grid_constant__ Parameters parameters) {
  auto& shared = *reinterpret_cast<typename B::Storage*>(shared_memory());
  shared.queries.initialize(4);
  shared.steps.initialize(4 * B::kGroups);
  shared.jobs.initialize(4 * B::kGroups + 1);
  if (threadIdx.x == B::kGroups * kGroup) {
    for (const Source* source : {&parameters.query, &parameters.key, &parameters.value})
      prefetch(source->map);
  }
  __syncthreads();
  follow_previous_kernel();
  const int index = warp_uniform(threadIdx.x / kGroup);
  if (index == B::kGroups) {
    keep_registers<B::kLoaderRegisters>();
    if (threadIdx.x % kGroup == 0) load<B>(parameters, shared);
    if (threadIdx.x % kGroup / kWarp == 1) list_jobs(parameters, shared.jobs);
  } else {
    keep_registers<B::kRegisters>();
    Group<B> group(parameters.args, shared, index);
    each_job<false>(parameters, shared.jobs, [&](const Job& job) { group.take_part(job); });
  }
}

Index tokens_in(const MatrixGrid& grid) { return grid.samples * grid.first.rows; }

Schedule schedule_for(const Attention& args, int groups, const Card& card) {
  const Index bands = ceil_div(longest_query(args), kBand);
  // Bands share a tile only once every multiprocessor has one.
  const Index all_bands = args.query.heads * ceil_div(tokens_in(args.query), kBand);
  const Index tiles =
      ceil_div(bands, min(ceil_div(all_bands, card.multiprocessors), Index{groups}));
  const Index per_head = args.window.is_causal ? ceil_div(tiles, 2) : tiles;
  const Index units = args.sequences * args.query.heads * per_head;
  require(units <= 1 << 30, "the input needs more than 2^30 tiles");
  return {unsigned(units), unsigned(per_head), int(tiles), int(ceil_div(bands, tiles))};
}

// A head's tiles differ in their work, so a block must not get the same one of every head.
int blocks_for(const Schedule& schedule, const Card& card) {
  int blocks = card.multiprocessors;
  if (schedule.units <= unsigned(blocks)) return schedule.units;
  while (std::gcd(blocks, schedule.units_per_head) > 1) --blocks;
  return blocks;
}

template <class B>
void run_with(const Attention& args, const Context& context) {
  const Parameters parameters{{args.query, args.query_offsets, args.max_queries, kBand},
                              {args.key, args.key_offsets, args.max_keys, B::kStep},
                              {args.value, args.key_offsets, args.max_keys, B::kStep},
                              args,
                              schedule_for(args, B::kGroups, context.card)};
  launch(attention<B>, blocks_for(parameters.schedule, context.card), B::kThreads,
         sizeof(typename B::Storage), parameters, context);
}

}  // namespace

bool takes(const Attention& args) {
  return args.query.first.dtype != Dtype::kFloat32 && scales_late(args) &&
         longest_query(args) > 1 && args.max_keys > 0 && suits_tma(args.query) &&
         suits_tma(args.key) && suits_tma(args.value);
}

void run(const Attention& args, Context& context) {
  // Where a band sees few keys, a long step would mostly be masked.
  const Window& window = args.window;
  const bool sees_few =
      tokens_in(args.key) <= 64 * args.sequences ||
      (window.left >= 0 && window.left < 256 && (window.right >= 0 || window.is_causal));
  with_head_type(args, [&]<class T, int kWidth>() {
    if constexpr (sizeof(T) == 2) {
      constexpr int kPadded = std::max(kWidth, 64);
      sees_few || args.dropout ? run_with<Banding<T, kPadded, 64>>(args, context)
                               : run_with<Banding<T, kPadded, 128>>(args, context);
    }
  });
}

}  // namespace ff::cuda::hopper
