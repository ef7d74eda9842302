// Writes a GroupList. Each strip gets parts in proportion to the tiles that it visits, so that all blocks have about
// the same work, whatever the lengths and the mask.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/warp_team.cuh"

namespace tilewise::cuda {

// One of the plan's strips, for all the heads of a group, and its cutting into row tiles.
class GroupedStrip {
 public:
  // Neighbours differ in their head of k: blocks that run together then read the same tokens, and the same pages of
  // memory.
  TILEWISE_INLINE GroupedStrip(const GroupParams& params, const mask::TileMap& tiles, int index)
      : group_(params.list.group.value) {
    const GroupList& list = params.list;
    const int head = index % list.kv_heads * group_;
    const int batch = index / list.kv_heads % list.batch;
    const int rank = index / list.kv_heads / list.batch;
    if (rank >= tiles.strips) return;
    // Where a group's heads differ, any one's order will do, and each has every id.
    id_ = tiles.id_at(batch, head, rank);
    const mask::PlacedTile strip = tiles.strip_with_id(batch, head, id_);
    slice_ = strip.slice;
    if (!strip.exists || slice_.queries < list.served.begin || slice_.queries >= list.served.end) return;
    const mask::Interval queries = tiles.owned.span(slice_, strip.tile);
    first_query_ = queries.begin;
    queries_ = queries.end - queries.begin;
    together_ = params.indices.per_query ? 1 : queries_;
  }

  TILEWISE_INLINE int rows() const { return queries_ * group_; }
  TILEWISE_INLINE int row_tiles() const { return queries_ / together_ * tiles_per_run(); }

  TILEWISE_INLINE RowTile row_tile(int index) const {
    const int first = index % tiles_per_run() * kQueries;
    return {.slice = slice_,
            .first_query = first_query_ + index / tiles_per_run() * together_ + first / group_,
            .first_head = first % group_,
            .rows = min(kQueries, together_ * group_ - first)};
  }

  // It only steers the split, so it need not be exact.
  TILEWISE_INLINE int visits(const GroupParams& params, const PlanView& plan) const {
    if (queries_ == 0 || plan.tiles.tiles_in(slice_) == 0) return 0;
    if constexpr (Variant::kIndexed) return ceil_div(params.indices.count, kKeys);
    if constexpr (!Variant::kStoredPlan) return count_visits(plan);
    int most = 0;
    for (int head = slice_.head; head < slice_.head + group_; head += plan.tiles.heads_per_entry.value) {
      most = max(most, plan.tiles.counts[plan.tiles.first_stored(slice_.batch, head) + id_]);
    }
    return most;
  }

  TILEWISE_INLINE int parts(const GroupParams& params, int visits, u64 all_visits) const {
    if constexpr (Variant::kFixedSplits) {
      return GroupList::fixed_parts(slice_.queries, Variant::kIndexed ? params.indices.count : slice_.keys);
    }
    // Each part scouts, which must not cost more than a threshold saves.
    constexpr int kLeastVisits = kTerms.skips ? 8 : 1;
    // Rounded down, so that the parts of all strips fit the GPU at once.
    const auto share = static_cast<int>(u64(visits) * params.list.blocks / max<u64>(1, all_visits));
    return clamp(min(share, visits / kLeastVisits), 1, GroupList::kMostParts);
  }

 private:
  TILEWISE_INLINE int tiles_per_run() const { return ceil_div(together_ * group_, kQueries); }

  // Takes runs of tiles that are all alike, and narrows them where the mask has an edge.
  TILEWISE_INLINE int count_visits(const PlanView& plan) const {
    const int tiles = plan.tiles.tiles_in(slice_);
    int visits = 0;
    for (int first = 0, run = tiles; first < tiles;) {
      run = min(run, tiles - first);
      const mask::Rect rect = plan.tiles.rect(slice_, first_query_ / kQueryTiling.size, first, run);
      const mask::Cover found = mask::cover(plan.program, slice_, rect);
      if (found.mixed() && run > 1) {
        run /= 2;
      } else {
        visits += found.some_visible ? run : 0;
        first += run;
        run += ceil_div(run, 2);
      }
    }
    return visits;
  }

  mask::Slice slice_{};
  int group_, id_ = 0;
  int first_query_ = 0, queries_ = 0;
  int together_ = 1;  // the queries of a run, which have the same keys and so may share a tile
};

// Adds the amounts of a warp's lanes to the totals, and returns where each lane's start.
TILEWISE_INLINE GroupList::Counts claim(GroupList::Counts& totals, GroupList::Counts amounts) {
  const auto claim_one = [](int& total, int amount) {
    const int end = WarpTeam::scan(amount, [](int a, int b) { return a + b; });
    return from_lane(lane_index() == kWarp - 1 ? atomicAdd(&total, end) : 0, kWarp - 1) + end - amount;
  };
  return {claim_one(totals.whole_tiles, amounts.whole_tiles), claim_one(totals.split_tiles, amounts.split_tiles),
          claim_one(totals.parts, amounts.parts), claim_one(totals.sums, amounts.sums)};
}

// One block. Its warps fill the list in any order, on which no result depends.
extern "C" __global__ __launch_bounds__(GroupList::kDealingThreads, 1) void deal_strips(
    const __grid_constant__ GroupParams params, const __grid_constant__ Variant::Program program) {
  __shared__ u64 all_visits;
  __shared__ GroupList::Counts totals;
  const GroupList& list = params.list;
  const PlanView plan{program, specialize(params.tiles)};
  const int strips = list.batch * list.kv_heads * plan.tiles.strips;
  if (threadIdx.x == 0) all_visits = 0, totals = {};
  __syncthreads();

  u64 own_visits = 0;
  for (int index = threadIdx.x; index < strips; index += blockDim.x) {
    const GroupedStrip strip(params, plan.tiles, index);
    const int visits = list.visits[index] = strip.visits(params, plan);
    own_visits += u64(visits) * strip.row_tiles();
  }
  own_visits = WarpTeam::reduce(own_visits, [](u64 a, u64 b) { return a + b; });
  if (lane_index() == 0) atomicAdd(&all_visits, own_visits);
  __syncthreads();

  for (int index = threadIdx.x; index - lane_index() < strips; index += blockDim.x) {
    const GroupedStrip strip(params, plan.tiles, index);
    const int count = strip.row_tiles();
    const int parts = count == 0 ? 1 : strip.parts(params, list.visits[index], all_visits);
    const int split = parts == 1 ? 0 : 1;
    GroupList::Counts next =
        claim(totals, {(1 - split) * count, split * count, split * count * parts, split * strip.rows() * parts});
    for (int i = 0; i < count; ++i) {
      RowTile tile = strip.row_tile(i);
      tile.parts = parts, tile.first_part = next.parts, tile.first_sums = next.sums;
      list.tiles[parts == 1 ? list.most_tiles - 1 - next.whole_tiles - i : next.split_tiles + i] = tile;
      if (parts == 1) continue;
      for (int part = 0; part < parts; ++part) list.tile_of_part[next.parts++] = next.split_tiles + i;
      next.sums += tile.rows * parts;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *list.counts = totals;
}

}  // namespace tilewise::cuda
