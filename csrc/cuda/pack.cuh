// Moving W neighbouring elements between memory and a thread's floats. W is 8, as 128-bit accesses,
// where every operand allows that, and 1 for any other strides.
//
// The dtype is a run-time value, so that one kernel serves every mix of dtypes.
#pragma once

#include <algorithm>

#include "common/dropout.h"
#include "cuda/launch.cuh"

namespace ff::cuda {

inline constexpr int kWide = 8;

template <int W>
struct Pack {
  float values[W];

  FF_DEVICE float& operator[](int i) { return values[i]; }
  FF_DEVICE float operator[](int i) const { return values[i]; }
};

// Calls body(0) to body(N - 1), unrolled, so that arrays which it indexes stay in registers.
template <int N, class Body>
FF_DEVICE void unrolled(Body body) {
  FF_UNROLL
  for (int i = 0; i < N; ++i) body(i);
}

template <int W>
FF_DEVICE Pack<W> operator+(Pack<W> a, const Pack<W>& b) {
  unrolled<W>([&](int i) { a[i] += b[i]; });
  return a;
}

template <int W>
FF_DEVICE Pack<W> operator*(Pack<W> a, const Pack<W>& b) {
  unrolled<W>([&](int i) { a[i] *= b[i]; });
  return a;
}

FF_INLINE bool starts_packs(Index elements, Dtype dtype) {
  return (elements & (dtype == Dtype::kFloat32 ? 3 : 7)) == 0;
}

FF_INLINE bool is_packable(const Matrix& m) {
  return !m ||
         (m.col_stride == 1 && m.cols % kWide == 0 && starts_packs(m.row_stride, m.dtype) &&
          (reinterpret_cast<std::uintptr_t>(m.data) & (m.dtype == Dtype::kBool ? 7 : 15)) == 0);
}

inline bool is_packable(const MatrixGrid& grid) {
  return is_packable(grid.first) && starts_packs(grid.sample_stride, grid.first.dtype) &&
         starts_packs(grid.head_stride, grid.first.dtype);
}

template <class... Operands>
bool are_packable(const Operands&... operands) {
  return (is_packable(operands) && ...);
}

template <class T>
inline constexpr Dtype kDtype = std::is_same_v<T, float>    ? Dtype::kFloat32
                                : std::is_same_v<T, __half> ? Dtype::kFloat16
                                                            : Dtype::kBFloat16;

// In half precision an H100 has about 30 instructions for each element that its memory moves, and
// the branches on dtypes would use them up. So a kernel may be compiled for one dtype, or else for
// kAny.
inline constexpr Dtype kAny = Dtype::kAbsent;

template <Dtype kKnown>
FF_DEVICE Dtype dtype_of(const Matrix& m) {
  return kKnown == kAny ? m.dtype : kKnown;
}

// Calls body.operator()<kKnown>() with the half-precision dtype that all these have, if there is
// one.
template <bool kIsWorthIt, class Body>
void with_known_dtype(std::initializer_list<Matrix> operands, Body body) {
  if constexpr (kIsWorthIt) {
    const auto are_all = [&](Dtype dtype) {
      return std::ranges::all_of(operands, [&](const Matrix& m) { return !m || m.dtype == dtype; });
    };
    if (are_all(Dtype::kBFloat16)) return body.template operator()<Dtype::kBFloat16>();
    if (are_all(Dtype::kFloat16)) return body.template operator()<Dtype::kFloat16>();
  }
  body.template operator()<kAny>();
}

template <class T>
FF_DEVICE std::uint32_t to_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | std::uint32_t{pair.y} << 16;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | std::uint32_t{pair.y} << 16;
  }
}

FF_DEVICE float from_half(std::uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<unsigned short>(bits)));
}

// A pack's bits on their way from memory. A thread waits for them only when it decodes them, so
// fetching several packs first keeps them all in flight.
template <int W>
struct Fetched {
  std::uint32_t words[W];
};

template <int W>
FF_DEVICE char* address(const Matrix& m, Index row, Index col, int size) {
  return in_global_memory(m.data +
                          (row * m.row_stride + (W == 1 ? col * m.col_stride : col)) * size);
}

