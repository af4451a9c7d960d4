#pragma once

#include "common/arguments.h"

namespace ff::cpu::FF_ISA {

// Whether two int8 weights of one depth have the same shifts and factors.
bool quantize_x_alike(const Matrix& a, const Matrix& b);

// For int8 weights that all quantise x alike.
void int8_linear(const Linear& args);

}  // namespace ff::cpu::FF_ISA
