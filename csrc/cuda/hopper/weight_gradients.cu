// The gradients of several products' weights and biases, in two launches.
//
// One weight has too few tiles to fill the card, and their depth, the tokens, is long. So all the
// weights share a launch, and the tiles that would make a last, thin wave are cut along their
// depth. The group of warps that waits for its first turn meanwhile sums rows for the biases. The
// second kernel adds up the pieces of both, in order.
#include "cuda/column_sums.cuh"
#include "cuda/hopper/product.cuh"

namespace ff::cuda::hopper {
namespace {

constexpr int kMost = WeightGradients::kMostProducts, kRows = 128, kCols = 192;

struct Results {
  Matrix matrices[kMost];
  unsigned tiles[kMost], across[kMost];

  FF_DEVICE Corner corner_of(unsigned tile) const {
    int index = 0;
    FF_ROLLED
    while (tile >= tiles[index]) tile -= tiles[index++];
    return {int(tile / across[index]) * kRows, int(tile % across[index]) * kCols, index};
  }

  FF_DEVICE Matrix tile_at(Corner corner) const {
    const Matrix& m = matrices[corner.result];
    return m.block(corner.row, corner.col, min(int(m.rows) - corner.row, kRows),
                   min(int(m.cols) - corner.col, kCols));
  }
};

// The first `whole` tiles take all the steps. Each of the `cut` others becomes `pieces`.
struct Schedule {
  unsigned whole, cut, pieces;
  int steps, steps_of_piece;
  char* partials;

  // The pieces are numbered through all the cut tiles' first, then their second, and so on.
  FF_DEVICE Matrix partial(unsigned piece) const {
    return {partials + Index{piece} * kRows * kCols * 4, Dtype::kFloat32, kRows, kCols, kCols, 1};
  }
};

// The first stage of the biases' gradients. `partials` has all their columns side by side, and
// its row i sums every so many tokens from i on. Whole matrices would not fit the parameters.
struct BiasSums {
  static constexpr int kStrip = kWarp * kWide, kRowsAtOnce = 16;

  char* grads[kMost];
  Index row_strides[kMost];
  int cols[kMost], tokens;
  unsigned strips;
  Matrix partials;

  template <class T>
  FF_DEVICE void run(unsigned warp, unsigned warps) const {
    FF_ROLLED
    for (unsigned task = warp; task < strips * unsigned(partials.rows); task += warps) {
      const int part = task / strips, place = task % strips * kStrip + threadIdx.x % kWarp * kWide;
      if (place >= partials.cols) continue;
      int index = 0, col = place;
      FF_ROLLED
      while (col >= cols[index]) col -= cols[index++];
      const Matrix grad{grads[index], kDtype<T>, tokens, cols[index], row_strides[index], 1};
      store<kWide, Dtype::kFloat32>(
          partials, part, place,
          sum_rows<kWide, kDtype<T>, kRowsAtOnce>(grad, part, partials.rows, col));
    }
  }
};

constexpr int kWaitingWarps = kGroup / kWarp;

struct Parameters {
  CUtensorMap for_rows[kMost], for_cols[kMost];
  Results results;
  Schedule schedule;
  BiasSums biases;
};

template <class T>
using Tiles = Tiling<T, ByDepth::kBoth, kRows, kCols>;

template <class B>
struct Work {
  struct Job {
    Corner corner;
    int first_step, piece;  // which is negative for a whole tile
  };

  const Parameters& parameters;
  const Schedule& schedule = parameters.schedule;

  FF_DEVICE int tiles() const { return schedule.whole + schedule.cut * schedule.pieces; }

  FF_DEVICE int first_step(unsigned piece) const {
    return piece / max(int(schedule.cut), 1) * schedule.steps_of_piece;
  }

  FF_DEVICE int steps(unsigned tile) const {
    if (tile < schedule.whole) return schedule.steps;
    return min(schedule.steps - first_step(tile - schedule.whole), schedule.steps_of_piece);
  }

  FF_DEVICE Job job(unsigned tile) const {
    const int piece = tile - schedule.whole;
    return {parameters.results.corner_of(piece < 0 ? tile : schedule.whole + piece % schedule.cut),
            piece < 0 ? 0 : first_step(piece), piece};
  }

  FF_DEVICE void prefetch(const typename B::Stage&, const Job& job) const {
    hopper::prefetch(parameters.for_rows[job.corner.result]);
    hopper::prefetch(parameters.for_cols[job.corner.result]);
  }

