#pragma once

#include <limits>

#include "bindings/arguments.h"
#include "cpu/instruction_set.h"
#include "cpu/memory.h"

#define FF_OP(name) #name "_cpu"
#define FF_DISPATCH_KEY CPU

namespace ff::bindings {

inline constexpr bool kOnGpu = false;

class Backend {
 public:
  static constexpr Index kWidestHead = std::numeric_limits<Index>::max();

  explicit Backend(const Tensor&) {}

  static void require_device(const char* name, const Tensor& tensor) {
    require(tensor.is_cpu(), name, "is on another device");
  }
  static void prepare_output(void* data, Index bytes) { cpu::prepare_output(data, bytes); }
  static Matrix int8_weight(const Tensor& packed);

  Offsets offsets(const char* name, const Tensor& given, Index tokens, Index longest) {
    return checked_offsets_.emplace_back(offsets_from(name, given, tokens, longest)).data();
  }

  void run(const SoftmaxForward& args) { cpu::kernels().softmax_forward(args); }
  void run(const SoftmaxBackward& args) { cpu::kernels().softmax_backward(args); }
  void run(const Attention& args) { cpu::kernels().attention_forward(args); }
  void run(const AttentionBackward& args) { cpu::kernels().attention_backward(args); }
  void run(const AddNormForward& args) { cpu::kernels().add_norm_forward(args); }
  void run(const AddNormBackward& args) { cpu::kernels().add_norm_backward(args); }
  void run(const CrossEntropy& args) { cpu::kernels().cross_entropy(args); }
  void run(const Rotary& args) { cpu::kernels().rotary(args); }
  void run(const Linear& args) { cpu::kernels().linear(args); }
  void run(const ActivationForward& args) { cpu::kernels().activation_forward(args); }
  void run(const ActivationBackward& args) { cpu::kernels().activation_backward(args); }
  void run(const Layers& args) { cpu::kernels().layers(args); }

 private:
  std::vector<std::vector<Index>> checked_offsets_;
};

}  // namespace ff::bindings
