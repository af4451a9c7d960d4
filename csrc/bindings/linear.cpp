#include "bindings/backend.h"

namespace ff::bindings {
namespace {

Projection project(const Matrix& x, const Tensor& weight, const OptionalTensor& bias,
                   const Tensor& out) {
  const Matrix weights = FF_INPUT(weight).matrix();
  require(weights.cols == x.cols, "weight", "does not match the width of x");
  return {weights,
          {.out = FF_OUTPUT(out).matrix(x.rows, weights.rows),
           .bias = FF_INPUT(bias).vector(weights.rows)}};
}

void linear(Tensor x, Tensor weight, OptionalTensor bias, Tensor out, OptionalTensor pre_activation,
            int64_t activation, OptionalTensor gate, OptionalTensor seed, double dropout_p) {
  Backend backend(x);
  const Matrix input = FF_INPUT(x).matrix();
  Projection projection = project(input, weight, bias, out);
  projection.epilogue.pre_activation =
      FF_OUTPUT(pre_activation).matrix(input.rows, projection.weight.rows);
  projection.epilogue.activation = activation_from(activation);
  projection.epilogue.gate = FF_INPUT(gate).matrix(input.rows, projection.weight.rows);
  projection.epilogue.dropout = dropout_from(seed, dropout_p);
  backend.run(Linear{input, &projection, 1});
}

void qkv(Tensor x, Tensor wq, OptionalTensor bq, Tensor wk, OptionalTensor bk, Tensor wv,
         OptionalTensor bv, Tensor query, Tensor key, Tensor value) {
  Backend backend(x);
  const Matrix input = FF_INPUT(x).matrix();
  const Projection projections[] = {project(input, wq, bq, query), project(input, wk, bk, key),
                                    project(input, wv, bv, value)};
  backend.run(Linear{input, projections, 3});
}

void activation_forward(Tensor x, OptionalTensor gate, OptionalTensor seed, Tensor out,
                        int64_t activation, double dropout_p) {
  Backend backend(x);
  const Matrix input = FF_INPUT(x).matrix();
  backend.run(ActivationForward{input,
                                {.out = FF_OUTPUT(out).matrix(input.rows, input.cols),
                                 .activation = activation_from(activation),
                                 .gate = FF_INPUT(gate).matrix(input.rows, input.cols),
                                 .dropout = dropout_from(seed, dropout_p)}});
}

ActivationBackward derivative(const Tensor& pre_activation, const OptionalTensor& gate,
                              const OptionalTensor& seed, const Tensor& grad_pre,
                              const OptionalTensor& grad_gate, const OptionalTensor& grad_bias,
                              const OptionalTensor& out, int64_t activation, double dropout_p) {
  const Matrix pre = FF_INPUT(pre_activation).matrix();
  const Index rows = pre.rows, cols = pre.cols;
  require(gate || !grad_gate, "grad_gate", "needs a gate");
  return {
      .grad_out = {},
      .pre_activation = pre,
      .gate = FF_INPUT(gate).matrix(rows, cols),
      .grad_pre = FF_OUTPUT(grad_pre).matrix(rows, cols),
      .grad_gate = FF_OUTPUT(grad_gate).matrix(rows, cols),
      .grad_bias = FF_OUTPUT(grad_bias).vector(cols),
      .out = FF_OUTPUT(out).matrix(rows, cols),
      .activation = activation_from(activation),
      .dropout = dropout_from(seed, dropout_p),
  };
}

void activation_backward(Tensor grad_out, Tensor pre_activation, OptionalTensor gate,
                         OptionalTensor seed, Tensor grad_pre, OptionalTensor grad_gate,
                         OptionalTensor grad_bias, OptionalTensor out, int64_t activation,
                         double dropout_p) {
  Backend backend(grad_out);
  ActivationBackward args = derivative(pre_activation, gate, seed, grad_pre, grad_gate, grad_bias,
                                       out, activation, dropout_p);
  args.grad_out = FF_INPUT(grad_out).matrix(args.grad_pre.rows, args.grad_pre.cols);
  backend.run(args);
}

#ifdef FF_CUDA
void sum_rows(Tensor x, Tensor out) {
  Backend backend(x);
  const Matrix input = FF_INPUT(x).matrix();
  backend.run(cuda::SumOfRows{input, FF_OUTPUT(out).vector(input.cols)});
}

// Whether Hopper's kernels could take these. There are two of the results for each product.
bool products_backward(Tensor x, std::vector<Tensor> grads, std::vector<Tensor> weights,
                       OptionalTensor grad_x, OptionalTensor w0, OptionalTensor b0,
                       OptionalTensor w1, OptionalTensor b1, OptionalTensor w2, OptionalTensor b2) {
  Backend backend(x);
  require(!grads.empty() && grads.size() <= 3 && grads.size() == weights.size(), "grads",
          "must be one to three, as many as the weights");
  const Matrix input = FF_INPUT(x).matrix();
  const OptionalTensor* results[] = {&w0, &b0, &w1, &b1, &w2, &b2};
  std::vector<cuda::ProductBackward> products;
  for (Index i = 0; i < std::ssize(grads); ++i) {
    const Tensor &grad = grads[i], &weight = weights[i];
    const OptionalTensor &grad_weight = *results[2 * i], &grad_bias = *results[2 * i + 1];
    const Index outputs = FF_INPUT(weight).matrix().rows;
    products.push_back({input, FF_INPUT(weight).matrix(outputs, input.cols),
                        FF_INPUT(grad).matrix(input.rows, outputs),
                        FF_OUTPUT(grad_weight).matrix(outputs, input.cols),
                        FF_OUTPUT(grad_bias).vector(outputs)});
  }
  if (!backend.can_run(products)) return false;
  if (grad_x) {
    std::vector<cuda::Term> terms;
    for (const auto& product : products)
      terms.push_back({product.grad, product.weight.transposed()});
    backend.run(cuda::SumOfProducts{terms, {FF_OUTPUT(grad_x).matrix(input.rows, input.cols)}});
  }
  backend.run(cuda::WeightGradients{products});
  return true;
}

// `activation_backward` of `grad_out @ weight`.
void hidden_backward(Tensor grad_out, Tensor weight, Tensor pre_activation, OptionalTensor gate,
                     OptionalTensor seed, Tensor grad_pre, OptionalTensor grad_gate,
                     OptionalTensor grad_bias, OptionalTensor out, int64_t activation,
                     double dropout_p) {
  Backend backend(grad_out);
  const ActivationBackward args = derivative(pre_activation, gate, seed, grad_pre, grad_gate,
                                             grad_bias, out, activation, dropout_p);
  const Index inputs = FF_INPUT(grad_out).matrix().cols;
  backend.run(cuda::HiddenBackward{FF_INPUT(grad_out).matrix(args.grad_pre.rows, inputs),
                                   FF_INPUT(weight).matrix(inputs, args.grad_pre.cols).transposed(),
                                   args});
}
#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(linear) "(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) out, Tensor(b!)? pre_activation, int activation, Tensor? gate=None, Tensor? seed=None, float dropout_p=0.0) -> ()");
  m.def(FF_OP(
      qkv) "(Tensor x, Tensor wq, Tensor? bq, Tensor wk, Tensor? bk, Tensor wv, Tensor? bv, "
           "Tensor(a!) query, Tensor(b!) key, Tensor(c!) value) -> ()");
  m.def(FF_OP(activation_forward) "(Tensor x, Tensor? gate, Tensor? seed, Tensor(a!) out, int activation, float dropout_p) -> ()");
  m.def(FF_OP(activation_backward) "(Tensor grad_out, Tensor pre_activation, Tensor? gate, Tensor? seed, Tensor(a!) grad_pre, Tensor(b!)? grad_gate, Tensor(c!)? grad_bias, Tensor(d!)? out, int activation, float dropout_p) -> ()");
#ifdef FF_CUDA
  m.def(FF_OP(products_backward) "(Tensor x, Tensor[] grads, Tensor[] weights, Tensor(a!)? grad_x, Tensor(b!)? w0, Tensor(c!)? b0, Tensor(d!)? w1=None, Tensor(e!)? b1=None, Tensor(f!)? w2=None, Tensor(g!)? b2=None) -> bool");
  m.def(FF_OP(sum_rows) "(Tensor x, Tensor(a!) out) -> ()");
  m.def(FF_OP(hidden_backward) "(Tensor grad_out, Tensor weight, Tensor pre_activation, Tensor? gate, Tensor? seed, Tensor(a!) grad_pre, Tensor(b!)? grad_gate, Tensor(c!)? grad_bias, Tensor(d!)? out, int activation, float dropout_p) -> ()");
#endif
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(linear), TORCH_BOX(&linear));
  m.impl(FF_OP(qkv), TORCH_BOX(&qkv));
  m.impl(FF_OP(activation_forward), TORCH_BOX(&activation_forward));
  m.impl(FF_OP(activation_backward), TORCH_BOX(&activation_backward));
#ifdef FF_CUDA
  m.impl(FF_OP(products_backward), TORCH_BOX(&products_backward));
  m.impl(FF_OP(sum_rows), TORCH_BOX(&sum_rows));
  m.impl(FF_OP(hidden_backward), TORCH_BOX(&hidden_backward));
#endif
}

}  // namespace ff::bindings
