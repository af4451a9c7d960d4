// Rotary positions and the norm of each head before them. A team within a warp takes one head.
#include "cuda/team.cuh"

namespace ff::cuda {
namespace {

constexpr int kThreads = 128;

template <int W, Dtype kKnown>
__global__ void __launch_bounds__(kThreads) rotary(const __grid_constant__ Rotary args) {
  follow_previous_kernel();
  const int half = args.cos.cols / 2;
  const unsigned heads = static_cast<unsigned>(args.x.cols) / (2 * half);
  const Index flat_head = Index{blockIdx.x} * blockDim.y + threadIdx.y;
  const Index row = flat_head / heads, first = flat_head % heads * 2 * half;
  // A team past the last head has no columns. It still takes part in its warp's shuffles.
  const int end = row < args.x.rows ? half : 0;

  float factor = 1;
  if (args.weight) {
    float squares = 0;
    FF_ROLLED
    for (int col = threadIdx.x * W; col < end; col += blockDim.x * W) {
      const Pack<W> a = load<W, kKnown>(args.x, row, first + col),
                    b = load<W, kKnown>(args.x, row, first + half + col);
      unrolled<W>([&](int i) { squares += a[i] * a[i] + b[i] * b[i]; });
    }
    factor = 1 / sqrtf(Team<Rows<W, false>>::sum(squares) / (2 * half) + args.eps);
  }

  const Index position = row % args.cos.rows;
  FF_ROLLED
  for (int col = threadIdx.x * W; col < end; col += blockDim.x * W) {
    Pack<W> x[2], cos[2], sin[2];
    unrolled<2>([&](int side) {
      x[side] = load<W, kKnown>(args.x, row, first + side * half + col);
      cos[side] = load<W, kKnown>(args.cos, position, side * half + col);
      sin[side] = load<W, kKnown>(args.sin, position, side * half + col);
    });
    unrolled<2>([&](int side) {
      if (!args.weight) return;
      const Pack<W> weight = load<W, kKnown>(args.weight, 0, side * half + col);
      unrolled<W>([&](int i) { x[side][i] *= factor * (weight[i] + args.weight_offset); });
    });
    unrolled<2>([&](int side) {
      Pack<W> out;
      unrolled<W>([&](int i) {
        const float b_to_a = -sin[0][i], a_to_b = sin[1][i];
        out[i] = x[side][i] * cos[side][i] +
                 x[1 - side][i] * (side == args.is_transposed ? b_to_a : a_to_b);
      });
      store<W, kKnown>(args.out, row, first + side * half + col, out);
    });
  }
}

}  // namespace

void run(const Rotary& args, Context& context) {
  require(args.x.cols <= 1 << 30, "a token's heads may have at most 2^30 elements");
  const Index half = args.cos.cols / 2, heads = args.x.rows * (args.x.cols / args.cos.cols);
  const bool wide =
      half % kWide == 0 && are_packable(args.x, args.cos, args.sin, args.weight, args.out);
  int team = 1;
  while (team < kWarp && team * (wide ? kWide : 1) < half) team *= 2;
  with_known_dtype<true>({args.x, args.cos, args.sin, args.weight, args.out}, [&]<Dtype kKnown>() {
    launch(wide ? rotary<kWide, kKnown> : rotary<1, kAny>, ceil_div(heads, kThreads / team),
           dim3(team, kThreads / team), 0, args, context);
  });
}

}  // namespace ff::cuda
