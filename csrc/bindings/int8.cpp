// Products with quantised weights, which only a CPU has.
#include "bindings/backend.h"
#include "cpu/int8_weight.h"

namespace ff::bindings {
namespace {

using cpu::Int8Weight;
using torch::headeronly::ScalarType;

void require_dense(const char* name, const Tensor& tensor, ScalarType type, Index elements) {
  require(tensor.defined() && tensor.is_cpu() && tensor.scalar_type() == type &&
              tensor.is_contiguous() && tensor.numel() == elements,
          name, "has the wrong dtype, size or layout");
}

// With as many of the weight's outputs, from `first_output` on, as `out` is wide.
void int8_linear(Tensor x, Tensor packed, int64_t first_output, OptionalTensor bias,
                 int64_t activation, OptionalTensor gate, Tensor out) {
  Matrix weight = Backend::int8_weight(packed);
  const Matrix input = FF_INPUT(x).matrix();
  const Index outputs = FF_INPUT(out).matrix().cols;
  require(input.cols == weight.cols, "packed", "does not match the width of x");
  require(first_output >= 0 && first_output <= weight.rows - outputs, "packed",
          "has too few outputs");
  weight.rows = outputs;
  const Projection projection{weight,
                              {.out = FF_OUTPUT(out).matrix(input.rows, outputs),
                               .bias = FF_INPUT(bias).vector(outputs),
                               .activation = activation_from(activation),
                               .gate = FF_INPUT(gate).matrix(input.rows, outputs)},
                              first_output};
  cpu::kernels().linear({input, &projection, 1});
}

void int8_quantize(Tensor x, Tensor shifts, Tensor factors, Tensor values, Tensor scales) {
  const Matrix input = FF_INPUT(x).matrix();
  require(input.cols > 0, "x", "must have a column");
  const Index depth = Int8Weight::depth_for(input.cols);
  require_dense("shifts", shifts, ScalarType::Float, depth);
  require_dense("factors", factors, ScalarType::Float, depth);
  require_dense("values", values, ScalarType::Char, input.rows * depth);
  require_dense("scales", scales, ScalarType::Float, input.rows);
  cpu::kernels().int8_quantize({input, static_cast<const float*>(shifts.const_data_ptr()),
                                static_cast<const float*>(factors.const_data_ptr()),
                                static_cast<char*>(values.mutable_data_ptr()),
                                static_cast<float*>(scales.mutable_data_ptr())});
}

}  // namespace

Matrix Backend::int8_weight(const Tensor& packed) {
  require(packed.defined() && packed.numel() >= Int8Weight::kLine, "packed", "is too short");
  require_dense("packed", packed, ScalarType::Char, packed.numel());
  const char* data = static_cast<const char*>(packed.const_data_ptr());
  const Int8Weight weight(data);
  require(weight.inputs > 0 && weight.inputs <= Int8Weight::kMostInputs && weight.outputs > 0 &&
              weight.outputs < packed.numel() && weight.bytes() == packed.numel(),
          "packed", "is not an int8 weight");
  return {const_cast<char*>(data), Dtype::kInt8, weight.outputs, weight.inputs};
}

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(int8_linear) "(Tensor x, Tensor packed, int first_output, Tensor? bias, int activation, Tensor? gate, Tensor(a!) out) -> ()");
  m.def(FF_OP(int8_quantize) "(Tensor x, Tensor shifts, Tensor factors, Tensor(a!) values, Tensor(b!) scales) -> ()");
}

FF_IMPLEMENTATIONS(m) {
  m.impl(FF_OP(int8_linear), TORCH_BOX(&int8_linear));
  m.impl(FF_OP(int8_quantize), TORCH_BOX(&int8_quantize));
}

}  // namespace ff::bindings
