// Keys that TMA fetches from a paged cache, in boxes that no page's end cuts. The whole loading warp takes part, so
// that its lanes can look the pages up together.
#pragma once

#include "cuda/device/sm90/tile.cuh"
#include "cuda/device/sm90/visit.cuh"

namespace tilewise::cuda {

// One visit's. Lane i knows where box i lies.
class PagedKeys {
  static constexpr int kBoxKeys = Variant::kBoxKeys;
  static constexpr int kBoxes = kKeys / kBoxKeys;
  static_assert(kBoxes <= kWarp);

 public:
  TILEWISE_INLINE PagedKeys(const mask::Pages& pages, mask::Slice slice, int first_key, int head) : head_(head) {
    const int key = first_key + min(lane_index(), kBoxes - 1) * kBoxKeys;
    if (key >= slice.keys) return;
    const mask::KeyRow row = pages.row_of(slice.sequence, key);
    if (!row.exists()) return;
    page_ = row.page, slot_ = row.slot;
    end_ = min(pages.size.value, row.slot + slice.keys - key);
  }

  // As load_turn. This warp gets few turns to issue, so it fetches several boxes' places at once.
  template <int Width, int Stages>
  TILEWISE_INLINE void load_turn(Ring<Tile<kKeys, Width>, Stages>& tiles, Turns<Stages>& turns, u32 turn,
                                 const TensorMap& map, CacheSteps steps) const {
    constexpr int kAtOnce = min(kBoxes, 8);
    const tma::Position own = ending_at(steps, page_, slot_, end_, head_);
    TILEWISE_UNROLL
    for (int first = 0; first < kBoxes; first += kAtOnce) {
      tma::Position at[kAtOnce];
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        at[i] = {from_lane(own.token, first + i), head_, from_lane(own.batch, first + i), own.wrap};
      }
      if (!is_elected()) continue;
      if (first == 0) turns.expect(turn, sizeof(Tile<kKeys, Width>));
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) tiles[turn].load_rows((first + i) * kBoxKeys, map, at[i], turns.landed(turn));
    }
  }

 private:
  int page_ = 0, slot_ = 0, end_ = 0;  // with no slot before the end, a box loads as zeros
  int head_ = 0;
};

}  // namespace tilewise::cuda
