// A warp's part of a matrix product, summed in float32 registers.
//
// Half precision uses tensor cores. Float32 would lose 13 bits there, so it runs on ordinary
// multiply-adds, with the sums laid out alike: the kernels above this file serve both.
#pragma once

#include "cuda/tile.cuh"

namespace ff::cuda {

// Calls body.operator()<T>() with the half-precision type that `dtype` names.
template <class Body>
void with_half_type(Dtype dtype, Body body) {
  dtype == Dtype::kFloat16 ? body.template operator()<__half>()
                           : body.template operator()<__nv_bfloat16>();
}

FF_DEVICE unsigned from_lane(unsigned x, int lane) {
  return __float_as_uint(__shfl_sync(kAllLanes, __uint_as_float(x), lane));
}

// Tells the compiler that all lanes have this value, so that it may go in a uniform register.
FF_DEVICE unsigned warp_uniform(unsigned x) { return from_lane(x, 0); }

// Four neighbouring lanes, a quad, share a row.
FF_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

FF_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

// A matrix in a warp's registers, in mma.sync's layout: a lane has every eighth row, and in each of
// those rows two neighbouring columns out of every eight.
template <int kRows, int kCols>
struct WarpMatrix {
  static constexpr int kOwnRows = kRows / 8, kOwnCols = kCols / 4;

  float blocks[kRows / 16][kCols / 8][4] = {};

  // Where a lane's r-th row and c-th column lie in the matrix.
  static FF_DEVICE int row(int r) { return r * 8 + threadIdx.x % kWarp / 4; }
  static FF_DEVICE int col(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }

