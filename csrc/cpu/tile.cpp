#include "cpu/tile.h"

#include "cpu/entry_points.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

// An accumulator sums this many terms from zero before joining the total. One straight sum over
// 3072 terms has six times the error of a BLAS.
constexpr Index kRun = 128;
// A tile of two vectors fills 16 registers. Unrolled, it is slower: GCC moves the sums around.
constexpr int kUnrolledSteps = kTileVectors > 2 ? kRowsPerPrefetch : 1;

template <int Rows, int Vectors, bool Quads, bool Pairs>
__attribute__((noinline)) void tile(const float* a, Index row_stride, Index depth_stride, Block b,
                                    Index depth, Block c, bool accumulate, Prefetcher* shared) {
  Prefetcher prefetcher = shared ? *shared : Prefetcher();
  const float* b_row = b.data;
  do {
    Vec sums[Rows][Vectors] = {};
    const auto step = [&]() FF_LAMBDA {
      Vec operands[Vectors];
      FF_UNROLL
      for (int v = 0; v < Vectors; ++v) operands[v] = load(b_row + v * kLanes);
      FF_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec factor = Quads ? splat_quad(a + r * row_stride) : splat(a[r * row_stride]);
        FF_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = Pairs ? add_pair_products(sums[r][v], factor, operands[v])
                             : sums[r][v] + factor * operands[v];
        }
      }
      a += Quads ? 4 : depth_stride;
      b_row += b.stride;
    };
    Index left = min(kRun, depth);
    depth -= left;
    for (; left >= kRowsPerPrefetch; left -= kRowsPerPrefetch) {
      prefetcher.step();
#pragma GCC unroll kUnrolledSteps
      for (int i = 0; i < kRowsPerPrefetch; ++i) step();
    }
    for (; left > 0; --left) step();
    FF_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FF_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* total = c[r] + v * kLanes;
        store(total, accumulate ? load(total) + sums[r][v] : sums[r][v]);
      }
    }
    accumulate = true;
  } while (depth > 0);
  if (shared) *shared = prefetcher;
}

template <bool Quads, bool Pairs>
void cover_with_tiles(const Matrix& a, Block b, Index cols, Block c, bool accumulate,
                      Prefetcher* prefetcher) {
  const Index vectors = ceil_div(cols, kLanes), depth = Quads ? a.cols / 4 : a.cols;
  for (Index first = 0; first < vectors; first += kTileVectors) {
    const Index col = first * kLanes;
    with_constant<kTileVectors>(vectors - first, [&]<int Vectors>() {
      for (Index row = 0; row < a.rows; row += kTileRows) {
        with_constant<kTileRows>(a.rows - row, [&]<int Rows>() {
          tile<Rows, Vectors, Quads, Pairs>(
              reinterpret_cast<const float*>(a.data) + row * a.row_stride, a.row_stride,
              a.col_stride, b.from(0, col), depth, c.from(row, col), accumulate, prefetcher);
        });
      }
    });
  }
}

}  // namespace

void multiply_tiles(const Matrix& a, Block b, Index cols, Block c, bool accumulate,
                    Prefetcher* prefetcher) {
  cover_with_tiles<false, false>(a, b, cols, c, accumulate, prefetcher);
}

void multiply_tiles(const Matrix& a, Block b, Index lanes, Block c, bool accumulate,
                    Prefetcher* prefetcher, bool quads, bool pairs) {
  const auto of_pairs = quads ? cover_with_tiles<true, kMayMultiplyPairs>
                              : cover_with_tiles<false, kMayMultiplyPairs>;
  const auto of_floats = quads ? cover_with_tiles<true, false> : cover_with_tiles<false, false>;
  (pairs ? of_pairs : of_floats)(a, b, lanes, c, accumulate, prefetcher);
}

double multiply_add_loop(Index iterations) {
  constexpr int kChains = kTileRows * kTileVectors;
  const Index workers = thread_count();
  parallel(workers, [&](Index) {
    Vec sums[kChains];
    const Vec factor = rounded(splat(0.7f)), operand = rounded(splat(1.3f));
    FF_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = splat(i + 0.1f);
    for (Index n = 0; n < iterations; ++n) {
      FF_UNROLL
      for (Vec& sum : sums) sum = sum * factor + operand;
    }
    Vec total{};
    FF_UNROLL
    for (const Vec& sum : sums) total += sum;
    [[maybe_unused]] volatile float sink = total[0];
  });
  return 2. * kLanes * kChains * iterations * workers;
}

}  // namespace ff::cpu::FF_ISA
