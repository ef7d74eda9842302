// The two launches that a gate's threshold adds to planning, between its first and second. A warp takes a task.
#pragma once

#include "cuda/device/planning.cuh"
#include "mask/gate.h"

namespace tilewise::cuda {

extern "C" __global__ __launch_bounds__(kHelperThreads, 1) void bound_keys(const
                                                                           __grid_constant__ mask::GateTest gate) {
  if (warp_in_grid() < gate.tasks(mask::GateTest::kKeyBlocks)) gate.bound_keys<WarpTeam>(warp_in_grid());
}

extern "C" __global__ __launch_bounds__(kHelperThreads, 1) void keep_blocks(
    const __grid_constant__ mask::GateTest gate, const __grid_constant__ Variant::Program program) {
  if (warp_in_grid() >= gate.tasks(mask::GateTest::kQueryBlocks)) return;
  const auto [tested, skipped] = gate.keep_blocks<WarpTeam>(program, warp_in_grid());
  if (tested > 0 && lane_index() < 2) {
    atomicAdd(static_cast<u64*>(gate.counts) + lane_index(), static_cast<u64>(lane_index() == 0 ? tested : skipped));
  }
}

}  // namespace tilewise::cuda
