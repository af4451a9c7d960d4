// The two kinds of product in attention. On Hopper, warps make those of half precision in groups of
// four, with wgmma. Elsewhere each warp makes its own, and all is done when `start_` returns.
#pragma once

#include "cuda/hopper/descriptors.cuh"
#include "cuda/warp_product.cuh"

namespace ff::cuda {

// Scores, rounded to be wgmma's left operand.
template <class T, int kStep>
struct Weights {
  std::uint32_t pairs[kStep / 16][1][4];

  Weights() = default;
  explicit FF_DEVICE Weights(const WarpMatrix<16, kStep>& scores) {
    unrolled<kStep / 16>([&](int k) {
      scores.template as_left_operand<T>(k, pairs[k]);
      unrolled<4>([&](int i) { hopper::pin(pairs[k][0][i]); });
    });
  }
};

// scores = kept step^T
template <class Scores, class Kept, class Step>
FF_DEVICE void start_group_scores(Scores& scores, const Kept& kept, const Step& step) {
  using T = typename Step::Element;
  hopper::begin_products();
  unrolled<Kept::kCols / 16>([&](int k) {
    const std::uint64_t a = hopper::describe(kept, 0, 16 * k),
                        b = hopper::describe(step, 0, 16 * k);
    k == 0 ? hopper::start_product<T, false>(scores.blocks[0], a, b)
           : hopper::start_product<T, true>(scores.blocks[0], a, b);
  });
  hopper::commit_products();
}

// result += weights step
template <class Result, class T, int kStep, class Step>
FF_DEVICE void start_group_gathering(Result& result, const Weights<T, kStep>& weights,
                                     const Step& step) {
  hopper::pin(result.blocks[0]);
  hopper::begin_products();
  unrolled<kStep / 16>([&](int k) {
    hopper::start_product<T>(result.blocks[0], weights.pairs[k][0],
                             hopper::describe(step, 16 * k, 0));
  });
  hopper::commit_products();
}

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
      static_assert(Kept::kRows == 64);
      start_group_scores(scores, kept, step);
    }
  }

  // result += weights step
  template <class Result, class Scores, class Step>
  static FF_DEVICE void start_gathering(Result& result, const Scores& weights, const Step& step) {
    if (!kCanGroup || !hopper::has_wgmma()) {
      result.add_product(weights, step);
    } else if constexpr (kCanGroup) {
      start_group_gathering(result, Weights<T, kStep>(weights), step);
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
