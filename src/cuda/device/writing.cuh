#pragma once

#include "cache/writes.h"

namespace tilewise::cuda {

// A block takes one token of k or v at a time.
template <bool MayQuantize>
TILEWISE_INLINE void run_writes(const cache::Writes& writes) {
  for (i64 task = blockIdx.x; task < writes.tasks(); task += gridDim.x) {
    writes.run<MayQuantize>(task, threadIdx.x, blockDim.x);
  }
}

// Quantizing takes half as many registers again, which would cost a copy a third of its blocks.
extern "C" __global__ void copy_tokens(const __grid_constant__ cache::Writes writes) { run_writes<false>(writes); }
extern "C" __global__ void write_tokens(const __grid_constant__ cache::Writes writes) { run_writes<true>(writes); }

}  // namespace tilewise::cuda
