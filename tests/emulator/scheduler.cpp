// The fibers, and the part of CUDA's runtime that the launchers call.
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

#include "hopper.h"

namespace emulator {

uint3 thread_index, block_index;
dim3 block_size, grid_size;
char* shared;
bool is_hopper;

namespace {

// Hopper's, or else the least that any supported card has.
int most_shared_bytes() { return (is_hopper ? 227 : 99) << 10; }
// Few multiprocessors, so that small inputs fill the card.
constexpr int kUnaskedSharedBytes = 48 << 10, kMultiprocessors = 4;
constexpr int kMostThreads = 1024, kStackBytes = 128 << 10;

struct Copy {
  void* to;
  uint4 bytes;
  int group;
};

enum class State { kReady, kWaiting, kAtWarp, kAtBarrier, kDone };

using Registers = void* [5];

struct Fiber {
  Registers registers;
  State state;
  uint3 index;
  WarpInstruction instruction;
  const std::function<bool()>* condition;
  int barrier_line, group;
  bool started;
  std::deque<Copy> copies;
  std::unique_ptr<char[]> stack;
};

std::mutex one_launch;
std::unique_ptr<char, void (*)(void*)> block_memory{nullptr, std::free};
bool votes, outcome;
int threads, shared_bytes;
Fiber fibers[kMostThreads];
Lane lanes[kMostThreads];
int running;
Registers scheduler;
const std::function<void()>* kernel_body;
const char* failure;
std::set<const void*> asked_for_shared_memory;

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

bool any_waits(int first, int count) {
  return std::any_of(fibers + first, fibers + first + count,
                     [](const Fiber& fiber) { return fiber.state == State::kWaiting; });
}

void release(int first, int count) {
  for (int thread = first; thread < first + count; ++thread) fibers[thread].state = State::kReady;
}

// Returns whether any of its threads ran.
bool run_warp(int first) {
  for (bool has_run = false;; release(first, 32)) {
    for (int lane = 0; lane < 32; ++lane) {
      const int thread = first + in_order(lane, 32);
      const Fiber& fiber = fibers[thread];
      if (fiber.state == State::kReady ||
          (fiber.state == State::kWaiting && (*fiber.condition)())) {
        resume(thread);
        has_run = true;
      }
    }
    if (any_waits(first, 32)) return has_run;
    require_converged(first, 32);
    if (fibers[first].state != State::kAtWarp) return has_run;
    fibers[first].instruction(lanes + first);
  }
}

void run_block(unsigned index) {
  block_index = {index, 0, 0};
  votes = false;
  std::memset(shared, 0xff, shared_bytes);
  for (int thread = 0; thread < threads; ++thread) {
    fibers[thread].index = {thread % block_size.x, thread / block_size.x, 0};
    fibers[thread].copies.clear();
    fibers[thread].group = 0;
  }
  release(0, threads);
  for (;;) {
    bool has_moved = false;
    for (int warp = 0; warp < threads / 32; ++warp)
      has_moved |= run_warp(32 * in_order(warp, threads / 32));
    if (!has_moved) throw std::runtime_error("the threads wait for each other for ever");
    if (any_waits(0, threads)) continue;
    require_converged(0, threads);
    if (fibers[0].state == State::kDone) return;
    outcome = std::exchange(votes, false);
    release(0, threads);
  }
}

void reset_hopper(bool has_failed) {
  if (!is_hopper) return;
  reset_products(has_failed);
  reset_barriers(has_failed);
}

}  // namespace

cudaError_t launch(const void* kernel, const cudaLaunchConfig_t& config,
                   const std::function<void()>& body) {
  const std::lock_guard lock(one_launch);
  block_size = config.blockDim;
  grid_size = config.gridDim;
  threads = block_size.x * block_size.y, shared_bytes = config.dynamicSmemBytes;
  if (threads == 0 || threads % 32 || threads > kMostThreads || grid_size.x == 0 ||
      grid_size.y * grid_size.z * block_size.z != 1 || (config.numAttrs > 0 && !is_hopper) ||
      shared_bytes > most_shared_bytes() ||
      (shared_bytes > kUnaskedSharedBytes && !asked_for_shared_memory.contains(kernel))) {
    return cudaErrorInvalidConfiguration;
  }
  if (skips_kernels) return cudaSuccess;
  // Of the exact size, so that AddressSanitizer guards both ends.
  void* memory = nullptr;
  if (posix_memalign(&memory, 1024, shared_bytes)) return cudaErrorMemoryAllocation;
  block_memory.reset(shared = static_cast<char*>(memory));
  kernel_body = &body;
  ++launches;
  failure = nullptr;
  try {
    for (unsigned index = 0; index < grid_size.x; ++index) {
      run_block(in_order(index, grid_size.x));
      reset_hopper(false);
    }
  } catch (...) {
    for (Fiber& fiber : fibers) fiber.started = false;
    reset_hopper(true);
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

void wait_until(const std::function<bool()>& condition) {
  fibers[running].condition = &condition;
  if (!condition()) pause(State::kWaiting);
}

int own_thread() { return running; }

char* shared_at(std::uint32_t address, int bytes) {
  if (address < kSharedStart || address + bytes > kSharedStart + shared_bytes)
    throw std::runtime_error("an address is outside shared memory");
  return shared + (address - kSharedStart);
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

[[gnu::visibility("default")]] void ff_emulator_be_hopper(bool value) { is_hopper = value; }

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
           : name == cudaDevAttrComputeCapabilityMajor ? (emulator::is_hopper ? 9 : 8)
                                                       : emulator::most_shared_bytes();
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  if (bytes != emulator::most_shared_bytes()) return cudaErrorInvalidValue;
  const std::lock_guard lock(emulator::one_launch);
  emulator::asked_for_shared_memory.insert(kernel);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = emulator::is_hopper ? 90 : 80;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "the emulated card refuses this launch"; }
