#include "cpu/memory.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>

#include "common/errors.h"

namespace ff::cpu {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
// Each buffer is allocated by itself, so that the sanitizer knows its bounds.
constexpr Index kArenaBytes = 0;
#else
// Address space only: a page is backed once a kernel has needed it.
constexpr Index kArenaBytes = 48 << 20;
#endif

char* allocate(Index bytes) {
  const Index alignment = kArenaBytes > 0 && bytes >= 2 * kHugePage ? kHugePage : kCacheLine;
  void* data = std::aligned_alloc(alignment, round_up(bytes, alignment));
  if (!data) run_out_of_memory("scratch memory");
  // Besides saving faults, huge pages spread a packed block evenly over L2's sets.
  prepare_output(data, bytes);
  return static_cast<char*>(data);
}

struct alignas(kCacheLine) Arena {
  std::atomic<bool> is_taken = false;
  char* data = nullptr;
  Index used = 0;
};

// Threads borrow arenas, because a server's threads can far outnumber its cores: with OpenMP each
// request thread has a pool of its own. There are two for each core, made when first needed.
const Index kArenas = 2 * max(1, Index{std::thread::hardware_concurrency()});
Arena* const arenas = new Arena[kArenas];

struct Loan {
  Arena* arena = nullptr;
  Index buffers = 0;
  Index last = 0;  // the arena that is most likely still in this core's cache
};

thread_local Loan loan;

bool try_to_take(Index index) {
  std::atomic<bool>& is_taken = arenas[index].is_taken;
  if (is_taken.load(std::memory_order_relaxed)) return false;
  return !is_taken.exchange(true, std::memory_order_acquire);
}

Arena* borrow() {
  if (try_to_take(loan.last)) return &arenas[loan.last];
  for (Index index = 0; index < kArenas; ++index) {
    if (try_to_take(index)) return &arenas[loan.last = index];
  }
  return nullptr;
}

void release_buffer() {
  if (--loan.buffers == 0 && loan.arena)
    loan.arena->is_taken.store(false, std::memory_order_release);
}

}  // namespace

Scratch::Scratch(Index floats) : bytes_(round_up(floats * Index{sizeof(float)}, kCacheLine)) {
  if (loan.buffers++ == 0) loan.arena = borrow();
  Arena* const arena = loan.arena;
  in_arena_ = arena && arena->used + bytes_ <= kArenaBytes;
  try {
    if (in_arena_ && !arena->data) arena->data = allocate(kArenaBytes);
    data_ = reinterpret_cast<float*>(in_arena_ ? arena->data + arena->used : allocate(bytes_));
  } catch (const std::runtime_error&) {
    release_buffer();
    throw;
  }
  if (in_arena_) arena->used += bytes_;
}

Scratch::~Scratch() {
  if (in_arena_) {
    loan.arena->used -= bytes_;
  } else {
    std::free(data_);
  }
  release_buffer();
}

void prepare_output([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 2 * kHugePage) return;
  const Index address = reinterpret_cast<Index>(data);
  const Index begin = round_up(address, kHugePage);
  const Index end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // advice: failure is fine
#endif
}

}  // namespace ff::cpu
