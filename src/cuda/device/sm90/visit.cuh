// A visit is one step of a main loop: one tile of one strip.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/ptx/tma.cuh"

namespace tilewise::cuda {

struct VisitFlags {
  static constexpr u32 kFirst = 1, kLast = 2;  // of its strip
  static constexpr u32 kPartial = 4;
  static constexpr u32 kEmpty = 8;  // the only visit of a strip without tiles, which still has zeros to write
  static constexpr u32 kStop = 16;  // an empty visit that belongs to no strip, and ends the stream

  u32 bits;

  TILEWISE_INLINE bool first() const { return bits & kFirst; }
  TILEWISE_INLINE bool last() const { return bits & kLast; }
  TILEWISE_INLINE bool partial() const { return bits & kPartial; }
  TILEWISE_INLINE bool empty() const { return bits & kEmpty; }
  TILEWISE_INLINE bool stop() const { return bits & kStop; }
};

struct alignas(16) Visit {
  mask::Slice slice;
  int query, key;      // the tile's first tokens, in its sequence
  int part;            // where a split strip leaves its result, or WorkList::kWhole
  int previous_strip;  // see Step
};

// A warpgroup owns 64 queries forward and 64 keys backward. One more feeds them.
constexpr int kGroups = kComputingThreads / kWarpgroup;
constexpr int kThreads = kWarpgroup + kComputingThreads;
static_assert(kGroups * kWarpgroupRows == (Variant::kBackward ? kKeys : kQueries));

// Of each thread. A block starts with as many as it can have, in equal shares of whole eights.
constexpr int computing_registers(int feeding) {
  return ((1 << 16) / kThreads / 8 * 8 * (kGroups + 1) - feeding) / kGroups / 8 * 8;
}

// A page's tokens from `slot` on. TMA reads zeros from `end` on; see `tensor_map`.
TILEWISE_INLINE tma::Position ending_at(CacheSteps steps, int page, int slot, int end, int head) {
  return {kPackedSpan - end + slot, head, page * steps.page + end * steps.token, kPackedSpan};
}

// Where TMA finds a sequence's queries or keys from `token` on. It reads zeros past their end.
TILEWISE_INLINE tma::Position source(mask::Slice slice, mask::Tiling side, int token, int head) {
  if constexpr (!Variant::kPacked) return {token, head, slice.batch, 0};
  return ending_at({0, 1}, 0, side.origin(slice) + token, side.origin(slice) + side.length(slice), head);
}

// The same for the rows of k or of v, which may be in a cache without pages.
TILEWISE_INLINE tma::Position key_source(CacheSteps steps, mask::Slice slice, int key, int head) {
  return Variant::kCached ? ending_at(steps, slice.sequence, key, slice.keys, head)
                          : source(slice, kKeyTiling, key, head);
}

}  // namespace tilewise::cuda
