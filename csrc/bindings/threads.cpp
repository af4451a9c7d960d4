// The kernels run on torch's thread pool, so torch.set_num_threads governs them.
#include "cpu/threads.h"

#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace ff::cpu {
namespace {

using Work = void (*)(Index, Index, void*);

// Sets a thread-local for a scope.
template <class T>
class Scoped {
 public:
  Scoped(T& variable, T value) : variable_(variable), before_(variable) { variable = value; }
  ~Scoped() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

template <class Condition>
void spin_until(Condition condition) {
  for (int spins = 0; !condition(); ++spins) {
    if (spins > 4096) std::this_thread::yield();  // the thread waited for may need this core
  }
}

thread_local bool is_worker = false;

// A leader posts jobs, and whichever threads are present claim their parts. The leader claims too,
// so a helper that starts late, or never, only costs speed.
class alignas(64) Team {
 public:
  void run(Index parts, Work work, void* context) {
    work_ = work;
    context_ = context;
    unfinished_ = parts;
    unclaimed_ = parts - 1;
    run_part(0);
    spin_until([&] { return !claim_part() && unfinished_ == 0; });
    if (failed_) std::rethrow_exception(failure_);
  }

  void help() {
    while (!dismissed_) spin_until([&] { return claim_part() || dismissed_; });
  }

  // Runs `chain` as the leader.
  template <class Chain>
  void lead(Chain chain);

  bool has_leader() const { return has_leader_; }

 private:
  bool claim_part() {
    Index part = unclaimed_;
    if (part == 0 || !unclaimed_.compare_exchange_strong(part, part - 1)) return false;
    run_part(part);
    return true;
  }

  void run_part(Index part) {
    const Scoped scope(is_worker, true);
    try {
      work_(part, part + 1, context_);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    --unfinished_;
  }

  Work work_ = nullptr;
  void* context_ = nullptr;
  std::atomic<Index> unclaimed_ = 0, unfinished_ = 0;
  std::atomic<bool> has_leader_ = false, dismissed_ = false, failed_ = false;
  std::exception_ptr failure_;
};

thread_local Team* led_team = nullptr;
thread_local bool expects_help = false;

template <class Chain>
void Team::lead(Chain chain) {
  const Scoped scope(led_team, this);
  has_leader_ = true;
  try {
    chain();
  } catch (...) {
    dismissed_ = true;
    throw;
  }
  dismissed_ = true;
}

}  // namespace

Index thread_count() { return is_worker ? 1 : torch::stable::get_num_threads(); }

void run_workers(Index workers, Work work, void* context) {
  if (led_team) return led_team->run(workers, work, context);
  torch::stable::parallel_for(0, workers, 1, [&](Index begin, Index end) {
    const Scoped scope(is_worker, true);
    work(begin, end, context);
  });
}

void run_workers_that_help(Index workers, Work work, void* context) {
  std::vector<Team> teams(workers);
  parallel(workers, [&](Index worker) {
    teams[worker].lead([&] {
      const Scoped scope(expects_help, true);
      work(worker, worker + 1, context);
    });
    // One that has not started may be waiting for this very thread.
    for (Index turn = 1; turn < min(workers, 1 + kMostNeighbours); ++turn) {
      Team& team = teams[(worker + turn) % workers];
      if (team.has_leader()) team.help();
    }
  });
}

bool may_be_helped() { return expects_help; }

void keep_workers_awake(Index workers, void (*chain)(void*), void* context) {
  if (workers == 1) return chain(context);
  Team team;
  std::exception_ptr failure;
  torch::stable::parallel_for(0, workers, 1, [&](Index begin, Index) {
    // If the pool runs the ranges one after another, the first leads and the rest find it done.
    if (begin > 0) return team.help();
    try {
      team.lead([&] { chain(context); });
    } catch (...) {
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ff::cpu
