#include "cuda/planning.h"

#include <cmath>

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
  module.launch("digest_tensors", warp_per(clamp<i64>(tasks, 1, kMostTasks)).early(), &maps, program.leaves.data());
  if (const auto& gate = plans.front().gate) {
    module.launch("bound_keys", warp_per(gate->tasks(mask::GateTest::kKeyBlocks)), &*gate);
    module.launch("keep_blocks", warp_per(gate->tasks(mask::GateTest::kQueryBlocks)), &*gate, program.leaves.data());
  }
  if (!plans.front().tiles.stored) return;
  module.launch("classify_tiles", Grid{maps.stored_strips(), kHelperThreads}.early(), &maps, program.leaves.data());
  module.launch("order_strips", warp_per(maps.stored_strips()).early(), &maps);
}

void launch_listing(const mask::TileLists& lists, mask::TileLists::Step step, const mask::Program& program,
                    const Stream& stream) {
  const Module module(stream, listing_source(program));
  if (step == mask::TileLists::Step::count) return module.launch("count_tiles", warp_per(lists.tasks(step)), &lists);
  module.launch("list_tiles", warp_per(lists.tasks(step)), &lists, program.leaves.data());
}

void launch_evictions(const mask::Evictions& job, const Stream& stream) {
  // Finding where a segment stands may take a look at every rank, so there must not be too many.
  const int segment = round_up(static_cast<int>(std::sqrt(job.keys)), kWarp);
  const Module module(stream, choosing_source());
  module.launch("rank_keys", warp_per(ceil_div<i64>(job.size(), kWarp)), &job);
  module.launch("evict_keys", warp_per(job.rows * ceil_div(job.keys, segment)), &job, &segment);
}

void launch_chunk_step(const mask::Chunks& job, mask::Chunks::Step step, const Stream& stream) {
  const Grid grid = mask::Chunks::takes_team(step) ? Grid{1, kWarp} : warp_per(ceil_div<i64>(job.tasks(step), kWarp));
  Module(stream, choosing_source()).launch("chunk_step", grid, &job, &step);
}

}  // namespace tilewise::cuda
