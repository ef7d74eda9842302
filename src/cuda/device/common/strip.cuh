// The variant's tiles, and where a strip of them lies.
#pragma once

#include "cuda/device/ptx/launch.cuh"
#include "cuda/device/steps/fragment.cuh"

namespace tilewise::cuda {

using Element = Variant::Element;
constexpr FloatType kKeyType = Variant::kKeyType;
constexpr int kDim = Variant::kHeadDim;
constexpr int kValueDim = Variant::kValueDim;
constexpr int kQueries = Variant::kTileQueries;
constexpr int kKeys = Variant::kTileKeys;
constexpr int kDimWords = words_of(kDim, kKeyType);
constexpr scores::Kinds kTerms = Variant::kTerms;

// The plan's tiles. They differ from the loop's only in a grouped pass.
constexpr mask::Tiling kQueryTiling{false, Variant::kPlanQueries};
constexpr mask::Tiling kKeyTiling{true, Variant::kPlanKeys};

constexpr int kComputingWarps = Variant::kWarps;
constexpr int kComputingThreads = kComputingWarps * kWarp;

// A token beyond every sequence: loading there gives zeros, and nothing there is visible or stored.
constexpr int kNowhere = kMaxLength + 1;

constexpr i64 kWatchdogCycles = 20'000'000'000;

// A copy in which the compiler can see what the variant already says.
TILEWISE_INLINE mask::TileMap specialize(mask::TileMap tiles) {
  tiles.sequences.packed = Variant::kPacked;
  tiles.sequences.cached = Variant::kCached;
  tiles.sequences.paged = Variant::kPaged;
  tiles.stored = Variant::kStoredPlan;
  tiles.owned = Variant::kBackward ? kKeyTiling : kQueryTiling;
  tiles.visited = Variant::kBackward ? kQueryTiling : kKeyTiling;
  return tiles;
}

// The slice of another head. Without packing or a cache most of a slice is constant, and need not take registers.
TILEWISE_INLINE mask::Slice with_constants(const mask::TileMap& tiles, mask::Slice slice, int head) {
  slice.head = head;
  return Variant::kPacked || Variant::kCached ? slice : specialize(tiles).sequences.slice(slice.sequence, head);
}

// Unlike a memset, this lets the main loop start early.
extern "C" __global__ __launch_bounds__(kWarp) void reset_draws(u32* drawn) {
  let_next_kernel_start();
  await_previous_kernel();
  if (threadIdx.x == 0) *drawn = 0;
}

// A warp takes the next index of the work list.
TILEWISE_INLINE u32 draw(const WorkList& work) { return uniform(lane_index() == 0 ? atomicAdd(work.drawn, 1U) : 0); }

// Ordered, each strip waits for one after it, so the list is worked from its end.
TILEWISE_INLINE WorkList::Item item_drawn(const WorkList& work, u32 index) {
  return work[Variant::kOrdered ? work.size() - 1 - index : index];
}

// Ordered, the strips go by id and not by length, since each waits for its neighbour.
TILEWISE_INLINE mask::PlacedTile strip_of(const mask::TileMap& tiles, const WorkList& work, WorkList::Item item) {
  const int head = item.head * (Variant::kBackward ? max(work.group, 1) : 1);
  mask::PlacedTile strip =
      tiles.strip_with_id(item.batch, head, Variant::kOrdered ? item.rank : tiles.id_at(item.batch, head, item.rank));
  strip.exists = strip.exists && !tiles.is_decoding(strip.slice);
  return strip;
}

// What a walk reads.
struct PlanView {
  const Variant::Program& program;
  mask::TileMap tiles;  // specialized
  int heads = 1;        // that share a grouped walk
};

// A sequence's queries or keys from `token` on.
TILEWISE_INLINE RowSpan rows_from(mask::Slice slice, mask::Tiling side, int token, int head) {
  return {slice.batch, head, side.origin(slice) + token, side.origin(slice) + side.length(slice), slice.sequence};
}

}  // namespace tilewise::cuda
