#include "cuda/schedule.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace tilewise::cuda {
namespace {

// How many owners' streams fit L2 together, evened out so that the last cohort is not a small one.
u32 cohort_size(const Workload& workload, const Sweep& sweep, i64 owners, Machine machine) {
  const Shape& shape = workload.shape;
  const bool forward = workload.pass == Pass::forward;
  // Forward, a group of owners streams K and V. Backward, each streams Q, dO and the sums of dQ of a group of heads.
  const i64 row_bytes = i64{bytes_of(sweep.types.keys)} * (shape.head_dim + shape.value_dim);
  const i64 dq_bytes = sweep.sums_dk ? i64{4} * shape.head_dim : 0;
  const i64 streamed = forward ? shape.keys * row_bytes : (row_bytes + dq_bytes) * shape.queries * shape.group();
  // Each half of the cache keeps its own copy of a line. Ordered strips wait for their neighbours, though, and a larger
  // cohort starts those further apart: that is worth some misses.
  const i64 tenths = sweep.ordered ? 7 : 4;
  const i64 budget = machine.l2_bytes * tenths / 10;
  i64 fitting = max<i64>(1, budget / max<i64>(1, streamed));
  if (workload.terms.bias_spans_batch && fitting < shape.batch) return static_cast<u32>(min(fitting, owners));
  const i64 together = workload.terms.bias_spans_batch ? shape.batch : 1;
  fitting = fitting / together * (forward ? max(1, shape.group()) : 1);
  const i64 units = ceil_div(owners, together);
  return static_cast<u32>(min(owners, ceil_div(units, max<i64>(1, ceil_div(units, fitting))) * together));
}

// The number of parts that ends `strips` equal strips soonest, when `blocks` run at once. Times are in visits.
int parts_to_fill(i64 strips, i64 visits, int blocks) {
  constexpr double kPerItem = 2;
  constexpr double kJoin = 4;
  constexpr double kJoinPerPart = 0.4;
  // Under a causal mask the longest strip is twice the mean, and once strips are long a split costs next to nothing.
  constexpr i64 kAlwaysSplit = 256;
  int best = 1;
  double best_time = visits < kAlwaysSplit ? static_cast<double>(visits) + kPerItem : HUGE_VAL;
  // Beyond two waves little is gained, and the parts' sums take memory.
  for (int parts = 2; strips * parts <= i64{2} * blocks; ++parts) {
    const auto waves = static_cast<double>(ceil_div<i64>(strips * parts, blocks));
    const double time =
        waves * (static_cast<double>(ceil_div<i64>(visits, parts)) + kPerItem) + kJoin + kJoinPerPart * parts;
    if (time < best_time) {
      best = parts;
      best_time = time;
    }
  }
  return best;
}

// Whether dQ goes through sm90/dq_writer.cuh.
bool is_single_hopper_sweep(const Sweep& sweep) { return sweep.is_hopper() && sweep.sums_dk && sweep.sums_dv; }

// Neighbouring strips share Q, dO and dQ in L2 only while they stay close, and with each head of a group they drift
// further apart.
int parts_for_heads(const Workload& workload, const Sweep& sweep) {
  constexpr int kMostChannels = 512, kLeastLength = 2048;
  const Shape& shape = workload.shape;
  const int channels = shape.group() * sweep.head_dim;
  const bool is_long = !workload.packed && min(workload.band_width, shape.queries) >= kLeastLength;
  if (!is_single_hopper_sweep(sweep) || !is_long) return 1;
  // Each part has fp32 sums of dK and dV, which should not dwarf those of dQ. Long rows do as well with fewer.
  if (shape.keys / 2 > shape.queries) return 1;
  // Ordered, a causal mask's longest strips also start last, so shorter parts end the pass sooner.
  const bool is_triangle = !workload.unmasked && workload.band_width >= shape.queries;
  if (sweep.ordered && is_triangle) return max(1, shape.group() / 2);
  if (channels <= kMostChannels) return 1;
  return ceil_div(channels, shape.queries < 8192 ? kMostChannels / 2 : kMostChannels);
}

void choose_splits(const Workload& workload, const Sweep& sweep, const mask::TileMap& tiles, int blocks,
                   WorkList& work) {
  // The shapes decide the split, and with it the rounding.
  if (work.size() == 0 || (workload.deterministic && workload.pass == Pass::forward)) return;
  // The parts of a strip would add to its keys' sums in any order.
  const scores::Kinds& terms = workload.terms.kinds;
  if (sweep.ordered && (terms.d_gate || terms.d_bias != scores::Bias::none)) return;
  const bool forward = workload.pass == Pass::forward;
  const int streamed = forward ? min(workload.shape.keys, workload.band_width > 0 ? workload.band_width : kMaxLength)
                               : workload.shape.queries;
  const i64 most_visits = i64{ceil_div(streamed, tiles.visited.size)} * (forward ? 1 : work.group);

  if (const int parts = workload.config.splits; parts > 0) {
    work.first_parts = work.later_parts = min(parts, most_tuned_parts(work.size(), blocks));
  } else {
    const int to_fill = std::cmp_less(work.size(), blocks) ? parts_to_fill(work.size(), most_visits, blocks) : 1;
    const int for_heads = parts_for_heads(workload, sweep);
    work.splits_heads = for_heads > 1 && for_heads >= to_fill;
    work.first_parts = work.later_parts = max(to_fill, for_heads);
  }
  if (workload.band_width == 0) {
    // A sink or a global token makes one strip far longer than the rest, and with few owners it would outlast them all.
    // Ordered, it runs last and alone, so its parts should fill the GPU.
    constexpr int kLeastVisits = 16;
    const u32 for_outliers = sweep.ordered ? blocks : blocks / 4;
    work.first_parts =
        max(work.first_parts, static_cast<u32>(min<i64>(for_outliers / work.owners, most_visits / kLeastVisits)));
  }
}

// Of each owner.
u32 leading_places(const Workload& workload, const Sweep& sweep, const WorkList& work) {
  const u32 outlier = work.first_parts > 1 ? work.first_parts : 0;
  if (sweep.ordered) return work.splits_heads ? 0 : outlier;
  // Equal strips stay in step, and would all wait for each tile's first term of dQ (sm90/dq_writer.cuh). One that goes
  // ahead stores them all. It has nobody to share its loads with, which short strips do not repay.
  constexpr i64 kLeastVisits = 96;
  const bool stay_in_step = is_single_hopper_sweep(sweep) && workload.unmasked && !workload.packed &&
                            i64{work.group} * ceil_div(workload.shape.queries, sweep.tile.queries) >= kLeastVisits;
  return max(max(outlier, work.strips / 64), stay_in_step ? min(work.strips, 1U) : 0U);
}

// Where sequences with few queries have a sweep of their own, the order starts with the strips of the others.
int most_strips(const Workload& workload, const Sweep& sweep, const mask::TileMap& tiles) {
  if (sweep.served.begin == 0 || tiles.strips > mask::TileMap::kSortWindow) return tiles.strips;
  const int queries = workload.shape.queries;
  return min(tiles.strips, queries / tiles.owned.size + queries / sweep.served.begin);
}

}  // namespace