  FF_DEVICE float& operator()(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  FF_DEVICE float operator()(int r, int c) const { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls body(r, c) for each of the lane's elements.
  template <class Body>
  static FF_DEVICE void each(Body body) {
    unrolled<kOwnRows>([&](int r) { unrolled<kOwnCols>([&](int c) { body(r, c); }); });
  }

  // Writes two elements at a time to address(row, col), rounded to the type that it points to.
  template <class Address>
  FF_DEVICE void write(Address address) const {
    each([&](int r, int c) {
      if (c % 2) return;
      auto* to = address(row(r), col(c));
      using T = std::remove_pointer_t<decltype(to)>;
      if constexpr (std::is_same_v<T, float>) {
        *reinterpret_cast<float2*>(to) = {(*this)(r, c), (*this)(r, c + 1)};
      } else {
        *reinterpret_cast<std::uint32_t*>(to) = to_pair<T>((*this)(r, c), (*this)(r, c + 1));
      }
    });
  }

  // Stores this matrix in `to` from row `top + first` on, by way of the warp's own rows of a tile,
  // which turn pairs of elements into whole lines of memory.
  template <class Tile>
  FF_DEVICE void store(Tile& tile, int first, const Matrix& to, Index top) const {
    write([&](int row, int col) { return tile.at(first + row, col); });
    __syncwarp();
    tile.template store_rows<kRows>(first, to, top);
  }

  // this += a[a_first...] b[b_first...]^T. With kByDepth, the tile b holds that transpose.
  template <bool kByDepth = false, class A, class B>
  FF_DEVICE void add_product(const A& a, int a_first, const B& b, int b_first = 0) {
    if constexpr (std::is_same_v<typename A::Element, float>) {
      static_assert(!kByDepth);
      FF_ROLLED
      for (int k = 0; k < A::kCols; k += 4) {
        each([&](int r, int c) {
          const float4 x = *reinterpret_cast<const float4*>(
              a.in_block(a_first + r * 8, k, A::offset(row(0), 0)));
          const float4 y = *reinterpret_cast<const float4*>(
              b.in_block(b_first + c / 2 * 8, k, B::offset(col(c % 2), 0)));
          (*this)(r, c) += x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
        });
      }
    } else {
      const unsigned lane = threadIdx.x % kWarp;
      unrolled<A::kCols / 16>([&](int step) {
        std::uint32_t left[kRows / 16][4];
        unrolled<kRows / 16>([&](int m) {
          load_matrices<false>(left[m], a.in_block(a_first + m * 16, step * 16,
                                                   A::offset(lane % 16, lane / 16 * 8)));
        });
        add_step<kByDepth>(left, b, b_first, step);
      });
    }
  }

  // this += a b. The layout of a's sums is also that of mma.sync's left operand, so `a` stays in
  // registers.
  template <int kDepth, class B>
  FF_DEVICE void add_product(const WarpMatrix<kRows, kDepth>& a, const B& b) {
    using T = typename B::Element;
    if constexpr (std::is_same_v<T, float>) {
      FF_ROLLED
      for (int member = 0; member < 4; ++member) {
        float left[kDepth / 4][kOwnRows];
        unrolled<kDepth / 4>([&](int k) {
          unrolled<kOwnRows>(
              [&](int r) { left[k][r] = __shfl_sync(kAllLanes, a(r, k), member, 4); });
        });
        unrolled<kOwnCols / 2>([&](int n) {
          // Terms are summed in runs, because one long chain of them would round more than torch.
          // Runs of two would gain nothing, and come where there are no registers to spare.
          constexpr bool kHasRuns = kDepth > 8;
          float2 runs[kOwnRows] = {};
          if (!kHasRuns)
            unrolled<kOwnRows>(
                [&](int r) { runs[r] = {(*this)(r, 2 * n), (*this)(r, 2 * n + 1)}; });
          unrolled<kDepth / 4>([&](int k) {
            const float2 right = *reinterpret_cast<const float2*>(
                b.in_block(k / 2 * 8, n * 8, B::offset(member * 2 + k % 2, col(0))));
            unrolled<kOwnRows>([&](int r) {
              runs[r] = {runs[r].x + left[k][r] * right.x, runs[r].y + left[k][r] * right.y};
            });
          });
          unrolled<kOwnRows>([&](int r) {
            (*this)(r, 2 * n) = kHasRuns ? (*this)(r, 2 * n) + runs[r].x : runs[r].x;
            (*this)(r, 2 * n + 1) = kHasRuns ? (*this)(r, 2 * n + 1) + runs[r].y : runs[r].y;
          });
        });
      }
    } else {
      unrolled<kDepth / 16>([&](int step) {
        std::uint32_t left[kRows / 16][4];
        a.template as_left_operand<T>(step, left);
        add_step<true>(left, b, 0, step);
      });
    }
  }

  // Sixteen columns, from column 16 * step on, rounded to T.
  template <class T>
  FF_DEVICE void as_left_operand(int step, std::uint32_t (&left)[kRows / 16][4]) const {
    unrolled<kRows / 4>([&](int i) {
      const int r = i / 4 * 2 + i % 2, c = step * 4 + (i & 2);
      left[i / 4][i % 4] = to_pair<T>((*this)(r, c), (*this)(r, c + 1));
    });
  }

 private:
  // Sixteen terms of every sum.
  template <bool kByDepth, class B>
  FF_DEVICE void add_step(const std::uint32_t (&left)[kRows / 16][4], const B& b, int b_first,
                          int step) {
    const unsigned lane = threadIdx.x % kWarp;
    unrolled<kCols / 16>([&](int n) {
      const unsigned depth = step * 16, first = b_first + n * 16;
      std::uint32_t right[4];
      load_matrices<kByDepth>(
          right, kByDepth
                     ? b.in_block(depth, first, B::offset(lane % 16, lane / 16 * 8))
                     : b.in_block(first, depth, B::offset(lane % 8 + lane / 16 * 8, lane & 8)));
      unrolled<kRows / 16>([&](int m) {
        multiply_add<typename B::Element>(blocks[m][2 * n], left[m], right[0], right[1]);
        multiply_add<typename B::Element>(blocks[m][2 * n + 1], left[m], right[2], right[3]);
      });
    });
  }
};

}  // namespace ff::cuda
