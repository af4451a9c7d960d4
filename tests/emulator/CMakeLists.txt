# The CUDA backend's own bindings, launchers and kernels, compiled for the host.
cmake_minimum_required(VERSION 3.24)
project(emulator LANGUAGES CXX)

option(SANITIZE "Check every access's bounds and alignment" ON)
get_filename_component(ROOT ../.. ABSOLUTE)
include(${ROOT}/cmake/common.cmake)
find_package(CUDAToolkit REQUIRED)
find_path(CUTLASS_INCLUDE cute/tensor.hpp REQUIRED HINTS $ENV{CUTLASS_ROOT}/include)
include_directories(BEFORE .)
add_compile_definitions(FF_HOPPER)
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})

set(sources ${CUDA_ROW_KERNELS} ${CUDA_TENSOR_CORE_KERNELS} ${CUDA_HOPPER_KERNELS})
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_library(kernels OBJECT ${sources})
# A thread's packs beyond a row's end are never read, which the compiler cannot see.
target_compile_options(kernels PRIVATE -O1 -fno-strict-aliasing -Wno-maybe-uninitialized)
if(SANITIZE)
  # Fibers have stacks that the sanitizer does not know.
  target_compile_options(kernels PRIVATE -g1 -fsanitize=address,alignment,integer-divide-by-zero
    --param=asan-stack=0 -fno-sanitize-address-use-after-scope -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_bindings(bindings ${CUDA_BINDINGS})
target_compile_definitions(bindings PRIVATE FF_CUDA FF_DISPATCH_KEY=CPU FF_CUDA_BUILD="the emulator")

add_library(emulator MODULE scheduler.cpp tma.cpp warp_instructions.cpp wgmma.cpp)
target_include_directories(emulator SYSTEM PRIVATE ${CUTLASS_INCLUDE})
target_compile_options(emulator PRIVATE -O2 -fcf-protection=none)
# Its stand-ins for CUDA's runtime must win over the real one, which torch has loaded.
target_link_options(emulator PRIVATE -Wl,-Bsymbolic)
target_link_libraries(emulator PRIVATE kernels bindings ${TORCH_LIBRARY} ${CMAKE_DL_LIBS})
