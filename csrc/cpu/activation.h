// What happens to a product's results on their way to memory.
#pragma once

#include "cpu/block.h"
#include "cpu/kernels.h"

namespace ff::cpu::FF_ISA {

// Applies the epilogue to `values`, the block of results at (row, col), and overwrites them.
// `spare` has room for as many.
void finish(const Epilogue& epilogue, Block values, Index row, Index col, Index rows, Index cols,
            Block spare);

}  // namespace ff::cpu::FF_ISA
