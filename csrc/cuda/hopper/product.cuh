// x weight^T on wgmma and TMA, for any epilogue.
//
// A block stays for the whole product. One of its threads keeps a ring of stages filled. Two groups
// of warps take tiles of the result in turn: one multiplies while the other runs its epilogue,
// which then costs no time. Neighbouring blocks may pair up, to read each tile of weights once.
#pragma once

#include <algorithm>

#include "cuda/hopper/ring.cuh"
#include "cuda/place.cuh"
#include "cuda/warp_product.cuh"

namespace ff::cuda::hopper {

inline constexpr int kDepth = 64, kPrefetchedSteps = 64;

// Small tiles have one group, and leave room for a second block, which may be the next kernel's.
template <class T_, bool kByDepth_, int kRows_, int kCols_>
struct Tiling {
  using T = T_;
  static constexpr bool kByDepth = kByDepth_;
  static constexpr int kRows = kRows_, kCols = kCols_, kGroups = kRows / 64;
  // Registers move between whole groups, so a loader that gives up its own needs one.
  static constexpr int kThreads = kGroups == 2 ? 3 * kGroup : kGroup + kWarp,
                       kBlocksAtOnce = 3 - kGroups;

  struct Stage {
    Tile<T, kRows, kDepth> x;
    std::conditional_t<kByDepth, Tile<T, kDepth, kCols>, Tile<T, kCols, kDepth>> weight;
  };
  static constexpr int kStages = (104 << 10) * kGroups / sizeof(Stage);
  using Stages = Ring<Stage, kStages>;
  // A warp's part of a tile, in patches of 16 rows by 64 columns: top to bottom, then left to
  // right.
  static constexpr int kBands = kRows / 64, kPatches = kBands * kCols / 64;

  struct Storage {
    Tile<T, 16, 64> patches[4 * kGroups];
    Stages stages;
  };
};

struct Operands {
  CUtensorMap x, weights[Linear::kMostProjections];
  const char* biases[Linear::kMostProjections];
  int widths[Linear::kMostProjections];
  int steps, team;   // a team is one block or a pair
  int down, across;  // a team's tiles in the result
};

struct Corner {
  int row, col, projection;
};

// Brings an epilogue's operand, if there is one, into L2 while a group multiplies.
template <class B>
FF_DEVICE void prefetch_tile(const Matrix& m, Corner corner) {
  const int row = corner.row + threadIdx.x % kGroup;
  if (!m || row >= min(int(m.rows), corner.row + B::kRows)) return;
  unrolled<B::kCols / 64>([&](int i) {
    const int col = corner.col + 64 * i;
    if (col < m.cols) prefetch_to_l2(address<kWide>(m, row, col, 2));
  });
}

// A warp's finished sums. Rounding them first, as a separate product would, frees the registers
// that an epilogue needs.
template <class B>
struct Patches {
  using Place = InPatch<typename B::T>;

  Corner corner;
  typename Place::Bits bits[B::kPatches];

  FF_DEVICE Place place(const Matrix& result, int index) const {
    return {result, corner.row + index % B::kBands * 64 + int(threadIdx.x / kWarp % 4) * 16,
            corner.col + index / B::kBands * 64};
  }

  // For a loop that stays rolled, because unrolled it would overflow the instruction cache.
  FF_DEVICE Pack<Place::kSize> values(int index) const {
    Pack<Place::kSize> chosen;
    choose<B::kPatches>(index, [&](int i) { chosen = Place::decode(bits[i], {}); });
    return chosen;
  }
};

template <class B>
class Product {
  using T = typename B::T;
  static constexpr int kBands = B::kBands;

 public:
  explicit FF_DEVICE Product(const Operands& operands)
      : operands_(operands),
        shared_(*reinterpret_cast<typename B::Storage*>(shared_memory())),
        rank_(blockIdx.x & (operands.team - 1)),
        teams_(gridDim.x >> (operands.team - 1)),
        first_(blockIdx.x >> (operands.team - 1)),
        tiles_(operands.down * operands.across) {}

