#include "bindings/backend.h"

namespace ff::bindings {
namespace {

void rotary(Tensor x, Tensor cos, Tensor sin, OptionalTensor weight, Tensor out, double eps,
            bool is_transposed) {
  Backend backend(x);
  const Matrix input = FF_INPUT(x).matrix(), angles = FF_INPUT(cos).matrix();
  require(angles.cols > 0 && angles.cols % 2 == 0 && input.cols % angles.cols == 0, "cos",
          "must be as wide as a head, which must have two halves");
  require(angles.rows > 0 || input.rows == 0, "cos", "has no rows");
  backend.run(Rotary{
      .x = input,
      .cos = angles,
      .sin = FF_INPUT(sin).matrix(angles.rows, angles.cols),
      .weight = FF_INPUT(weight).vector(angles.cols),
      .out = FF_OUTPUT(out).matrix(input.rows, input.cols),
      .eps = static_cast<float>(eps),
      .weight_offset = 0,
      .is_transposed = is_transposed,
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedformer, m) {
  m.def(FF_OP(rotary) "(Tensor x, Tensor cos, Tensor sin, Tensor? weight, Tensor(a!) out, float eps, bool is_transposed) -> ()");
}

FF_IMPLEMENTATIONS(m) { m.impl(FF_OP(rotary), TORCH_BOX(&rotary)); }

}  // namespace ff::bindings
