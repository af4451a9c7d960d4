// How Hopper's attention kernels go through their input.
//
// A block stays for the whole call, and one of its threads keeps loading ahead. Queries come in
// bands of 64, which the groups of warps take in rotation. The neighbouring bands of one head, a
// tile, share one pass over its keys. So groups work together on a long sequence, and side by side
// on short ones. With kByKeys, queries and keys change places.
#pragma once

#include <numeric>

#include "cuda/attention.cuh"
#include "cuda/hopper/ring.cuh"

namespace ff::cuda::hopper {

inline constexpr int kBand = 64;

template <class T_, int kWidth_, int kStep_, bool kByKeys_ = false>
struct Banding {
  using T = T_;
  static constexpr int kWidth = kWidth_, kStep = kStep_, kRows = kBand;
  static constexpr int kGroups = kWidth == 64 ? 3 : 2, kThreads = (kGroups + 1) * kGroup;
  static constexpr int kRegisters = kGroups == 3 ? 160 : 232,
                       kLoaderRegisters = kGroups == 3 ? 32 : 40;
  // Dropout needs more registers than long steps leave.
  static constexpr bool kByKeys = kByKeys_, kTakesBias = false, kTakesDropout = kStep <= 64;
  using Scores = WarpMatrix<16, kStep>;
  using Result = WarpMatrix<16, kWidth>;
  using BandTile = Tile<T, kBand, kWidth>;
  using StepTile = Tile<T, kStep, kWidth>;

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

  static Source per_query(const MatrixGrid& grid, const Attention& args, int box_rows) {
    return {grid, args.query_offsets, args.max_queries, box_rows};
  }
  static Source per_key(const MatrixGrid& grid, const Attention& args, int box_rows) {
    return {grid, args.key_offsets, args.max_keys, box_rows};
  }

  template <class Tile>
  FF_DEVICE void copy_queries(Tile& tile, Barrier& filled, const Head& head, int first) const {
    start_copy(tile, filled, head.sample, head.head, head.queries, first);
  }
  template <class Tile>
  FF_DEVICE void copy_keys(Tile& tile, Barrier& filled, const Head& head, int first) const {
    start_copy(tile, filled, head.sample, head.key_head, head.keys, first);
  }

 private:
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
  unsigned units, units_per_head, heads;
  int tiles_per_head, bands_per_tile;
};

// Some neighbouring bands of one head, or none. Of query heads that share keys, it has the first.
struct Job {
  Head head;
  int first, bands;
};

// A place in a ring that is gone through slot by slot.
template <class Slots>
struct Cursor {
  Slots& ring;
  typename Slots::Place place = {};

  FF_DEVICE typename Slots::Place next() {
    const auto current = place;
    place += 1;
    return current;
  }
};

// `Work` is one group's work on one band. It names its Banding `B`, its `Parameters`, and the rings
// `Bands` and `Steps`. Each step has `kSlotsInStep` of the latter's slots. It has:
//
//     static load_band(parameters, slot, barrier, head, first)
//     static load_step(parameters, slot, barrier, head, first, which slot of the step)
//     Work(parameters, slot, head, first)
//     begin()                                      once the band has arrived
//     take_steps(cursor, head, first, count)       which releases their slots
//     store(head)
template <class Work>
class BandedAttention {
  using B = typename Work::B;
  using Parameters = typename Work::Parameters;
  using Bands = typename Work::Bands;
  using Steps = typename Work::Steps;
  using Jobs = Ring<Job[kWarp], 2>;

 public:
  struct Storage {
    Bands bands;
    Steps steps;
    Jobs jobs;
  };
  static_assert(sizeof(Storage) <= 227 << 10);

  explicit FF_DEVICE BandedAttention(const Parameters& parameters)
      : parameters_(parameters),
        args_(parameters.args),
        shared_(*reinterpret_cast<Storage*>(shared_memory())),
        steps_{shared_.steps} {}

