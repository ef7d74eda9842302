// The steps behind top-k and the gather.
#pragma once

#include "cuda/device/warp_team.cuh"
#include "mask/chunks.h"
#include "mask/evictions.h"

namespace tilewise::cuda {

extern "C" __global__ __launch_bounds__(kHelperThreads) void rank_keys(const __grid_constant__ mask::Evictions job) {
  const i64 index = warp_in_grid() * kWarp + lane_index();
  if (index < job.size()) job.prepare(index);
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void evict_keys(const __grid_constant__ mask::Evictions job,
                                                                        int segment) {
  const int segments = ceil_div(job.keys, segment);
  const i64 row = warp_in_grid() / segments;
  const int first = static_cast<int>(warp_in_grid() % segments) * segment;
  if (row < job.rows) job.walk<WarpTeam>(row, {first, min(first + segment, job.keys)});
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void chunk_step(const __grid_constant__ mask::Chunks job,
                                                                        mask::Chunks::Step step) {
  const i64 task = warp_in_grid() * kWarp + lane_index();
  if (mask::Chunks::takes_team(step) || task < job.tasks(step)) job.run<WarpTeam>(step, task);
}

}  // namespace tilewise::cuda
