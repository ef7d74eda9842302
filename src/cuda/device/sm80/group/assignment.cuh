// How a block learns its rows and its part. In general a kernel before it has dealt the strips. Where they differ only
// in their lengths, each block can deal for itself in less time than that launch would take.
#pragma once

#include "cuda/device/ptx/launch.cuh"
#include "cuda/device/sm80/group/dealing.cuh"

namespace tilewise::cuda {

// A strip's rows, cut into tiles. The queries of a run have the same keys, and so may share one.
struct RowCut {
  TILEWISE_INLINE RowCut(const GroupParams& params, int queries)
      : runs(params.indices.per_query ? queries : 1),
        rows_per_run((params.indices.per_query ? 1 : queries) * params.list.group.value),
        tiles_per_run(ceil_div(rows_per_run, kQueries)) {}

  TILEWISE_INLINE int tiles() const { return runs * tiles_per_run; }
  TILEWISE_INLINE int rows() const { return runs * rows_per_run; }

  TILEWISE_INLINE Demand demand(const GroupList& list, int visits) const {
    return {visits, list.alike * tiles(), list.alike * rows()};
  }

  int runs, rows_per_run, tiles_per_run;
};

struct Assignment {
  RowTile tile;
  int part;
  int split_tile;  // its place among those, if it is one
};

// Neighbours differ in their head of k: blocks that run together then read the same tokens, and the same pages of
// memory.
TILEWISE_INLINE Assignment assignment_in(const GroupedStrip& strip, const GroupParams& params) {
  const GroupList& list = params.list;
  const RowCut cut(params, strip.queries);
  const u32 block = blockIdx.x - strip.before.blocks;
  const u32 index = block % (list.alike * cut.tiles());
  const int head = index % list.alike;
  const int run = index / list.alike / cut.tiles_per_run;
  const int row_in_run = index / list.alike % cut.tiles_per_run * kQueries;
  const int row = run * cut.rows_per_run + row_in_run;
  RowTile tile{.slice = strip.slice,
               .first_query = strip.first_query + list.group.into(row),
               .first_head = row - list.group.into(row) * list.group.value,
               .rows = min(kQueries, cut.rows_per_run - row_in_run),
               .parts = strip.parts,
               .first_sums = strip.before.sums + (head * cut.rows() + row) * strip.parts};
  tile.slice.head += head * list.group.value;
  return {tile, static_cast<int>(block / (list.alike * cut.tiles())),
          strip.before.split_tiles + static_cast<int>(index)};
}

// It only steers the split, so it need not be exact. count() gives the tiles that the mask leaves.
template <class Count>
TILEWISE_INLINE int visits_of(const GroupParams& params, int queries, int keys, Count count) {
  const int candidates = Variant::kIndexed && keys > 0 ? params.indices.count : keys;
  if constexpr (Variant::kFixedSplits) return GroupList::fixed_parts(queries, candidates);
  return Variant::kIndexed || keys == 0 ? ceil_div(candidates, kKeys) : count();
}

// ---- By each warp for itself

TILEWISE_INLINE bool deal_to_self(const GroupParams& params, const mask::Sequences& sequences, GroupedStrip& strip) {
  constexpr int kPerLane = GroupList::kMostSelfDealt / kWarp;
  const GroupList& list = params.list;
  const auto for_each_turn = [&](auto f) {
    TILEWISE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarp >= list.batch) break;
      f(i, i * kWarp + lane_index());
    }
  };
  // All loads go out before the first is used.
  i64 lengths[kPerLane];
  if (const mask::Integers& from = sequences.lengths; Variant::kCached && from.data != nullptr) {
    from.with_elements([&](const auto* elements) {
      for_each_turn(
          [&](int i, int sequence) { lengths[i] = elements[min(sequence, list.batch - 1) * from.stride[3]]; });
    });
  } else {
    for_each_turn([&](int i, int) { lengths[i] = sequences.keys; });
  }
  int visits[kPerLane];
  for_each_turn([&](int i, int) {
    const auto keys = static_cast<int>(clamp<i64>(lengths[i], 0, sequences.keys));
    visits[i] =
        visits_of(params, sequences.queries, keys, [&] { return ceil_div(min(keys, list.reach), kKeyTiling.size); });
  });

  const RowCut cut(params, sequences.queries);
  const auto for_own = [&](auto f) {
    for_each_turn(
        [&](int i, int sequence) { f(sequence, sequence < list.batch ? cut.demand(list, visits[i]) : Demand{}); });
  };
  struct {
    int sequence, parts;
    Amounts before;
  } found{};
  const Amounts totals = deal<DealingWarp>(list, for_own, [&](int sequence, int parts, Amounts before, Amounts own) {
    if (blockIdx.x - before.blocks < static_cast<u32>(own.blocks)) found = {sequence, parts, before};
  });
  if (blockIdx.x == 0 && threadIdx.x == 0) *list.totals = totals;

  u32 finder = lanes_where(found.parts > 0);
  if (finder == 0) return false;
  found = WarpTeam::from_rank(found, pop_lowest(finder));
  strip = {sequences.slice(found.sequence, 0), 0, sequences.queries, 0, found.parts, found.before};
  return true;
}

