// A visit's weights, from its scores until their product with V in the next turn.
#pragma once

#include "cuda/device/ptx/float8.cuh"
#include "cuda/device/steps/softmax.cuh"
#include "cuda/device/steps/tile_terms.cuh"

namespace tilewise::cuda {

// The larger of zero and a lane's own scores in each row, in half the instructions of Largest::of: positive floats are
// in the order of their bits, and Hopper takes the largest of three integers at once.
TILEWISE_INLINE Largest largest_from_zero(Scores& scores) {
  int chains[2][2] = {};  // two a row, for latency
  scores.for_each([&](float x, int half, int column) {
    int& chain = chains[half][column / 8 % 2];
    chain = max(chain, __float_as_int(x));
  });
  return {{__int_as_float(max(chains[0][0], chains[0][1])), __int_as_float(max(chains[1][0], chains[1][1]))}};
}

template <bool Float8>
struct WeightsOf;

template <>
struct WeightsOf<false> {
  static constexpr float kUnit = 1;

  PackedFragment<kKeys> packed{};

  TILEWISE_INLINE static bool can_defer(float /*descale*/, Scale /*scale*/) { return false; }
  TILEWISE_INLINE static void start_strip() {}

  TILEWISE_INLINE static Largest largest_of(Scores& scores, float /*descale*/) { return Largest::of(scores); }

  TILEWISE_INLINE static Softmax::Move follow(Scores& scores, Largest largest, Softmax& softmax, Scale scale) {
    Softmax::Move move = softmax.follow(largest, scale);
    move.moved = any_lane(move.moved);  // the warp rescales together
    if (any_lane(move.has_huge_pivot())) softmax.subtract_huge_pivots(scores, move);
    return move;
  }

  TILEWISE_INLINE static float weigh(Scores& scores, Softmax& softmax, Softmax::Move& move, Scale scale,
                                     float /*descale*/) {
    return softmax.weigh(scores, scale, move);
  }

  TILEWISE_INLINE void take(Scores& weights) { packed = pack<Element>(weights); }
  TILEWISE_INLINE void skip() { packed = {}; }
};

// e4m3 spans only 2^18, so a long tail of small weights would vanish beside one large. Each visit's therefore have its
// own maxima as their pivots, near the top of that range.
template <>
struct WeightsOf<true> {
  static constexpr int kTop = 8;
  static constexpr float kUnit = 1.0F / (1 << kTop);  // what a packed weight of 1 is worth

  PackedFragment<kKeys / 2> packed{};
  float rescale[2] = {};  // which `out` still lacks
  float floor[2] = {};

  // Whether the exponent can take the descale for free. The scores then come here without it.
  TILEWISE_INLINE static bool can_defer(float descale, Scale scale) {
    return !kTerms.changes_scores() && descale * scale.log2 > 0x1p-100F && descale * scale.log2 < 0x1p100F;
  }

  TILEWISE_INLINE void start_strip() { floor[0] = floor[1] = -infinity(); }

  TILEWISE_INLINE static Largest largest_of(Scores& scores, float descale) {
    Largest largest = Largest::of(scores);
    for (float& x : largest.of_row) x = __fmul_rn(x, descale);
    return largest;
  }

  TILEWISE_INLINE Softmax::Move follow(Scores& /*scores*/, Largest largest, Softmax& softmax, Scale scale) {
    const Softmax::Move move = softmax.follow_closely(largest, scale, floor);
    rescale[0] = move.rescale[0], rescale[1] = move.rescale[1];
    return move;
  }

  TILEWISE_INLINE static float weigh(Scores& scores, Softmax& softmax, Softmax::Move& move, Scale scale,
                                     float descale) {
    if (any_lane(move.has_huge_pivot())) {
      scores.for_each([&](float& x, int, int) { x = __fmul_rn(x, descale); });
      softmax.subtract_huge_pivots(scores, move);
      descale = 1;
    }
    const float factor = descale * scale.log2;
    float sum[2] = {};
    scores.for_each([&](float& x, int half, int column) {
      x = fast_exp2(x * factor + (kTop - move.shift[half]));
      sum[half] = column == 0 ? x : sum[half] + x;
    });
    softmax.add(0, sum[0] * kUnit), softmax.add(1, sum[1] * kUnit);
    return 0;  // no product runs meanwhile
  }

  TILEWISE_INLINE void take(Scores& weights) {
    TILEWISE_UNROLL
    for (int i = 0; i < packed.kSize; ++i) {
      const auto at = [&](int column) { return weights.at(i % 2, i / 2 * 16 + column); };
      packed.value[i] = pack_e4m3(at(0), at(1), at(8), at(9));
    }
  }

  TILEWISE_INLINE void skip() { packed = {}, rescale[0] = rescale[1] = 1; }
};

using Weights = WeightsOf<is_float8(kKeyType)>;

}  // namespace tilewise::cuda
