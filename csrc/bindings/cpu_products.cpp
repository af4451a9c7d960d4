// Products that a GPU leaves, wholly or in part, to cuBLAS.
#include "bindings/backend.h"

namespace ff::bindings {
namespace {

void matmul(Tensor a, Tensor b, Tensor out, bool accumulate) {
  const Matrix left = FF_INPUT(a).matrix(), right = FF_INPUT(b).matrix();
  require(right.rows == left.cols, "b", "does not match the width of a");
  const Matrix result = FF_OUTPUT(out).matrix(left.rows, right.cols);
  const Projection projection{right.transposed(),
                              {.out = result, .residual = accumulate ? result : Matrix{}}};
  cpu::kernels().linear({left, &projection, 1});
}

void feed_forward(Tensor x, Tensor w1, OptionalTensor b1, Tensor w2, OptionalTensor b2,
                  OptionalTensor up, OptionalTensor seed, Tensor out, OptionalTensor pre_activation,
                  OptionalTensor gate, int64_t activation, double dropout_p) {
  const Matrix input = FF_INPUT(x).matrix();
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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(matmul) "(Tensor a, Tensor b, Tensor(a!) out, bool accumulate) -> ()");
  m.def(FF_OP(feed_forward) "(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? up, Tensor? seed, Tensor(a!) out, Tensor(b!)? pre_activation, Tensor(c!)? gate, int activation, float dropout_p) -> ()");
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(matmul), TORCH_BOX(&matmul));
  m.impl(FF_OP(feed_forward), TORCH_BOX(&feed_forward));
}

}  // namespace ff::bindings