  FF_DEVICE void run() {
    shared_.bands.initialize(4);
    shared_.steps.initialize(4 * B::kGroups);
    shared_.jobs.initialize(4 * B::kGroups + 1);
    if (threadIdx.x == B::kGroups * kGroup) {
      for (const Source& source : parameters_.sources) prefetch(source.map);
    }
    __syncthreads();
    follow_previous_kernel();
    const int group = warp_uniform(threadIdx.x / kGroup);
    if (group == B::kGroups) {
      keep_registers<B::kLoaderRegisters>();
      if (threadIdx.x % kGroup == 0) each_job<true>([&](const Job& job) { load(job); });
      if (threadIdx.x % kGroup / kWarp == 1) list_jobs();
    } else {
      keep_registers<B::kRegisters>();
      band_.slot = bands_until_own_ = group;
      each_job<false>([&](const Job& job) { take_part(job); });
    }
  }

 private:
  FF_DEVICE int jobs_of_block() const {
    const int units = (parameters_.schedule.units - blockIdx.x + gridDim.x - 1) / gridDim.x;
    return units << args_.window.is_causal;
  }

  // The query heads whose steps a band takes.
  FF_DEVICE int sharers() const {
    return B::kByKeys ? unsigned(args_.query.heads) / parameters_.schedule.heads : 1;
  }

  FF_DEVICE Interval met_by(const Head& head, int first, int bands) const {
    return B::kByKeys ? head.queries_seeing(args_, first, bands * kBand)
                      : head.keys_seen(args_, first, bands * kBand);
  }

  // Finding a sequence takes longer than attending to a short one, so each lane of a warp finds
  // one.
  FF_DEVICE void list_jobs() {
    const Schedule& schedule = parameters_.schedule;
    const int lane = threadIdx.x % kWarp, count = jobs_of_block();
    const unsigned pairs = args_.window.is_causal;
    typename Jobs::Place place;
    FF_ROLLED
    for (int index = lane; index - lane < count; index += kWarp, place += 1) {
      shared_.jobs.wait_until_emptied(place);
      if (index < count) {
        const unsigned unit = blockIdx.x + (index >> pairs) * gridDim.x,
                       flat_head = unit / schedule.units_per_head;
        const int near = unit % schedule.units_per_head, far = schedule.tiles_per_head - 1 - near;
        const bool is_second = index & pairs;
        const Head head(args_, flat_head / schedule.heads, flat_head % schedule.heads * sharers());
        const int first = (is_second ? near : far) * schedule.bands_per_tile * kBand;
        const int tokens =
            is_second && near == far ? 0 : (B::kByKeys ? head.keys : head.queries).count - first;
        shared_.jobs[place][lane] = {head, first,
                                     min(schedule.bands_per_tile, (tokens + kBand - 1) / kBand)};
      }
      shared_.jobs.publish(place);
    }
  }

  // By a whole warp, or by its first lane alone.
  template <bool kIsAlone, class Body>
  FF_DEVICE void each_job(Body body) {
    FF_ROLLED
    for (unsigned index = 0, count = jobs_of_block(); index < count; ++index) {
      const typename Jobs::Place place{index / kWarp % 2, index / kWarp / 2 % 2};
      if (index % kWarp == 0) shared_.jobs.wait_until_filled(place);
      if (const Job& job = shared_.jobs[place][index % kWarp]; job.bands > 0) body(job);
      if (index % kWarp < kWarp - 1) continue;
      if (!kIsAlone) __syncwarp();  // implied where the lanes run in step
      shared_.jobs.release(place);
    }
  }

  template <class Body>
  FF_DEVICE void each_sharer(const Head& first, Body body) const {
    if constexpr (B::kByKeys) {
      Head head = first;
      FF_ROLLED
      for (const int end = head.head + sharers(); head.head < end; ++head.head) body(head);
    } else {
      body(first);
    }
  }

