// The work of a product whose rows are tokens, for any epilogue. It has several weights for one
// input, or else several products that add up to one result.
#pragma once

#include <span>

#include "cuda/hopper/product.cuh"
#include "cuda/place.cuh"

namespace ff::cuda::hopper {

inline constexpr int kPrefetchedSteps = 64, kSweptRows = 8;

struct Operands {
  static constexpr int kMost = Linear::kMostProjections;

  CUtensorMap inputs[kMost], weights[kMost];
  const char* biases[kMost];
  int widths[kMost], steps_of_term[kMost];
  int steps, down, across;

  Index tiles() const { return Index{down} * across; }
};

// The products of `added` join that of the only projection.
template <class B>
Operands operands_for(const Linear& args, std::span<const Term> added = {}) {
  Operands operands{};
  const auto add_term = [&](int term, const Matrix& x) {
    operands.inputs[term] = B::X::map(x);
    operands.steps += operands.steps_of_term[term] = ceil_div(x.cols, kDepth);
  };
  add_term(0, args.x);
  operands.down = ceil_div(args.x.rows, B::kRows);
  for (int i = 0; i < args.count; ++i) {
    const Projection& projection = args.projections[i];
    operands.weights[i] = B::Weight::map(projection.weight);
    operands.biases[i] = projection.epilogue.bias.data;
    operands.widths[i] = projection.weight.rows;
    operands.across += ceil_div(projection.weight.rows, B::kCols);
  }
  for (int term = 1; const auto& [x, weight] : added) {
    operands.weights[term] = B::Weight::map(weight);
    add_term(term++, x);
  }
  return operands;
}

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

// A warp's finished sums, in patches of 16 rows by 64 columns: top to bottom, then left to right.
// Rounding them first, as a separate product would, frees the registers that an epilogue needs.
template <class B>
struct Patches {
  using Place = InPatch<typename B::T>;
  static constexpr int kCount = B::kBands * B::kCols / 64;

  Corner corner;
  typename Place::Bits bits[kCount];

  // Through shared memory, which turns a lane's pairs of columns into packs.
  FF_DEVICE Patches(Corner corner, const typename B::Sums& sums, typename B::Patch& patch)
      : corner(corner) {
    const unsigned lane = threadIdx.x % kWarp;
    unrolled<kCount>([&](int index) {
      std::uint32_t pairs[16];
      unrolled<16>([&](int i) {
        const float* block = sums[index % B::kBands][index / B::kBands * 8 + i / 2];
        pairs[i] = to_pair<typename B::T>(block[i % 2 * 2], block[i % 2 * 2 + 1]);
      });
      __syncwarp();  // implied by stmatrix, but not by the memory model
      unrolled<4>([&](int i) {
        store_matrices(patch.at(lane % 16, i * 16 + lane / 16 * 8), pairs + i * 4);
      });
      __syncwarp();
      bits[index] = Place::read(patch);
    });
  }

  FF_DEVICE Place place(const Matrix& result, int index) const {
    return {result, corner.row + index % B::kBands * 64 + int(threadIdx.x / kWarp % 4) * 16,
            corner.col + index / B::kBands * 64};
  }

  // For a loop that stays rolled, because unrolled it would overflow the instruction cache.
  FF_DEVICE Pack<Place::kSize> values(int index) const {
    Pack<Place::kSize> chosen;
    choose<kCount>(index, [&](int i) { chosen = Place::decode(bits[i], {}); });
    return chosen;
  }
};

// An Epilogue has begin(corner), for before a tile is multiplied, and finish(patches).
template <class B, class Epilogue>
struct Projections {
  const Operands& operands;
  Epilogue epilogue;

  FF_DEVICE int tiles() const { return operands.down * operands.across; }
  FF_DEVICE int steps(int) const { return operands.steps; }

  // Blocks sweep the columns for a few tiles of rows at a time, which then stay in L2.
  FF_DEVICE Corner job(unsigned tile) const {
    const unsigned per_sweep = kSweptRows * operands.across, top = tile / per_sweep * kSweptRows,
                   within = tile % per_sweep, height = min(operands.down - int(top), kSweptRows);
    Corner corner{int(top + within % height) * B::kRows, int(within / height) * B::kCols, 0};
    FF_ROLLED
    while (corner.col >= operands.widths[corner.result])
      corner.col -= (operands.widths[corner.result++] + B::kCols - 1) / B::kCols * B::kCols;
    return corner;
  }

  // The blocks that share weights each fetch some.
  FF_DEVICE void prefetch(const typename B::Stage& stage, Corner corner) const {
    hopper::prefetch(operands.inputs[0]);
    const int sharers = min(operands.down, kSweptRows);
    for (int step = blockIdx.x % sharers; step < min(operands.steps_of_term[0], kPrefetchedSteps);
         step += sharers) {
      stage.weight.each_box(corner.col, step, [&](const void*, int row, int col) {
        prefetch_box(operands.weights[corner.result], row, col);
      });
    }
  }

  FF_DEVICE void start_copies(const typename B::Stage& stage, Barrier& filled, Corner corner,
                              int step) const {
    int term = 0;
    FF_ROLLED
    while (step >= operands.steps_of_term[term]) step -= operands.steps_of_term[term++];
    stage.x.start_copy(filled, operands.inputs[term], corner.row, step);
    stage.weight.start_copy(filled, operands.weights[corner.result + term], corner.col, step);
  }

  // The sums start from the bias.
  FF_DEVICE void begin(Corner corner, typename B::Sums& sums) const {
    epilogue.begin(corner);
    const char* bias = operands.biases[corner.result];
    const int cols = bias ? operands.widths[corner.result] - corner.col : 0;
    const auto* pairs =
        reinterpret_cast<const std::uint32_t*>(bias) + corner.col / 2 + threadIdx.x % 4;
    unrolled<B::kCols / 8>([&](int n) {
      const Pack<2> pair =
          decode(Fetched<2>{8 * n < cols ? pairs[4 * n] : 0}, kDtype<typename B::T>);
      unrolled<4 * B::kBands>([&](int i) { sums[i / 4][n][i % 4] = pair[i % 2]; });
    });
  }

  FF_DEVICE void finish(Corner corner, const typename B::Sums& sums,
                        typename B::Patch& patch) const {
    epilogue.finish(Patches<B>(corner, sums, patch));
  }
};

template <class B, class Epilogue>
FF_DEVICE void project(const Operands& operands, Epilogue epilogue) {
  Product<B, Projections<B, Epilogue>>({operands, epilogue}).run();
}

}  // namespace ff::cuda::hopper
