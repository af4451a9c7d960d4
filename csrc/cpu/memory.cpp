#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace ff::cpu {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = 2 << 20;
// A larger buffer is released after its call, so one unusual call does not pin memory for good.
constexpr Index kLargestKeptBuffer = 8 << 20;

struct Buffer {
  std::unique_ptr<void, decltype([](void* data) { std::free(data); })> data;
  Index bytes = 0;
};

struct BufferStack {
  std::vector<Buffer> buffers;
  std::size_t in_use = 0;
};

thread_local BufferStack thread_buffers;

}  // namespace

Scratch::Scratch(Index floats) {
  BufferStack& stack = thread_buffers;
  if (stack.in_use == stack.buffers.size()) stack.buffers.emplace_back();
  Buffer& buffer = stack.buffers[stack.in_use];
  const Index bytes = round_up(max(floats, 1) * Index{sizeof(float)}, kCacheLine);
  if (buffer.bytes < bytes) {
    buffer = {};
    buffer.data.reset(std::aligned_alloc(kCacheLine, bytes));
    if (!buffer.data) throw std::bad_alloc();
    buffer.bytes = bytes;
  }
  data_ = static_cast<float*>(buffer.data.get());
  ++stack.in_use;
}

Scratch::~Scratch() {
  BufferStack& stack = thread_buffers;
  Buffer& buffer = stack.buffers[--stack.in_use];
  if (buffer.bytes > kLargestKeptBuffer) buffer = {};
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

Index l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return min(max(reported, 256 << 10), 2 << 20);
#endif
  return 1 << 20;
}

}  // namespace ff::cpu
