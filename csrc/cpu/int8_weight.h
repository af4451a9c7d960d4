// How a quantised weight lies in memory, for every instruction set. fusedformer.ops.int8_packing
// writes it, and fusedformer.reference.int8 says what the numbers mean.
//
// It is one run of 64-byte lines: the shape, the inputs' shifts and factors, and then a panel for
// each 16 outputs. A panel has their scales, offsets and sums, and then a line for each four
// inputs, which holds those four weights of one output after another. A weight is stored plus 128,
// as an unsigned byte, and the sums are of those bytes.
#pragma once

#include "common/matrix.h"

namespace ff::cpu {

class Int8Weight {
 public:
  static constexpr Index kLine = 64, kPanelOutputs = 16;
  // So that no sum leaves an int32.
  static constexpr Index kMostInputs = 1 << 17;
  enum PanelLine { kScales, kOffsets, kSums, kValues };

  FF_INLINE explicit Int8Weight(const char* data) : data_(data) {
    Index shape[2];
    __builtin_memcpy(shape, data, sizeof shape);
    outputs = shape[0];
    inputs = shape[1];
  }

  // Inputs are padded with zeros, to whole chunks of the rotation.
  static FF_INLINE Index depth_for(Index inputs) { return round_up(inputs, 64); }
  FF_INLINE Index depth() const { return depth_for(inputs); }
  FF_INLINE const float* shifts() const { return reinterpret_cast<const float*>(data_ + kLine); }
  FF_INLINE const float* factors() const { return shifts() + depth(); }
  FF_INLINE Index panel_bytes() const { return (kValues + depth() / 4) * kLine; }
  FF_INLINE Index bytes() const {
    return kLine + 8 * depth() + ceil_div(outputs, kPanelOutputs) * panel_bytes();
  }
  FF_INLINE const char* panel_of(Index output) const {
    return data_ + kLine + 8 * depth() + output / kPanelOutputs * panel_bytes();
  }

  Index outputs, inputs;

 private:
  const char* data_;
};

}  // namespace ff::cpu
