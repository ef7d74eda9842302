// Keys that TMA fetches from a paged cache, in boxes that no page's end cuts. The whole loading warp takes part, so
// that its lanes can look the pages up together.
#pragma once

#include "cuda/device/sm90/tile.cuh"
#include "cuda/device/sm90/visit.cuh"

namespace tilewise::cuda {

// One visit's.
struct PagedKeys {
  int sequence = 0, length = 0, first = kNowhere, head = 0;

  // As load_turn.
  template <int Width, int Stages>
  TILEWISE_INLINE void load_turn(Ring<Tile<kKeys, Width>, Stages>& tiles, Turns<Stages>& turns, u32 turn,
                                 const TensorMap& map, CacheSteps steps, const mask::Pages& pages) const {
    const int box_keys = box_keys_of(pages.size.value, kKeys);
    TILEWISE_ROLLED
    for (int row = 0; row < kKeys; row += kWarp * box_keys) {
      const tma::Position own = source(steps, pages, row + lane_index() * box_keys);
      if (row == 0 && is_elected()) turns.expect(turn, sizeof(Tile<kKeys, Width>));
      TILEWISE_ROLLED
      for (int box = 0; box < kWarp && row + box * box_keys < kKeys; ++box) {
        const tma::Position at{from_lane(own.token, box), head, from_lane(own.batch, box), own.wrap};
        if (is_elected()) tiles[turn].load_rows(row + box * box_keys, map, at, turns.landed(turn));
      }
    }
  }

 private:
  TILEWISE_INLINE tma::Position source(CacheSteps steps, const mask::Pages& pages, int row) const {
    const int key = first + row;
    if (row < kKeys && key < length) {
      const auto [page, slot] = pages.row_of(sequence, key);
      if (page != mask::KeyRow::kNoPage)
        return ending_at(steps, page, slot, min(pages.size.value, slot + length - key), head);
    }
    return ending_at(steps, 0, 0, 0, head);
  }
};

}  // namespace tilewise::cuda
