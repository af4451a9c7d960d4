// The threads that share a row. A block is blockDim.y teams of blockDim.x threads, a power of two.
//
// A team holds one chunk of its row in registers. Most rows are a single chunk, and are read once.
// A longer row streams: each pass over it reads it again, chunk by chunk, usually from L2.
#pragma once

#include "cuda/pack.cuh"

namespace ff::cuda {

inline constexpr int kLargestTeam = 256;
inline constexpr int kReductionBytes = kLargestTeam / kWarp * sizeof(float2);

// Four 128-bit loads in flight for each thread and operand cover the latency of memory.
// A loop over chunks takes more registers, and halving its chunk lets a second block overlap it.
template <int W, bool kStreams>
inline constexpr int kPacks = (W == 1 ? 8 : 4) / (kStreams ? 2 : 1);

// Calls body.operator()<W, kStreams>(the block's threads).
template <class Body>
void with_teams(bool wide, Index rows, Index cols, const Card& card, int largest, Body body) {
  const auto with_width = [&]<int W>() {
    int size = 1;
    // Where rows are too few to fill the card, more threads share each.
    const auto packs = [&] {
      return size < kWarp && rows * size < card.multiprocessors * 256 ? 1 : kPacks<W, false>;
    };
    while (size < largest && size * packs() * W < cols) size *= 2;
    const dim3 threads(size, max(1, 128 / size));
    if (size * kPacks<W, false> * W < cols) {
      body.template operator()<W, true>(threads);
    } else {
      body.template operator()<W, false>(threads);
    }
  };
  wide ? with_width.template operator()<kWide>() : with_width.template operator()<1>();
}

template <int W, bool kStreams>
class Team {
 public:
  // A team past the last row has no columns. It still takes part in the block's barriers.
  FF_DEVICE Team(bool has_row, Index cols) : cols_(has_row ? cols : 0) {}

  // Calls body(first column) for each chunk.
  template <class Body>
  FF_DEVICE void each_chunk(Body body) const {
    if constexpr (kStreams) {
      FF_ROLLED
      for (Index first = 0; first < cols_; first += chunk()) body(first);
    } else {
      body(0);
    }
  }

  // Calls body(index, first column) for each of this thread's packs in a chunk.
  template <class Body>
  FF_DEVICE void each_pack(Index first, Body body) const {
    const int left = kStreams ? min(cols_ - first, Index{chunk()}) : cols_;
    unrolled<kPacks<W, kStreams>>([&](int i) {
      const int col = (i * blockDim.x + threadIdx.x) * W;
      if (col < left) body(i, first + col);
    });
  }

  // Two sums at once, with the same bits in every thread of the team.
  static FF_DEVICE float2 sum(float2 own) {
    return reduce(own, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
  }
  static FF_DEVICE float sum(float own) {
    return reduce(own, [](float a, float b) { return a + b; });
  }
  static FF_DEVICE float largest(float own) {
    return reduce(own, [](float a, float b) { return fmaxf(a, b); });
  }

 private:
  static FF_DEVICE int chunk() { return blockDim.x * kPacks<W, kStreams> * W; }

  static FF_DEVICE float exchange(float own, int distance) {
    return __shfl_xor_sync(kAllLanes, own, distance);
  }
  static FF_DEVICE float2 exchange(float2 own, int distance) {
    return {exchange(own.x, distance), exchange(own.y, distance)};
  }

  template <class T, class Join>
  static FF_DEVICE T reduce(T value, Join join) {
    const int size = blockDim.x;
    FF_UNROLL
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance < size) value = join(value, exchange(value, distance));
    }
    if (size <= kWarp) return value;
    const int warps = size / kWarp;
    T* slots = reinterpret_cast<T*>(shared_memory()) + threadIdx.y * warps;
    if (threadIdx.x % kWarp == 0) slots[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = slots[0];
    FF_ROLLED
    for (int warp = 1; warp < warps; ++warp) value = join(value, slots[warp]);
    __syncthreads();  // before the next reduction writes the slots
    return value;
  }

  Index cols_;
};

}  // namespace ff::cuda
