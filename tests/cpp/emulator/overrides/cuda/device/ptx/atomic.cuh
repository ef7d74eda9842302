// In place of cuda/device/ptx/atomic.cuh.
#pragma once

#include "runtime/instructions.h"

namespace tilewise::cuda {

inline u32 load_acquire(const u32* word) {
  const u32 value = *word;
  emulator::give_way(false);
  return value;
}

inline u32 fetch_max_acquire(u32* word, u32 value) { return atomicMax(word, value); }

inline void store_release(u32* word, u32 value) { emulator::exchange(word, value); }

// In global memory this instruction has no subnormals.
inline void add_atomically(float* sum, float term) {
  using emulator::flush_subnormal;
  *sum = flush_subnormal(flush_subnormal(*sum) + flush_subnormal(term));
}

inline void add_atomically_if(bool wanted, float* sum, float term) {
  if (wanted) add_atomically(sum, term);
}

// Only Hopper has it, so a kernel that calls it does not link.
void add_atomically(float4* sums, float4 terms);

}  // namespace tilewise::cuda
