#include "bindings/arguments.h"
#include "cpu/instruction_set.h"

namespace ff::bindings {
namespace {

void softmax_forward(Tensor scores, OptionalTensor mask, OptionalTensor seed, Tensor out,
                     OptionalTensor probabilities, double scale, bool is_causal, double dropout_p) {
  const cpu::MatrixGrid shape = FF_INPUT(scores).grid();
  cpu::kernels().softmax_forward({
      .scores = shape,
      .mask = FF_MASK(mask).grid_like(shape),
      .out = FF_OUTPUT(out).grid_like(shape),
      .probabilities = FF_OUTPUT(probabilities).grid_like(shape),
      .scale = static_cast<float>(scale),
      .is_causal = is_causal,
      .dropout = dropout_from(seed, dropout_p),
  });
}

void softmax_backward(Tensor grad_out, Tensor probabilities, OptionalTensor seed,
                      OptionalTensor grad_scores, OptionalTensor grad_mask, double scale,
                      double dropout_p) {
  const cpu::MatrixGrid shape = FF_INPUT(probabilities).grid();
  cpu::kernels().softmax_backward({
      .grad_out = FF_INPUT(grad_out).grid_like(shape),
      .probabilities = shape,
      .grad_scores = FF_OUTPUT(grad_scores).grid_like(shape),
      .grad_mask = FF_OUTPUT(grad_mask).grid_like(shape),
      .scale = static_cast<float>(scale),
      .dropout = dropout_from(seed, dropout_p),
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(
      "softmax_forward_cpu(Tensor scores, Tensor? mask, Tensor? seed, Tensor(a!) out, "
      "Tensor(b!)? probabilities, float scale, bool is_causal, float dropout_p) -> ()");
  m.def(
      "softmax_backward_cpu(Tensor grad_out, Tensor probabilities, Tensor? seed, "
      "Tensor(a!)? grad_scores, Tensor(b!)? grad_mask, float scale, float dropout_p) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fusedformer, CPU, m) {
  m.impl("softmax_forward_cpu", TORCH_BOX(&softmax_forward));
  m.impl("softmax_backward_cpu", TORCH_BOX(&softmax_backward));
}

}  // namespace ff::bindings
