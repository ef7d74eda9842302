// The threshold below which a tile's weights are not worth their products. A warp decides for its own rows.
#pragma once

#include "cuda/device/steps/softmax.cuh"
#include "cuda/device/steps/tile_terms.cuh"

namespace tilewise::cuda {

// Forward, a weight is at most its share of the sum so far. This needs no score, so it can run under their product.
class NegligibleGrowth {
 public:
  NegligibleGrowth() = default;

  template <class Terms>
  TILEWISE_INLINE NegligibleGrowth(const Softmax& softmax, const Terms& tile, int first_row) {
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Place at{first_row, half, 0};
      const float below = FastMath::log2(tile.negligible(at) * softmax.sum(half));
      below_[half] = tile.has_query(at) ? below : infinity();
    }
  }

  // A sum over any other keys of the same rows is a bound too, even before these rows have a pivot.
  template <class Terms>
  TILEWISE_INLINE void add_witness(const Softmax& witness, const Terms& tile, int first_row, Scale scale) {
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float below = FastMath::log2(tile.negligible({first_row, half, 0}) * witness.sum(half));
      witnessed_[half] = {witness.pivot(half), scale.log2, below};
    }
  }

  // For this lane. A NaN is never negligible: it must reach the output.
  TILEWISE_INLINE bool covers(const Softmax::Move& move) const {
    const auto covers_row = [&](int half) {
      return !move.sees_keys[half] || move.growth[half] <= below_[half] ||
             (Variant::kGrouped && witnessed_[half].covers(move.maximum[half]));
    };
    return covers_row(0) && covers_row(1);
  }

  // Whether this lane surely has a weight that counts, given the larger of zero and its scores.
  TILEWISE_INLINE bool is_exceeded(Largest from_zero, const Softmax& softmax, Scale scale) const {
    const auto in_row = [&](int half) {
      return from_zero.of_row[half] > 0 & (from_zero.of_row[half] - softmax.pivot(half)) * scale.log2 > below_[half];
    };
    return in_row(0) | in_row(1);
  }

  // Whether there is anything to skip.
  TILEWISE_INLINE bool sees_keys(const Softmax::Move& move) const {
    const auto sees = [&](int half) { return below_[half] != infinity() && move.sees_keys[half]; };
    return sees(0) || sees(1);
  }

 private:
  struct Witnessed {
    float pivot = -infinity(), log2_scale = 1, below = -infinity();

    // The tile that has the pivot stays, or a high threshold could leave a row nothing.
    TILEWISE_INLINE bool covers(float maximum) const {
      return maximum < pivot && (maximum - pivot) * log2_scale <= below;
    }
  };

  float below_[2] = {-infinity(), -infinity()};
  Witnessed witnessed_[2];
};

// All that NegligibleGrowth needs of the terms, which is the same for a whole strip.
struct StripThreshold {
  float weight = 0;
  int last_query = 0;

  TILEWISE_INLINE float negligible(Place /*at*/) const { return weight; }
  TILEWISE_INLINE bool has_query(Place at) const { return at.row() <= last_query; }
};

// Backward, the weights are exact. For this lane.
TILEWISE_INLINE bool are_negligible(Scores& weights, const TileTerms& tile) {
  const Largest largest = Largest::of(weights);
  return largest.of_row[0] < tile.negligible_weight && largest.of_row[1] < tile.negligible_weight;
}

// Where warps that share a product tell each other whether they could do without it. A barrier must lie between.
template <int Warps>
class alignas(Warps) Votes {
 public:
  TILEWISE_INLINE void cast(int warp, bool skips, bool by_this_lane = lane_index() == 0) {
    if (by_this_lane) needed_by_[warp] = !skips;
  }

  TILEWISE_INLINE bool skips(int warp) const { return !uniform(needed_by_[warp]); }
  TILEWISE_INLINE bool all_skip() const { return uniform(is_unanimous()); }

  // The same, for a single thread.
  TILEWISE_INLINE bool is_unanimous() const {
    u64 all = 0;
    memcpy(&all, needed_by_, Warps);
    return all == 0;
  }

 private:
  u8 needed_by_[Warps];
};

// A warp's share of TileCounts.
struct SkipCounter {
  u32 tested = 0, skipped = 0;

  TILEWISE_INLINE void count_kept() { ++tested; }

  // What the mask hides anyway is not the threshold's doing.
  TILEWISE_INLINE void count_skipped(bool lane_sees_keys) {
    const bool counts = any_lane(lane_sees_keys);
    tested += counts;
    skipped += counts;
  }

  TILEWISE_INLINE void report(u64* counts) const {
    if (counts == nullptr || lane_index() != 0) return;
    atomicAdd(counts, u64{tested});
    atomicAdd(counts + 1, u64{skipped});
  }
};

}  // namespace tilewise::cuda
