// Rotary positions and the norm of each head before them, a token at a time.
#include "cpu/block.h"
#include "cpu/entry_points.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

// The two halves of each head in one row of a matrix, as blocks with a row for each head.
class Halves {
 public:
  Halves(Index heads, Index half) : heads_(heads), half_(half), spare_(2 * heads, half) {}

  void read(const Matrix& from, Index row) {
    low = view_block(part(from, row, 0), spare_);
    high = view_block(part(from, row, 1), spare_.from(heads_));
  }
  void aim_at(const Matrix& to, Index row) {
    low = result_block(part(to, row, 0), spare_);
    high = result_block(part(to, row, 1), spare_.from(heads_));
  }
  void write(const Matrix& to, Index row) const {
    write_block(low, part(to, row, 0));
    write_block(high, part(to, row, 1));
  }

  Block low, high;

 private:
  Matrix part(const Matrix& x, Index row, Index which) const {
    return {x.at(row, which * half_), x.dtype,     heads_, half_,
            2 * half_ * x.col_stride, x.col_stride};
  }

  const Index heads_, half_;
  const Buffer spare_;
};

}  // namespace

void rotary(const Rotary& args) {
  const Index half = args.cos.cols / 2, heads = args.x.cols / args.cos.cols;
  if (heads == 0) return;
  const Index workers = workers_for(args.x.rows * (60 + 4. * args.x.cols / kLanes), args.x.rows);
  parallel(workers, [&](Index worker) {
    Halves x(heads, half), out(heads, half), cos(1, half), sin(1, half), weight(1, half);
    const bool is_normed = !!args.weight;
    if (is_normed) weight.read(args.weight, 0);
    const Range mine = share(args.x.rows, worker, workers);
    for (Index row = mine.begin; row < mine.end; ++row) {
      x.read(args.x, row);
      cos.read(args.cos, row % args.cos.rows);
      sin.read(args.sin, row % args.cos.rows);
      out.aim_at(args.out, row);
      for (Index head = 0; head < heads; ++head) {
        const float *low = x.low[head], *high = x.high[head];
        const auto squares = [&](Index c) FF_LAMBDA {
          return load(low + c) * load(low + c) + load(high + c) * load(high + c);
        };
        const float factor =
            is_normed ? 1 / __builtin_sqrtf(sum_row(half, squares) / (2 * half) + args.eps) : 1;
        for (Index c = 0; c < half; c += kLanes) {
          Vec a = load(low + c), b = load(high + c);
          if (is_normed) {
            a = a * factor * (load(weight.low.data + c) + args.weight_offset);
            b = b * factor * (load(weight.high.data + c) + args.weight_offset);
          }
          const Vec b_to_a = -load(sin.low.data + c), a_to_b = load(sin.high.data + c);
          store(out.low[head] + c,
                a * load(cos.low.data + c) + b * (args.is_transposed ? a_to_b : b_to_a));
          store(out.high[head] + c,
                b * load(cos.high.data + c) + a * (args.is_transposed ? b_to_a : a_to_b));
        }
      }
      out.write(args.out, row);
    }
  });
}

}  // namespace ff::cpu::FF_ISA
