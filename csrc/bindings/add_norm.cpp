#include "bindings/backend.h"

namespace ff::bindings {
namespace {

void add_norm_forward(Tensor x, OptionalTensor residual, OptionalTensor weight, OptionalTensor bias,
                      OptionalTensor seed, Tensor out, OptionalTensor sum, double eps,
                      bool centered, double dropout_p) {
  Backend backend(x);
  const Matrix input = FF_INPUT(x).matrix();
  const Index rows = input.rows, cols = input.cols;
  backend.run(AddNormForward{
      .x = input,
      .residual = FF_INPUT(residual).matrix(rows, cols),
      .weight = FF_INPUT(weight).vector(cols),
      .bias = FF_INPUT(bias).vector(cols),
      .out = FF_OUTPUT(out).matrix(rows, cols),
      .sum = FF_OUTPUT(sum).matrix(rows, cols),
      .eps = static_cast<float>(eps),
      .centered = centered,
      .dropout = dropout_from(seed, dropout_p),
  });
}

void add_norm_backward(Tensor grad_out, OptionalTensor grad_sum, Tensor sum, OptionalTensor weight,
                       OptionalTensor seed, OptionalTensor grad_x, OptionalTensor grad_residual,
                       OptionalTensor grad_weight, OptionalTensor grad_bias, double eps,
                       bool centered, double dropout_p) {
  Backend backend(grad_out);
  const Matrix input = FF_INPUT(sum).matrix();
  const Index rows = input.rows, cols = input.cols;
  backend.run(AddNormBackward{
      .grad_out = FF_INPUT(grad_out).matrix(rows, cols),
      .grad_sum = FF_INPUT(grad_sum).matrix(rows, cols),
      .sum = input,
      .weight = FF_INPUT(weight).vector(cols),
      .grad_x = FF_OUTPUT(grad_x).matrix(rows, cols),
      .grad_residual = FF_OUTPUT(grad_residual).matrix(rows, cols),
      .grad_weight = FF_OUTPUT(grad_weight).vector(cols),
      .grad_bias = FF_OUTPUT(grad_bias).vector(cols),
      .eps = static_cast<float>(eps),
      .centered = centered,
      .dropout = dropout_from(seed, dropout_p),
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(add_norm_forward) "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed, Tensor(a!) out, Tensor(b!)? sum, float eps, bool centered, float dropout_p) -> ()");
  m.def(FF_OP(add_norm_backward) "(Tensor grad_out, Tensor? grad_sum, Tensor sum, Tensor? weight, Tensor? seed, Tensor(a!)? grad_x, Tensor(b!)? grad_residual, Tensor(c!)? grad_weight, Tensor(d!)? grad_bias, float eps, bool centered, float dropout_p) -> ()");
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(add_norm_forward), TORCH_BOX(&add_norm_forward));
  m.impl(FF_OP(add_norm_backward), TORCH_BOX(&add_norm_backward));
}

}  // namespace ff::bindings
