#pragma once

#include "cache/writes.h"

namespace tilewise::cuda {

// A block takes one token of k or v at a time.
extern "C" __global__ void write_tokens(const __grid_constant__ cache::Writes writes) {
  for (i64 task = blockIdx.x; task < writes.tasks(); task += gridDim.x) writes.run(task, threadIdx.x, blockDim.x);
}

}  // namespace tilewise::cuda
