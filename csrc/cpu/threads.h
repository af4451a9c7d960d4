// Running work on the host's thread pool.
#pragma once

#include "common/matrix.h"

namespace ff::cpu {

// The host program defines these, so the kernels need no torch header. Inside a worker the
// count is 1: a kernel called there runs on that thread alone.
Index thread_count();
void run_workers(Index workers, void (*work)(Index begin, Index end, void* context), void* context);

// Runs `chain` with the threads spinning between the kernels that it calls. OpenMP otherwise puts
// them to sleep at once whenever a process has more of its threads than cores, as a server does.
void keep_workers_awake(Index workers, void (*chain)(void* context), void* context);

// `run_workers`, where a worker that has finished stands by to help a neighbour. Inside one,
// `may_be_helped` is true, and `run_workers` offers its parts to whoever stands by.
void run_workers_that_help(Index workers, void (*work)(Index begin, Index end, void* context),
                           void* context);
bool may_be_helped();

// Cores differ in speed, by a third where another virtual machine shares them. So a worker that has
// finished looks for work at so many others.
inline constexpr Index kMostNeighbours = 3;

// Waking a thread takes about a microsecond: give each at least this many cycles of work.
inline constexpr double kCyclesPerWorker = 8000;

FF_INLINE Index workers_for(double cycles, Index most) {
  if (cycles < 2 * kCyclesPerWorker || most < 2) return 1;
  return min(min(thread_count(), most), static_cast<Index>(cycles / kCyclesPerWorker));
}

// Calls work(0) to work(workers - 1). They may run one after another, so none may wait for another.
template <class Work>
FF_INLINE void parallel(Index workers, Work work, decltype(run_workers)* run = run_workers) {
  if (workers == 1) return work(0);
  run(
      workers,
      [](Index begin, Index end, void* context) {
        for (Index worker = begin; worker < end; ++worker) (*static_cast<Work*>(context))(worker);
      },
      &work);
}

struct Range {
  Index begin, end;

  FF_INLINE Index size() const { return end - begin; }
};

// One of `parts` near-equal shares of [0, total), cut at multiples of `unit`.
FF_INLINE Range share(Index total, Index part, Index parts, Index unit = 1) {
  const Index units = ceil_div(total, unit);
  return {min(total, units * part / parts * unit), min(total, units * (part + 1) / parts * unit)};
}

// The block size, at most about `limit`, that cuts `total` into near-equal blocks.
FF_INLINE Index even_block(Index total, Index limit, Index unit = 1) {
  return total == 0 ? unit : round_up(ceil_div(total, ceil_div(total, limit)), unit);
}

// Claims about half of the tasks that are left of `total`, and no fewer than `fewest`, but none
// beyond the next multiple of `boundary`. Large claims come first, so threads end together.
FF_INLINE bool claim_half(Index& claimed, Index total, Index fewest, Index boundary, Range& tasks) {
  tasks.begin = __atomic_load_n(&claimed, __ATOMIC_RELAXED);
  do {
    const Index left = total - tasks.begin;
    if (left == 0) return false;
    tasks.end = min(tasks.begin + (left < 2 * fewest ? left : left / 2),
                    (tasks.begin / boundary + 1) * boundary);
  } while (!__atomic_compare_exchange_n(&claimed, &tasks.begin, tasks.end, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED));
  return true;
}

// Hands out tasks of uneven size. A task's result must not depend on the thread that takes it.
class TaskQueue {
 public:
  FF_INLINE explicit TaskQueue(Index tasks) : tasks_(tasks) {}
  FF_INLINE bool take(Index& task) {
    task = __atomic_fetch_add(&next_, 1, __ATOMIC_RELAXED);
    return task < tasks_;
  }

 private:
  Index tasks_, next_ = 0;
};

}  // namespace ff::cpu
