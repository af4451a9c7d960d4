// Matrix products on wgmma and TMA.
//
// A block stays for the whole call. One of its threads keeps a ring of stages filled. Two groups of
// warps take tiles of the result in turn: one multiplies while the other stores its sums, which
// then costs no time.
#pragma once

#include "cuda/hopper/ring.cuh"
#include "cuda/warp_product.cuh"

namespace ff::cuda::hopper {

inline constexpr int kDepth = 64;

// Which factors of `x weight^T` are stored with the depth as their rows.
enum class ByDepth { kNeither, kWeight, kBoth };

// Small tiles have one group, and leave room for a second block, which may be the next kernel's.
template <class T_, ByDepth kByDepth_, int kRows_, int kCols_>
struct Tiling {
  using T = T_;
  static constexpr ByDepth kByDepth = kByDepth_;
  static constexpr int kRows = kRows_, kCols = kCols_, kBands = kRows / 64, kGroups = kBands;
  // Registers move between whole groups, so a loader that gives up its own needs one.
  static constexpr int kThreads = kGroups == 2 ? 3 * kGroup : kGroup + kWarp,
                       kBlocksAtOnce = 3 - kGroups;

  template <int kSize, bool kIsByDepth>
  struct Factor {
    std::conditional_t<kIsByDepth, Tile<T, kDepth, kSize>, Tile<T, kSize, kDepth>> tile;

    // Of a matrix with a row for each of the result's rows, or columns.
    static CUtensorMap map(const Matrix& m) {
      return kIsByDepth ? map_of(m.transposed(), kDepth) : map_of(m, kSize);
    }
    // Calls body(place in the tile, row, column) for each box of a step.
    template <class Body>
    FF_DEVICE void each_box(int first, int step, Body body) const {
      if constexpr (kIsByDepth) {
        unrolled<kSize / 64>(
            [&](int i) { body(tile.at(0, 64 * i), step * kDepth, first + 64 * i); });
      } else {
        body(&tile, first, step * kDepth);
      }
    }
    FF_DEVICE void start_copy(Barrier& filled, const CUtensorMap& map, int first, int step) const {
      each_box(first, step,
               [&](const void* to, int row, int col) { filled.start_copy(to, map, row, col); });
    }
    FF_DEVICE std::uint64_t part(int first, int depth) const {
      return kIsByDepth ? describe(tile, depth, first) : describe(tile, first, depth);
    }
  };
  using X = Factor<kRows, kByDepth == ByDepth::kBoth>;
  using Weight = Factor<kCols, kByDepth != ByDepth::kNeither>;
  struct Stage {
    X x;
    Weight weight;
  };
  using Stages = Ring<Stage, (104 << 10) * kGroups / sizeof(Stage)>;
  using Sums = float[kBands][kCols / 8][4];
  using Patch = Tile<T, 16, 64>;

  struct Storage {
    Patch patches[4 * kGroups];
    Stages stages;
  };
};

// Where a tile lies, and in which of a call's results.
struct Corner {
  int row, col, result;
};

// `work` has `tiles()`, and for each its `steps(tile)` and a `job(tile)`. The loader calls
// prefetch(stage, job) while the kernel before still runs, and then start_copies(stage, barrier,
// job, step). A group calls begin(job, sums) before it multiplies, and finish(job, sums, patch).
// The second group starts with `while_waiting()`, if there is one.
template <class B, class Work>
class Product {
 public:
  explicit FF_DEVICE Product(Work work)
      : work_(work), shared_(*reinterpret_cast<typename B::Storage*>(shared_memory())) {}

  FF_DEVICE void run() {
    shared_.stages.initialize(4);
    __syncthreads();
    const int group = warp_uniform(threadIdx.x / kGroup);
    if (group == B::kGroups) {
      if constexpr (B::kGroups == 2) keep_registers<24>();
      if (threadIdx.x % kGroup == 0) load();
    } else {
      if constexpr (B::kGroups == 2) keep_registers<240>();
      compute(group);
    }
  }

 private:
  FF_DEVICE void load() {
    work_.prefetch(shared_.stages[place_], work_.job(blockIdx.x));
    follow_previous_kernel();
    FF_ROLLED
    for (int tile = blockIdx.x; tile < work_.tiles(); tile += gridDim.x) {
      const auto job = work_.job(tile);
      FF_ROLLED
      for (int step = 0, steps = work_.steps(tile); step < steps; ++step, place_ += 1)
        work_.start_copies(shared_.stages[place_], shared_.stages.begin_filling(place_), job, step);
    }
  }

  FF_DEVICE void compute(int group) {
    follow_previous_kernel();
    const int first = blockIdx.x, blocks = gridDim.x;
    if (group == 1) {
      if constexpr (requires { work_.while_waiting(); }) work_.while_waiting();
      place_.leap(work_.steps(first));
    }
    FF_ROLLED
    for (int tile = first + group * blocks; tile < work_.tiles(); tile += B::kGroups * blocks) {
      const auto job = work_.job(tile);
      typename B::Sums sums;
      work_.begin(job, sums);
      if (B::kGroups == 2 && tile != first) wait_for_turn(group);
      multiply(sums, work_.steps(tile), [&] {
        if (B::kGroups == 2 && tile + blocks < work_.tiles()) give_turn_to(1 - group);
      });
      if (B::kGroups == 2) place_.leap(work_.steps(tile + blocks));
      work_.finish(job, sums, shared_.patches[threadIdx.x / kWarp]);
    }
  }

  template <class Pass>
  FF_DEVICE void multiply(typename B::Sums& sums, int steps, Pass pass_turn) {
    auto previous = place_;
    unrolled<B::kBands>([&](int band) { pin(sums[band]); });
    FF_ROLLED
    for (int step = 0; step < steps; ++step, previous = place_, place_ += 1) {
      const typename B::Stage& stage = shared_.stages[place_];
      shared_.stages.wait_until_filled(place_);
      begin_products();
      unrolled<kDepth / 16>([&](int k) {
        unrolled<B::kBands>([&](int band) {
          start_product<typename B::T, true, B::kByDepth == ByDepth::kBoth,
                        B::kByDepth != ByDepth::kNeither>(
              sums[band], stage.x.part(64 * band, 16 * k), stage.weight.part(0, 16 * k));
        });
      });
      commit_products();
      wait_for_products<1>();
      shared_.stages.release(previous, step > 0);
    }
    pass_turn();
    wait_for_products<0>();
    unrolled<B::kBands>([&](int band) { pin(sums[band]); });
    shared_.stages.release(previous);
  }

  const Work work_;
  typename B::Storage& shared_;
  typename B::Stages::Place place_;
};

template <class B, class Parameters>
void launch_product(void (*kernel)(Parameters), Index tiles, const Parameters& parameters,
                    const Context& context) {
  require(tiles <= 1 << 30, "the result needs more than 2^30 tiles");
  launch(kernel, min(tiles, Index{B::kBlocksAtOnce} * context.card.multiprocessors), B::kThreads,
         sizeof(typename B::Storage), parameters, context);
}

}  // namespace ff::cuda::hopper
