// Importing this module registers the private ops. It also tells what was built and is in use.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/instruction_set.h"
#include "cpu/memory.h"
#include "cpu/processor.h"

namespace py = pybind11;
using namespace ff::cpu;

namespace {

// Whether the dicts hold the very objects in `expected`, or objects of those types. That has each
// dict's size, and then its values, of which Ellipsis matches any.
bool holds_values(const py::list& tables, const py::list& expected, bool by_type) {
  const py::ssize_t count = PyList_GET_SIZE(expected.ptr());
  py::ssize_t next = 0;
  for (const py::handle table : tables) {
    if (!PyDict_Check(table.ptr()) || next == count) return false;
    const py::ssize_t size = PyDict_GET_SIZE(table.ptr());
    if (size != PyLong_AsSsize_t(PyList_GET_ITEM(expected.ptr(), next++)) || next + size > count) {
      PyErr_Clear();
      return false;
    }
    PyObject* value;
    for (py::ssize_t at = 0; size > 0 && PyDict_Next(table.ptr(), &at, nullptr, &value);) {
      const PyObject* wanted = PyList_GET_ITEM(expected.ptr(), next++);
      if (by_type) value = reinterpret_cast<PyObject*>(Py_TYPE(value));
      if (value != wanted && wanted != Py_Ellipsis) return false;
    }
  }
  return next == count;
}

std::uint64_t changes_seen = 0;

// Python has room for a few watchers only. Without one this is negative.
int watcher() {
  static const int id = [] {
    const int added = PyDict_AddWatcher([](PyDict_WatchEvent event, auto...) {
      changes_seen += event != PyDict_EVENT_DEALLOCATED;
      return 0;
    });
    PyErr_Clear();
    return added;
  }();
  return id;
}

void watch(const py::list& tables) {
  for (const py::handle table : tables) {
    if (watcher() >= 0 && PyDict_Watch(watcher(), table.ptr()) < 0) throw py::error_already_set();
  }
}

// Stays the same only while every dict that is watched does.
std::uint64_t changes() { return changes_seen += watcher() < 0; }

}  // namespace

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
  m.def("holds_values", &holds_values);
  m.def("watch", &watch);
  m.def("changes", &changes);
  m.def("prepare_output", [](std::uintptr_t address, ff::Index bytes) {
    prepare_output(reinterpret_cast<void*>(address), bytes);
  });
  m.def("has_amx", &has_amx);
  m.def("uses_int8_dot", [] { return uses_int8_dot(kernels().lanes); });
  m.def("allow_int8_dot", &allow_int8_dot);
  m.def("multiply_add_loop",
        [](ff::Index iterations) { return kernels().multiply_add_loop(iterations); });
}
