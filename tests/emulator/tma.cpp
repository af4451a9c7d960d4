// TMA, and the barriers that some of a cluster's threads can wait at.
#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>
#include <vector>

#include "hopper.h"

namespace emulator {
namespace {

// What a CUtensorMap holds here.
struct Map {
  const char* data;
  std::int64_t rows, cols, row_bytes;
  int box_rows;
};

struct Box {
  char* to;
  std::uint32_t address;
  Map map;
  int row, col;
};

struct Barrier {
  int arrivals, missing, bytes = 0, phase = 0;
  std::vector<Box> boxes = {};

  void end_phase_if_due() {
    if (missing == 0 && bytes == 0) missing = arrivals, ++phase;
  }
};

struct Numbered {
  int arrived, phase;
};

std::map<const void*, Barrier> barriers;
std::map<std::pair<const void*, int>, Numbered> numbered;
int boxes_started;

Barrier& barrier_at(const void* address) {
  if (!barriers.contains(address)) fail("a barrier is used before it is initialised");
  return barriers.at(address);
}

void land(const Box& box) {
  std::memset(box.to, 0, box.map.box_rows * 128);
  for (int row = 0; row < box.map.box_rows && box.row + row < box.map.rows; ++row) {
    for (int col = 0; col < 64 && box.col + col < box.map.cols; col += 8) {
      const std::uint32_t plain = box.address + row * 128 + 2 * col,
                          swizzled = plain ^ (plain >> 7 & 7) << 4;
      std::memcpy(box.to + (swizzled - box.address),
                  box.map.data + (box.row + row) * box.map.row_bytes + 2 * (box.col + col),
                  2 * std::min<std::int64_t>(8, box.map.cols - box.col - col));
    }
  }
}

CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || rank != 2 ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B ||
      (reinterpret_cast<std::uintptr_t>(data) | strides[0]) % 16 || sizes[0] == 0 ||
      sizes[1] == 0 || strides[0] < 2 * sizes[0] || box[0] != 64 || box[1] > 256) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Map own{static_cast<char*>(data), std::int64_t(sizes[1]), std::int64_t(sizes[0]),
                std::int64_t(strides[0]), int(box[1])};
  std::memcpy(map, &own, sizeof own);
  return CUDA_SUCCESS;
}

}  // namespace

void* driver_function(const char*) { return reinterpret_cast<void*>(encode); }

void initialize_barrier(const void* barrier, int arrivals) {
  barriers[barrier] = {arrivals, arrivals};
}

void arrive(const void* address, int expected_bytes) {
  Barrier& barrier = barrier_at(address);
  if (barrier.missing-- == 0) fail("too many threads arrive at a barrier");
  barrier.bytes += expected_bytes;
  barrier.end_phase_if_due();
}

void wait_for_phase(const void* address, int parity) {
  Barrier& barrier = barrier_at(address);
  wait_until([&] {
    while (barrier.phase % 2 == parity && barrier.missing == 0 && !barrier.boxes.empty()) {
      land(barrier.boxes.back());
      barrier.bytes -= barrier.boxes.back().map.box_rows * 128;
      barrier.boxes.pop_back();
      barrier.end_phase_if_due();
    }
    return barrier.phase % 2 != parity;
  });
}

void start_box(const void* barrier, void* to, std::uint32_t address, const CUtensorMap& map,
               int row, int col) {
  Box box{static_cast<char*>(to), address, {}, row, col};
  std::memcpy(&box.map, &map, sizeof box.map);
  if (address % 128) fail("a box is misaligned");
  std::memset(to, 0xff, box.map.box_rows * 128);
  barrier_at(barrier).boxes.push_back(box);
  ++boxes_started;
}

void join_numbered(int number, int threads, bool waits) {
  Numbered& barrier = numbered[{number == kClusterBarrier ? nullptr : shared, number}];
  const int phase = barrier.phase;
  if (++barrier.arrived == threads) barrier = {0, phase + 1};
  if (waits) wait_until([&] { return barrier.phase != phase; });
}

void reset_barriers(bool has_failed) {
  const bool are_copying =
      std::ranges::any_of(barriers, [](const auto& entry) { return !entry.second.boxes.empty(); });
  const bool are_waiting =
      std::ranges::any_of(numbered, [](const auto& entry) { return entry.second.arrived > 0; });
  barriers.clear();
  numbered.clear();
  if (has_failed) return;
  if (are_copying) throw std::runtime_error("a block ended with copies under way");
  if (are_waiting) throw std::runtime_error("a block ended with a barrier half joined");
}

extern "C" [[gnu::visibility("default")]] int ff_emulator_boxes() { return boxes_started; }

}  // namespace emulator
