// Hopper's asynchronous units. A product reads its operands and writes its sums only when it is
// waited for. A copy spoils its target when it is issued, and lands only at a wait for its barrier.
#pragma once

#include <cuda.h>

#include "emulator.h"

namespace emulator {

struct GroupProduct {
  float* sums;
  int width;
  bool is_half, is_by_depth[2], adds;
  std::uint64_t a, b;  // descriptors, or 0 for an `a` in `registers`
  std::uint32_t registers[4];
};

struct Corner {
  int sample, head, row, col;
};

void start_product(const GroupProduct& product);
void commit_products();
void finish_products(int pending_commits);

void initialize_barrier(const void* barrier, int arrivals);
void arrive(const void* barrier, int expected_bytes);
void wait_for_phase(const void* barrier, int parity);
void start_box(const void* barrier, void* to, std::uint32_t address, const CUtensorMap& map,
               Corner corner);
// The barriers that are known by a number.
inline constexpr int kNumberedBarriers = 16;
void join_numbered(int barrier, int threads, bool waits);

// After each block. They throw if it left anything under way, unless it `has_failed`.
void reset_products(bool has_failed);
void reset_barriers(bool has_failed);

}  // namespace emulator
