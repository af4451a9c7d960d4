// Products that a GPU leaves, wholly or in part, to cuBLAS.
#include "bindings/backend.h"

namespace ff::bindings {
namespace {

void multiply(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate) {
  const Projection projection{b.transposed(),
                              {.out = out, .residual = accumulate ? out : Matrix{}}};
  cpu::kernels().linear({a, &projection, 1});
}

void matmul(Tensor a, Tensor b, Tensor out, bool accumulate) {
  const Matrix left = FF_INPUT(a).matrix(), right = FF_INPUT(b).matrix();
  require(right.rows == left.cols, "b", "does not match the width of a");
  multiply(left, right, FF_OUTPUT(out).matrix(left.rows, right.cols), accumulate);
}

// Contiguous, of the dtype of `like`; or for a matrix `by_columns`, its transpose is.
Tensor allocate(const Tensor& like, std::vector<Index> sizes, bool by_columns = false) {
  std::vector<Index> strides(sizes.size(), 1);
  for (Index i = std::ssize(sizes) - 1; i > 0; --i) strides[i - 1] = strides[i] * max(sizes[i], 1);
  if (by_columns) strides = {1, max(sizes[0], 1)};
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  const OptionalTensor result =
      try_allocate(like, dtype, sizes.size(), sizes.data(), strides.data());
  if (!result) run_out_of_memory("memory for a gradient");
  return *result;
}

// The gradients of layers that read one x: those that bit 0 (x's), bit 2i + 1 (weight i's) and bit
// 2i + 2 (its bias's) of `needs` ask for, in that order.
std::vector<Tensor> products_backward(Tensor x, std::vector<Tensor> grads,
                                      std::vector<Tensor> weights, int64_t needs) {
  const Matrix input = FF_INPUT(x).matrix();
  require(!grads.empty() && grads.size() == weights.size() && grads.size() <= 3, "grads",
          "must be one for each of 1 to 3 weights");
  std::vector<Tensor> results;
  Matrix grad_x;
  if (needs & 1) {
    const Tensor& out = results.emplace_back(allocate(x, {x.sizes().begin(), x.sizes().end()}));
    grad_x = FF_OUTPUT(out).matrix();
  }
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const Tensor &grad_out = grads[i], &weight = weights[i];
    const Index outputs = FF_INPUT(weight).matrix().rows;
    const Matrix matrix = FF_INPUT(weight).matrix(outputs, input.cols);
    const Matrix grad = FF_INPUT(grad_out).matrix(input.rows, outputs);
    if (grad_x) multiply(grad, matrix, grad_x, i > 0);
    if (needs >> (2 * i + 1) & 1) {
      // Laid out like the weight, so that autograd need not copy it.
      const bool by_columns = weight.dim() == 2 && weight.stride(0) < weight.stride(1);
      const Tensor& out = results.emplace_back(allocate(x, {outputs, input.cols}, by_columns));
      const Matrix result = FF_OUTPUT(out).matrix();
      by_columns ? multiply(input.transposed(), grad, result.transposed(), false)
                 : multiply(grad.transposed(), input, result, false);
    }
    if (needs >> (2 * i + 2) & 1) {
      const Tensor& out = results.emplace_back(allocate(x, {outputs}));
      if (outputs > 0) cpu::kernels().sum_columns(grad, FF_OUTPUT(out).matrix());
    }
  }
  return results;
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
  m.def(FF_OP(matmul) "(Tensor a, Tensor b, Tensor(a!) out, bool accumulate=False) -> ()");
  m.def(FF_OP(
      products_backward) "(Tensor x, Tensor[] grads, Tensor[] weights, int needs) -> Tensor[]");
  m.def(FF_OP(feed_forward) "(Tensor x, Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, Tensor? up, Tensor? seed, Tensor(a!) out, Tensor(b!)? pre_activation, Tensor(c!)? gate, int activation, float dropout_p) -> ()");
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(matmul), TORCH_BOX(&matmul));
  m.impl(FF_OP(products_backward), TORCH_BOX(&products_backward));
  m.impl(FF_OP(feed_forward), TORCH_BOX(&feed_forward));
}

}  // namespace ff::bindings