int most_tuned_parts(i64 strips, int blocks) {
  constexpr i64 kMostWaves = 4;
  return static_cast<int>(max<i64>(1, kMostWaves * blocks / max<i64>(1, strips)));
}

// Each has about one tile of keys in flight, and more than this only leaves more to merge.
int blocks_in_flight(const Workload& workload, const Sweep& sweep) {
  constexpr int kBytesInFlight = 64 << 10;
  const int of_block = sweep.tile.keys * sweep.head_dim * bytes_of(sweep.types.keys);
  const bool is_tuned = workload.config.tile_queries == 0 && workload.config.blocks > 0;
  return min(sweep.resident_blocks, is_tuned ? workload.config.blocks : ceil_div(kBytesInFlight, of_block));
}

u32 owners_of(const Workload& workload) {
  const Shape& shape = workload.shape;
  return static_cast<u32>(i64{shape.batch} * (workload.pass == Pass::forward ? shape.heads : shape.kv_heads));
}

WorkList work_list(const Workload& workload, const Sweep& sweep, const mask::TileMap& tiles, Machine machine) {
  const Shape& shape = workload.shape;
  const int heads = workload.pass == Pass::forward ? shape.heads : shape.kv_heads;
  const Terms& terms = workload.terms;
  // Batch entries that share a bias run together, so that it and its gradient pass through L2 once.
  bool by_batch = terms.bias_spans_batch;
  i64 owners = owners_of(workload);
  // For a fixed order of the additions to that gradient, though, owners that share it need launches of their own.
  if (sweep.ordered && terms.kinds.d_bias == scores::Bias::per_element) {
    by_batch = terms.bias_spans_kv_heads;
    owners = i64{terms.bias_spans_batch ? 1 : shape.batch} * (terms.bias_spans_kv_heads ? 1 : heads);
  }
  WorkList work{.owners = static_cast<u32>(owners),
                .heads = static_cast<u32>(heads),
                .strips = static_cast<u32>(most_strips(workload, sweep, tiles)),
                .group = shape.group(),
                .batches = static_cast<u32>(by_batch ? shape.batch : 0),
                .first_parts = 1,
                .later_parts = 1,
                .cohort = cohort_size(workload, sweep, owners, machine)};
  const u32 blocks = machine.multiprocessors * sweep.resident_blocks;
  choose_splits(workload, sweep, tiles, static_cast<int>(blocks), work);
  // An ordered pass works the list from its end, so this would not be its last.
  if (!sweep.ordered && work.size() > 0) {
    const u32 running_together = work.splits_heads ? work.strips : work.places();
    work.last_cohort = clamp(ceil_div(blocks, running_together), work.cohort, work.owners);
  }
  work.lead = leading_places(workload, sweep, work);
  return work;
}

