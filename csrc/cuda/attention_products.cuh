// The two kinds of product in attention. On Hopper, warps make those of half precision in groups of
// four, with wgmma. Elsewhere each warp makes its own, and all is done when `start_` returns.
#pragma once

#include "cuda/hopper/descriptors.cuh"
#include "cuda/warp_product.cuh"

namespace ff::cuda {

template <class T, int kStep>
struct Products {
  static constexpr int kWarpRows = 16;
  static constexpr bool kCanGroup = sizeof(T) == 2 && kStep >= 32;
  // The rows whose warps must all make a product if one does.
  static constexpr int kJointRows = kCanGroup ? 64 : kWarpRows;

  // scores = kept[the warp's rows] step^T, where `scores` is still zero.
  template <class Scores, class Kept, class Step>
  static FF_DEVICE void start_scores(Scores& scores, const Kept& kept, const Step& step) {
    if (!kCanGroup || !hopper::has_wgmma()) {
      scores.add_product(kept, threadIdx.x / kWarp * kWarpRows, step);
    } else if constexpr (kCanGroup) {
      const unsigned top = Kept::kRows == 64 ? 0 : warp_uniform(threadIdx.x / 128 * 64);
      hopper::begin_products();
      unrolled<Kept::kCols / 16>([&](int k) {
        const std::uint64_t a = hopper::describe(kept, top, 16 * k),
                            b = hopper::describe(step, 0, 16 * k);
        k == 0 ? hopper::start_product<T, false, false>(scores.blocks[0], a, b)
               : hopper::start_product<T, false, true>(scores.blocks[0], a, b);
      });
      hopper::commit_products();
    }
  }

  // result += weights step
  template <class Result, class Scores, class Step>
  static FF_DEVICE void start_gathering(Result& result, const Scores& weights, const Step& step) {
    if (!kCanGroup || !hopper::has_wgmma()) {
      result.add_product(weights, step);
    } else if constexpr (kCanGroup) {
      std::uint32_t left[Step::kRows / 16][1][4];
      unrolled<Step::kRows / 16>([&](int k) {
        weights.template as_left_operand<T>(k, left[k]);
        unrolled<4>([&](int i) { hopper::pin(left[k][0][i]); });
      });
      hopper::pin(result.blocks[0]);
      hopper::begin_products();
      unrolled<Step::kRows / 16>([&](int k) {
        hopper::start_product<T>(result.blocks[0], left[k][0], hopper::describe(step, 16 * k, 0));
      });
      hopper::commit_products();
    }
  }

  // Waits for all products under way, which are those into `sums`.
  template <class... Sums>
  static FF_DEVICE void await(Sums&... sums) {
    if (!kCanGroup || !hopper::has_wgmma()) return;
    hopper::wait_for_products<0>();
    (hopper::pin(sums.blocks[0]), ...);
  }
};

}  // namespace ff::cuda
