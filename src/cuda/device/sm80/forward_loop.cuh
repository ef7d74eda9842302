// The forward loop for every GPU from Ampere on. A block runs one strip, and each warp owns 16 or 32 of its rows.
//
// The Strip says what those rows are, and where each visit's keys come from: the queries of one head and consecutive
// keys (forward.cuh), or those of a whole group and keys from anywhere (group/forward.cuh).
#pragma once

#include "cuda/device/sm80/float8_products.cuh"
#include "cuda/device/sm80/key_value_slots.cuh"
#include "cuda/device/steps/scores.cuh"
#include "cuda/device/steps/skipping.cuh"

namespace tilewise::cuda {

using Output = Fragment<kOwnValues>;

// sums += a b, where b is part of k or v as it is stored.
template <class Sums, class Left, class Right>
TILEWISE_INLINE void add_stored_product(Sums& sums, const Left& a, Right b) {
  if constexpr (is_float8(kKeyType)) {
    add_widened_product(sums, a, b);
  } else {
    add_product(sums, a, b);
  }
}

// Turns scores into weights, and brings `out` to their scale. Returns whether the weights are worth a product. The
// fragments share each branch, and so hide each other's latencies.
template <class Strip>
TILEWISE_INLINE bool weigh(Scores (&scores)[kFragments], PackedFragment<kKeys> (&weights)[kFragments],
                           Softmax (&softmax)[kFragments], Output (&out)[kFragments], const ForwardParams& params,
                           const Strip& strip, SkipCounter& counter) {
  Softmax::Move moves[kFragments];
  bool moved = false, has_huge_pivot = false, matters = false, sees_keys = false;
  for_each_fragment([&](int i) {
    NegligibleGrowth negligible;
    if constexpr (kTerms.skips) negligible = strip.negligible_growth(softmax[i], i);
    moves[i] = softmax[i].follow(Largest::of(scores[i]), params.scale);
    moved |= moves[i].moved;
    has_huge_pivot |= moves[i].has_huge_pivot();
    matters |= !negligible.covers(moves[i]);
    sees_keys |= negligible.sees_keys(moves[i]);
  });
  if (any_lane(has_huge_pivot)) for_each_fragment([&](int i) { softmax[i].subtract_huge_pivots(scores[i], moves[i]); });
  const auto rescale = [&] {
    if (any_lane(moved)) for_each_fragment([&](int i) { out[i].scale_rows(moves[i].rescale); });
  };
  if (kTerms.skips && !any_lane(matters)) {
    counter.count_skipped(sees_keys);
    rescale();
    return false;
  }
  counter.count_kept();
  // The compiler spreads exponentials among the products that follow, unless a branch lies between. That takes
  // registers, and where there are none it costs more than it gains.
  constexpr bool kHasSpareRegisters = kFragments * (kKeys + kOwnValues) / 2 < 192;
  if constexpr (kHasSpareRegisters) rescale();
  for_each_fragment([&](int i) {
    softmax[i].weigh(scores[i], params.scale, moves[i]);
    drop_out(scores[i], params.terms, strip.terms(), strip.first_row() + i * kWarpRows);
    weights[i] = pack<Element>(scores[i]);
  });
  if constexpr (!kHasSpareRegisters) rescale();
  return true;
}

template <class Strip>
TILEWISE_INLINE void run_strip(Strip& strip, Tile<kQueries, kDim>& q, KeyValueSlots& slots,
                               const ForwardParams& params) {
  if (strip.has_visit(0)) {
    slots.start(strip);
    strip.load_queries(q);
  }

  Output out[kFragments] = {};
  Softmax softmax[kFragments];
  SkipCounter counter;
  for (u32 turn = 0; strip.has_visit(turn); ++turn) {
    strip.begin_visit(turn);

    slots.await_keys(strip, turn);
    strip.fill_terms(turn);
    Scores scores[kFragments] = {};
    add_stored_product(scores, q.rows(strip.first_row()), slots.keys(turn));
    slots.release_keys(strip, turn);

    for_each_fragment([&](int i) { strip.score(scores[i], i); });
    if (strip.is_partial()) for_each_fragment([&](int i) { strip.hide(scores[i], i); });
    if (strip.scout(scores)) continue;

    PackedFragment<kKeys> weights[kFragments];
    const bool matters = weigh(scores, weights, softmax, out, params, strip, counter);
    slots.await_values(strip, turn, matters);
    if (matters) add_stored_product(out, weights, slots.values(turn, strip.first_value()));
  }
  finish_copies();
  if (kTerms.skips && strip.first_value() == 0) counter.report(params.skip_counts);
  if constexpr (is_float8(kKeyType)) for_each_fragment([&](int i) { restore_columns(out[i]); });
  for_each_fragment([&](int i) { strip.end(softmax[i], out[i], i); });
}

}  // namespace tilewise::cuda
