// Where a thread's values lie in a result. An epilogue is written once, for any such place.
#pragma once

#include "cuda/tile.cuh"

namespace ff::cuda {

// W neighbours in one row, of any dtype.
template <int W>
struct InRow {
  static constexpr int kSize = W;
  static constexpr bool kHasBias = false;
  using Bits = Fetched<W>;

  Index row, col;

  FF_DEVICE Bits fetch(const Matrix& m) const { return cuda::fetch<W>(m, row, col); }
  static FF_DEVICE Pack<W> decode(const Bits& bits, const Matrix& m) {
    return cuda::decode(bits, m.dtype);
  }
  FF_DEVICE void store(const Matrix& m, const Pack<W>& values) const {
    cuda::store(m, row, col, values);
  }

  // Calls body(index, what dropout multiplies that value by).
  template <class Body>
  FF_DEVICE void each_kept(const Dropout& dropout, Body body) const {
    const RowGenerator random(*dropout.seed, row);
    unrolled<W>([&](int i) { body(i, keep_factor(dropout, random(unsigned(col + i)))); });
  }
};

// A lane's part of a patch of 16 rows by 64 columns: a pack in every fourth row, all of type T. A
// warp that has a scheduler to itself needs this many values at once to hide its latencies.
template <class T>
struct InPatch {
  static constexpr int kPacks = 4, kSize = kPacks * kWide;
  static constexpr bool kHasBias = true;  // the sums started from it
  struct Bits {
    uint4 packs[kPacks];
  };

  int row, col, rows_left;

  FF_DEVICE InPatch(const Matrix& result, int top, int left)
      : row(top + own_row()),
        col(left + own_col()),
        rows_left(col < result.cols ? int(result.rows) - row : 0) {}

  static FF_DEVICE Bits read(const Tile<T, 16, 64>& patch) {
    Bits bits;
    unrolled<kPacks>([&](int p) {
      bits.packs[p] = *reinterpret_cast<const uint4*>(patch.at(own_row() + 4 * p, own_col()));
    });
    return bits;
  }

  FF_DEVICE Bits fetch(const Matrix& m) const {
    Bits bits = {};
    each_pack(m, [&](int p, bool exists, const uint4* from) {
      if (exists) bits.packs[p] = *from;
    });
    return bits;
  }

  static FF_DEVICE Pack<kSize> decode(const Bits& bits, const Matrix&) {
    Pack<kSize> values;
    unrolled<kPacks>([&](int p) {
      const uint4 words = bits.packs[p];
      const Pack<kWide> pack =
          cuda::decode(Fetched<kWide>{words.x, words.y, words.z, words.w}, kDtype<T>);
      unrolled<kWide>([&](int i) { values[p * kWide + i] = pack[i]; });
    });
    return values;
  }

  FF_DEVICE void store(const Matrix& m, const Pack<kSize>& values) const {
    store(m, encode(values));
  }
  FF_DEVICE void store(const Matrix& m, const Bits& bits) const {
    each_pack(m, [&](int p, bool exists, uint4* to) { write_chunk(exists, to, bits.packs[p]); });
  }

  static FF_DEVICE Bits encode(const Pack<kSize>& values) {
    const Fetched<kSize> fetched = cuda::encode(values, kDtype<T>);
    Bits bits;
    unrolled<kPacks>([&](int p) {
      const std::uint32_t* words = fetched.words + 4 * p;
      bits.packs[p] = {words[0], words[1], words[2], words[3]};
    });
    return bits;
  }

  template <class Body>
  FF_DEVICE void each_kept(const Dropout& dropout, Body body) const {
    unrolled<kPacks>([&](int p) {
      InRow<kWide>{row + 4 * p, col}.each_kept(
          dropout, [&](int i, float kept) { body(p * kWide + i, kept); });
    });
  }

 private:
  static FF_DEVICE int own_row() { return threadIdx.x % kWarp / 8; }
  static FF_DEVICE int own_col() { return threadIdx.x % 8 * kWide; }

  template <class Body>
  FF_DEVICE void each_pack(const Matrix& m, Body body) const {
    char* first = address<kWide>(m, row, col, sizeof(T));
    const Index step = 4 * m.row_stride * sizeof(T);
    unrolled<kPacks>(
        [&](int p) { body(p, 4 * p < rows_left, reinterpret_cast<uint4*>(first + p * step)); });
  }
};

}  // namespace ff::cuda