// ---- By a kernel of one block

// Takes runs of tiles that are all alike, and narrows them where the mask has an edge.
TILEWISE_INLINE int count_visits(const PlanView& plan, mask::PlacedTile strip) {
  const int tiles = plan.tiles.tiles_in(strip.slice);
  int visits = 0;
  for (int first = 0, run = tiles; first < tiles;) {
    run = min(run, tiles - first);
    const mask::Cover found =
        mask::cover(plan.program, strip.slice, plan.tiles.rect(strip.slice, strip.tile, first, run));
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

TILEWISE_INLINE GroupedStrip describe_strip(const GroupParams& params, const PlanView& plan, int index) {
  const GroupList& list = params.list;
  const mask::TileMap& tiles = plan.tiles;
  const int head = index % list.entries * list.alike * list.group.value;
  const int batch = index / list.entries % list.batch;
  // Where a group's heads differ, any one's order will do.
  const int id = tiles.id_at(batch, head, index / list.entries / list.batch);
  const mask::PlacedTile strip = tiles.strip_with_id(batch, head, id);
  const mask::Slice slice = strip.slice;
  if (!strip.exists || slice.queries < list.served.begin || slice.queries >= list.served.end) return {};

  const mask::Interval queries = tiles.owned.span(slice, strip.tile);
  const int visits = visits_of(params, slice.queries, tiles.sequences.is_padding(slice) ? 0 : slice.keys, [&] {
    if (!tiles.stored) return count_visits(plan, strip);
    int most = 0;
    for (int other = head; other < head + list.group.value; other += tiles.heads_per_entry.value) {
      most = max(most, tiles.counts[tiles.first_stored(batch, other) + id]);
    }
    return most;
  });
  return {slice, queries.begin, queries.end - queries.begin, visits, 1, {}};
}

extern "C" __global__ __launch_bounds__(GroupList::kDealingThreads, 1) void deal_strips(
    const __grid_constant__ GroupParams params, const __grid_constant__ Variant::Program program) {
  if constexpr (!Variant::kDealsItself) {
    await_previous_kernel();
    let_next_kernel_start();
    const GroupList& list = params.list;
    const int share = ceil_div<int>(list.strips, blockDim.x);
    const mask::Interval own{static_cast<int>(threadIdx.x) * share, min<int>((threadIdx.x + 1) * share, list.strips)};
    for (int index = own.begin; index < own.end; ++index) {
      list.dealt[index] = describe_strip(params, {program, specialize(params.tiles)}, index);
    }
    const auto for_own = [&](auto f) {
      TILEWISE_ROLLED
      for (int index = own.begin; index < own.end; ++index) {
        f(index, RowCut(params, list.dealt[index].queries).demand(list, list.dealt[index].visits));
      }
    };
    const Amounts totals = deal<DealingBlock>(list, for_own, [&](int index, int parts, Amounts before, Amounts) {
      list.dealt[index].parts = parts;
      list.dealt[index].before = before;
    });
    if (threadIdx.x == 0) *list.totals = totals;
  }
}

// The last strip that starts at or before this block. The lanes look at 32 candidates at once.
TILEWISE_INLINE bool find_dealt(const GroupList& list, GroupedStrip& strip) {
  const int blocks = list.totals->blocks;
  int first = 0;
  for (int count = list.strips; count > 1;) {
    const int step = ceil_div(count, kWarp);
    const int own = lane_index() * step;
    const int passed = bit_count(lanes_where(own < count && list.dealt[first + own].before.blocks <= blockIdx.x)) - 1;
    if (blockIdx.x >= blocks) return false;
    first += passed * step;
    count = min(step, count - passed * step);
  }
  strip = list.dealt[first];
  return blockIdx.x < blocks;
}

}  // namespace tilewise::cuda
