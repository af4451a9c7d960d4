#include "cuda/hopper_linear.cuh"

namespace ff::cuda::hopper {
namespace {

template <class T>
void backward(const HiddenBackward& args, const Context& context) {
  using Pre = fusion::Sm90SrcFetch<T>;
  using Tree = Compute<TimesSlope, T, fusion::Sm90AccFetch, Pre,
                       AlsoStore<T, T, Compute<Activate, float, Pre>>>;
  using P = Product<T, RowMajor, T, Tree>;
  const ActivationBackward& epilogue = args.epilogue;
  // A node's inputs come first, and then its own arguments.
  const typename Tree::Arguments tree{
      {},
      {},
      {{{}, {epilogue.activation}},
       {P::template data<T>(epilogue.out),
        P::by_rows(epilogue.out ? epilogue.out : epilogue.grad_pre)}},
      {epilogue.activation}};
  P::run(args.x, args.weight, tree, epilogue.pre_activation, epilogue.grad_pre, context);
}

}  // namespace

void run(const HiddenBackward& args, Context& context) {
  args.x.dtype == Dtype::kFloat16 ? backward<cutlass::half_t>(args, context)
                                  : backward<cutlass::bfloat16_t>(args, context);
}

}  // namespace ff::cuda::hopper
