// Chooses among the instruction sets that the kernels were compiled for.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace ff::cpu {

struct InstructionSet {
  const char* name;
  bool supported;
  const Kernels* kernels;
};

// Fastest first.
const std::vector<InstructionSet>& compiled_instruction_sets();
const InstructionSet& active_instruction_set();
void select_instruction_set(const std::string& name);

inline const Kernels& kernels() { return *active_instruction_set().kernels; }

}  // namespace ff::cpu
