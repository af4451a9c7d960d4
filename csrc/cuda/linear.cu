// Half-precision products on tensor cores, with an epilogue or its derivative applied on the chip.
#include <algorithm>
#include <span>

#include "cuda/column_sums.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/hopper/descriptors.cuh"
#include "cuda/hopper/products.h"
#include "cuda/linear_few_rows.h"
#include "cuda/warp_product.cuh"

namespace ff::cuda {
namespace {

// Four warps, two by two, share a block's tile of the result.
constexpr int kThreads = 4 * kWarp;

// With kByDepth, neighbouring weights belong to neighbouring outputs, as in GPT-2 and in backward.
template <class T, bool kByDepth_, int kRows_, int kCols_, int kDepth_, int kStages_>
struct Blocking {
  static constexpr bool kByDepth = kByDepth_;
  static constexpr int kRows = kRows_, kCols = kCols_, kDepth = kDepth_, kStages = kStages_;
  static constexpr int kPitch = kCols + 8;  // spreads the rows of sums over the banks

  using InputTile = Tile<T, kRows, kDepth>;
  using WeightTile = std::conditional_t<kByDepth, Tile<T, kDepth, kCols>, Tile<T, kCols, kDepth>>;

  union Storage {
    struct {
      InputTile x;
      WeightTile weight;
    } stages[kStages];
    float sums[kRows * kPitch];
  };
};

// 64 by 64 sums a warp is all that its registers hold, and 68 KB lets an A100 run two blocks.
template <class T, bool kByDepth>
using Large = Blocking<T, kByDepth, 128, 128, 32, 4>;
// Few rows are bound by the latency of reading the weights: more blocks, and more bytes in flight.
template <class T, bool kByDepth>
using Small = Blocking<T, kByDepth, 32, 32, 128, 4>;

struct Corner {
  Index row, col;
};

// Blocks sweep the columns for eight tiles of rows at a time, which then stay in L2.
template <class B>
FF_DEVICE Corner corner_of_block(Index rows) {
  constexpr int kGroup = 8;
  const int down = ceil_div(rows, B::kRows), block = blockIdx.x;
  const int per_group = min(kGroup, down) * (gridDim.x / down);
  const int first = block / per_group * kGroup, within = block % per_group,
            height = min(down - first, kGroup);
  return {Index{first + within % height} * B::kRows, Index{within / height} * B::kCols};
}

// Leaves the block's tile of `x weight^T` in shared memory, where whole rows can be read.
template <class B>
FF_DEVICE float* multiply(const Matrix& x, const Matrix& weight, Corner corner) {
  auto& shared = *reinterpret_cast<typename B::Storage*>(shared_memory());
  const int warp = threadIdx.x / kWarp, top = warp / 2 * (B::kRows / 2),
            left = warp % 2 * (B::kCols / 2);
  WarpMatrix<B::kRows / 2, B::kCols / 2> sums;
  TileReader<typename B::InputTile, kThreads, true> inputs(x, corner.row);
  using Reader = TileReader<typename B::WeightTile, kThreads, !B::kByDepth>;
  Reader weights =
      B::kByDepth ? Reader(weight.transposed(), 0, corner.col) : Reader(weight, corner.col);
  const auto load = [&](int stage, int) {
    inputs.start_next(shared.stages[stage].x);
    weights.start_next(shared.stages[stage].weight);
  };
  pipeline<B::kStages>(ceil_div(x.cols, B::kDepth), load, [&](int stage, int) {
    sums.template add_product<B::kByDepth>(shared.stages[stage].x, top, shared.stages[stage].weight,
                                           left);
  });
  sums.write([&](int row, int col) { return shared.sums + (top + row) * B::kPitch + left + col; });
  __syncthreads();
  return shared.sums;
}

// Calls body(pack, row, column) for this thread's packs of the tile, which share their columns.
template <class B, int W, class Body>
FF_DEVICE void each_pack(const float* sums, Corner corner, const Matrix& out, Body body) {
  constexpr int kAcross = B::kCols / W;
  const int col = threadIdx.x % kAcross * W, rows = min(out.rows - corner.row, Index{B::kRows});
  if (corner.col + col >= out.cols) return;
  FF_ROLLED
  for (int row = threadIdx.x / kAcross; row < rows; row += kThreads / kAcross) {
    body(load_floats<W>(sums + row * B::kPitch + col), corner.row + row, corner.col + col);
  }
}

struct ForwardParameters {
  Matrix x;
  Projection projections[Linear::kMostProjections];
  bool wide;
};

template <class B>
__global__ void __launch_bounds__(kThreads)
    linear(const __grid_constant__ ForwardParameters parameters) {
  follow_previous_kernel();
  Corner corner = corner_of_block<B>(parameters.x.rows);
  int index = 0;
  for (Index cols;
       corner.col >= (cols = round_up(parameters.projections[index].weight.rows, B::kCols));
       ++index) {
    corner.col -= cols;
  }
  const Projection& projection = parameters.projections[index];
  const float* sums = multiply<B>(parameters.x, projection.weight, corner);
  const auto finish = [&]<int W>(const Pack<W>& pack, Index row, Index col) {
    Finisher(projection.epilogue, InRow<W>{row, col}).finish(pack);
  };
  if (parameters.wide) {
    each_pack<B, kWide>(sums, corner, projection.epilogue.out, finish);
  } else {
    each_pack<B, 1>(sums, corner, projection.epilogue.out, finish);
  }
}

struct BackwardParameters {
  HiddenBackward args;
  ColumnSums grad_bias;
  bool wide;
};

template <class B>
__global__ void __launch_bounds__(kThreads)
    hidden_backward(const __grid_constant__ BackwardParameters parameters) {
  follow_previous_kernel();
  const ActivationBackward& epilogue = parameters.args.epilogue;
  const Corner corner = corner_of_block<B>(parameters.args.x.rows);
  float* sums = multiply<B>(parameters.args.x, parameters.args.weight, corner);
  const auto finish = [&]<int W>() {
    Pack<W> grad_bias = {};
    each_pack<B, W>(
        sums, corner, epilogue.grad_pre, [&](const Pack<W>& grad, Index row, Index col) {
          const InRow<W> place{row, col};
          grad_bias =
              grad_bias + differentiate(epilogue, place, place.fetch(epilogue.pre_activation),
                                        [&] { return grad; });
        });
    if (!parameters.grad_bias) return;
    __syncthreads();  // the threads' sums take the place of the tile
    store_partials<kThreads, B::kCols / W>(grad_bias, sums, parameters.grad_bias.partials,
                                           corner.row / B::kRows, corner.col);
  };
  parameters.wide ? finish.template operator()<kWide>() : finish.template operator()<1>();
}

void check_operands(const Matrix& x, const Matrix& weight) {
  require(x.dtype != Dtype::kFloat32 && weight.dtype == x.dtype,
          "x and weight must have one half-precision dtype");
  require(x.cols <= 1 << 30, "x may have at most 2^30 columns");
}

// Calls body.operator()<Blocking>() for a result of `cols` columns.
template <class Body>
void with_blocking(const Matrix& x, const Matrix& weight, Index cols, const Card& card, Body body) {
  const bool fills_card =
      2 * ceil_div(x.rows, 128) * ceil_div(cols, 128) >= card.multiprocessors && x.rows > 64;
  with_half_type(x.dtype, [&]<class T>() {
    const auto with_layout = [&]<bool kByDepth>() {
      fills_card ? body.template operator()<Large<T, kByDepth>>()
                 : body.template operator()<Small<T, kByDepth>>();
    };
    weight.col_stride != 1 ? with_layout.template operator()<true>()
                           : with_layout.template operator()<false>();
  });
}

#ifdef FF_HOPPER
// Whether Hopper's product can take these factors, and these operands of its epilogue.
bool suits_hopper(const Card& card, const Matrix& x, const Matrix& weight,
                  std::initializer_list<Matrix> others) {
  const auto is_usual = [&](const Matrix& m) {
    return !m || (m.dtype == x.dtype && is_packable(m) && max(m.rows, m.cols) <= 1 << 30);
  };
  return hopper::runs_on(card) && hopper::suits_tma(x) && hopper::suits_tma(weight) &&
         std::ranges::all_of(others, is_usual);
}
#endif

}  // namespace

void run(const Linear& args, Context& context) {
  const std::span projections(args.projections, args.count);
  for (const Projection& projection : projections) check_operands(args.x, projection.weight);
#ifdef FF_HOPPER
  const bool by_depth = projections[0].weight.col_stride != 1;
  if (!beats_any_tile(args, context.card) &&
      std::ranges::all_of(projections, [&](const Projection& projection) {
        const Epilogue& e = projection.epilogue;
        return suits_hopper(context.card, args.x,
                            by_depth ? projection.weight.transposed() : projection.weight,
                            {e.out, e.bias, e.pre_activation, e.gate, e.residual});
      })) {
    return hopper::run(args, context);
  }
#endif
  if (has_few_rows(args)) return run_few_rows(args, context);
  ForwardParameters parameters{args.x, {}, true};
  Index cols = 0;
  for (int i = 0; i < args.count; ++i) {
    const Projection& projection = parameters.projections[i] = projections[i];
    parameters.wide &= is_packable(projection.epilogue);
    cols += projection.weight.rows;
  }
  with_blocking(args.x, args.projections[0].weight, cols, context.card, [&]<class B>() {
    Index across = 0;
    for (const Projection& projection : parameters.projections)
      across += ceil_div(projection.weight.rows, B::kCols);
    launch(linear<B>, ceil_div(args.x.rows, B::kRows) * across, kThreads,
           sizeof(typename B::Storage), parameters, context);
  });
}

bool suits_backward([[maybe_unused]] const Matrix& operand, [[maybe_unused]] const Card& card) {
#ifdef FF_HOPPER
  return hopper::runs_on(card) && hopper::suits_tma(operand);
#else
  return false;
#endif
}

bool suits_backward(std::span<const ProductBackward> products, const Card& card) {
  const Dtype dtype = products[0].grad.dtype;
  const auto is_factor = [&](const Matrix& m) {
    return m.dtype == dtype && suits_backward(m, card);
  };
  return dtype != Dtype::kFloat32 && std::ranges::all_of(products, [&](const ProductBackward& p) {
           return is_factor(p.grad) && is_factor(stored(p.weight)) && p.weight.cols % kWide == 0 &&
                  (!p.grad_weight ||
                   (is_factor(p.x) && is_packable(stored(p.grad_weight)) &&
                    (p.grad_weight.dtype == dtype || p.grad_weight.dtype == Dtype::kFloat32)));
         });
}

void run([[maybe_unused]] const SumOfProducts& args, [[maybe_unused]] Context& context) {
#ifdef FF_HOPPER
  const Epilogue& e = args.epilogue;
  if (std::ranges::all_of(args.terms, [&](const Term& term) {
        return suits_hopper(context.card, term.x, stored(term.weight),
                            {e.out, e.bias, e.pre_activation, e.gate, e.residual}) &&
               (term.weight.col_stride == 1) == (args.terms[0].weight.col_stride == 1);
      })) {
    return hopper::run(args, context);
  }
#endif
  require(false, "a sum of products needs operands that TMA can read");
}

void run(const WeightGradients& args, Context& context) {
  require(args.products.size() <= WeightGradients::kMostProducts &&
              suits_backward(args.products, context.card),
          "the weights' gradients need operands that TMA can read");
#ifdef FF_HOPPER
  hopper::run(args, context);
#endif
}

bool have_one_layout(std::span<const ProductBackward> products) {
  return std::ranges::all_of(products, [&](const ProductBackward& product) {
    return (product.weight.col_stride == 1) == (products[0].weight.col_stride == 1);
  });
}

void run(const HiddenBackward& args, Context& context) {
  check_operands(args.x, args.weight);
#ifdef FF_HOPPER
  const ActivationBackward& e = args.epilogue;
  if (suits_hopper(context.card, args.x, args.weight.transposed(),
                   {e.pre_activation, e.gate, e.grad_pre, e.grad_gate, e.out})) {
    return hopper::run(args, context);
  }
#endif
  with_blocking(args.x, args.weight, args.weight.rows, context.card, [&]<class B>() {
    const Index down = ceil_div(args.x.rows, B::kRows);
    const BackwardParameters parameters{
        args, {args.epilogue.grad_bias, down, context}, is_packable(args.epilogue)};
    launch(hidden_backward<B>, down * ceil_div(args.weight.rows, B::kCols), kThreads,
           sizeof(typename B::Storage), parameters, context);
    finish(parameters.grad_bias, {}, context);
  });
}

}  // namespace ff::cuda
