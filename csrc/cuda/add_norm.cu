// Dropout, residual and LayerNorm or RMSNorm.
#include "cuda/column_sums.cuh"
#include "cuda/team.cuh"

namespace ff::cuda {
namespace {

// Normalises a row's elements. The mean is kept as a first estimate and that one's error, which
// makes a constant row exactly zero, and a large mean harmless.
struct Normalizer {
  float estimate = 0, error = 0, factor;

  FF_DEVICE float operator()(float x) const { return (x - estimate - error) * factor; }
};

// A thread's packs in one chunk of a row, if there is such a matrix.
template <Dtype kKnown, class R, int W>
FF_DEVICE void fetch_row(const Team<R>& team, Index first, const Matrix& m, Index row,
                         Fetched<W>* to) {
  if (m) team.each_pack(first, [&](int p, Index col) { to[p] = fetch<W, kKnown>(m, row, col); });
}

template <Dtype kKnown, class R, int W>
FF_DEVICE void store_row(const Team<R>& team, Index first, const Matrix& m, Index row,
                         const Pack<W>* from) {
  team.each_pack(first, [&](int p, Index col) { store<W, kKnown>(m, row, col, from[p]); });
}

// `read(first)` fills `held` with a chunk of the row. A row of one chunk is left there.
// Backward repeats this rather than store two numbers a row: it has to read the row anyway.
template <class R, int W, class Read>
FF_DEVICE Normalizer measure(const Team<R>& team, const Pack<W>* held, Read read, float cols,
                             bool centered, float eps) {
  Normalizer result;
  // Sums the deviations from the estimate, and their squares.
  const auto pass = [&] {
    float2 sums = {0, 0};
    team.each_chunk([&](Index first) {
      if (R::kStreams) read(first);
      team.each_pack(first, [&](int p, Index) {
        float2 run = {0, 0};
        unrolled<W>([&](int i) {
          const float deviation = held[p][i] - result.estimate;
          run = {run.x + deviation, run.y + deviation * deviation};
        });
        sums = {sums.x + run.x, sums.y + run.y};
      });
    });
    return sums;
  };
  if (!R::kStreams) read(0);
  if (centered) result.estimate = team.sum(pass().x) / cols;
  const float2 sums = team.sum(pass());
  if (centered) result.error = sums.x / cols;
  const float variance = sums.y / cols - result.error * result.error;
  result.factor = 1 / sqrtf((variance < 0 ? 0 : variance) + eps);
  return result;
}

template <class R, Dtype kKnown>
__global__ void __launch_bounds__(kLargestTeam)
    add_norm_forward(const __grid_constant__ AddNormForward args) {
  constexpr int W = R::kWidth;
  follow_previous_kernel();
  const Index row = Index{blockIdx.x} * blockDim.y + threadIdx.y;
  const Team<R> team(row < args.x.rows, args.x.cols);
  if (team.is_idle()) return;
  Pack<W> held[R::kPacks];
  Fetched<W> weights[R::kPacks], biases[R::kPacks];

  constexpr bool kHasRoom = R::kIsWarp;
  const auto fetch_parameters = [&](Index first) {
    fetch_row<kKnown>(team, first, args.weight, 0, weights);
    fetch_row<kKnown>(team, first, args.bias, 0, biases);
  };
  const auto read = [&](Index first) {
    Fetched<W> x_bits[R::kPacks], residual_bits[R::kPacks];
    fetch_row<kKnown>(team, first, args.x, row, x_bits);
    fetch_row<kKnown>(team, first, args.residual, row, residual_bits);
    team.each_pack(first,
                   [&](int p, Index) { held[p] = decode(x_bits[p], dtype_of<kKnown>(args.x)); });
    if (args.dropout) {
      const RowGenerator random(*args.dropout.seed, row);
      team.each_pack(first, [&](int p, Index col) { drop(held[p], args.dropout, random, col); });
    }
    if (args.residual) {
      team.each_pack(first, [&](int p, Index) {
        held[p] = held[p] + decode(residual_bits[p], dtype_of<kKnown>(args.residual));
      });
    }
    // Normalise the sum as it will be rounded: that is what the caller and backward see.
    if (args.sum) {
      const Dtype dtype = dtype_of<kKnown>(args.sum);
      team.each_pack(first, [&](int p, Index) { held[p] = decode(encode(held[p], dtype), dtype); });
    }
    if (kHasRoom) fetch_parameters(first);  // they travel during the reductions
  };

  const Normalizer normalize = measure(team, held, read, args.x.cols, args.centered, args.eps);
  team.each_chunk([&](Index first) {
    if (R::kStreams) read(first);
    if (!kHasRoom) fetch_parameters(first);
    if (args.sum) store_row<kKnown>(team, first, args.sum, row, held);
    team.each_pack(first, [&](int p, Index) {
      unrolled<W>([&](int i) { held[p][i] = normalize(held[p][i]); });
    });
    if (args.weight) {
      team.each_pack(first, [&](int p, Index) {
        const Pack<W> weight = decode(weights[p], dtype_of<kKnown>(args.weight));
        unrolled<W>([&](int i) { held[p][i] *= weight[i] + args.weight_offset; });
      });
    }
    if (args.bias) {
      team.each_pack(first, [&](int p, Index) {
        held[p] = held[p] + decode(biases[p], dtype_of<kKnown>(args.bias));
      });
    }
    store_row<kKnown>(team, first, args.out, row, held);
  });
}

struct BackwardParameters {
  AddNormBackward args;
  ColumnSums grad_weight, grad_bias;
};

// One parameter's gradient, over the rows that a block takes. Registers have no room for it, so
// each thread sums its columns in shared memory, or for rows that stream, in the block's partials.
template <class R>
class BlockSums {
  static constexpr int W = R::kWidth, kRun = W == 1 ? 1 : 4;

