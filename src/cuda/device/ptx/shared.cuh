// Shared memory, the ways in and out of it, and the barriers that every GPU has.
#pragma once

#include "core/portable.h"

namespace tilewise::cuda {

template <class Layout>
TILEWISE_INLINE Layout& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

TILEWISE_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

TILEWISE_INLINE void store_shared(u32 address, u32 value) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements, into to[0] to to[3]. Lane l gives the address of row l % 8 of matrix l / 8,
// and gets two elements of each matrix's row l / 4 or, if Transposed, of that column.
template <bool Transposed>
TILEWISE_INLINE void load_matrices(u32* to, u32 row_address) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row_address)
                 : "memory");
  }
}

// The reverse, from Hopper on.
TILEWISE_INLINE void store_matrices(u32 row_address, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// Starts copying 16 aligned bytes from global memory. Unless they `exist`, it writes zeros and reads nothing.
TILEWISE_INLINE void start_copy(u32 to, const void* from, bool exist) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
      :
      : "r"(to), "l"(from), "r"(u32{exist})
      : "memory");
}

// The same for bytes that nobody will read again. They leave L2 first, and so spare the code and the tables in it.
TILEWISE_INLINE void start_streaming_copy(u32 to, const void* from, bool exist) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }"
      :
      : "r"(to), "l"(from), "r"(u32{exist}), "l"(policy)
      : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
TILEWISE_INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One of the block's 16 hardware barriers, for `threads` of its threads. Number 0 is __syncthreads'.
struct NamedBarrier {
  int number, threads;

  TILEWISE_INLINE void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
  TILEWISE_INLINE void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
};

}  // namespace tilewise::cuda
