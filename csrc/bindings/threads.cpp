// The kernels run on torch's thread pool, so torch.set_num_threads governs them.
#include "cpu/threads.h"

#include <torch/csrc/stable/ops.h>

namespace ff::cpu {

Index thread_count() { return torch::stable::get_num_threads(); }

void run_workers(Index workers, void (*work)(Index, Index, void*), void* context) {
  torch::stable::parallel_for(0, workers, 1,
                              [&](Index begin, Index end) { work(begin, end, context); });
}

}  // namespace ff::cpu
