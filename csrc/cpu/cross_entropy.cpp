#include "common/cross_entropy.h"

#include "cpu/block.h"
#include "cpu/entry_points.h"
#include "cpu/softmax.h"
#include "cpu/threads.h"

namespace ff::cpu::FF_ISA {
namespace {

float read_element(const Matrix& vector, Index i) {
  float values[kLanes];
  read_block(vector.block(0, i, 1, 1), {values, 0});
  return values[0];
}

// Returns the row's loss, and leaves its gradient in `grad`, if that is wanted.
float row_loss(const CrossEntropy& args, Index row, const float* weights, float* work,
               float* grad) {
  const Index cols = args.logits.cols, target = args.targets[row];
  const bool is_class = target >= 0 && target < cols;
  if (target == args.ignore_index || !is_class) {
    const float value = target == args.ignore_index ? 0 : kNotANumber;
    if (grad) map_block(1, cols, {grad, 0}, [&] { return splat(value); });
    return value;
  }
  const float* logits = view_block(args.logits.row_range(row, 1), {work, 0})[0];
  const float largest = scale_and_mask(logits, nullptr, 1, cols, cols, work);
  const auto weight = [&](Index c) FF_LAMBDA { return weights ? load(weights + c) : splat(1); };
  const float target_gap = largest - work[target];
  float sum_of_weights = 0, weighted_gaps = 0;
  if (args.smoothing > 0) {
    sum_of_weights = sum_row(cols, weight);
    weighted_gaps = sum_row(cols, [&](Index c) { return weight(c) * (largest - load(work + c)); });
  }
  const float sum = exponentiate(work, cols, largest);
  const TargetMass mass(args, weights ? weights[target] : 1, sum_of_weights);
  if (grad) {
    const float factor = args.factors ? read_element(args.factors, row) : 1;
    const float scale = factor * mass.total / sum, on_each = factor * mass.on_each;
    for (Index c = 0; c < cols; c += kLanes)
      store(grad + c, load(work + c) * scale - weight(c) * on_each);
    grad[target] -= factor * mass.on_target;
  }
  return mass.loss(target_gap, weighted_gaps, __builtin_logf(sum));
}

}  // namespace

void cross_entropy(const CrossEntropy& args) {
  const Index rows = args.logits.rows, cols = args.logits.cols;
  const Index height = strip_rows(cols);
  TaskQueue queue(ceil_div(rows, height));
  parallel(workers_for(rows * (50 + 15. * cols / kLanes), rows), [&](Index) {
    const Buffer work(1, cols), weights(1, args.class_weights.cols);
    if (args.class_weights) read_block(args.class_weights, weights);
    for (Index strip; queue.take(strip);) {
      const Index first = strip * height, count = min(height, rows - first);
      float losses[kMaxStripRows] = {};
      for (Index row = first; row < first + count; ++row) {
        const Matrix out = args.grad.row_range(row, 1);
        const Block grad = args.grad ? result_block(out, work) : Block{};
        losses[row - first] =
            row_loss(args, row, args.class_weights ? weights[0] : nullptr, work[0], grad[0]);
        if (args.grad) write_block(grad, out);
      }
      write_block({losses, 0}, args.losses.block(0, first, 1, count));
    }
  });
}

}  // namespace ff::cpu::FF_ISA
