cmake_minimum_required(VERSION 3.24)
project(fusedformer LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder of the installed torch package")
set(TORCH_VERSION "" CACHE STRING "Its version, for `python -m fusedformer info`")
option(FUSEDFORMER_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSEDFORMER_WERROR})
add_compile_options(-Wall -Wextra)
include_directories(csrc)

# The kernels are written once and compiled for each instruction set, into its own namespace.
add_library(cpu_kernels STATIC csrc/cpu/instruction_set.cpp csrc/cpu/memory.cpp
  csrc/cpu/processor.cpp)
function(add_instruction_set name)
  set(sources activation add_norm attention_backward attention_forward attention_scores block
              encoder_layer entry_points feed_forward linear softmax tile)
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

# Only LibTorch's stable ABI, as of 2.10, so one build serves every later torch, CPU or CUDA.
set(sources add_norm arguments attention direct encoder_layer linear softmax threads)
list(TRANSFORM sources REPLACE ".+" "csrc/bindings/\\0.cpp")
add_library(bindings OBJECT ${sources})
target_compile_definitions(bindings PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(bindings SYSTEM PRIVATE ${TORCH_ROOT}/include)

# Apart from the bindings, because torch's headers hold a pybind11 of their own.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp)
target_compile_definitions(_C PRIVATE FF_TORCH_VERSION="${TORCH_VERSION}"
  FF_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_link_libraries(_C PRIVATE bindings cpu_kernels
  ${TORCH_ROOT}/lib/libtorch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX})
# `import torch` has loaded the library by then; the build's copy of torch may be long gone.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