// Not for bool.
template <int W, Dtype kKnown = kAny>
FF_DEVICE Fetched<W> fetch(const Matrix& m, Index row, Index col) {
  const bool is_float = dtype_of<kKnown>(m) == Dtype::kFloat32;
  const char* at = address<W>(m, row, col, is_float ? 4 : 2);
  if constexpr (W == 1) {
    return {is_float ? *reinterpret_cast<const std::uint32_t*>(at)
                     : *reinterpret_cast<const std::uint16_t*>(at)};
  } else {
    const uint4 low = *reinterpret_cast<const uint4*>(at);
    const uint4 high = is_float ? *reinterpret_cast<const uint4*>(at + 16) : uint4{};
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
}

template <int W>
FF_DEVICE Pack<W> decode(const Fetched<W>& bits, Dtype dtype) {
  Pack<W> pack;
  if (dtype == Dtype::kFloat32) {
    unrolled<W>([&](int i) { pack[i] = __uint_as_float(bits.words[i]); });
  } else if (dtype == Dtype::kBFloat16) {
    unrolled<W>([&](int i) {
      pack[i] = __uint_as_float(i % 2 ? bits.words[i / 2] & 0xffff0000 : bits.words[i / 2] << 16);
    });
  } else {
    unrolled<W>([&](int i) { pack[i] = from_half(bits.words[i / 2] >> i % 2 * 16); });
  }
  return pack;
}

template <int W>
FF_DEVICE Fetched<W> encode(const Pack<W>& pack, Dtype dtype) {
  Fetched<W> bits = {};
  const auto pairs = [&]<class T>() {
    unrolled<(W + 1) / 2>(
        [&](int i) { bits.words[i] = to_pair<T>(pack[2 * i], pack[(2 * i + 1) % W]); });
  };
  if (dtype == Dtype::kFloat32) {
    unrolled<W>([&](int i) { bits.words[i] = __float_as_uint(pack[i]); });
  } else if (dtype == Dtype::kBFloat16) {
    pairs.template operator()<__nv_bfloat16>();
  } else {
    pairs.template operator()<__half>();
  }
  return bits;
}

template <int W, Dtype kKnown = kAny>
FF_DEVICE Pack<W> load(const Matrix& m, Index row, Index col) {
  return decode(fetch<W, kKnown>(m, row, col), dtype_of<kKnown>(m));
}

template <int W, Dtype kKnown = kAny>
FF_DEVICE void store(const Matrix& m, Index row, Index col, const Pack<W>& pack) {
  const bool is_float = dtype_of<kKnown>(m) == Dtype::kFloat32;
  char* at = address<W>(m, row, col, is_float ? 4 : 2);
  const Fetched<W> bits = encode(pack, dtype_of<kKnown>(m));
  const std::uint32_t* words = bits.words;
  if constexpr (W > 1) {
    *reinterpret_cast<uint4*>(at) = {words[0], words[1], words[2], words[3]};
    if (is_float) *reinterpret_cast<uint4*>(at + 16) = {words[4], words[5], words[6], words[7]};
  } else if (is_float) {
    *reinterpret_cast<std::uint32_t*>(at) = words[0];
  } else {
    *reinterpret_cast<std::uint16_t*>(at) = static_cast<std::uint16_t>(words[0]);
  }
}

// The same for floats in shared memory. A wide pack's second half lies `gap` floats after its
// first.
template <int W>
FF_DEVICE Pack<W> load_floats(const float* from, int gap = 4) {
  if constexpr (W == 1) {
    return {*from};
  } else {
    const float4 low = *reinterpret_cast<const float4*>(from),
                 high = *reinterpret_cast<const float4*>(from + gap);
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
}

template <int W>
FF_DEVICE void store_floats(float* to, const Pack<W>& pack, int gap = 4) {
  if constexpr (W == 1) {
    *to = pack[0];
  } else {
    *reinterpret_cast<float4*>(to) = {pack[0], pack[1], pack[2], pack[3]};
    *reinterpret_cast<float4*>(to + gap) = {pack[4], pack[5], pack[6], pack[7]};
  }
}

// `fetch` and `decode` for a mask, which may be bool and then reads as 0 or -inf.
template <int W>
FF_DEVICE Fetched<W> fetch_mask(const Matrix& m, Index row, Index col) {
  if (m.dtype != Dtype::kBool) return fetch<W>(m, row, col);
  const char* at = address<W>(m, row, col, 1);
  if constexpr (W == 1) {
    return {*reinterpret_cast<const std::uint8_t*>(at)};
  } else {
    const uint2 bytes = *reinterpret_cast<const uint2*>(at);
    return {bytes.x, bytes.y};
  }
}

template <int W>
FF_DEVICE Pack<W> decode_mask(const Fetched<W>& bits, Dtype dtype) {
  if (dtype != Dtype::kBool) return decode(bits, dtype);
  Pack<W> pack;
  unrolled<W>(
      [&](int i) { pack[i] = bits.words[i / 4] & (0xffu << i % 4 * 8) ? 0.f : -kInfinity; });
  return pack;
}

// What dropout multiplies an element by: 0 or 1 / (1 - p).
FF_DEVICE float keep_factor(const Dropout& dropout, std::uint32_t random) {
  return random < dropout.threshold ? 0.f : dropout.scale;
}

FF_DEVICE RowGenerator generator_for(const Dropout& dropout, Index row) {
  return dropout ? RowGenerator(*dropout.seed, row) : RowGenerator();
}

template <int W>
FF_DEVICE void drop(Pack<W>& pack, const Dropout& dropout, const RowGenerator& random, Index col) {
  if (dropout)
    unrolled<W>([&](int i) { pack[i] *= keep_factor(dropout, random(unsigned(col + i))); });
}

}  // namespace ff::cuda
