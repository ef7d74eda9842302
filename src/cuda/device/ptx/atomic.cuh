// Global memory that blocks share: words through which they order their work, and sums that they add to.
#pragma once

#include "core/portable.h"

namespace tilewise::cuda {

TILEWISE_INLINE u32 load_acquire(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

TILEWISE_INLINE u32 fetch_max_acquire(u32* word, u32 value) {
  asm volatile("atom.acquire.gpu.global.max.u32 %0, [%1], %0;" : "+r"(value) : "l"(word) : "memory");
  return value;
}

TILEWISE_INLINE void store_release(u32* word, u32 value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

TILEWISE_INLINE void add_atomically(float* sum, float term) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(term) : "memory");
}

// In C++, each such condition would be a branch.
TILEWISE_INLINE void add_atomically_if(bool wanted, float* sum, float term) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted red.relaxed.gpu.global.add.f32 [%0], %1; }"
               :
               : "l"(sum), "f"(term), "r"(u32{wanted}));
}

// From Hopper on. Each float is atomic by itself.
TILEWISE_INLINE void add_atomically(float4* sums, float4 terms) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(sums), "f"(terms.x), "f"(terms.y), "f"(terms.z), "f"(terms.w)
               : "memory");
}

}  // namespace tilewise::cuda
