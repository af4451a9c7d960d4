#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "bindings/arguments.h"
#include "cuda/training.h"

#define FF_OP(name) #name "_cuda"
#ifndef FF_DISPATCH_KEY
#define FF_DISPATCH_KEY CUDA
#endif

namespace ff::bindings {

inline constexpr bool kOnGpu = true;

// Makes the tensor's device the current one for as long as it lives.
class Backend final : cuda::Context {
 public:
  static constexpr Index kWidestHead = cuda::kWidestHead;

  explicit Backend(const Tensor& first);

  static void require_device(const char* name, const Tensor& tensor);
  static void prepare_output(void*, Index) {}
  static Matrix int8_weight(const Tensor&) { reject("weights", "in int8 need a CPU"); }

  // Reading them would synchronise, so the kernels clamp them.
  Offsets offsets(const char* name, const Tensor& given, Index, Index) {
    return offsets_in(name, given);
  }

  Tensor allocate(Index floats) const;

  bool can_run(std::span<const cuda::ProductBackward> products) const {
    return cuda::suits_backward(products, card) && cuda::have_one_layout(products);
  }

  template <class Arguments>
  void run(const Arguments& args) {
    cuda::run(args, *this);
  }

 private:
  float* scratch(Index floats) override;

  const Tensor& first_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> scratch_;
};

}  // namespace ff::bindings
