// wgmma and TMA are not emulated. This stand-in checks what CUTLASS and TMA require of operands,
// and multiplies with the general kernel, so that the choice of kernel and what follows it are
// tested.
#include "cuda/hopper.h"

#include "cuda/launch.cuh"

namespace ff::cuda::hopper {
namespace {

int launches;

template <class Arguments>
void stand_in(const Arguments& args, Dtype dtype, std::initializer_list<Matrix> operands,
              Context& context) {
  for (const Matrix& m : operands) {
    require(!m || (m.dtype == dtype && m.rows > 0 && m.cols > 0 && m.col_stride == 1 &&
                   m.cols % 8 == 0 && m.row_stride % 8 == 0 &&
                   (m.row_stride >= m.cols || m.rows == 1) &&
                   reinterpret_cast<std::uintptr_t>(m.data) % 16 == 0),
            "TMA cannot read an operand");
  }
  ++launches;
  is_enabled = false;
  cuda::run(args, context);
  is_enabled = true;
}

}  // namespace

void run(const Matrix& x, const Projection& projection, Context& context) {
  const Epilogue& given = projection.epilogue;
  const Projection known{
      projection.weight,
      {given.out, given.bias, given.pre_activation,
       given.activation == Activation::kGelu ? Activation::kGelu : Activation::kRelu}};
  stand_in(Linear{x, &known, 1}, x.dtype,
           {x, known.weight, given.out, given.bias, given.pre_activation}, context);
}

void run(const HiddenBackward& args, Context& context) {
  const ActivationBackward& given = args.epilogue;
  const ActivationBackward known{
      {},        given.pre_activation,
      {},        given.grad_pre,
      {},        {},
      given.out, given.activation == Activation::kGelu ? Activation::kGelu : Activation::kRelu,
      {}};
  stand_in(HiddenBackward{args.x, args.weight, known}, args.x.dtype,
           {args.x, args.weight.transposed(), given.pre_activation, given.grad_pre, given.out},
           context);
}

extern "C" [[gnu::visibility("default")]] int ff_emulator_hopper_launches() { return launches; }

}  // namespace ff::cuda::hopper
