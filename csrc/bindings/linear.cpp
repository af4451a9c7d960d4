#include "bindings/arguments.h"
#include "cpu/instruction_set.h"

namespace ff::bindings {
namespace {

cpu::Projection project(const cpu::Matrix& x, const Tensor& weight, const OptionalTensor& bias,
                        const Tensor& out) {
  const cpu::Matrix weights = FF_INPUT(weight).matrix();
  require(weights.cols == x.cols, "weight", "does not match the width of x");
  return {weights,
          {.out = FF_OUTPUT(out).matrix(x.rows, weights.rows),
           .bias = FF_INPUT(bias).vector(weights.rows)}};
}

void linear(Tensor x, Tensor weight, OptionalTensor bias, Tensor out, OptionalTensor pre_activation,
            int64_t activation) {
  const cpu::Matrix input = FF_INPUT(x).matrix();
  cpu::Projection projection = project(input, weight, bias, out);
  projection.epilogue.pre_activation =
      FF_OUTPUT(pre_activation).matrix(input.rows, projection.weight.rows);
  projection.epilogue.activation = activation_from(activation);
  cpu::kernels().linear({input, &projection, 1});
}

void qkv(Tensor x, Tensor wq, OptionalTensor bq, Tensor wk, OptionalTensor bk, Tensor wv,
         OptionalTensor bv, Tensor query, Tensor key, Tensor value) {
  const cpu::Matrix input = FF_INPUT(x).matrix();
  const cpu::Projection projections[] = {project(input, wq, bq, query), project(input, wk, bk, key),
                                         project(input, wv, bv, value)};
  cpu::kernels().linear({input, projections, 3});
}

void matmul(Tensor a, Tensor b, Tensor out, bool accumulate) {
  const cpu::Matrix left = FF_INPUT(a).matrix(), right = FF_INPUT(b).matrix();
  require(right.rows == left.cols, "b", "does not match the width of a");
  const cpu::Matrix result = FF_OUTPUT(out).matrix(left.rows, right.cols);
  const cpu::Projection projection{
      right.transposed(), {.out = result, .residual = accumulate ? result : cpu::Matrix{}}};
  cpu::kernels().linear({left, &projection, 1});
}

void feed_forward(Tensor x, Tensor w1, OptionalTensor b1, Tensor w2, OptionalTensor b2,
                  OptionalTensor up, OptionalTensor seed, Tensor out, OptionalTensor pre_activation,
                  OptionalTensor gate, int64_t activation, double dropout_p) {
  const cpu::Matrix input = FF_INPUT(x).matrix();
  const Index rows = input.rows, hidden = FF_INPUT(w1).matrix().rows,
              cols = FF_INPUT(w2).matrix().rows;
  cpu::kernels().feed_forward({
      .x = input,
      .w1 = FF_INPUT(w1).matrix(hidden, input.cols),
      .b1 = FF_INPUT(b1).vector(hidden),
      .w2 = FF_INPUT(w2).matrix(cols, hidden),
      .b2 = FF_INPUT(b2).vector(cols),
      .up = FF_INPUT(up).matrix(hidden, input.cols),
      .out = FF_OUTPUT(out).matrix(rows, cols),
      .pre_activation = FF_OUTPUT(pre_activation).matrix(rows, hidden),
      .gate = FF_OUTPUT(gate).matrix(rows, hidden),
      .activation = activation_from(activation),
      .dropout = dropout_from(seed, dropout_p),
  });
}

void activation_forward(Tensor x, OptionalTensor gate, OptionalTensor seed, Tensor out,
                        int64_t activation, double dropout_p) {
  const cpu::Matrix input = FF_INPUT(x).matrix();
  cpu::kernels().activation_forward(input, {.out = FF_OUTPUT(out).matrix(input.rows, input.cols),
                                            .activation = activation_from(activation),
                                            .gate = FF_INPUT(gate).matrix(input.rows, input.cols),
                                            .dropout = dropout_from(seed, dropout_p)});
}

void activation_backward(Tensor grad_out, Tensor pre_activation, OptionalTensor gate,
                         OptionalTensor seed, Tensor grad_pre, OptionalTensor grad_gate,
                         OptionalTensor grad_bias, OptionalTensor out, int64_t activation,
                         double dropout_p) {
  const cpu::Matrix grad = FF_INPUT(grad_out).matrix();
  const Index rows = grad.rows, cols = grad.cols;
  require(gate || !grad_gate, "grad_gate", "needs a gate");
  cpu::kernels().activation_backward({
      .grad_out = grad,
      .pre_activation = FF_INPUT(pre_activation).matrix(rows, cols),
      .gate = FF_INPUT(gate).matrix(rows, cols),
      .grad_pre = FF_OUTPUT(grad_pre).matrix(rows, cols),
      .grad_gate = FF_OUTPUT(grad_gate).matrix(rows, cols),
      .grad_bias = FF_OUTPUT(grad_bias).vector(cols),
      .out = FF_OUTPUT(out).matrix(rows, cols),
      .activation = activation_from(activation),
      .dropout = dropout_from(seed, dropout_p),
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(
      "linear_cpu(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) out, "
      "Tensor(b!)? pre_activation, int activation) -> ()");
  m.def(
      "qkv_cpu(Tensor x, Tensor wq, Tensor? bq, Tensor wk, Tensor? bk, Tensor wv, Tensor? bv, "
      "Tensor(a!) query, Tensor(b!) key, Tensor(c!) value) -> ()");
  m.def("matmul_cpu(Tensor a, Tensor b, Tensor(a!) out, bool accumulate) -> ()");
  m.def(
      "feed_forward_cpu(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? up, "
      "Tensor? seed, Tensor(a!) out, Tensor(b!)? pre_activation, Tensor(c!)? gate, int activation, "
      "float dropout_p) -> ()");
  m.def(
      "activation_forward_cpu(Tensor x, Tensor? gate, Tensor? seed, Tensor(a!) out, "
      "int activation, float dropout_p) -> ()");
  m.def(
      "activation_backward_cpu(Tensor grad_out, Tensor pre_activation, Tensor? gate, Tensor? seed, "
      "Tensor(a!) grad_pre, Tensor(b!)? grad_gate, Tensor(c!)? grad_bias, Tensor(d!)? out, "
      "int activation, float dropout_p) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fusedformer, CPU, m) {
  m.impl("linear_cpu", TORCH_BOX(&linear));
  m.impl("qkv_cpu", TORCH_BOX(&qkv));
  m.impl("matmul_cpu", TORCH_BOX(&matmul));
  m.impl("feed_forward_cpu", TORCH_BOX(&feed_forward));
  m.impl("activation_forward_cpu", TORCH_BOX(&activation_forward));
  m.impl("activation_backward_cpu", TORCH_BOX(&activation_backward));
}

}  // namespace ff::bindings
