// The layer loop with CUDA: seven launches for an encoder layer. A small batch is bound by launch
// overhead, and this way the host leaves Python once and allocates once.
#include "common/layers.h"

#include "cuda/pack.cuh"

namespace ff::cuda {
namespace {

constexpr int kThreads = 128;

// A block copies a row, of two-byte elements.
__global__ void __launch_bounds__(kThreads) pooled_rows(const __grid_constant__ PooledRows args) {
  follow_previous_kernel();
  const Index sequence = blockIdx.x, row = args.row_of(sequence);
  for (Index col = threadIdx.x; col < args.x.cols; col += kThreads) {
    *reinterpret_cast<std::uint16_t*>(args.out.at(sequence, col)) =
        *reinterpret_cast<const std::uint16_t*>(args.x.at(row, col));
  }
}

// A block copies a token's keys and values, of two-byte elements.
__global__ void __launch_bounds__(kThreads) cached_rows(const __grid_constant__ CachedRows args) {
  follow_previous_kernel();
  const unsigned tokens = args.tokens_each(), size = args.to[0].first.cols;
  const unsigned sample = blockIdx.x / tokens, token = blockIdx.x % tokens;
  for (unsigned col = threadIdx.x; col < args.from[0].cols; col += kThreads) {
    unrolled<2>([&](int side) {
      *reinterpret_cast<std::uint16_t*>(
          args.target(side, sample, col / size).at(token, col % size)) =
          *reinterpret_cast<const std::uint16_t*>(args.from[side].at(blockIdx.x, col));
    });
  }
}

class Runner {
 public:
  // Memory is taken and given back like a stack's. The stream keeps its users in order.
  class Buffer {
   public:
    Buffer(Runner& runner, Index rows, Index cols)
        : runner_(runner),
          matrix_{runner.free_, runner.dtype_, rows, cols, round_up(cols, kWide), 1} {
      runner.free_ = matrix_.at(rows, 0);
    }
    ~Buffer() { runner_.free_ = matrix_.data; }

    Matrix values() const { return matrix_; }
    Matrix input_for(const Matrix&) const { return matrix_; }

   private:
    Runner& runner_;
    Matrix matrix_;
  };

  Runner(const Layers& args, Context& context) : context_(context), dtype_(args.x.dtype) {
    // The stream, the pooled tokens, one normed input or branch; Q, K and V; the hidden values.
    const Index widths = 3 * round_up(args.x.cols, kWide) +
                         3 * round_up(args.widest_attention, kWide) +
                         round_up(args.widest_feed_forward, kWide);
    const Index rows = max(max(args.x.rows, args.memory.rows), args.sequences);
    free_ = reinterpret_cast<char*>(context.scratch(rows * widths * size_of(dtype_) / 4));
  }

  template <class Body>
  void for_each_tile(Index tokens, Index, Index, Body body) {
    body(0, tokens);
  }

  template <class Arguments>
  void run(const Arguments& args) {
    cuda::run(args, context_);
  }
  void run(const CachedRows& args) {
    launch(cached_rows, args.from[0].rows, kThreads, 0, args, context_);
  }
  void run(const PooledRows& args) {
    launch(pooled_rows, args.out.rows, kThreads, 0, args, context_);
  }

 private:
  Context& context_;
  Dtype dtype_;
  char* free_;
};

}  // namespace

void run(const Layers& args, Context& context) {
  if (args.x.rows == 0) return;
  require(args.x.dtype != Dtype::kFloat32, "the layer loop takes half precision only");
  Runner runner(args, context);
  LayerLoop(runner, args, 0, args.sequences, 0, args.x, args.memory, args.out).run();
}

}  // namespace ff::cuda
