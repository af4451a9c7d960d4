// Which lane holds which element comes from CuTe's descriptions of the instructions, so that a
// kernel and the emulator cannot share a mistake.
#include <array>
#include <bit>
#include <cstring>
#include <cute/tensor.hpp>

#include "emulator.h"

namespace emulator {
namespace {

// [lane][i]: where a layout puts the lane's i-th value, each of which spans `unit` of its steps.
template <class Layout, int kValues>
auto tabulate(int unit = 1) {
  std::array<std::array<int, kValues>, 32> places;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < kValues; ++i) places[lane][i] = Layout{}(lane, i * unit) / unit;
  }
  return places;
}

std::uint16_t half_word(const std::uint32_t* words, int i) { return words[i / 2] >> i % 2 * 16; }

template <class Instruction>
void copy(Lane* lanes) {
  using Traits = cute::Copy_Traits<Instruction>;
  static const auto from = tabulate<typename Traits::SrcLayout, 8>(16);
  static const auto to = tabulate<typename Traits::DstLayout, 8>(16);
  std::uint16_t values[256];
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) values[from[lane][i]] = half_word(lanes[lane].given, i);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      lanes[lane].result[i] = values[to[lane][2 * i]] | std::uint32_t{values[to[lane][2 * i + 1]]}
                                                            << 16;
    }
  }
}

// All three matrices are stored by columns, and b as its transpose.
template <class Instruction>
void multiply(Lane* lanes) {
  using Traits = cute::MMA_Traits<Instruction>;
  static const auto in_a = tabulate<typename Traits::ALayout, 8>();
  static const auto in_b = tabulate<typename Traits::BLayout, 4>();
  static const auto in_c = tabulate<typename Traits::CLayout, 4>();
  static const auto widened = [] {
    std::array<float, 1 << 16> values;
    for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = Traits::ValTypeA::bitcast(bits);
    return values;
  }();
  float a[16 * 16], b[8 * 16], c[16 * 8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) a[in_a[lane][i]] = widened[half_word(lanes[lane].given, i)];
    for (int i = 0; i < 4; ++i) b[in_b[lane][i]] = widened[half_word(lanes[lane].given + 4, i)];
  }
  for (int n = 0; n < 8; ++n) {
    for (int k = 0; k < 16; ++k) {
      for (int m = 0; m < 16; ++m) c[n * 16 + m] += a[k * 16 + m] * b[k * 8 + n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const float sum = std::bit_cast<float>(lanes[lane].given[6 + i]) + c[in_c[lane][i]];
      lanes[lane].result[i] = std::bit_cast<std::uint32_t>(sum);
    }
  }
}

}  // namespace

void shuffle(Lane* lanes) {
  for (int lane = 0; lane < 32; ++lane)
    lanes[lane].result[0] = lanes[lanes[lane].given[1]].given[0];
}

void load_matrices(Lane* lanes) { copy<cute::SM75_U32x4_LDSM_N>(lanes); }
void load_matrices_transposed(Lane* lanes) { copy<cute::SM75_U16x8_LDSM_T>(lanes); }
void store_matrices(Lane* lanes) { copy<cute::SM90_U32x4_STSM_N>(lanes); }
void multiply_half(Lane* lanes) { multiply<cute::SM80_16x8x16_F32F16F16F32_TN>(lanes); }
void multiply_bfloat16(Lane* lanes) { multiply<cute::SM80_16x8x16_F32BF16BF16F32_TN>(lanes); }

}  // namespace emulator
