// Softmax over a row that arrives a tile at a time, and its weights recomputed for the backward pass.
#pragma once

#include "cuda/device/steps/fragment.cuh"
#include "cuda/device/steps/math.cuh"

namespace tilewise::cuda {

// One fused instruction gives score * scale - pivot * scale, but keeps the rounding error of the second product.
// Beyond this size that would show, so such rows subtract the pivot first.
TILEWISE_INLINE bool is_huge(float scaled_pivot) { return fabsf(scaled_pivot) > 1024; }

// The factor for weights that move to another pivot. Equal infinities have no difference.
TILEWISE_INLINE float to_pivot(float from, float to, Scale scale) {
  return from == to ? 1 : fast_exp2((from - to) * scale.log2);
}

// Of a lane's own scores in each of its two rows.
struct Largest {
  float of_row[2];

  template <int Columns>
  TILEWISE_INLINE static Largest of(Fragment<Columns>& scores) {
    float chains[2][2];  // two a row, for latency
    scores.for_each([&](float x, int half, int column) {
      float& chain = chains[half][column % 2];
      chain = column < 2 ? x : max_or_nan(chain, x);
    });
    return {{max_or_nan(chains[0][0], chains[0][1]), max_or_nan(chains[1][0], chains[1][1])}};
  }

  TILEWISE_INLINE float of_whole_row(int half) const {
    const float of_pair = max_or_nan(of_row[half], from_partner(of_row[half], 1));
    return max_or_nan(of_pair, from_partner(of_pair, 2));
  }
};

// The state of a lane's two rows.
class Softmax {
  // The pivot follows the maximum only once that outgrows it by a factor of 2^8, so most steps leave the output alone.
  static constexpr float kSlack = 8;

 public:
  // What a tile did to the pivots.
  struct Move {
    float rescale[2];  // for sums of earlier weights
    float shift[2];
    float maximum[2];
    float growth[2];  // log2 of the tile's largest weight, by the pivots before it
    bool sees_keys[2];
    bool moved;  // whether `follow` left `rescale` not all ones

    TILEWISE_INLINE bool has_huge_pivot() const { return is_huge(shift[0]) || is_huge(shift[1]); }
  };

  // A tile goes through `follow`, `subtract_huge_pivots` if there are any, and `weigh`. That turns its scores into
  // weights relative to the pivots.
  TILEWISE_INLINE Move follow(Largest largest, Scale scale) {
    Move move{};
    auto& [rescale, shift, maxima, growth, sees_keys, moved] = move;
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float maximum = maxima[half] = largest.of_whole_row(half);
      growth[half] = (maximum - pivot_[half]) * scale.log2;
      sees_keys[half] = maximum != -infinity();
      const bool outgrown = growth[half] > kSlack;
      rescale[half] = outgrown ? fast_exp2(-growth[half]) : 1;
      pivot_[half] = outgrown ? maximum : pivot_[half];
      sum_[half] *= rescale[half];
      shift[half] = pivot_[half] == -infinity() ? 0 : pivot_[half] * scale.log2;
      moved |= outgrown;
    }

    return move;
  }

  // If this holds in all lanes, `follow` would move no pivot and find no huge one, and `stay` can take its place.
  TILEWISE_INLINE bool has_room_for(Largest bound, Scale scale) const {
    const auto in_row = [&](int half) {
      return (bound.of_row[half] - pivot_[half]) * scale.log2 <= kSlack & !is_huge(pivot_[half] * scale.log2);
    };
    return in_row(0) & in_row(1);
  }

  TILEWISE_INLINE Move stay(Scale scale) const {
    return {.rescale = {1, 1}, .shift = {pivot_[0] * scale.log2, pivot_[1] * scale.log2}};
  }

