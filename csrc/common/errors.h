// torch hands every exception of an op on as a RuntimeError. So fusedformer.backends.private_ops
// tells these two by how their messages start.
#pragma once

#include <stdexcept>
#include <string>

namespace ff {

// A ValueError in Python.
[[noreturn]] inline void refuse(const std::string& problem) {
  throw std::runtime_error("refused: " + problem);
}

[[noreturn]] inline void run_out_of_memory(const std::string& what) {
  throw std::runtime_error("fusedformer cannot allocate " + what);
}

}  // namespace ff
