// Importing this module registers the private ops. It also tells what was built and is in use.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/instruction_set.h"
#include "cpu/processor.h"

namespace py = pybind11;
using namespace ff::cpu;

PYBIND11_MODULE(_C, m) {
  m.attr("compiler") = FF_COMPILER;
  m.attr("torch_headers") = FF_TORCH_VERSION;
  m.attr("cuda_obstacle") = FF_CUDA_OBSTACLE;
  m.def("instruction_sets", [] {
    py::dict supported;
    for (const InstructionSet& set : compiled_instruction_sets())
      supported[set.name] = set.supported;
    return supported;
  });
  m.def("active_instruction_set", [] { return active_instruction_set().name; });
  m.def("select_instruction_set", &select_instruction_set);
  m.def("has_avx512_bf16", &has_avx512_bf16);
  m.def("has_amx", &has_amx);
  m.def("multiply_add_loop",
        [](ff::Index iterations) { return kernels().multiply_add_loop(iterations); });
}
