// Rotating and quantising a row, while it stays in L1. Every step rounds as the reference does, so
// the integers are the same on every instruction set.
#pragma once

#include "cpu/block.h"
#include "cpu/convert.h"
#include "cpu/int8_weight.h"

namespace ff::cpu::FF_ISA {

struct RowSummary {
  float scale;
  std::uint32_t sum, asides;
};

// Four inputs, of which some have been set aside and the others are zero, and their place.
struct Aside {
  std::uint32_t step, word;
};

class RowQuantizer {
 public:
  RowQuantizer(Index inputs, const float* shifts, const float* factors)
      : depth_(Int8Weight::depth_for(inputs)),
        shifts_(shifts),
        factors_(factors),
        buffer_(2, depth_) {
    if (inputs < depth_) zero_block(buffer_, 1, depth_);
  }

  // Writes the words that `Form` keeps for each four inputs, and any that it sets aside.
  template <class Form>
  RowSummary quantize(const Matrix& row, char* to, Aside* asides) const {
    const float* x = buffer_[0];
    if (row.cols < depth_) {
      read_block(row, buffer_);
    } else {
      x = view_block(row, buffer_).data;
    }
    mix_within_chunks(x);
    mix_chunks();
    const float largest = largest_magnitude();
    const float steps = 127 / largest, *rotated = buffer_[1];
    RowSummary summary{largest < kInfinity ? largest / 127 : __builtin_nanf(""), 0, 0};
    Bits sums{};
    for (Index k = 0; k < depth_; k += 4 * kLanes, to += Form::kWords * sizeof(Bits)) {
      Bits integers[4];
      FF_UNROLL
      for (int i = 0; i < 4; ++i) {
        integers[i] = bit_cast<Bits>(rounded(load(rotated + k + i * kLanes) * steps) + kRounder);
        sums += integers[i] - bit_cast<std::uint32_t>(kRounder);
      }
      Bits bytes = low_bytes(integers);
      if constexpr (Form::kSetsAside) {
        const Bits aside = Form::aside(bytes);
        bytes ^= aside;
        for (unsigned lanes = Form::nonzero_lanes(aside); lanes; lanes &= lanes - 1) {
          const int lane = __builtin_ctz(lanes);
          asides[summary.asides++] = {static_cast<std::uint32_t>(k / 4 + lane), aside[lane]};
        }
      }
      store_words<Form>(bytes, to);
    }
    for (int lane = 0; lane < kLanes; ++lane) summary.sum += sums[lane];
    return summary;
  }

 private:
  static constexpr int kChunk = 64, kChunkVectors = kChunk / kLanes;
  // Adding it rounds to an integer, and leaves that in the low bits.
  static constexpr float kRounder = 0x1.8p23f;
  // Below this, 127 / largest could overflow.
  static constexpr float kLeast = 0x1p-100f;

  // (a, b) becomes (a + b, a - b), for lanes that are 1, then 2, then 4 apart, and so on.
  template <int Span = 1>
  static FF_INLINE Vec mix_lanes(Vec x) {
    if constexpr (Span == kLanes) {
      return x;
    } else {
      const Vec sign = (lane_index() & Span) == 0 ? splat(1) : splat(-1);
      return mix_lanes<2 * Span>(shuffle<swapped_groups<Span>>(x, x) + x * sign);
    }
  }

  template <int Count, int Span = 1>
  static FF_INLINE void mix_registers(Vec (&x)[Count]) {
    if constexpr (Span < Count) {
      FF_UNROLL
      for (int i = 0; i < Count; ++i) {
        if (i & Span) continue;
        const Vec difference = x[i] - x[i + Span];
        x[i] += x[i + Span];
        x[i + Span] = difference;
      }
      mix_registers<Count, 2 * Span>(x);
    }
  }

  void mix_within_chunks(const float* x) const {
    float* const out = buffer_[1];
    const float *const shifts = shifts_, *const factors = factors_;
    for (Index first = 0; first < depth_; first += kChunk) {
      Vec chunk[kChunkVectors];
      FF_UNROLL
      for (int i = 0; i < kChunkVectors; ++i) {
        const Index k = first + i * kLanes;
        chunk[i] = mix_lanes(rounded((load(x + k) - load(shifts + k)) * load(factors + k)));
      }
      mix_registers(chunk);
      FF_UNROLL
      for (int i = 0; i < kChunkVectors; ++i) store(out + first + i * kLanes, chunk[i]);
    }
  }

  // The reference's later stages. Each takes groups of `radix` chunks that lie `span` floats apart.
  void mix_chunks() const {
    float *const begin = buffer_[1], *const end = begin + depth_;
    for (int left = depth_ / kChunk, radix = 4, span = kChunk; left > 1;) {
      if (left % radix != 0) {
        radix = radix == 4 ? 2 : radix == 2 ? 3 : radix + 2;
        continue;
      }
      for (float* block = begin; block < end; block += radix * span) {
        for (float* x = block; x < block + span; x += kChunk)
          radix == 2 ? add_and_subtract(x, x + span) : reflect(x, radix, span);
      }
      left /= radix;
      span *= radix;
    }
  }

  static FF_INLINE void add_and_subtract(float* a, float* b) {
    for (int k = 0; k < kChunk; k += kLanes) {
      Vec pair[] = {load(a + k), load(b + k)};
      mix_registers(pair);
      store(a + k, pair[0]);
      store(b + k, pair[1]);
    }
  }

  static FF_INLINE void reflect(float* x, int count, Index span) {
    Vec totals[kChunkVectors];
    FF_UNROLL
    for (int i = 0; i < kChunkVectors; ++i) totals[i] = load(x + i * kLanes);
    for (int n = 1; n < count; ++n) {
      FF_UNROLL
      for (int i = 0; i < kChunkVectors; ++i) totals[i] += load(x + n * span + i * kLanes);
    }
    FF_UNROLL
    for (Vec& total : totals) total = rounded(total * (2.f / count));
    for (int n = 0; n < count; ++n, x += span) {
      FF_UNROLL
      for (int i = 0; i < kChunkVectors; ++i)
        store(x + i * kLanes, load(x + i * kLanes) - totals[i]);
    }
  }

  // Infinite for a NaN too, which compared as an integer is the largest of all.
  float largest_magnitude() const {
    IntVec largest = bit_cast<IntVec>(splat(kLeast));
    for (Index k = 0; k < depth_; k += kLanes) {
      const IntVec magnitude = bit_cast<IntVec>(abs(load(buffer_[1] + k)));
      largest = magnitude > largest ? magnitude : largest;
    }
    const Vec magnitudes = bit_cast<Vec>(largest);
    return max_lane(magnitudes < kInfinity ? magnitudes : splat(kInfinity));
  }

  template <class Form>
  static FF_INLINE void store_words(Bits bytes, char* to) {
    const Vec first = bit_cast<Vec>(Form::template word<0>(bytes));
    if constexpr (Form::kWords == 1) {
      store_bytes(to, first, sizeof first);
    } else {
      const Vec second = bit_cast<Vec>(Form::template word<1>(bytes));
      store_bytes(to, shuffle<interleaved<0>>(first, second), sizeof first);
      store_bytes(to + sizeof first, shuffle<interleaved<1>>(first, second), sizeof first);
    }
  }

  const Index depth_;
  const float *const shifts_, *const factors_;
  const Buffer buffer_;
};

}  // namespace ff::cpu::FF_ISA