 public:
  static FF_INLINE int floats(int threads) { return R::kStreams ? 0 : threads * R::kPacks * W; }

  FF_DEVICE BlockSums(const ColumnSums& sums, const Team<R>& team, int index)
      : sums_(sums),
        team_(team),
        threads_(blockDim.x * blockDim.y),
        own_(reinterpret_cast<float*>(shared_memory() + kReductionBytes) +
             index * floats(threads_) + (threadIdx.y * blockDim.x + threadIdx.x) * kRun) {
    if (!sums_) return;
    team_.each_chunk(
        [&](Index first) { team_.each_pack(first, [&](int p, Index col) { write(p, col, {}); }); });
  }

  FF_DEVICE void add(int p, Index col, const Pack<W>& term) const {
    if (!sums_) return;
    Pack<W> sum = R::kStreams ? load<W>(sums_.partials, blockIdx.x, col) : read(p, 0);
    unrolled<W>([&](int i) { sum[i] += term[i]; });
    write(p, col, sum);
  }

  // After a barrier.
  FF_DEVICE void store_partials() const {
    if (!sums_ || R::kStreams || threadIdx.y != 0) return;
    team_.each_pack(0, [&](int p, Index col) {
      Pack<W> sum = {};
      FF_ROLLED
      for (unsigned other = 0; other < blockDim.y; ++other) {
        const Pack<W> term = read(p, other);
        unrolled<W>([&](int i) { sum[i] += term[i]; });
      }
      store(sums_.partials, blockIdx.x, col, sum);
    });
  }

 private:
  // Neighbouring threads hold neighbouring runs of 16 bytes, so no two meet in a bank.
  FF_DEVICE float* slot(int p) const { return own_ + p * W * threads_; }

  FF_DEVICE Pack<W> read(int p, int teams_further) const {
    return load_floats<W>(slot(p) + teams_further * blockDim.x * kRun, threads_ * kRun);
  }

  FF_DEVICE void write(int p, Index col, const Pack<W>& pack) const {
    R::kStreams ? store(sums_.partials, blockIdx.x, col, pack)
                : store_floats(slot(p), pack, threads_ * kRun);
  }

