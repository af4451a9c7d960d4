#include "bindings/backend.h"

namespace ff::bindings {
namespace {

void softmax_forward(Tensor scores, OptionalTensor mask, OptionalTensor seed, Tensor out,
                     OptionalTensor probabilities, double scale, bool is_causal, double dropout_p) {
  Backend backend(scores);
  const MatrixGrid shape = FF_INPUT(scores).grid();
  backend.run(SoftmaxForward{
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
  Backend backend(grad_out);
  const MatrixGrid shape = FF_INPUT(probabilities).grid();
  backend.run(SoftmaxBackward{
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
  m.def(FF_OP(softmax_forward) "(Tensor scores, Tensor? mask, Tensor? seed, Tensor(a!) out, Tensor(b!)? probabilities, float scale, bool is_causal, float dropout_p) -> ()");
  m.def(FF_OP(softmax_backward) "(Tensor grad_out, Tensor probabilities, Tensor? seed, Tensor(a!)? grad_scores, Tensor(b!)? grad_mask, float scale, float dropout_p) -> ()");
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(softmax_forward), TORCH_BOX(&softmax_forward));
  m.impl(FF_OP(softmax_backward), TORCH_BOX(&softmax_backward));
}

}  // namespace ff::bindings