GroupWork::GroupWork(const Workload& workload, const Sweep& sweep, const mask::Plan& plan, Machine machine,
                     Arena& workspace) {
  const Shape& shape = workload.shape;
  const i64 group = shape.group();
  const i64 tile_rows = sweep.tile.queries;
  const i64 owners = group == 0 ? 0 : i64{shape.batch} * shape.kv_heads;
  const i64 sequences = workload.packed ? workload.sequences + 1 : 1;  // of an owner
  const i64 queries = min<i64>(shape.queries, sequences * (sweep.served.end - 1));
  const i64 runs = workload.indices_per_query ? queries : most_strips(workload, sweep, plan.tiles);
  const i64 tiles = owners * ((queries * group + runs * (tile_rows - 1)) / tile_rows);
  const i64 rows = clamp<i64>(group * (workload.indices_per_query ? 1 : queries), 1, tile_rows);
  const int fit = blocks_in_flight(workload, sweep);
  // No more than that may fit.
  shared_bytes = max(sweep.shared_bytes(), (machine.shared_bytes + kReservedBytes) / (fit + 1));
  // A last wave of fewer, small blocks loses less than finer parts would cost.
  constexpr int kFewBlocks = 4;
  const int counted = tiles > i64{fit} * machine.multiprocessors ? min(fit, kFewBlocks) : fit;
  const int resident = machine.multiprocessors * counted;
  const int candidates = workload.indexed ? plan.indices.count : shape.keys;
  const int entries = plan.tiles.stored && plan.tiles.entries > 1 ? shape.kv_heads : 1;
  const i64 strips = owners == 0 ? 0 : i64{shape.batch} * entries * plan.tiles.strips;

  i64 parts = 0;  // of split tiles
  i64 sums = 0;
  if (sweep.fixed_splits) {
    // A split sequence has at most this many for all of its queries together.
    const i64 most = GroupList::fixed_parts(max(1, sweep.served.begin), candidates);
    const i64 of_queries = most == 1 ? 0 : min(most * queries, sequences * GroupList::kMostFixedParts);
    parts = owners * of_queries * ceil_div(group, tile_rows);
    sums = owners * of_queries * group;
  } else if (const i64 visits = ceil_div(candidates, workload.indexed ? sweep.tile.keys : plan.tiles.visited.size);
             visits > 1) {
    // No strip gets more than 4/3 of a wave.
    const double per_block = min<double>(GroupList::kMostPartsPerBlock, 1.34 * static_cast<double>(strips));
    parts = min(static_cast<i64>(per_block * resident), tiles * min<i64>(visits, GroupList::kMostParts));
    sums = parts * rows;
  }
  const i64 split_tiles = min(tiles, parts / 2);
  blocks = tiles + parts;

  // A warp merges 8 parts at a time. How many warps there are decides the order of the sum.
  const i64 parts_of_equals = sweep.fixed_splits ? GroupList::kMostFixedParts : resident / max<i64>(1, tiles);
  merging_warps = static_cast<int>(clamp<i64>(ceil_div<i64>(parts_of_equals, 8), 2, GroupList::kMostMergingWarps));
  constexpr int kMergingWarpsAtOnce = 24;  // on a multiprocessor
  const i64 at_once = i64{machine.multiprocessors} * kMergingWarpsAtOnce / merging_warps;
  merging_blocks = min(split_tiles, ceil_div(at_once, rows)) * rows;

  list = {.served = sweep.served,
          .group = mask::Divisor::of(max(1, shape.group())),
          .batch = shape.batch,
          .entries = entries,
          .alike = shape.kv_heads / max(1, entries),
          .strips = static_cast<int>(strips),
          .reach = workload.band_width + shape.queries,
          .resident = resident,
          .most_rows = static_cast<int>(rows),
          .dealt = workspace.take<GroupedStrip>(sweep.deals_itself ? 0 : strips),
          .totals = workspace.take<Amounts>(1),
          .split_tiles = workspace.take<RowTile>(split_tiles),
          .sums = workspace.take<float>(sums * sweep.value_dim),
          .row_sums = workspace.take<RowSum>(sums)};
}

}  // namespace tilewise::cuda
