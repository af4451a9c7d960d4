// Slots of shared memory that one thread fills by TMA, in turn, and that warps then read.
#pragma once

#include "cuda/hopper/descriptors.cuh"

namespace ff::cuda::hopper {

inline constexpr int kGroup = 4 * kWarp;

template <class Slot, int kSlots>
class Ring {
 public:
  // The filler and each reader go round with a place of their own.
  struct Place {
    unsigned slot = 0, lap = 0;

    // By at most one lap.
    FF_DEVICE void operator+=(unsigned slots) {
      slot += slots;
      if (slot >= kSlots) slot -= kSlots, lap ^= 1;
    }
    FF_DEVICE void leap(unsigned slots) {
      lap ^= (slot + slots) / kSlots % 2;
      slot = (slot + slots) % kSlots;
    }
  };

  // By the whole block, before a barrier. So many warps release each slot.
  FF_DEVICE void initialize(int readers) {
    if (threadIdx.x >= kSlots) return;
    filled_[threadIdx.x].initialize(1);
    emptied_[threadIdx.x].initialize(readers);
    Barrier::publish_initialization();
  }

  FF_DEVICE Slot& operator[](Place place) { return slots_[place.slot]; }

  FF_DEVICE void wait_until_emptied(Place place) { emptied_[place.slot].wait(place.lap ^ 1); }
  FF_DEVICE void wait_until_filled(Place place) { filled_[place.slot].wait(place.lap); }

  // Copies of the slot's whole size must then report to the result.
  FF_DEVICE Barrier& begin_filling(Place place) {
    wait_until_emptied(place);
    filled_[place.slot].arrive_expecting(sizeof(Slot));
    return filled_[place.slot];
  }

  // By a whole warp, which has filled the slot with ordinary stores.
  FF_DEVICE void publish(Place place) {
    __syncwarp();  // implied where the lanes run in step
    filled_[place.slot].arrive_as_warp();
  }

  // By a whole warp.
  FF_DEVICE void release(Place place, bool is_due = true) {
    emptied_[place.slot].arrive_as_warp(is_due);
  }

 private:
  Slot slots_[kSlots];
  Barrier filled_[kSlots], emptied_[kSlots];
};

}  // namespace ff::cuda::hopper