  FF_DEVICE void start_copies(const typename B::Stage& stage, Barrier& filled, const Job& job,
                              int step) const {
    const auto& [row, col, result] = job.corner;
    stage.x.start_copy(filled, parameters.for_rows[result], row, job.first_step + step);
    stage.weight.start_copy(filled, parameters.for_cols[result], col, job.first_step + step);
  }

  FF_DEVICE void while_waiting() const {
    parameters.biases.run<typename B::T>(blockIdx.x * kWaitingWarps + threadIdx.x % kGroup / kWarp,
                                         gridDim.x * kWaitingWarps);
  }

  FF_DEVICE void begin(const Job&, typename B::Sums& sums) const {
    unrolled<B::kBands * kCols / 2>([&](int i) { sums[i % 2][i / 8][i / 2 % 4] = 0; });
  }

  FF_DEVICE void finish(const Job& job, const typename B::Sums& sums, typename B::Patch&) const {
    const Matrix out =
        job.piece < 0 ? parameters.results.tile_at(job.corner) : schedule.partial(job.piece);
    const unsigned lane = threadIdx.x % kWarp, top = threadIdx.x / kWarp % 4 * 16 + lane / 4;
    const auto store_pairs = [&]<class Pair>(auto encode) {
      unrolled<2 * B::kBands>([&](int i) {
        const int row = top + i / 2 * 64 + i % 2 * 8, cols = row < out.rows ? out.cols : 0;
        Pair* pairs = reinterpret_cast<Pair*>(address<kWide>(out, row, 0, sizeof(Pair) / 2));
        unrolled<kCols / 8>([&](int n) {
          const float* pair = sums[i / 2][n] + i % 2 * 2;
          if (8 * n < cols) pairs[4 * n + lane % 4] = encode(pair[0], pair[1]);
        });
      });
    };
    if (out.dtype == Dtype::kFloat32) {
      store_pairs.template operator()<float2>([](float a, float b) { return float2{a, b}; });
    } else {
      store_pairs.template operator()<std::uint32_t>(
          [](float a, float b) { return to_pair<typename B::T>(a, b); });
    }
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, 1)
    weight_gradients(const __grid_constant__ Parameters parameters) {
  Product<B, Work<B>>({parameters}).run();
}

constexpr int kThreads = 512, kLanesAcross = 4, kSummedCols = kLanesAcross * kWide,
              kBlocksForTile = kRows * kCols / kWide / kThreads;

struct Sums {
  Results results;
  Schedule schedule;
  SumOfRows biases[kMost];
  unsigned blocks_of_bias[kMost], blocks_of_biases;
};

FF_DEVICE void sum_for_bias(const Sums& sums, unsigned block) {
  int index = 0;
  FF_ROLLED
  while (block >= sums.blocks_of_bias[index]) block -= sums.blocks_of_bias[index++];
  const Index first_col = Index{block} * kSummedCols;
  const Pack<kWide> sum = sum_rows<kWide, kAny>(sums.biases[index].x, threadIdx.x / kLanesAcross,
                                                kThreads / kLanesAcross,
                                                first_col + threadIdx.x % kLanesAcross * kWide);
  store_partials<kThreads, kLanesAcross>(sum, reinterpret_cast<float*>(shared_memory()),
                                         sums.biases[index].out, 0, first_col);
}

FF_DEVICE void join_pieces(const Sums& sums, unsigned block) {
  const Schedule& schedule = sums.schedule;
  const unsigned tile = block / kBlocksForTile,
                 place = (block % kBlocksForTile * kThreads + threadIdx.x) * kWide;
  // Each row of this is one piece.
  const Matrix pieces{schedule.partial(tile).data,
                      Dtype::kFloat32,
                      schedule.pieces,
                      kRows * kCols,
                      Index{schedule.cut} * kRows * kCols,
                      1};
  const Matrix out = sums.results.tile_at(sums.results.corner_of(schedule.whole + tile));
  if (place / kCols < out.rows && place % kCols < out.cols)
    store(out, place / kCols, place % kCols, sum_rows<kWide, Dtype::kFloat32>(pieces, 0, 1, place));
}

__global__ void __launch_bounds__(kThreads) finish_gradients(const __grid_constant__ Sums sums) {
  follow_previous_kernel();
  blockIdx.x < sums.blocks_of_biases ? sum_for_bias(sums, blockIdx.x)
                                     : join_pieces(sums, blockIdx.x - sums.blocks_of_biases);
}

Schedule schedule_for(Index tiles, Index tokens, Context& context) {
  constexpr Index kMostPieces = 64, kStepsToJoin = 2, kPiecesJoinedInAStep = 12;
  const Index blocks = context.card.multiprocessors, rest = tiles % blocks,
              steps = ceil_div(tokens, kDepth);
  Index best = 1, least = rest ? steps : 0;
  for (Index pieces = 2; pieces <= min(steps, kMostPieces); ++pieces) {
    const Index cost = ceil_div(rest * pieces, blocks) * ceil_div(steps, pieces) + kStepsToJoin +
                       rest * pieces / kPiecesJoinedInAStep;
    if (cost < least) best = pieces, least = cost;
  }
  if (best == 1) return {unsigned(tiles), 0, 0, int(steps), 0, nullptr};
  const Index each = ceil_div(steps, best), pieces = ceil_div(steps, each);
  char* partials = reinterpret_cast<char*>(context.scratch(rest * pieces * kRows * kCols));
  return {
      unsigned(tiles - rest), unsigned(rest), unsigned(pieces), int(steps), int(each), partials};
}

// Leaves `biases` only the partial sums to add, unless so few blocks would be slower than they are.
BiasSums first_stage_of(std::span<SumOfRows> biases, Index jobs, Context& context) {
  const Index blocks = min(jobs, Index{context.card.multiprocessors});
  if (biases.empty() || 2 * blocks < context.card.multiprocessors) return {};
  BiasSums stage{};
  Index cols = 0;
  for (int i = 0; const auto& [grad, out] : biases) {
    stage.grads[i] = grad.data;
    stage.row_strides[i] = grad.row_stride;
    cols += stage.cols[i++] = grad.cols;
  }
  stage.tokens = biases[0].x.rows;
  stage.strips = ceil_div(cols, BiasSums::kStrip);
  const Index parts = min(max(blocks * kWaitingWarps / stage.strips, Index{1}),
                          ceil_div(stage.tokens, BiasSums::kRowsAtOnce));
  stage.partials = fresh_matrix(parts, cols, Dtype::kFloat32, context);
  for (Index first = 0; auto& [grad, out] : biases) {
    grad = stage.partials.block(0, first, parts, grad.cols);
    first += grad.cols;
  }
  return stage;
}

}  // namespace

void run(const WeightGradients& args, Context& context) {
  using Maps = Tiles<__half>;
  Parameters parameters{};
  Sums sums{};
  Index tiles = 0, weights = 0, biases = 0;
  for (const ProductBackward& product : args.products) {
    if (product.grad_bias) {
      sums.biases[biases] = {product.grad, product.grad_bias};
      sums.blocks_of_biases += sums.blocks_of_bias[biases++] =
          ceil_div(product.grad.cols, kSummedCols);
    }
    if (!product.grad_weight) continue;
    const bool is_transposed = product.grad_weight.col_stride != 1;
    const Matrix out = is_transposed ? product.grad_weight.transposed() : product.grad_weight;
    parameters.for_rows[weights] =
        Maps::X::map((is_transposed ? product.x : product.grad).transposed());
    parameters.for_cols[weights] =
        Maps::Weight::map((is_transposed ? product.grad : product.x).transposed());
    const Index across = ceil_div(out.cols, kCols), own = ceil_div(out.rows, kRows) * across;
    sums.results.matrices[weights] = out;
    sums.results.across[weights] = across;
    sums.results.tiles[weights++] = own;
    tiles += own;
  }
  const Matrix& grad = args.products[0].grad;
  const Schedule schedule = sums.schedule = schedule_for(tiles, grad.rows, context);
  parameters.results = sums.results;
  parameters.schedule = schedule;
  const Index jobs = schedule.whole + schedule.cut * schedule.pieces;
  parameters.biases = first_stage_of(std::span(sums.biases, biases), jobs, context);
  with_half_type(grad.dtype, [&]<class T>() {
    launch_product<Tiles<T>>(weight_gradients<Tiles<T>>, jobs, parameters, context);
  });
  launch(finish_gradients, sums.blocks_of_biases + schedule.cut * kBlocksForTile, kThreads,
         kThreads * sizeof(Pack<kWide>), sums, context);
}

}  // namespace ff::cuda::hopper
