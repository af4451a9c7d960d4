// Products on Hopper's own instructions, wgmma and TMA, from CUTLASS, with our epilogues.
//
// Two groups of warps take turns: one multiplies while the other runs its epilogue, which hides the
// activation. That is a run-time choice here, so a dtype needs one kernel each way.
#pragma once

#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <stdexcept>
#include <string>

#include "cuda/epilogue.cuh"
#include "cuda/hopper.h"

namespace ff::cuda::hopper {

namespace fusion = cutlass::epilogue::fusion;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using TileShape = cute::Shape<cute::_128, cute::_128, cute::_64>;
// The two blocks of a cluster share each tile of weights.
using ClusterShape = cute::Shape<cute::_2, cute::_1, cute::_1>;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecialized;
using AnyEpilogueTile = cutlass::epilogue::collective::EpilogueTileAuto;

struct WhichActivation {
  Activation activation;
};

// Calls body(index, value, slope) for each element.
template <int N, class Body>
FF_DEVICE void activate(Activation activation, const cutlass::Array<float, N>& x, Body body) {
  const auto all = [&]<Activation A>() {
    unrolled<N>([&](int i) {
      const auto result = Activations<ThreadMath>::apply<A>(x[i]);
      body(i, result.value, result.slope);
    });
  };
  if (activation == Activation::kGelu) {
    all.template operator()<Activation::kGelu>();
  } else {
    all.template operator()<Activation::kRelu>();
  }
}

// The steps of an epilogue, on a thread's fragment of the sums.
template <class Fragment>
struct Activate {
  using Arguments = WhichActivation;

  FF_DEVICE Fragment operator()(const Fragment& pre, const Arguments& args) const {
    Fragment out;
    activate(args.activation, pre, [&](int i, float value, float) { out[i] = value; });
    return out;
  }
};

// The third input is there only for the store that computing it makes.
template <class Fragment>
struct TimesSlope {
  using Arguments = WhichActivation;

  FF_DEVICE Fragment operator()(const Fragment& grad, const Fragment& pre, const Fragment&,
                                const Arguments& args) const {
    Fragment out;
    activate(args.activation, pre, [&](int i, float, float slope) { out[i] = grad[i] * slope; });
    return out;
  }
};

template <template <class> class Step, class Result, class... Inputs>
using Compute = fusion::Sm90EVT<
    fusion::Sm90Compute<Step, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
    Inputs...>;

template <class T, class Source>
using Epilogues =
    cutlass::epilogue::collective::detail::EpilogueDescriptor<TileShape, AnyEpilogueTile, Source, T,
                                                              EpilogueSchedule>;

// Passes its input on, and stores it too unless the pointer is null.
template <class T, class Source, class Input,
          class Store = cutlass::epilogue::collective::detail::AuxStoreDescriptor<
              Epilogues<T, Source>, RowMajor, T>>
using AlsoStore = fusion::Sm90EVT<
    fusion::Sm90AuxStore<Store::Stages, typename Store::EpilogueTile, T,
                         cutlass::FloatRoundStyle::round_to_nearest, typename Store::Stride,
                         typename Store::SmemLayoutAtom, typename Store::CopyOpR2S>,
    Input>;

template <class T, class WeightLayout, class Source, class Tree>
struct Product {
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape, AnyEpilogueTile,
      float, float, Source, RowMajor, kWide, T, RowMajor, kWide, EpilogueSchedule,
      Tree>::CollectiveOp;
  using Stages =
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, T, RowMajor, kWide, T, WeightLayout,
      kWide, float, TileShape, ClusterShape, Stages,
      cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, MainLoop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  // out = tree(x weight^T, source)
  static void run(const Matrix& x, const Matrix& weight, const typename Tree::Arguments& tree,
                  const Matrix& source, const Matrix& out, const Context& context) {
    typename Gemm::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    args.problem_shape = {static_cast<int>(x.rows), static_cast<int>(weight.rows),
                          static_cast<int>(x.cols)};
    args.mainloop.ptr_A = data<T>(x);
    args.mainloop.dA = by_rows(x);
    args.mainloop.ptr_B = data<T>(weight);
    if constexpr (std::is_same_v<WeightLayout, ColumnMajor>) {
      args.mainloop.dB = by_rows(weight);
    } else {
      args.mainloop.dB = {cute::_1{}, weight.col_stride, Index{0}};
    }
    args.epilogue = {tree, data<T>(source), by_rows(source ? source : out), data<T>(out),
                     by_rows(out)};
    args.hw_info.sm_count = context.card.multiprocessors;
    Gemm gemm;
    cutlass::Status status = Gemm::can_implement(args);
    if (status == cutlass::Status::kSuccess)
      status = gemm.run(args, nullptr, static_cast<cudaStream_t>(context.stream));
    if (status != cutlass::Status::kSuccess) {
      throw std::runtime_error(std::string("CUDA error in a Hopper product: ") +
                               cutlassGetStatusString(status));
    }
  }

  template <class Element>
  static Element* data(const Matrix& m) {
    return reinterpret_cast<Element*>(m.data);
  }
  static auto by_rows(const Matrix& m) {
    return cute::make_stride(max(m.row_stride, m.cols), cute::_1{}, Index{0});
  }
};

}  // namespace ff::cuda::hopper
