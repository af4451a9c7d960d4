// Scale, mask, softmax and dropout.
#include "common/softmax.h"
#include "cuda/team.cuh"

namespace ff::cuda {
namespace {

FF_INLINE Index rows_in(const MatrixGrid& grid) {
  return grid.samples * grid.heads * grid.first.rows;
}

// A division takes some 25 instructions, and many calls have only one matrix.
FF_DEVICE Index quotient(Index a, Index b) { return a < b ? 0 : a / b; }

// This team's row of a grid of matrices.
struct Place {
  Index flat_row, sample, head, row;

  explicit FF_DEVICE Place(const MatrixGrid& grid)
      : flat_row(Index{blockIdx.x} * blockDim.y + threadIdx.y) {
    const Index matrix = quotient(flat_row, grid.first.rows);
    row = flat_row - matrix * grid.first.rows;
    sample = quotient(matrix, grid.heads);
    head = matrix - sample * grid.heads;
  }
  FF_DEVICE Matrix of(const MatrixGrid& grid) const {
    return grid.at(sample, head).row_range(row, 1);
  }
};

template <class R, Dtype kKnown>
__global__ void __launch_bounds__(kLargestTeam)
    softmax_forward(const __grid_constant__ SoftmaxForward args) {
  constexpr int W = R::kWidth;
  follow_previous_kernel();
  const Place place(args.scores);
  const Team<R> team(place.sample < args.scores.samples, args.scores.first.cols);
  if (team.is_idle()) return;
  const auto exp = [](float x) { return kKnown == kAny ? expf(x) : fast_exp2(x * kLog2e); };
  const Matrix scores = place.of(args.scores), mask = args.mask ? place.of(args.mask) : Matrix{};
  Pack<W> held[R::kPacks];

  // Fills `held` with scaled and masked scores, and returns the largest.
  const auto read = [&](Index first) {
    Fetched<W> score_bits[R::kPacks], mask_bits[R::kPacks];
    team.each_pack(first, [&](int p, Index col) {
      // Half of a causal matrix need not be read.
      const bool is_hidden = args.is_causal && col > place.row;
      score_bits[p] = is_hidden ? Fetched<W>{} : fetch<W, kKnown>(scores, 0, col);
      if (mask) mask_bits[p] = fetch_mask<W>(mask, 0, col);
    });
    float largest = -kInfinity;
    team.each_pack(first, [&](int p, Index col) {
      Pack<W>& x = held[p] = decode(score_bits[p], dtype_of<kKnown>(scores));
      if (mask) {
        const Pack<W> bias = decode_mask(mask_bits[p], mask.dtype);
        unrolled<W>([&](int i) { x[i] = fmaf(x[i], args.scale, bias[i]); });
      } else {
        unrolled<W>([&](int i) { x[i] *= args.scale; });
      }
      if (args.is_causal && col + W - 1 > place.row) {
        const int visible = max(place.row + 1 - col, Index{0});
        unrolled<W>([&](int i) { x[i] = i < visible ? x[i] : -kInfinity; });
      }
      unrolled<W>([&](int i) { largest = fmaxf(largest, x[i]); });
    });
    return largest;
  };
  // Replaces `held` by its exponentials, and returns their sum.
  const auto exponentiate = [&](Index first, float shift) {
    float sum = 0;
    team.each_pack(first, [&](int p, Index) {
      unrolled<W>([&](int i) { sum += held[p][i] = exp(held[p][i] - shift); });
    });
    return sum;
  };

  // Each thread keeps its own largest score, and its sum relative to that.
  float largest = -kInfinity, sum = 0;
  team.each_chunk([&](Index first) {
    const float grown = fmaxf(largest, read(first)), shift = shift_for(grown);
    sum = sum * exp(largest - shift) + exponentiate(first, shift);
    largest = grown;
  });
  const float correction = exp(largest - shift_for(team.largest(largest)));
  const float factor = correction * normalizer(team.sum(sum * correction));

  const Matrix out = place.of(args.out);
  const RowGenerator random = generator_for(args.dropout, place.flat_row);
  team.each_chunk([&](Index first) {
    if (R::kStreams) {
      read(first);
      exponentiate(first, shift_for(largest));
    }
    team.each_pack(first, [&](int p, Index col) {
      Pack<W> result;
      unrolled<W>([&](int i) { result[i] = held[p][i] * factor; });
      if (args.probabilities) store<W, kKnown>(place.of(args.probabilities), 0, col, result);
      drop(result, args.dropout, random, col);
      store<W, kKnown>(out, 0, col, result);
    });
  });
}

template <class R, Dtype kKnown>
__global__ void __launch_bounds__(kLargestTeam)
    softmax_backward(const __grid_constant__ SoftmaxBackward args) {
  constexpr int W = R::kWidth;
  follow_previous_kernel();
  const Place place(args.probabilities);
  const Team<R> team(place.sample < args.probabilities.samples, args.probabilities.first.cols);
  if (team.is_idle()) return;
  const Matrix grad_out = place.of(args.grad_out), probabilities = place.of(args.probabilities);
  const RowGenerator random = generator_for(args.dropout, place.flat_row);
  Pack<W> grads[R::kPacks], weights[R::kPacks];

  // Fills both, and returns the sum of their products.
  const auto read = [&](Index first) {
    Fetched<W> grad_bits[R::kPacks], weight_bits[R::kPacks];
    team.each_pack(first, [&](int p, Index col) {
      grad_bits[p] = fetch<W, kKnown>(grad_out, 0, col);
      weight_bits[p] = fetch<W, kKnown>(probabilities, 0, col);
    });
    float sum = 0;
    team.each_pack(first, [&](int p, Index col) {
      grads[p] = decode(grad_bits[p], dtype_of<kKnown>(grad_out));
      weights[p] = decode(weight_bits[p], dtype_of<kKnown>(probabilities));
      drop(grads[p], args.dropout, random, col);
      unrolled<W>([&](int i) { sum += grads[p][i] * weights[p][i]; });
    });
    return sum;
  };

  float sum = 0;
  team.each_chunk([&](Index first) { sum += read(first); });
  const float mean = team.sum(sum);
  team.each_chunk([&](Index first) {
    if (R::kStreams) read(first);
    team.each_pack(first, [&](int p, Index col) {
      Pack<W> grad;
      unrolled<W>([&](int i) { grad[i] = weights[p][i] * (grads[p][i] - mean); });
      if (args.grad_mask) store<W, kKnown>(place.of(args.grad_mask), 0, col, grad);
      unrolled<W>([&](int i) { grad[i] *= args.scale; });
      if (args.grad_scores) store<W, kKnown>(place.of(args.grad_scores), 0, col, grad);
    });
  });
}

}  // namespace

void run(const SoftmaxForward& args, Context& context) {
  const Index rows = rows_in(args.scores), cols = args.scores.first.cols;
  const bool wide = are_packable(args.scores, args.mask, args.out, args.probabilities);
  with_teams(wide, {args.scores.first, args.out.first, args.probabilities.first}, rows, cols,
             context.card, kLargestTeam, [&]<class R, Dtype kKnown>(dim3 threads) {
               launch(softmax_forward<R, kKnown>, ceil_div(rows, threads.y), threads,
                      kReductionBytes, args, context);
             });
}

void run(const SoftmaxBackward& args, Context& context) {
  const Index rows = rows_in(args.probabilities), cols = args.probabilities.first.cols;
  const bool wide =
      are_packable(args.grad_out, args.probabilities, args.grad_scores, args.grad_mask);
  with_teams(
      wide,
      {args.grad_out.first, args.probabilities.first, args.grad_scores.first, args.grad_mask.first},
      rows, cols, context.card, kLargestTeam, [&]<class R, Dtype kKnown>(dim3 threads) {
        launch(softmax_backward<R, kKnown>, ceil_div(rows, threads.y), threads, kReductionBytes,
               args, context);
      });
}

const char* row_kernel_problem() {
  return problem_with(reinterpret_cast<const void*>(softmax_forward<Rows<kWide, false>, kAny>));
}

}  // namespace ff::cuda
