#include "cpu/tile.h"

#include "cpu/entry_points.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

// An accumulator sums this many terms from zero before joining the total. One straight sum over
// 3072 terms has six times the error of a BLAS.
constexpr Index kRun = 128;

// GCC would otherwise work out all the addresses that follow from it early, and run out of
// registers for them.
template <class T>
FF_INLINE void hide(T& value) {
  asm volatile("" : "+r"(value));
}

// How a step goes along a row of `a`. A constant stride costs no instruction.
enum Walk { kStrided, kSingles, kQuads };

template <int Rows, int Vectors, Walk kWalk, bool Pairs>
__attribute__((noinline)) void tile(const float* a, Index row_stride, Index depth_stride, Block b,
                                    Index depth, Block c, bool accumulate, Prefetcher* shared) {
  constexpr int kUnrolledSteps = kTileVectors > 2 || (kLanes > 4 && kWalk != kStrided) ? 4 : 1;
  const Index step_size = kWalk == kQuads ? 4 : kWalk == kSingles ? 1 : depth_stride;
  Prefetcher prefetcher = shared ? *shared : Prefetcher();
  // From these two, an address can reach every row.
  const float *upper = a, *lower = Rows > 3 ? a + 3 * row_stride : a;
  const float* b_row = b.data;
  do {
    Vec sums[Rows][Vectors] = {};
    const auto take_steps = [&](int count) FF_LAMBDA {
      FF_UNROLL
      for (int step = 0; step < count; ++step, b_row += b.stride) {
        hide(upper), hide(lower), hide(row_stride), hide(b_row);
        Vec operands[Vectors];
        FF_UNROLL
        for (int v = 0; v < Vectors; ++v) operands[v] = load(b_row + v * kLanes);
        FF_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const float* own = (r < 3 ? upper : lower) + r % 3 * row_stride + step * step_size;
          const Vec factor = kWalk == kQuads ? splat_quad(own) : splat(*own);
          FF_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = Pairs ? add_pair_products(sums[r][v], factor, operands[v])
                               : add_product(sums[r][v], factor, operands[v]);
          }
        }
      }
      upper += count * step_size, lower += count * step_size;
    };
    Index left = min(kRun, depth);
    depth -= left;
    for (; left >= kRowsPerPrefetch; left -= kRowsPerPrefetch) {
      prefetcher.step();
#pragma GCC unroll 1
      for (int i = 0; i < kRowsPerPrefetch; i += kUnrolledSteps) take_steps(kUnrolledSteps);
    }
    for (; left > 0; --left) take_steps(1);
    float* row = c.data;
    hide(row);
    FF_UNROLL
    for (int r = 0; r < Rows; ++r, row += c.stride) {
      FF_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* total = row + v * kLanes;
        store(total, accumulate ? load(total) + sums[r][v] : sums[r][v]);
      }
    }
    accumulate = true;
  } while (depth > 0);
  if (shared) *shared = prefetcher;
}

template <Walk kWalk, bool Pairs>
void cover_with_tiles(const Matrix& a, Block b, Index cols, Block c, bool accumulate,
                      Prefetcher* prefetcher) {
  const Index vectors = ceil_div(cols, kLanes), depth = kWalk == kQuads ? a.cols / 4 : a.cols;
  for (Index first = 0; first < vectors; first += kTileVectors) {
    const Index col = first * kLanes;
    with_constant<kTileVectors>(vectors - first, [&]<int Vectors>() {
      for (Index row = 0; row < a.rows; row += kTileRows) {
        with_constant<kTileRows>(a.rows - row, [&]<int Rows>() {
          tile<Rows, Vectors, kWalk, Pairs>(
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
  (a.col_stride == 1 ? cover_with_tiles<kSingles, false>
                     : cover_with_tiles<kStrided, false>)(a, b, cols, c, accumulate, prefetcher);
}

void multiply_tiles(const Matrix& a, Block b, Index lanes, Block c, bool accumulate,
                    Prefetcher* prefetcher, bool quads, bool pairs) {
  const auto of_pairs = quads ? cover_with_tiles<kQuads, kMayMultiplyPairs>
                              : cover_with_tiles<kSingles, kMayMultiplyPairs>;
  const auto of_floats =
      quads ? cover_with_tiles<kQuads, false> : cover_with_tiles<kSingles, false>;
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