  // A group calls epilogue.begin(corner) before it multiplies, and epilogue.finish(patches) after.
  template <class Epilogue>
  FF_DEVICE void run(Epilogue epilogue) {
    shared_.stages.initialize(4 * operands_.team);
    __syncthreads();
    if (operands_.team > 1) synchronize_cluster();
    const int group = warp_uniform(threadIdx.x / kGroup);
    if (group == B::kGroups) {
      if constexpr (B::kGroups == 2) keep_registers<24>();
      if (threadIdx.x % kGroup == 0) load();
    } else {
      if constexpr (B::kGroups == 2) keep_registers<240>();
      compute(group, epilogue);
    }
  }

 private:
  // Teams sweep the columns for eight tiles of rows at a time, which then stay in L2.
  FF_DEVICE Corner corner_of(unsigned tile) const {
    const unsigned per_sweep = 8 * operands_.across, top = tile / per_sweep * 8,
                   within = tile % per_sweep, height = min(operands_.down - int(top), 8);
    Corner corner{(int(top + within % height) * operands_.team + rank_) * B::kRows,
                  int(within / height) * B::kCols, 0};
    FF_ROLLED
    while (corner.col >= operands_.widths[corner.projection]) {
      corner.col -= (operands_.widths[corner.projection++] + B::kCols - 1) / B::kCols * B::kCols;
    }
    return corner;
  }

  // Calls body(place in the tile, row, column) for this block's share of a step's weights.
  template <class Body>
  FF_DEVICE void each_weight_box(Corner corner, int step, Body body) const {
    if constexpr (B::kByDepth) {
      unrolled<B::kCols / 64>([&](int panel) {
        const int top = rank_ * kDepth / 2;
        body(shared_.stages[place_].weight.at(top, panel * 64), step * kDepth + top,
             corner.col + panel * 64);
      });
    } else {
      const int top = rank_ * B::kCols / 2;
      body(shared_.stages[place_].weight.at(top, 0), corner.col + top, step * kDepth);
    }
  }

  FF_DEVICE void load() {
    prefetch(operands_.x);
    // While the kernel before this one ends, the teams that share weights each fetch some.
    const Corner first = corner_of(first_);
    const int sharers = min(operands_.down, 8);
    for (int step = first_ % sharers; step < min(operands_.steps, kPrefetchedSteps);
         step += sharers) {
      each_weight_box(first, step, [&](const void*, int row, int col) {
        prefetch_box(operands_.weights[first.projection], row, col);
      });
    }
    follow_previous_kernel();
    for (int tile = first_; tile < tiles_; tile += teams_) {
      const Corner corner = corner_of(tile);
      FF_ROLLED
      for (int step = 0; step < operands_.steps; ++step, place_ += 1) {
        Barrier& filled = shared_.stages.begin_filling(place_);
        filled.start_copy(&shared_.stages[place_].x, operands_.x, corner.row, step * kDepth);
        each_weight_box(corner, step, [&](const void* to, int row, int col) {
          filled.start_copy(to, operands_.weights[corner.projection], row, col, operands_.team > 1);
        });
      }
    }
    // The other block must not find these barriers gone.
    for (int i = 0; operands_.team > 1 && i < B::kStages; ++i, place_ += 1)
      shared_.stages.wait_until_emptied(place_);
  }

  template <class Epilogue>
  FF_DEVICE void compute(int group, Epilogue& epilogue) {
    follow_previous_kernel();
    if (group == 1) place_.leap(operands_.steps);
    FF_ROLLED
    for (int tile = first_ + group * teams_; tile < tiles_; tile += B::kGroups * teams_) {
      const Corner corner = corner_of(tile);
      epilogue.begin(corner);
      float sums[kBands][B::kCols / 8][4];
      start_from_bias(sums, corner);
      if (B::kGroups == 2 && tile != first_) wait_for_turn(group);
      multiply(sums, [&] {
        if (B::kGroups == 2 && tile + teams_ < tiles_) give_turn_to(1 - group);
      });
      if (B::kGroups == 2) place_.leap(operands_.steps);
      epilogue.finish(as_patches(sums, corner));
    }
  }

