#include "cuda/hopper_linear.cuh"

namespace ff::cuda::hopper {
namespace {

template <class T>
void forward(const Matrix& x, const Projection& projection, const Context& context) {
  using Biased = Compute<cutlass::plus, float, fusion::Sm90AccFetch,
                         fusion::Sm90RowBroadcast<0, TileShape, T, float>>;
  using Tree = Compute<Activate, T, AlsoStore<T, void, Biased>>;
  using P = Product<T, ColumnMajor, void, Tree>;
  const Epilogue& epilogue = projection.epilogue;
  // A node's inputs come first, and then its own arguments. A null bias reads as zeros.
  const typename Tree::Arguments tree{
      {{{}, {P::template data<T>(epilogue.bias)}, {}},
       {P::template data<T>(epilogue.pre_activation),
        P::by_rows(epilogue.pre_activation ? epilogue.pre_activation : epilogue.out)}},
      {epilogue.activation}};
  P::run(x, projection.weight, tree, {}, epilogue.out, context);
}

}  // namespace

void run(const Matrix& x, const Projection& projection, Context& context) {
  x.dtype == Dtype::kFloat16 ? forward<cutlass::half_t>(x, projection, context)
                             : forward<cutlass::bfloat16_t>(x, projection, context);
}

}  // namespace ff::cuda::hopper
