// The steps of mask/tile_lists.h. A warp takes a task.
#pragma once

#include "cuda/device/warp_team.cuh"
#include "mask/tile_lists.h"

namespace tilewise::cuda {

extern "C" __global__ __launch_bounds__(kHelperThreads, 1) void count_tiles(const
                                                                            __grid_constant__ mask::TileLists lists) {
  if (warp_in_grid() < lists.tasks(mask::TileLists::Step::count)) lists.count<WarpTeam>(warp_in_grid());
}

extern "C" __global__ __launch_bounds__(kHelperThreads, 1) void list_tiles(const
                                                                           __grid_constant__ mask::TileLists lists,
                                                                           const
                                                                           __grid_constant__ Variant::Program program) {
  if (warp_in_grid() < lists.tasks(mask::TileLists::Step::fill)) lists.fill<WarpTeam>(program, warp_in_grid());
}

}  // namespace tilewise::cuda
