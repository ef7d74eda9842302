// What Hopper's warps and asynchronous units synchronize with.
#pragma once

#include "cuda/device/ptx/shared.cuh"

namespace tilewise::cuda {

// True in one lane of a converged warp. Unlike a test of the lane's index, it tells the compiler that there is only
// one.
TILEWISE_INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma. A barrier alone does not: TMA
// may overwrite what a load has yet to read.
TILEWISE_INLINE void fence_for_async_access() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier. A phase ends once all arrivals and all announced bytes are in.
class Barrier {
 public:
  TILEWISE_INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  TILEWISE_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  TILEWISE_INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is over. On a new barrier, parity 1 passes at once.
  TILEWISE_INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }

  TILEWISE_INLINE void wait_or_trap(u32 parity, i64 cycles) {
    const i64 start = clock64();
    for (u32 over = 0; !over;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(over)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
      if (clock64() - start > cycles) __trap();
    }
  }

 private:
  u64 state_;
};

}  // namespace tilewise::cuda
