cmake_minimum_required(VERSION 3.24)
project(fusedformer LANGUAGES CXX)

set(TORCH_VERSION "" CACHE STRING "The version of the torch at TORCH_ROOT, for `info`")
set(ROOT ${CMAKE_CURRENT_SOURCE_DIR})
include(cmake/common.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/cuda.cmake)

option(FUSEDFORMER_SANITIZE "Check addresses and undefined behaviour" OFF)
if(FUSEDFORMER_SANITIZE)
  # Views of absent tensors add offsets to a null pointer, which is then never read.
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize=pointer-overflow,vptr
    -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# The kernels are written once and compiled for each instruction set, into its own namespace.
add_library(cpu_kernels STATIC csrc/cpu/instruction_set.cpp csrc/cpu/memory.cpp
  csrc/cpu/processor.cpp)
function(add_instruction_set name)
  set(sources activation add_norm attention_backward attention_forward attention_scores block
              cross_entropy entry_points feed_forward int8_linear layers linear rotary softmax tile)
  list(TRANSFORM sources REPLACE ".+" "csrc/cpu/\\0.cpp")
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE FF_ISA=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -march=x86-64-v3)
  add_instruction_set(avx512 -march=x86-64-v4)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

add_bindings(bindings cpu_products int8 places threads)

# Apart from the bindings, because torch's headers hold a pybind11 of their own.
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp)
target_compile_definitions(_C PRIVATE FF_TORCH_VERSION="${TORCH_VERSION}"
  FF_CUDA_OBSTACLE="${CUDA_OBSTACLE}"
  FF_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_link_libraries(_C PRIVATE bindings cpu_kernels ${TORCH_LIBRARY})
# `import torch` has loaded the library by then; the build's copy of torch may be long gone.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
