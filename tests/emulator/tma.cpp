// TMA, and the barriers that some of a block's threads can wait at.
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
  std::int64_t samples, heads, rows, cols, sample_bytes, head_bytes, row_bytes;
  int box_rows;
};

struct Box {
  char* to;
  std::uint32_t address;
  Map map;
  Corner corner;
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
std::map<int, Numbered> numbered;
int boxes_started;

Barrier& barrier_at(const void* address) {
  if (!barriers.contains(address)) fail("a barrier is used before it is initialised");
  return barriers.at(address);
}

void land(const Box& box) {
  const auto& [sample, head, top, left] = box.corner;
  const Map& map = box.map;
  std::memset(box.to, 0, map.box_rows * 128);
  if (sample >= map.samples || head >= map.heads) return;
  const char* matrix = map.data + sample * map.sample_bytes + head * map.head_bytes;
  for (int row = 0; row < map.box_rows && top + row < map.rows; ++row) {
    for (int col = 0; col < 64 && left + col < map.cols; col += 8) {
      const std::uint32_t plain = box.address + row * 128 + 2 * col,
                          swizzled = plain ^ (plain >> 7 & 7) << 4;
      std::memcpy(box.to + (swizzled - box.address),
                  matrix + (top + row) * map.row_bytes + 2 * (left + col),
                  2 * std::min<std::int64_t>(8, map.cols - left - col));
    }
  }
}

CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const auto size = [&](cuuint32_t axis) { return std::int64_t(axis < rank ? sizes[axis] : 1); };
  const auto bytes = [&](cuuint32_t axis) {
    return std::int64_t(axis < rank ? strides[axis - 1] : 0);
  };
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || (rank != 2 && rank != 4) ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_128B ||
      (reinterpret_cast<std::uintptr_t>(data) | bytes(1) | bytes(2) | bytes(3)) % 16 ||
      std::min({size(0), size(1), size(2), size(3)}) == 0 || bytes(1) < 2 * size(0) ||
      box[0] != 64 || box[1] > 256) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Map own{static_cast<char*>(data),
                size(3),
                size(2),
                size(1),
                size(0),
                bytes(3),
                bytes(2),
                bytes(1),
                int(box[1])};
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
               Corner corner) {
  Box box{static_cast<char*>(to), address, {}, corner};
  std::memcpy(&box.map, &map, sizeof box.map);
  if (address % 128) fail("a box is misaligned");
  std::memset(to, 0xff, box.map.box_rows * 128);
  barrier_at(barrier).boxes.push_back(box);
  ++boxes_started;
}

void join_numbered(int number, int threads, bool waits) {
  Numbered& barrier = numbered[number];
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
