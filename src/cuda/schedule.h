// The order in which blocks take the strips, and which of those are split.
#pragma once

#include "cuda/config.h"

namespace tilewise::cuda {

// See WorkList. One list holds them all, or an equal share of them for each of several launches.
u32 owners_of(const Workload& workload);

// A tuned split is cut to this many parts, whose sums take memory. `blocks` run at once.
int most_tuned_parts(i64 strips, int blocks);

// Of a grouped sweep, on one multiprocessor.
int blocks_in_flight(const Workload& workload, const Sweep& sweep);

// All but its pointers.
WorkList work_list(const Workload& workload, const Sweep& sweep, const mask::TileMap& tiles, Machine machine);

// A grouped sweep's list, with its place in the workspace, and the launches that it needs.
struct GroupWork {
  GroupWork() = default;
  GroupWork(const Workload& workload, const Sweep& sweep, const mask::Plan& plan, Machine machine, Arena& workspace);

  GroupList list{};
  int shared_bytes = 0;
  i64 blocks = 0;  // enough for any lengths; those left over end at once
  i64 merging_blocks = 0;
  int merging_warps = 0;
};

}  // namespace tilewise::cuda
