// Stands in for csrc/cuda/hopper/hardware.cuh.
#pragma once

#include "cuda/hardware.cuh"
#include "hopper.h"

namespace ff::cuda::hopper {

inline bool has_wgmma() { return emulator::is_hopper; }

inline void begin_products() {}
using emulator::commit_products;

template <int kPending>
void wait_for_products(emulator::Site site = {}) {
  if (!emulator::is_removed(site)) emulator::finish_products(kPending);
}

inline void pin(auto&) {}

template <class T, bool kAdds, bool kFirstByDepth = false, bool kSecondByDepth = false, int N>
void start_product(float (&sums)[N][4], std::uint64_t a, std::uint64_t b) {
  emulator::start_product({sums[0],
                           8 * N,
                           std::is_same_v<T, __half>,
                           {kFirstByDepth, kSecondByDepth},
                           kAdds,
                           a,
                           b,
                           {}});
}

template <class T, int N>
void start_product(float (&sums)[N][4], const std::uint32_t (&a)[4], std::uint64_t b) {
  emulator::start_product({sums[0],
                           8 * N,
                           std::is_same_v<T, __half>,
                           {false, true},
                           true,
                           0,
                           b,
                           {a[0], a[1], a[2], a[3]}});
}

inline void store_matrices(void* row, const std::uint32_t* from) {
  emulator::Lane& lane = emulator::own_lane();
  std::memcpy(lane.given, from, 16);
  emulator::join_warp(emulator::store_matrices);
  read_chunk(row);
  std::memcpy(row, lane.result, 16);
}

template <int>
void choose(int index, auto body) {
  body(index);
}

template <int>
void keep_registers() {}

inline void wait_for_turn(int group) { emulator::join_numbered(1 + group, 256, true); }
inline void give_turn_to(int group) { emulator::join_numbered(1 + group, 256, false); }

inline void prefetch(const CUtensorMap&) {}
inline void prefetch_box(const CUtensorMap&, int, int) {}

inline void order_before_copies() {}

struct alignas(8) Barrier {
  void initialize(int arrivals) { emulator::initialize_barrier(this, arrivals); }
  static void publish_initialization() {}

  void arrive_expecting(int bytes) { emulator::arrive(this, bytes); }
  void arrive_as_warp(bool is_due = true) {
    if (is_due && threadIdx.x % 32 == 0) emulator::arrive(this, 0);
  }

  void wait(int parity, emulator::Site site = {}) {
    if (!emulator::is_removed(site)) emulator::wait_for_phase(this, parity);
  }

  void start_copy(const void* to, const CUtensorMap& map, int row, int col) {
    start_copy(to, map, 0, 0, row, col);
  }
  void start_copy(const void* to, const CUtensorMap& map, int sample, int head, int row, int col) {
    emulator::start_box(this, const_cast<void*>(to), shared_address(to), map,
                        {sample, head, row, col});
  }
};

}  // namespace ff::cuda::hopper