  FF_DEVICE void load(const Job& job) {
    FF_ROLLED
    for (int i = 0; i < job.bands; ++i, band_ += 1) {
      Work::load_band(parameters_, shared_.bands[band_], shared_.bands.begin_filling(band_),
                      job.head, job.first + i * kBand);
    }
    const Interval met = met_by(job.head, job.first, job.bands);
    each_sharer(job.head, [&](const Head& head) {
      FF_ROLLED
      for (int i = 0; i < Work::kSlotsInStep * met.steps(B::kStep); ++i) {
        const auto place = steps_.next();
        Work::load_step(parameters_, shared_.steps[place], shared_.steps.begin_filling(place), head,
                        met.start(B::kStep) + i / Work::kSlotsInStep * B::kStep,
                        i % Work::kSlotsInStep);
      }
    });
  }

  FF_DEVICE void take_part(const Job& job) {
    const int bands = warp_uniform(job.bands), own = bands_until_own_;
    const Interval all = met_by(job.head, job.first, bands);
    const int steps = warp_uniform(all.steps(B::kStep));
    bands_until_own_ += (own < bands ? B::kGroups : 0) - bands;
    if (own >= bands) return skip(steps * sharers());

    const int first = job.first + own * kBand;
    const Interval met = met_by(job.head, first, 1);
    const int own_steps = warp_uniform(met.steps(B::kStep)),
              before = own_steps ? warp_uniform(met.begin / B::kStep - all.begin / B::kStep) : 0;
    Work work(parameters_, shared_.bands[band_], job.head, first);
    shared_.bands.wait_until_filled(band_);
    work.begin();
    each_sharer(job.head, [&](const Head& head) {
      skip(before);
      if (own_steps > 0) work.take_steps(steps_, head, met.start(B::kStep), own_steps);
      skip(steps - before - own_steps);
    });
    work.store(job.head);
    order_before_copies();
    __syncwarp();  // implied by the warp's last store
    shared_.bands.release(band_);
    band_ += B::kGroups;
  }

  // A slot is refilled only once every group has let go of it.
  FF_DEVICE void skip(int steps) {
    FF_ROLLED
    for (int i = 0; i < Work::kSlotsInStep * steps; ++i) {
      const auto place = steps_.next();
      shared_.steps.wait_until_filled(place);
      shared_.steps.release(place);
    }
  }

  const Parameters& parameters_;
  const Attention& args_;
  Storage& shared_;
  Cursor<Steps> steps_;
  typename Bands::Place band_;
  int bands_until_own_ = 0;
};

inline Index tokens_in(const MatrixGrid& grid) { return grid.samples * grid.first.rows; }

template <class B>
Schedule schedule_for(const Attention& args, const Card& card) {
  const MatrixGrid& banded = B::kByKeys ? args.key : args.query;
  const Index bands =
      ceil_div(min(B::kByKeys ? args.max_keys : args.max_queries, banded.first.rows), kBand);
  // Bands share a tile only once every multiprocessor has one.
  const Index all_bands = banded.heads * ceil_div(tokens_in(banded), kBand);
  const Index tiles =
      ceil_div(bands, min(ceil_div(all_bands, card.multiprocessors), Index{B::kGroups}));
  const Index per_head = args.window.is_causal ? ceil_div(tiles, 2) : tiles;
  const Index units = args.sequences * banded.heads * per_head;
  require(units <= 1 << 30, "the input needs more than 2^30 tiles");
  return {unsigned(units), unsigned(per_head), unsigned(banded.heads), int(tiles),
          int(ceil_div(bands, tiles))};
}

template <class Work>
__global__ void __launch_bounds__(Work::B::kThreads, 1)
    attention(const __grid_constant__ typename Work::Parameters parameters) {
  BandedAttention<Work>(parameters).run();
}

template <class Work>
void launch_attention(typename Work::Parameters parameters, const Context& context) {
  const Schedule& schedule = parameters.schedule =
      schedule_for<typename Work::B>(parameters.args, context.card);
  // A head's tiles differ in their work, so a block must not get the same one of every head.
  unsigned blocks = min(Index{context.card.multiprocessors}, Index{schedule.units});
  while (blocks < schedule.units && std::gcd(blocks, schedule.units_per_head) > 1) --blocks;
  launch(attention<Work>, blocks, Work::B::kThreads,
         sizeof(typename BandedAttention<Work>::Storage), parameters, context);
}

}  // namespace ff::cuda::hopper
