# What the package's build and the tests' emulator share. ROOT is the source folder.
set(TORCH_ROOT "" CACHE PATH "The folder of the installed torch package")
option(FUSEDFORMER_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSEDFORMER_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(${ROOT}/csrc)
set(TORCH_LIBRARY ${TORCH_ROOT}/lib/libtorch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX})

# Only LibTorch's stable ABI, as of 2.10, so one build serves every later torch, CPU or CUDA.
function(add_bindings name)
  set(sources add_norm arguments attention cross_entropy direct encoding layers linear rotary softmax
    ${ARGN})
  list(TRANSFORM sources REPLACE ".+" "${ROOT}/csrc/bindings/\\0.cpp")
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_include_directories(${name} SYSTEM PRIVATE ${TORCH_ROOT}/include)
endfunction()

set(CUDA_BINDINGS cuda_backend training)
set(CUDA_ROW_KERNELS activation add_norm casts column_sums cross_entropy launch rotary softmax)
set(CUDA_TENSOR_CORE_KERNELS attention_forward attention_keys attention_queries layers linear
  linear_few_rows trained_products training)
set(CUDA_HOPPER_KERNELS attention attention_backward descriptors hidden_backward linear
  weight_gradients)
list(TRANSFORM CUDA_ROW_KERNELS REPLACE ".+" "${ROOT}/csrc/cuda/\\0.cu")
list(TRANSFORM CUDA_TENSOR_CORE_KERNELS REPLACE ".+" "${ROOT}/csrc/cuda/\\0.cu")
list(TRANSFORM CUDA_HOPPER_KERNELS REPLACE ".+" "${ROOT}/csrc/cuda/hopper/\\0.cu")
