// A bias that comes by TMA, 64 queries at a time.
#pragma once

#include "cuda/device/sm90/tile.cuh"
#include "cuda/device/sm90/visit.cuh"
#include "cuda/device/steps/bias.cuh"

namespace tilewise::cuda {

// Without one it is empty, and as a base takes no room.
template <bool Needed = kBiasByTma>
class BiasSlots {
 public:
  TILEWISE_INLINE void init_bias() {}
  TILEWISE_INLINE void load_bias(u32, const TensorMap&, const scores::Floats&, mask::Slice, int, int) {}
  TILEWISE_INLINE void read_bias(u32, HeldBias&, int) {}
};

template <bool Needed>
  requires Needed
class BiasSlots<Needed> {
  // Forward, each warpgroup has one, and so its next tile has a whole visit in which to arrive.
  static constexpr int kSlots = kQueries / kWarpgroupRows;

 public:
  TILEWISE_INLINE void init_bias() { turns_.init(kComputingThreads / kSlots); }

  TILEWISE_INLINE void load_bias(u32 turn, const TensorMap& map, const scores::Floats& bias, mask::Slice slice,
                                 int query, int key) {
    const int entry = bias.stride[1] == 0 ? 0 : bias.heads_per_entry.into(slice.head);
    TILEWISE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const tma::Position at{query + slot * kWarpgroupRows, entry, bias.stride[0] == 0 ? 0 : slice.batch, 0};
      load_turn(tiles_, turns_, turn * kSlots + slot, map, at, key);
    }
  }

  TILEWISE_INLINE void read_bias(u32 turn, HeldBias& bias, int warp) {
    const u32 own_turn = turn * kSlots + (Variant::kBackward ? 0 : warp / 4);
    const int first = (Variant::kBackward ? warp : warp % 4) * kWarpRows;
    turns_.wait(own_turn);
    bias.take(tiles_[own_turn].template fragment<Variant::kBackward>(first));
    fence_for_async_access();
    turns_.release(own_turn);
  }

 private:
  Ring<Tile<kWarpgroupRows, Needed ? kKeys : 0>, kSlots> tiles_;
  Turns<kSlots> turns_;
};

}  // namespace tilewise::cuda
