// What TileTerms is to one head's tile, for rows of several heads and keys from anywhere. There are registers to spare
// here, so each lane reads what its own scores need.
#pragma once

#include "cuda/device/sm80/group/keys.cuh"

namespace tilewise::cuda {

class GroupTerms {
 public:
  TILEWISE_INLINE explicit GroupTerms(const GroupView& view) : view_(view) {}

  // For a strip that has visits: the padding has none, and no entry in any tensor.
  TILEWISE_INLINE void read_rows() {
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowTile::Row own = row(half);
      if constexpr (kTerms.gate != scores::Gate::none) alpha_[half] = inputs().alpha.at(slice(half), own.query, 0);
      if constexpr (kTerms.alibi) slope_[half] = inputs().alibi_slope(slice(half));
      if constexpr (kTerms.dropout) noise_[half] = inputs().noise(slice(half), false, own.query);
      if constexpr (kTerms.skips) negligible_[half] = inputs().negligible_weight(slice(half), own.query);
    }
  }

  // These loads run beside those of K.
  TILEWISE_INLINE void read_keys(const VisitKeys& keys) {
    position_ = keys.position;
    if constexpr (kTerms.gate != scores::Gate::none) {
      TILEWISE_UNROLL
      for (int i = 0; i < kKeysPerLane; ++i) {
        delta_.of_lane[i] = inputs().delta.at({keys.page.of_lane[i], keys.slot.of_lane[i]}, view_.tile.slice.head);
      }
    }
    if constexpr (kTerms.bias != scores::Bias::none) {
      const scores::Floats& bias = inputs().bias;
      const i64 rows[2] = {bias.offset(slice(0), row(0).query, 0), bias.offset(slice(1), row(1).query, 0)};
      bias_.for_each([&](float& x, int half, int column) {
        x = bias.at(rows[half] + position_.at({0, half, column}) * bias.stride[3]);
      });
    }
  }

  TILEWISE_INLINE float alpha(Place at) const { return alpha_[at.half]; }
  TILEWISE_INLINE float delta(Place at) const { return kTerms.gate == scores::Gate::none ? 0 : delta_.at(at); }
  TILEWISE_INLINE float slope(Place at) const { return slope_[at.half]; }
  TILEWISE_INLINE float negligible(Place at) const { return negligible_[at.half]; }
  TILEWISE_INLINE bool has_query(Place at) const { return at.row() < view_.tile.rows; }

  // As HeldBias.
  TILEWISE_INLINE float at(Place place, const GroupTerms& /*tile*/) const {
    return bias_.value[Scores::index(place.half, place.column)];
  }

  TILEWISE_INLINE float distance_at(Place at) const {
    return inputs().distance(view_.tile.slice, row(at.half).query, position_.at(at));
  }

  TILEWISE_INLINE u32 noise(Place at) const {
    return scores::element_noise(noise_[at.half], inputs().noise(slice(at.half), true, position_.at(at)));
  }

 private:
  TILEWISE_INLINE const scores::Inputs& inputs() const { return view_.params.terms; }
  TILEWISE_INLINE RowTile::Row row(int half) const { return view_.row(view_.first_row + lane_row(half)); }
  TILEWISE_INLINE mask::Slice slice(int half) const { return view_.slice(row(half).head); }

  const GroupView& view_;
  float alpha_[2] = {}, slope_[2] = {}, negligible_[2] = {};
  u32 noise_[2] = {};
  PerKey<int> position_{};
  PerKey<float> delta_{};
  Scores bias_{};
};

}  // namespace tilewise::cuda