  // As `stay`, but it also tells how this lane's own scores stand to the pivots.
  TILEWISE_INLINE Move compare(Largest largest, Scale scale) const {
    Move move = stay(scale);
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      move.growth[half] = (largest.of_row[half] - pivot_[half]) * scale.log2;
      move.sees_keys[half] = largest.of_row[half] != -infinity();
    }
    return move;
  }

  // For weights with little range, the pivots follow the tile's maxima down too. `floor` keeps them near enough to the
  // highest so far that no sum overflows.
  TILEWISE_INLINE Move follow_closely(Largest largest, Scale scale, float (&floor)[2]) {
    constexpr float kDeepest = 40;
    Move move{};
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float maximum = move.maximum[half] = largest.of_whole_row(half);
      move.growth[half] = (maximum - pivot_[half]) * scale.log2;
      move.sees_keys[half] = maximum != -infinity();
      const float pivot = move.sees_keys[half] ? fmaxf(maximum, floor[half]) : pivot_[half];
      floor[half] = fmaxf(floor[half], maximum - kDeepest * scale.doubling);
      move.rescale[half] = to_pivot(pivot_[half], pivot, scale);
      move.shift[half] = pivot == -infinity() ? 0 : pivot * scale.log2;
      pivot_[half] = pivot;
      sum_[half] *= move.rescale[half];
    }
    return move;
  }

  template <int Columns>
  TILEWISE_INLINE void subtract_huge_pivots(Fragment<Columns>& scores, Move& move) const {
    scores.for_each([&](float& x, int half, int) { x -= is_huge(move.shift[half]) ? pivot_[half] : 0; });
    for (float& x : move.shift) x = is_huge(x) ? 0 : x;
  }

  // Returns a sum that is known halfway, for a caller that must order other work after that.
  template <int Columns>
  TILEWISE_INLINE float weigh(Fragment<Columns>& scores, Scale scale, const Move& move) {
    float halfway = 0;
    scores.for_each([&](float& x, int half, int column) {
      x = fast_exp2(x * scale.log2 - move.shift[half]);
      sum_[half] += x;
      if (column < Columns / 2) halfway = sum_[0] + sum_[1];
    });
    for (float& sum : sum_) pin_register(sum);  // or the additions sink out from under the running product
    return halfway;
  }

  // For a caller that weighs a tile itself: the sum of this lane's weights, relative to the pivot.
  TILEWISE_INLINE void add(int half, float weights) { sum_[half] += weights; }

  // Takes in the state of the same rows over other keys. Each side's sums of weights then need its factors.
  TILEWISE_INLINE void absorb(const Softmax& other, Scale scale, float (&own_factor)[2], float (&other_factor)[2]) {
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float pivot = fmaxf(pivot_[half], other.pivot_[half]);
      own_factor[half] = to_pivot(pivot_[half], pivot, scale);
      other_factor[half] = to_pivot(other.pivot_[half], pivot, scale);
      sum_[half] = sum_[half] * own_factor[half] + other.sum_[half] * other_factor[half];
      pivot_[half] = pivot;
    }
  }

  TILEWISE_INLINE float sum(int half) const { return sum_over_lanes<4>(sum_[half]); }

  TILEWISE_INLINE float pivot(int half) const { return pivot_[half]; }
  TILEWISE_INLINE RowSum total(int half) const { return {pivot_[half], sum(half)}; }

 private:
  float pivot_[2] = {-infinity(), -infinity()};
  float sum_[2] = {0, 0};  // of this lane's columns
};

// Enters a row into its tile's terms, and returns whether it needs its pivot. A row without keys gets zero weights.
template <int Queries>
TILEWISE_INLINE bool set_row(RowTermsAndPivots<Queries>& tile, int row, Normalizer normalizer, float delta,
                             Scale scale) {
  RowTerms<Queries>& terms = tile.terms;
  const float shift = normalizer.pivot * scale.log2;
  const bool is_empty = normalizer.remainder == -infinity();
  tile.pivot[row] = is_huge(shift) ? normalizer.pivot : 0;
  terms.offset[row] = is_empty ? infinity() : normalizer.remainder * kLog2E + (is_huge(shift) ? 0 : shift);
  terms.delta[row] = is_empty ? 0 : delta;
  return is_huge(shift);
}

// A fragment's columns are queries, each with a term. These are the lane's two among the eight from 8 i on.
template <int Queries>
TILEWISE_INLINE float2 pair_of(const float (&terms)[Queries], int i) {
  return reinterpret_cast<const float2*>(terms + lane_column())[4 * i];
}

// The same terms, read ahead into registers.
template <int Queries>
struct HeldTerms {
  float2 pairs[Queries / 8];

  TILEWISE_INLINE void read(const float (&terms)[Queries]) {
    TILEWISE_UNROLL
    for (int i = 0; i < Queries / 8; ++i) pairs[i] = pair_of(terms, i);
  }
};

template <int Queries>
TILEWISE_INLINE float2 pair_of(const HeldTerms<Queries>& terms, int i) {
  return terms.pairs[i];
}

// Calls f(value, half, column, term).
template <int Queries, class Terms, class F>
TILEWISE_INLINE void for_each_with(Fragment<Queries>& fragment, const Terms& terms, F f) {
  fragment.for_each([&](float& x, int half, int column) {
    const float2 pair = pair_of(terms, column / 8);
    f(x, half, column, column % 2 == 0 ? pair.x : pair.y);
  });
}

// Only for a tile that has pivots.
template <int Queries>
TILEWISE_INLINE void subtract_pivots(Fragment<Queries>& scores, const RowTermsAndPivots<Queries>& tile) {
  for_each_with(scores, tile.pivot, [](float& x, int, int, float pivot) { x -= pivot; });
}

template <int Queries, class Offsets>
TILEWISE_INLINE void scores_to_weights(Fragment<Queries>& scores, const Offsets& offsets, Scale scale) {
  for_each_with(scores, offsets, [&](float& x, int, int, float offset) { x = fast_exp2(x * scale.log2 - offset); });
}

// Turns the gradient of the weights into that of the logits.
template <int Queries>
TILEWISE_INLINE void through_softmax(Fragment<Queries>& gradient, Fragment<Queries> weights,
                                     const RowTerms<Queries>& terms) {
  for_each_with(gradient, terms.delta,
                [&](float& x, int half, int column, float delta) { x = weights.at(half, column) * (x - delta); });
}

}  // namespace tilewise::cuda
