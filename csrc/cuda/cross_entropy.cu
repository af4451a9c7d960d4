// A row's cross-entropy and its gradient. Logits are read twice, the second time from L2.
#include "common/cross_entropy.h"
#include "common/softmax.h"
#include "cuda/team.cuh"

namespace ff::cuda {
namespace {

template <int W>
__global__ void __launch_bounds__(kLargestTeam)
    cross_entropy(const __grid_constant__ CrossEntropy args) {
  follow_previous_kernel();
  const Index row = blockIdx.x, cols = args.logits.cols, target = args.targets[row];
  const bool is_ignored = target == args.ignore_index;
  const bool counts = !is_ignored && target >= 0 && target < cols;
  const float instead = is_ignored ? 0 : kNotANumber;
  const Team<Rows<W, true>> readers(counts, cols), writers(bool(args.grad), cols);

  // Calls body(first column, logits, class weights), with a chunk's loads in flight together.
  const auto each_pack = [&](const Team<Rows<W, true>>& team, auto body) {
    team.each_chunk([&](Index first) {
      Fetched<W> bits[Rows<W, true>::kPacks];
      team.each_pack(first, [&](int p, Index col) {
        bits[p] = counts ? fetch<W>(args.logits, row, col) : Fetched<W>{};
      });
      team.each_pack(first, [&](int p, Index col) {
        Pack<W> weights;
        unrolled<W>([&](int i) { weights[i] = 1; });
        if (args.class_weights && args.smoothing > 0) weights = load<W>(args.class_weights, 0, col);
        body(col, decode(bits[p], args.logits.dtype), weights);
      });
    });
  };

  // Before any barrier, because the gradient may overwrite it.
  const float chosen = counts ? load<1>(args.logits, row, target)[0] : 0;
  // Each thread's sum is relative to its own largest logit, and its gaps to the chosen one.
  float own_largest = -kInfinity, sum = 0;
  float2 weighted = {0, 0};  // the weights, and the gaps times them
  each_pack(readers, [&](Index, const Pack<W>& x, const Pack<W>& weights) {
    float grown = own_largest;
    unrolled<W>([&](int i) { grown = fmaxf(grown, x[i]); });
    sum *= expf(own_largest - shift_for(grown));
    unrolled<W>([&](int i) { sum += expf(x[i] - shift_for(grown)); });
    own_largest = grown;
    if (args.smoothing == 0) return;
    unrolled<W>([&](int i) {
      weighted.x += weights[i];
      weighted.y += weights[i] * (chosen - x[i]);
    });
  });
  const float largest = readers.largest(own_largest), target_gap = largest - chosen;
  sum = readers.sum(sum * expf(own_largest - shift_for(largest)));
  weighted = readers.sum(weighted);

  const bool is_weighted = counts && args.class_weights;
  const TargetMass mass(args, is_weighted ? load<1>(args.class_weights, 0, target)[0] : 1,
                        weighted.x);
  const float gaps = args.smoothing > 0 ? weighted.y + weighted.x * target_gap : 0;
  if (threadIdx.x == 0)
    store<1>(args.losses, 0, row, {counts ? mass.loss(target_gap, gaps, logf(sum)) : instead});

  const float factor = args.factors ? load<1>(args.factors, 0, row)[0] : 1;
  const float scale = mass.total / sum;
  each_pack(writers, [&](Index col, const Pack<W>& x, const Pack<W>& weights) {
    Pack<W> grad;
    unrolled<W>([&](int i) {
      const float own = mass.on_each * weights[i] + (col + i == target ? mass.on_target : 0);
      grad[i] = counts ? factor * (expf(x[i] - largest) * scale - own) : instead;
    });
    store(args.grad, row, col, grad);
  });
}

}  // namespace

void run(const CrossEntropy& args, Context& context) {
  const bool wide = are_packable(args.logits, args.class_weights, args.grad);
  int team = kWarp;
  while (team < kLargestTeam && team * kWide < args.logits.cols) team *= 2;
  launch(wide ? cross_entropy<kWide> : cross_entropy<1>, args.logits.rows, dim3(team),
         kReductionBytes, args, context);
}

}  // namespace ff::cuda
