#pragma once

#include "cuda/device/ptx/mbarrier.cuh"
#include "cuda/device/ptx/warp.cuh"

namespace tilewise::cuda {

// The barriers of a ring of slots in shared memory. Writers and readers number their turns from 0. Each of their
// threads that touches a slot arrives for itself: a lane that spoke for its warp would be as correct, but racecheck
// could not follow it.
template <int Stages>
class Turns {
 public:
  TILEWISE_INLINE void init(int readers, int writers = 1) {
    for (int stage = 0; stage < Stages; ++stage) {
      full_[stage].init(writers);
      free_[stage].init(readers);
    }
  }

  TILEWISE_INLINE void wait_until_free(u32 turn) { free_[turn % Stages].wait(parity(turn) ^ 1); }
  TILEWISE_INLINE void wait_until_free_or_trap(u32 turn, i64 cycles) {
    free_[turn % Stages].wait_or_trap(parity(turn) ^ 1, cycles);
  }

  TILEWISE_INLINE void publish(u32 turn) { full_[turn % Stages].arrive(); }

  // Waits for the slot, and returns the barrier for the TMA copies that will bring it `bytes`.
  TILEWISE_INLINE Barrier& expect(u32 turn, u32 bytes) {
    wait_until_free(turn);
    landed(turn).arrive_expecting(bytes);
    return landed(turn);
  }

  TILEWISE_INLINE Barrier& landed(u32 turn) { return full_[turn % Stages]; }

  TILEWISE_INLINE void wait(u32 turn) { full_[turn % Stages].wait(parity(turn)); }

  // The same, in a form that ptxas cannot start before it has `sum`, which is never negative.
  TILEWISE_INLINE void wait_after(float sum, u32 turn) { full_[turn % Stages].wait(parity(turn) ^ (sum < 0)); }

  TILEWISE_INLINE void release(u32 turn) { free_[turn % Stages].arrive(); }

  // For a slot that only products read. The readers are then counted in warps.
  TILEWISE_INLINE void release_for_warp(u32 turn) {
    if (is_elected()) release(turn);
  }

  TILEWISE_INLINE static u32 parity(u32 turn) { return turn / Stages % 2; }

 private:
  Barrier full_[Stages], free_[Stages];
};

// The slots themselves. They stand apart from their barriers, each set of which would be padded to a tile's alignment.
template <class Slot, int Stages>
struct Ring {
  Slot slots[Stages];

  TILEWISE_INLINE Slot& operator[](u32 turn) { return slots[turn % Stages]; }
};

}  // namespace tilewise::cuda
