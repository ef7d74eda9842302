// A split strip runs as several parts on different blocks. Each leaves its warps' registers in the workspace, and a
// second kernel adds them up in a fixed order and ends the strip as the main loop would have.
#pragma once

#include "cuda/device/common/strip.cuh"

namespace tilewise::cuda {

// A share is 16 rows of one of a strip's results: O, dK or dV.
constexpr int kSharesPerResult = (Variant::kBackward ? kKeys : kQueries) / kWarpRows;
constexpr int kShares = kSharesPerResult * (Variant::kSumsDk && Variant::kSumsDv ? 2 : 1);

template <class Sums>
TILEWISE_INLINE WarpImage<Sums>& share_of_part(const WorkList& work, int part, int share) {
  static_assert(sizeof(WarpImage<Sums>) * kShares == Variant::kPartBytes);
  return static_cast<WarpImage<Sums>*>(work.part_sums)[part * kShares + share];
}

// Where a main loop ends a share. `part` may be WorkList::kWhole.
template <class Params, class Sums, class Store = DirectStore>
TILEWISE_INLINE void end_share(const Params& params, Sums& sums, int part, int share, RowSpan rows, Store store = {}) {
  if (part != WorkList::kWhole) {
    share_of_part<Sums>(params.work, part, share).store(sums);
  } else if (!rows.is_empty()) {
    sums.end(params, share, rows, store);
  }
}

// For a block of one warp, of which there is one for each share of each split strip.
template <class Sums, class Params>
TILEWISE_INLINE void join_parts(const Params& params) {
  const mask::TileMap tiles = specialize(params.tiles);
  const int share = blockIdx.x % kShares;
  const WorkList::Item item = params.work.split_strip(blockIdx.x / kShares);
  const mask::PlacedTile strip = strip_of(tiles, params.work, item);
  const int token = strip.tile * tiles.owned.size + share % kSharesPerResult * kWarpRows;
  const RowSpan rows = rows_from(strip.slice, tiles.owned, token, item.head);
  if (!strip.exists || rows.is_empty()) return;

  Sums sums = share_of_part<Sums>(params.work, item.part, share).load();
  for (u32 i = 1; i < item.parts; ++i) sums.add(params, share_of_part<Sums>(params.work, item.part + i, share));
  sums.end(params, share, rows, DirectStore{});
}

}  // namespace tilewise::cuda
