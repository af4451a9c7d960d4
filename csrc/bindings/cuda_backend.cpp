#include "bindings/cuda_backend.h"

#include <dlfcn.h>

#include "cuda/hopper/products.h"

#define FF_EXPORT extern "C" __attribute__((visibility("default")))

namespace ff::bindings {
namespace {

thread_local int device_of_call;

// The getter is in libtorch_cuda. Looking it up here lets a torch without CUDA build this library.
void* current_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto get = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  require(get != nullptr, "torch", "has no CUDA streams");
  void* stream;
  TORCH_ERROR_CODE_CHECK(get(device, &stream));
  return stream;
}

}  // namespace

// A CPU tensor's index is -1. Only the tests' emulator runs kernels on those.
Backend::Backend(const Tensor& first) : first_(first) {
  require(first.defined(), "the first tensor", "is missing");
  const int device = device_of_call = first.get_device_index();
  if (device >= 0) {
    guard_.emplace(device);
    stream = current_stream(device);
  }
  card = cuda::card_of(device);
}

void Backend::require_device(const char* name, const Tensor& tensor) {
  const bool is_there = device_of_call < 0 ? tensor.is_cpu() : tensor.is_cuda();
  require(is_there && tensor.get_device_index() == device_of_call, name, "is on another device");
}

Tensor Backend::allocate(Index floats) const {
  const Index stride = 1;
  const OptionalTensor memory =
      try_allocate(first_, aoti_torch_dtype_float32(), 1, &floats, &stride);
  if (!memory) run_out_of_memory("its scratch: CUDA out of memory");
  return *memory;
}

// torch's allocator reuses memory in stream order, so it may be freed while the kernels still run.
float* Backend::scratch(Index floats) {
  return static_cast<float*>(scratch_.emplace_back(allocate(floats)).mutable_data_ptr());
}

FF_EXPORT const char* ff_cuda_build() { return FF_CUDA_BUILD; }

#ifdef FF_HOPPER
FF_EXPORT void ff_cuda_use_hopper(bool enabled) { cuda::hopper::is_enabled = enabled; }
FF_EXPORT void ff_cuda_force_plan(int rows, int cols) { cuda::hopper::forced_plan = {rows, cols}; }
#endif

// Why the current device cannot run these kernels, or null if it can.
FF_EXPORT const char* ff_cuda_problem(bool tensor_cores) {
  return tensor_cores ? cuda::tensor_core_problem() : cuda::row_kernel_problem();
}

}  // namespace ff::bindings
