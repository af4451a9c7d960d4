// The threads that share a row. A block is blockDim.y teams of blockDim.x threads, a power of two.
//
// A team holds one chunk of its row in registers. Most rows are a single chunk, and are read once.
// A longer row streams: each pass over it reads it again, chunk by chunk, usually from L2.
#pragma once

#include "cuda/pack.cuh"

namespace ff::cuda {

inline constexpr int kLargestTeam = 256;
inline constexpr int kReductionBytes = kLargestTeam / kWarp * sizeof(float2);

// What a kernel is compiled for. With kCount, a team is one warp, and each of its threads has that
// many packs, of which only the last may be missing. That spares the usual widths most branches.
template <int W, bool kStreams_, int kCount = 0>
struct Rows {
  static constexpr int kWidth = W;
  static constexpr bool kStreams = kStreams_, kIsWarp = kCount > 0;
  // Four 128-bit loads in flight for each thread and operand cover the latency of memory.
  // A loop over chunks takes more registers, and halving its chunk lets a second block overlap it.
  static constexpr int kPacks = kIsWarp ? kCount : (W == 1 ? 8 : 4) / (kStreams ? 2 : 1);
};

inline constexpr int kRowThreads = 128;

// Calls body.operator()<Rows, the operands' known dtype>(the block's threads). They are read in
// wide packs if that is allowed, and they all can be.
template <class Body>
void with_teams(bool allows_wide, std::initializer_list<Matrix> operands, Index rows, Index cols,
                const Card& card, int largest, Body body) {
  const bool wide =
      allows_wide && std::ranges::all_of(operands, [](const Matrix& m) { return is_packable(m); });
  const auto with_rows = [&]<class R>(int size) {
    const dim3 threads(size, max(1, kRowThreads / size));
    with_known_dtype<R::kWidth == kWide>(operands, [&]<Dtype kKnown>() {
      // Mixed dtypes are rare, and float32 has instructions to spare.
      using Chosen = std::conditional_t<kKnown == kAny && R::kIsWarp, Rows<kWide, false>, R>;
      body.template operator()<Chosen, kKnown>(threads);
    });
  };
  const auto with_width = [&]<int W>() {
    constexpr int kMost = Rows<W, false>::kPacks;
    int size = 1;
    // Where rows are too few to fill the card, more threads share each.
    const auto packs = [&] {
      return size < kWarp && rows * size < card.multiprocessors * 256 ? 1 : kMost;
    };
    while (size < largest && size * packs() * W < cols) size *= 2;
    size * kMost * W < cols ? with_rows.template operator()<Rows<W, true>>(size)
                            : with_rows.template operator()<Rows<W, false>>(size);
  };
  switch (wide ? ceil_div(cols, kWarp * kWide) : 0) {
    case 2:
      return with_rows.template operator()<Rows<kWide, false, 2>>(kWarp);
    case 3:
      return with_rows.template operator()<Rows<kWide, false, 3>>(kWarp);
    case 4:
      return with_rows.template operator()<Rows<kWide, false, 4>>(kWarp);
    default:
      wide ? with_width.template operator()<kWide>() : with_width.template operator()<1>();
  }
}

template <class R>
class Team {
  static constexpr int W = R::kWidth;
  static constexpr bool kStreams = R::kStreams;

 public:
  // A team past the last row has no columns. It still takes part in the block's barriers, unless it
  // `is_idle`, and then it must do nothing.
  FF_DEVICE Team(bool has_row, Index cols) : cols_(has_row ? cols : 0) {}

  FF_DEVICE bool is_idle() const { return R::kIsWarp && cols_ == 0; }
  static FF_DEVICE int size() { return R::kIsWarp ? kWarp : blockDim.x; }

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
    unrolled<R::kPacks>([&](int i) {
      const int col = (i * size() + threadIdx.x) * W;
      if ((R::kIsWarp && i < R::kPacks - 1) || col < left) body(i, first + col);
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
  static FF_DEVICE int chunk() { return size() * R::kPacks * W; }

  static FF_DEVICE float exchange(float own, int distance) {
    return __shfl_xor_sync(kAllLanes, own, distance);
  }
  static FF_DEVICE float2 exchange(float2 own, int distance) {
    return {exchange(own.x, distance), exchange(own.y, distance)};
  }

  template <class T, class Join>
  static FF_DEVICE T reduce(T value, Join join) {
    const int size = Team::size();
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