  const ColumnSums& sums_;
  const Team<R>& team_;
  int threads_;
  float* own_;
};

template <class R, Dtype kKnown>
__global__ void __launch_bounds__(kLargestTeam, R::kIsWarp ? 2 : 0)
    add_norm_backward(const __grid_constant__ BackwardParameters parameters) {
  constexpr int W = R::kWidth;
  follow_previous_kernel();
  const AddNormBackward& args = parameters.args;
  const Team<R> whole_team(true, args.sum.cols);
  const BlockSums<R> grad_weight(parameters.grad_weight, whole_team, 0),
      grad_bias(parameters.grad_bias, whole_team, 1);
  const float cols = args.sum.cols;

  for (Index top = Index{blockIdx.x} * blockDim.y; top < args.sum.rows;
       top += Index{gridDim.x} * blockDim.y) {
    const Index row = top + threadIdx.y;
    const Team<R> team(row < args.sum.rows, args.sum.cols);
    if (team.is_idle()) break;
    Pack<W> held[R::kPacks];
    Fetched<W> grad_bits[R::kPacks];
    const auto read = [&](Index first) {
      Fetched<W> bits[R::kPacks];
      team.each_pack(first, [&](int p, Index col) {
        bits[p] = fetch<W, kKnown>(args.sum, row, col);
        grad_bits[p] = fetch<W, kKnown>(args.grad_out, row, col);
      });
      team.each_pack(first,
                     [&](int p, Index) { held[p] = decode(bits[p], dtype_of<kKnown>(args.sum)); });
    };
    // The next row, and this one's last operand, then come from L2.
    const Index next = row + Index{gridDim.x} * blockDim.y;
    if (!R::kStreams) {
      team.each_pack(0, [&](int, Index col) {
        const auto prefetch = [&](const Matrix& m, Index at) {
          prefetch_to_l2(address<W>(m, at, col, size_of(dtype_of<kKnown>(m))));
        };
        if (args.grad_sum) prefetch(args.grad_sum, row);
        if (next < args.sum.rows) prefetch(args.sum, next), prefetch(args.grad_out, next);
      });
    }
    // Rounded on its own: with one column it must cancel exactly against its mean.
    const auto weighted = [&](Pack<W> grad, Index col) {
      if (args.weight) {
        const Pack<W> weight = load<W, kKnown>(args.weight, 0, col);
        unrolled<W>([&](int i) { grad[i] = __fmul_rn(grad[i], weight[i]); });
      }
      return grad;
    };
    const Normalizer normalize = measure(team, held, read, cols, args.centered, args.eps);

    float2 sums = {0, 0};
    team.each_chunk([&](Index first) {
      if (R::kStreams) read(first);
      team.each_pack(first, [&](int p, Index col) {
        const Pack<W> grad = decode(grad_bits[p], dtype_of<kKnown>(args.grad_out)),
                      through = weighted(grad, col);
        Pack<W> for_weight;
        unrolled<W>([&](int i) {
          const float normed = normalize(held[p][i]);
          for_weight[i] = grad[i] * normed;
          sums = {sums.x + through[i], sums.y + through[i] * normed};
        });
        grad_weight.add(p, col, for_weight);
        grad_bias.add(p, col, grad);
      });
    });
    if (!args.grad_x && !args.grad_residual) continue;

    sums = team.sum(sums);
    const float mean = args.centered ? sums.x / cols : 0, along = sums.y / cols;
    const RowGenerator random = generator_for(args.dropout, row);
    team.each_chunk([&](Index first) {
      if (R::kStreams) read(first);
      team.each_pack(first, [&](int p, Index col) {
        Pack<W> grad = weighted(decode(grad_bits[p], dtype_of<kKnown>(args.grad_out)), col);
        const Pack<W> direct = args.grad_sum ? load<W, kKnown>(args.grad_sum, row, col) : Pack<W>{};
        unrolled<W>([&](int i) {
          grad[i] = (grad[i] - mean - normalize(held[p][i]) * along) * normalize.factor + direct[i];
        });
        if (args.grad_residual) store<W, kKnown>(args.grad_residual, row, col, grad);
        drop(grad, args.dropout, random, col);
        if (args.grad_x) store<W, kKnown>(args.grad_x, row, col, grad);
      });
    });
  }
  __syncthreads();
  grad_weight.store_partials();
  grad_bias.store_partials();
}

}  // namespace

void run(const AddNormForward& args, Context& context) {
  with_teams(true, {args.x, args.residual, args.weight, args.bias, args.out, args.sum}, args.x.rows,
             args.x.cols, context.card, kLargestTeam, [&]<class R, Dtype kKnown>(dim3 threads) {
               launch(add_norm_forward<R, kKnown>, ceil_div(args.x.rows, threads.y), threads,
                      kReductionBytes, args, context);
             });
}

void run(const AddNormBackward& args, Context& context) {
  // The largest team's sums take all of the 64 KB that a card before sm_80 has.
  const int largest = context.card.shared_bytes > 64 << 10 ? kLargestTeam : kLargestTeam / 2;
  with_teams(
      true, {args.grad_out, args.grad_sum, args.sum, args.weight, args.grad_x, args.grad_residual},
      args.sum.rows, args.sum.cols, context.card, largest,
      [&]<class R, Dtype kKnown>(dim3 threads) {
        const auto kernel = add_norm_backward<R, kKnown>;
        const int size = threads.x * threads.y;
        const Index shared_bytes = kReductionBytes + 2 * BlockSums<R>::floats(size) * sizeof(float);
        // Blocks share the rows evenly, so a second wave of them would leave the card half
        // idle.
        const Index resident = resident_blocks(reinterpret_cast<const void*>(kernel), size,
                                               shared_bytes, context.card);
        const Index blocks = min(ceil_div(args.sum.rows, threads.y), resident);
        const BackwardParameters parameters{
            args, {args.grad_weight, blocks, context}, {args.grad_bias, blocks, context}};
        launch(kernel, blocks, threads, shared_bytes, parameters, context);
        finish(parameters.grad_weight, parameters.grad_bias, context);
      });
}

}  // namespace ff::cuda
