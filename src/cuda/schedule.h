// The order in which blocks take the strips, and which of those are split.
#pragma once

#include "cuda/config.h"

namespace tilewise::cuda {

// See WorkList. One list holds them all, or an equal share of them for each of several launches.
u32 owners_of(const Workload& workload);

// All but its pointers.
WorkList work_list(const Workload& workload, const Sweep& sweep, const mask::TileMap& tiles, Machine machine);

}  // namespace tilewise::cuda