  FF_DEVICE void start_from_bias(float (&sums)[kBands][B::kCols / 8][4], Corner corner) const {
    const char* bias = operands_.biases[corner.projection];
    const int cols = bias ? operands_.widths[corner.projection] - corner.col : 0;
    const auto* pairs =
        reinterpret_cast<const std::uint32_t*>(bias) + corner.col / 2 + threadIdx.x % 4;
    unrolled<B::kCols / 8>([&](int n) {
      const Pack<2> pair = decode(Fetched<2>{8 * n < cols ? pairs[4 * n] : 0}, kDtype<T>);
      unrolled<4 * kBands>([&](int i) { sums[i / 4][n][i % 4] = pair[i % 2]; });
    });
  }

  template <class Pass>
  FF_DEVICE void multiply(float (&sums)[kBands][B::kCols / 8][4], Pass pass_turn) {
    auto previous = place_;
    unrolled<kBands>([&](int band) { pin(sums[band]); });
    FF_ROLLED
    for (int step = 0; step < operands_.steps; ++step, previous = place_, place_ += 1) {
      const typename B::Stage& stage = shared_.stages[place_];
      shared_.stages.wait_until_filled(place_);
      begin_products();
      unrolled<kDepth / 16>([&](int k) {
        unrolled<kBands>([&](int band) {
          start_product<T, B::kByDepth, true>(
              sums[band], describe(stage.x, 64 * band, 16 * k),
              B::kByDepth ? describe(stage.weight, 16 * k, 0) : describe(stage.weight, 0, 16 * k));
        });
      });
      commit_products();
      wait_for_products<1>();
      shared_.stages.release(previous, step > 0 ? operands_.team : 0);
    }
    pass_turn();
    wait_for_products<0>();
    unrolled<kBands>([&](int band) { pin(sums[band]); });
    shared_.stages.release(previous, operands_.team);
  }

  // Through shared memory, which turns a lane's pairs of columns into packs.
  FF_DEVICE Patches<B> as_patches(const float (&sums)[kBands][B::kCols / 8][4],
                                  Corner corner) const {
    const unsigned lane = threadIdx.x % kWarp;
    Tile<T, 16, 64>& patch = shared_.patches[threadIdx.x / kWarp];
    Patches<B> patches;
    patches.corner = corner;
    unrolled<B::kPatches>([&](int index) {
      std::uint32_t pairs[16];
      unrolled<16>([&](int i) {
        const float* block = sums[index % kBands][index / kBands * 8 + i / 2];
        pairs[i] = to_pair<T>(block[i % 2 * 2], block[i % 2 * 2 + 1]);
      });
      __syncwarp();  // implied by stmatrix, but not by the memory model
      unrolled<4>([&](int i) {
        store_matrices(patch.at(lane % 16, i * 16 + lane / 16 * 8), pairs + i * 4);
      });
      __syncwarp();
      patches.bits[index] = InPatch<T>::read(patch);
    });
    return patches;
  }

  const Operands& operands_;
  typename B::Storage& shared_;
  const int rank_, teams_, first_, tiles_;
  typename B::Stages::Place place_;
};

inline int team_for(const Matrix& x) { return x.rows > 1024 ? 2 : 1; }

template <class B>
Operands operands_for(const Linear& args, int team) {
  Operands operands{};
  operands.x = map_of(args.x, B::kRows);
  operands.steps = ceil_div(args.x.cols, kDepth);
  operands.team = team;
  operands.down = ceil_div(args.x.rows, team * B::kRows);
  for (int i = 0; i < args.count; ++i) {
    const Matrix& weight = args.projections[i].weight;
    operands.weights[i] =
        B::kByDepth ? map_of(weight.transposed(), kDepth / team) : map_of(weight, B::kCols / team);
    operands.biases[i] = args.projections[i].epilogue.bias.data;
    operands.widths[i] = weight.rows;
    operands.across += ceil_div(weight.rows, B::kCols);
  }
  require(Index{operands.down} * operands.across <= 1 << 30,
          "the result needs more than 2^30 tiles");
  return operands;
}

template <class B, class Parameters>
void launch_product(void (*kernel)(Parameters), const Parameters& parameters,
                    const Context& context) {
  const Operands& operands = parameters.operands;
  const int teams = min(operands.down * operands.across,
                        B::kBlocksAtOnce * context.card.multiprocessors / operands.team);
  launch(kernel, teams * operands.team, B::kThreads, sizeof(typename B::Storage), parameters,
         context, operands.team);
}

}  // namespace ff::cuda::hopper
