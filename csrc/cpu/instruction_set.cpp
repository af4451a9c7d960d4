#include "cpu/instruction_set.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace ff::cpu {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace baseline { extern const Kernels kKernels; }
// clang-format on

namespace {

std::atomic<const InstructionSet*>& active() {
  static std::atomic<const InstructionSet*> chosen =
      &*std::ranges::find(compiled_instruction_sets(), true, &InstructionSet::supported);
  return chosen;
}

}  // namespace

const std::vector<InstructionSet>& compiled_instruction_sets() {
  static const std::vector<InstructionSet> sets{
#if defined(__x86_64__)
      {"avx512",
       __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl"),
       &avx512::kKernels},
      {"avx2", __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), &avx2::kKernels},
#elif defined(__aarch64__)
      {"neon", true, &neon::kKernels},
#endif
      {"baseline", true, &baseline::kKernels},
  };
  return sets;
}

const InstructionSet& active_instruction_set() { return *active(); }

void select_instruction_set(const std::string& name) {
  std::string available;
  for (const InstructionSet& set : compiled_instruction_sets()) {
    if (!set.supported) continue;
    if (name == set.name) {
      active() = &set;
      return;
    }
    available += (available.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("instruction set '" + name + "' is not available here; choose from " +
                              available);
}

}  // namespace ff::cpu
