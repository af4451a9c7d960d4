#include "cpu/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace ff::cpu {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
// Each buffer is allocated by itself, so that the sanitizer knows its bounds.
constexpr Index kArenaBytes = 0, kAlignment = kCacheLine;
#else
// Address space only: a page is backed once a kernel has needed it.
constexpr Index kArenaBytes = 48 << 20, kAlignment = kHugePage;
#endif

// Python sees this as a MemoryError.
struct OutOfMemory : std::bad_alloc {
  const char* what() const noexcept override {
    return "fusedformer cannot allocate scratch memory";
  }
};

char* allocate(Index bytes) {
  void* data = std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
  if (!data) throw OutOfMemory();
  // Besides saving faults, huge pages spread a packed block evenly over L2's sets.
  prepare_output(data, bytes);
  return static_cast<char*>(data);
}

struct Arena {
  char* data = nullptr;
  Index used = 0;

  ~Arena() { std::free(data); }
};

thread_local Arena arena;

}  // namespace

Scratch::Scratch(Index floats) : bytes_(round_up(floats * Index{sizeof(float)}, kCacheLine)) {
  if (!arena.data) arena.data = allocate(kArenaBytes);
  in_arena_ = arena.used + bytes_ <= kArenaBytes;
  data_ = reinterpret_cast<float*>(in_arena_ ? arena.data + arena.used : allocate(bytes_));
  if (in_arena_) arena.used += bytes_;
}

Scratch::~Scratch() {
  if (in_arena_) {
    arena.used -= bytes_;
  } else {
    std::free(data_);
  }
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
