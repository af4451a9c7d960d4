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

// `read(first)` fills `held` with a chunk of the row. A row of one chunk is left there.
// Backward repeats this rather than store two numbers a row: it has to read the row anyway.
template <int W, bool kStreams, class Read>
FF_DEVICE Normalizer measure(const Team<W, kStreams>& team, const Pack<W>* held, Read read,
                             float cols, bool centered, float eps) {
  Normalizer result;
  // Sums the deviations from the estimate, and their squares.
  const auto pass = [&] {
    float2 sums = {0, 0};
    team.each_chunk([&](Index first) {
      if (kStreams) read(first);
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
  if (!kStreams) read(0);
  if (centered) result.estimate = team.sum(pass().x) / cols;
  const float2 sums = team.sum(pass());
  if (centered) result.error = sums.x / cols;
  const float variance = sums.y / cols - result.error * result.error;
  result.factor = 1 / sqrtf((variance < 0 ? 0 : variance) + eps);
  return result;
}

template <int W, bool kStreams>
__global__ void __launch_bounds__(kLargestTeam)
    add_norm_forward(const __grid_constant__ AddNormForward args) {
  follow_previous_kernel();
  const Index row = Index{blockIdx.x} * blockDim.y + threadIdx.y;
  const Team<W, kStreams> team(row < args.x.rows, args.x.cols);
  const RowGenerator random = generator_for(args.dropout, row);
  Pack<W> held[kPacks<W, kStreams>];

  const auto read = [&](Index first) {
    Fetched<W> x_bits[kPacks<W, kStreams>], residual_bits[kPacks<W, kStreams>];
    team.each_pack(first, [&](int p, Index col) {
      x_bits[p] = fetch<W>(args.x, row, col);
      if (args.residual) residual_bits[p] = fetch<W>(args.residual, row, col);
    });
    team.each_pack(first, [&](int p, Index col) {
      Pack<W>& sum = held[p] = decode(x_bits[p], args.x.dtype);
      drop(sum, args.dropout, random, col);
      if (args.residual) {
        const Pack<W> residual = decode(residual_bits[p], args.residual.dtype);
        unrolled<W>([&](int i) { sum[i] += residual[i]; });
      }
      // Normalise the sum as it will be rounded: that is what the caller and backward see.
      if (args.sum) sum = decode(encode(sum, args.sum.dtype), args.sum.dtype);
    });
  };

  const Normalizer normalize = measure(team, held, read, args.x.cols, args.centered, args.eps);
  team.each_chunk([&](Index first) {
    if (kStreams) read(first);
    team.each_pack(first, [&](int p, Index col) {
      if (args.sum) store(args.sum, row, col, held[p]);
      Pack<W> out;
      unrolled<W>([&](int i) { out[i] = normalize(held[p][i]); });
      if (args.weight) {
        const Pack<W> weight = load<W>(args.weight, 0, col);
        unrolled<W>([&](int i) { out[i] *= weight[i] + args.weight_offset; });
      }
      if (args.bias) {
        const Pack<W> bias = load<W>(args.bias, 0, col);
        unrolled<W>([&](int i) { out[i] += bias[i]; });
      }
      store(args.out, row, col, out);
    });
  });
}

struct BackwardParameters {
  AddNormBackward args;
  ColumnSums grad_weight, grad_bias;
};

// One parameter's gradient, over the rows that a block takes. Registers have no room for it, so
// each thread sums its columns in shared memory, or for rows that stream, in the block's partials.
template <int W, bool kStreams>
class BlockSums {
  static constexpr int kRun = W == 1 ? 1 : 4;

 public:
  static FF_INLINE int floats(int threads) {
    return kStreams ? 0 : threads * kPacks<W, kStreams> * W;
  }

  FF_DEVICE BlockSums(const ColumnSums& sums, const Team<W, kStreams>& team, int index)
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
    Pack<W> sum = kStreams ? load<W>(sums_.partials, blockIdx.x, col) : read(p, 0);
    unrolled<W>([&](int i) { sum[i] += term[i]; });
    write(p, col, sum);
  }

  // After a barrier.
  FF_DEVICE void store_partials() const {
    if (!sums_ || kStreams || threadIdx.y != 0) return;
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
    kStreams ? store(sums_.partials, blockIdx.x, col, pack)
             : store_floats(slot(p), pack, threads_ * kRun);
  }

  const ColumnSums& sums_;
  const Team<W, kStreams>& team_;
  int threads_;
  float* own_;
};

template <int W, bool kStreams>
__global__ void __launch_bounds__(kLargestTeam)
    add_norm_backward(const __grid_constant__ BackwardParameters parameters) {
  follow_previous_kernel();
  const AddNormBackward& args = parameters.args;
  const Team<W, kStreams> whole_team(true, args.sum.cols);
  const BlockSums<W, kStreams> grad_weight(parameters.grad_weight, whole_team, 0),
      grad_bias(parameters.grad_bias, whole_team, 1);
  const float cols = args.sum.cols;

  for (Index top = Index{blockIdx.x} * blockDim.y; top < args.sum.rows;
       top += Index{gridDim.x} * blockDim.y) {
    const Index row = top + threadIdx.y;
    const Team<W, kStreams> team(row < args.sum.rows, args.sum.cols);
    Pack<W> held[kPacks<W, kStreams>];
    Fetched<W> grad_bits[kPacks<W, kStreams>];
    const auto read = [&](Index first) {
      Fetched<W> bits[kPacks<W, kStreams>];
      team.each_pack(first, [&](int p, Index col) {
        bits[p] = fetch<W>(args.sum, row, col);
        grad_bits[p] = fetch<W>(args.grad_out, row, col);
      });
      team.each_pack(first, [&](int p, Index) { held[p] = decode(bits[p], args.sum.dtype); });
    };
    // Rounded on its own: with one column it must cancel exactly against its mean.
    const auto weighted = [&](Pack<W> grad, Index col) {
      if (args.weight) {
        const Pack<W> weight = load<W>(args.weight, 0, col);
        unrolled<W>([&](int i) { grad[i] = __fmul_rn(grad[i], weight[i]); });
      }
      return grad;
    };
    const Normalizer normalize = measure(team, held, read, cols, args.centered, args.eps);

    float2 sums = {0, 0};
    team.each_chunk([&](Index first) {
      if (kStreams) read(first);
      team.each_pack(first, [&](int p, Index col) {
        const Pack<W> grad = decode(grad_bits[p], args.grad_out.dtype),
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
      if (kStreams) read(first);
      team.each_pack(first, [&](int p, Index col) {
        Pack<W> grad = weighted(decode(grad_bits[p], args.grad_out.dtype), col);
        const Pack<W> direct = args.grad_sum ? load<W>(args.grad_sum, row, col) : Pack<W>{};
        unrolled<W>([&](int i) {
          grad[i] = (grad[i] - mean - normalize(held[p][i]) * along) * normalize.factor + direct[i];
        });
        if (args.grad_residual) store(args.grad_residual, row, col, grad);
        drop(grad, args.dropout, random, col);
        if (args.grad_x) store(args.grad_x, row, col, grad);
      });
    });
  }
  __syncthreads();
  grad_weight.store_partials();
  grad_bias.store_partials();
}

}  // namespace

void run(const AddNormForward& args, Context& context) {
  const bool wide = are_packable(args.x, args.residual, args.weight, args.bias, args.out, args.sum);
  with_teams(wide, args.x.rows, args.x.cols, context.card, kLargestTeam,
             [&]<int W, bool kStreams>(dim3 threads) {
               launch(add_norm_forward<W, kStreams>, ceil_div(args.x.rows, threads.y), threads,
                      kReductionBytes, args, context);
             });
}

void run(const AddNormBackward& args, Context& context) {
  const bool wide = are_packable(args.grad_out, args.grad_sum, args.sum, args.weight, args.grad_x,
                                 args.grad_residual);
  // The largest team's sums take all of the 64 KB that a card before sm_80 has.
  const int largest = context.card.shared_bytes > 64 << 10 ? kLargestTeam : kLargestTeam / 2;
  with_teams(wide, args.sum.rows, args.sum.cols, context.card, largest,
             [&]<int W, bool kStreams>(dim3 threads) {
               const auto kernel = add_norm_backward<W, kStreams>;
               const int size = threads.x * threads.y;
               const Index shared_bytes =
                   kReductionBytes + 2 * BlockSums<W, kStreams>::floats(size) * sizeof(float);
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
