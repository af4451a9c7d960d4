// The kernels run on torch's thread pool, so torch.set_num_threads governs them.
#include "cpu/threads.h"

#include <torch/csrc/stable/ops.h>

namespace ff::cpu {

namespace {
thread_local bool is_worker = false;
}

Index thread_count() { return is_worker ? 1 : torch::stable::get_num_threads(); }

void run_workers(Index workers, void (*work)(Index, Index, void*), void* context) {
  struct WorkerScope {
    WorkerScope() { is_worker = true; }
    ~WorkerScope() { is_worker = false; }
  };
  torch::stable::parallel_for(0, workers, 1, [&](Index begin, Index end) {
    const WorkerScope scope;
    work(begin, end, context);
  });
}

}  // namespace ff::cpu
