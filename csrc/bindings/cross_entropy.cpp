#include "bindings/backend.h"

namespace ff::bindings {
namespace {

void cross_entropy(Tensor logits, Tensor target, OptionalTensor weight, OptionalTensor factors,
                   Tensor losses, OptionalTensor grad, int64_t ignore_index, double smoothing) {
  Backend backend(logits);
  const Matrix input = FF_INPUT(logits).matrix();
  const Offsets targets = offsets_in("target", target);
  require(target.numel() == input.rows, "target", "must have one class for each row");
  backend.run(CrossEntropy{
      .logits = input,
      .targets = targets,
      .class_weights = FF_INPUT(weight).vector(input.cols),
      .factors = FF_INPUT(factors).vector(input.rows),
      .losses = FF_OUTPUT(losses).vector(input.rows),
      .grad = FF_OUTPUT(grad).matrix(input.rows, input.cols),
      .ignore_index = ignore_index,
      .smoothing = static_cast<float>(smoothing),
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(cross_entropy) "(Tensor logits, Tensor target, Tensor? weight, Tensor? factors, Tensor(a!) losses, Tensor(b!)? grad, int ignore_index, float smoothing) -> ()");
}

FF_IMPLEMENTATIONS(m) { m.impl(FF_OP(cross_entropy), TORCH_BOX(&cross_entropy)); }

}  // namespace ff::bindings
