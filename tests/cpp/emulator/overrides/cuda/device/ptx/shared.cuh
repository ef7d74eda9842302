// In place of cuda/device/ptx/shared.cuh.
#pragma once

#include "runtime/instructions.h"

namespace tilewise::cuda {

using emulator::finish_copies;
using emulator::shared_address;
using emulator::store_shared;

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::dynamic_shared_memory(sizeof(Layout)));
}

// Registers and global memory are touched here and not in the emulator, which is built without sanitizers.
template <bool Transposed>
[[gnu::noinline]] void load_matrices(u32* to, u32 row_address, int line = __builtin_LINE()) {
  u32 loaded[4];
  emulator::load_matrices(loaded, row_address, Transposed, line);
  for (int i = 0; i < 4; ++i) to[i] = loaded[i];
}

inline void start_copy(u32 to, const void* from, bool exist) {
  if (exist && reinterpret_cast<u64>(from) % sizeof(emulator::Vector) != 0) {
    emulator::fault("the source of cp.async is not aligned to 16 bytes");
  }
  emulator::start_copy(to, exist ? *static_cast<const emulator::Vector*>(from) : emulator::Vector{});
}

inline void start_streaming_copy(u32 to, const void* from, bool exist) { start_copy(to, from, exist); }

struct NamedBarrier {
  int number, threads;

  void sync(int line = __builtin_LINE()) const { emulator::sync_barrier(number, threads, line); }
  void arrive(int line = __builtin_LINE()) const { emulator::arrive_at_barrier(number, threads, line); }
};

}  // namespace tilewise::cuda
