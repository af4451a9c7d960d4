// The fibers, and the part of CUDA's runtime that the launchers call.
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

#include "emulator.h"

namespace emulator {

uint3 thread_index, block_index;
dim3 block_size, grid_size;
char* shared;

namespace {

// The least that any supported card has, and few multiprocessors, so that small inputs fill it.
constexpr int kSharedBytes = 99 << 10, kUnaskedSharedBytes = 48 << 10, kMultiprocessors = 4;
constexpr int kMostThreads = 1024, kStackBytes = 128 << 10;

struct Copy {
  void* to;
  uint4 bytes;
  int group;
};

enum class State { kReady, kAtWarp, kAtBarrier, kDone };

using Registers = void* [5];

struct Fiber {
  Registers registers;
  State state;
  uint3 index;
  WarpInstruction instruction;
  int barrier_line, group;
  bool started;
  std::deque<Copy> copies;
  std::unique_ptr<char[]> stack;
};

std::mutex one_launch;
Fiber fibers[kMostThreads];
Lane lanes[kMostThreads];
int running;
Registers scheduler;
const std::function<void()>* kernel_body;
const char* failure;
bool votes, outcome;
std::map<const void*, int> asked_shared_bytes;

int launches;
bool reversed, skips_kernels;
std::string removed_file;
int removed_line;

// swapcontext would make a system call each time. Callers must not learn which registers these use.
[[gnu::noipa]] void jump(Registers to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void switch_fiber(Registers from, Registers to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(State state) {
  fibers[running].state = state;
  switch_fiber(fibers[running].registers, scheduler);
}

void serve() {
  for (;;) {
    (*kernel_body)();
    if (!fibers[running].copies.empty()) failure = "a thread ended with copies under way";
    pause(State::kDone);
  }
}

[[gnu::noipa]] void start(Fiber& fiber) {
  if (!fiber.stack) fiber.stack.reset(new char[kStackBytes]);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
  Fiber& fiber = fibers[running = thread];
  thread_index = fiber.index;
  fiber.started ? switch_fiber(scheduler, fiber.registers) : start(fiber);
  if (failure) throw std::runtime_error(failure);
}

int in_order(int i, int count) { return reversed ? count - 1 - i : i; }

void require_converged(int first, int count) {
  const Fiber& leader = fibers[first];
  for (const Fiber* fiber = &leader; fiber < &leader + count; ++fiber) {
    if (fiber->state != leader.state ||
        (leader.state == State::kAtWarp && fiber->instruction != leader.instruction) ||
        (leader.state == State::kAtBarrier && fiber->barrier_line != leader.barrier_line)) {
      throw std::runtime_error("threads disagree about a barrier or a warp's instruction");
    }
  }
}

void run_warp(int first) {
  for (;;) {
    for (int lane = 0; lane < 32; ++lane) resume(first + in_order(lane, 32));
    require_converged(first, 32);
    if (fibers[first].state != State::kAtWarp) return;
    fibers[first].instruction(lanes + first);
  }
}

void run_block(int threads) {
  for (int thread = 0; thread < threads; ++thread) {
    fibers[thread].index = {thread % block_size.x, thread / block_size.x, 0};
    fibers[thread].copies.clear();
    fibers[thread].group = 0;
  }
  do {
    votes = false;
    for (int warp = 0; warp < threads / 32; ++warp) run_warp(32 * in_order(warp, threads / 32));
    require_converged(0, threads);
    outcome = votes;
  } while (fibers[0].state != State::kDone);
}

}  // namespace

cudaError_t launch(const void* kernel, const cudaLaunchConfig_t& config,
                   const std::function<void()>& body) {
  const std::lock_guard lock(one_launch);
  block_size = config.blockDim;
  grid_size = config.gridDim;
  const int threads = block_size.x * block_size.y, bytes = config.dynamicSmemBytes;
  if (threads == 0 || threads % 32 || threads > kMostThreads || grid_size.x == 0 ||
      grid_size.y * grid_size.z * block_size.z != 1 ||
      bytes > std::max(kUnaskedSharedBytes, asked_shared_bytes[kernel])) {
    return cudaErrorInvalidConfiguration;
  }
  if (skips_kernels) return cudaSuccess;
  // Of the exact size, so that AddressSanitizer guards both ends.
  void* memory = nullptr;
  if (posix_memalign(&memory, 128, bytes)) return cudaErrorMemoryAllocation;
  const std::unique_ptr<void, void (*)(void*)> owner(memory, std::free);
  shared = static_cast<char*>(memory);
  kernel_body = &body;
  ++launches;
  failure = nullptr;
  try {
    for (unsigned block = 0; block < grid_size.x; ++block) {
      block_index = {static_cast<unsigned>(in_order(block, grid_size.x)), 0, 0};
      std::memset(shared, 0xff, bytes);
      run_block(threads);
    }
  } catch (...) {
    for (Fiber& fiber : fibers) fiber.started = false;
    throw;
  }
  return cudaSuccess;
}

Lane& own_lane() { return lanes[running]; }

void join_warp(WarpInstruction instruction) {
  fibers[running].instruction = instruction;
  pause(State::kAtWarp);
}

bool join_block(Site site, bool vote) {
  fibers[running].barrier_line = site.line;
  votes |= vote;
  pause(State::kAtBarrier);
  return outcome;
}

void queue_copy(void* to, const uint4& bytes) {
  fibers[running].copies.push_back({to, bytes, fibers[running].group});
}

void commit_copies() { ++fibers[running].group; }

void land_copies(int pending_groups) {
  Fiber& fiber = fibers[running];
  while (!fiber.copies.empty() && fiber.copies.front().group < fiber.group - pending_groups) {
    std::memcpy(fiber.copies.front().to, &fiber.copies.front().bytes, 16);
    fiber.copies.pop_front();
  }
}

bool is_removed(Site site) {
  return site.line == removed_line && std::string_view(site.file).ends_with(removed_file);
}

void fail(const char* problem) {
  failure = problem;
  pause(State::kDone);
}

extern "C" {

[[gnu::visibility("default")]] int ff_emulator_launches() { return launches; }

[[gnu::visibility("default")]] void ff_emulator_reverse(bool value) { reversed = value; }

// For timing the host's code alone.
[[gnu::visibility("default")]] void ff_emulator_skip_kernels(bool value) { skips_kernels = value; }

[[gnu::visibility("default")]] void ff_emulator_remove(const char* file, int line) {
  removed_file = file;
  removed_line = line;
}

}  // extern "C"
}  // namespace emulator

// As with the driver's own calls, a thread gets nothing done before it has selected a card.
static thread_local bool has_context = false;

cudaError_t cudaSetDevice(int) {
  has_context = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  if (!has_context) return cudaErrorDeviceUninitialized;
  *value = name == cudaDevAttrMultiProcessorCount      ? emulator::kMultiprocessors
           : name == cudaDevAttrComputeCapabilityMajor ? 9
                                                       : emulator::kSharedBytes;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  if (bytes > emulator::kSharedBytes) return cudaErrorInvalidValue;
  const std::lock_guard lock(emulator::one_launch);
  emulator::asked_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "the emulated card refuses this launch"; }
