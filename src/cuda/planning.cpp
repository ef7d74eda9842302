#include "cuda/planning.h"

#include "cuda/device/params.h"
#include "cuda/module.h"
#include "cuda/variant.h"

namespace tilewise::cuda {
namespace {

Grid warp_per(i64 count) { return {ceil_div<i64>(count, kHelperThreads / kWarp), kHelperThreads}; }

}  // namespace

void build_plans(std::span<const mask::Plan> plans, const Stream& stream) {
  const mask::Program& program = plans.front().program;
  const TileMaps maps{{plans.front().tiles, plans.back().tiles}, static_cast<int>(plans.size())};
  const Module module(stream, planning_source(program));
  constexpr i64 kMostTasks = 1 << 20;  // the rest are looped over
  const i64 tasks = max(program.digest_tasks, plans.back().tiles.last_strips_size() / kWarp);
  module.launch("digest_tensors", warp_per(clamp<i64>(tasks, 1, kMostTasks)), &maps, program.leaves.data());
  if (const auto& gate = plans.front().gate) {
    module.launch("bound_keys", warp_per(gate->tasks(mask::GateTest::kKeyBlocks)), &*gate);
    module.launch("keep_blocks", warp_per(gate->tasks(mask::GateTest::kQueryBlocks)), &*gate, program.leaves.data());
  }
  module.launch("classify_tiles", {maps.stored_strips(), kHelperThreads}, &maps, program.leaves.data());
  module.launch("order_strips", warp_per(maps.stored_strips()), &maps);
}

}  // namespace tilewise::cuda
