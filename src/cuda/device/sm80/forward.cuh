// The forward pass for every GPU from Ampere on. A block runs one strip, and each warp owns 16 or 32 of its queries.
//
// K and V have one slot each: V arrives under Q K^T, and the next K under softmax and P V.
#pragma once

#include "cuda/device/common/forward_results.cuh"
#include "cuda/device/sm80/block_walk.cuh"
#include "cuda/device/sm80/tile.cuh"
#include "cuda/device/steps/masking.cuh"
#include "cuda/device/steps/scores.cuh"
#include "cuda/device/steps/skipping.cuh"

namespace tilewise::cuda {

// Each warp draws its own bitmap, of whole words of queries.
constexpr int kBitmapRows = round_up(kOwnRows, mask::kWordBits);

struct Shared {
  Tile<kQueries, kDim> q;
  Tile<kKeys, kDim> k;
  Tile<kKeys, kValueDim> v;
  Bitmap<kBitmapRows, kKeys, false> bitmap_of_warp[kComputingWarps];
  BlockWalk walk;
  TileTerms terms;
};
static_assert(sizeof(Shared) <= Variant::kSharedBytes);

// Turns scores into weights, and brings `out` to their scale. Returns whether the weights are worth a product. The
// fragments share each branch, and so hide each other's latencies.
TILEWISE_INLINE bool weigh(Scores (&scores)[kFragments], PackedFragment<kKeys> (&weights)[kFragments],
                           Softmax (&softmax)[kFragments], Fragment<kValueDim> (&out)[kFragments],
                           const ForwardParams& params, const TileTerms& terms, int first_row, SkipCounter& counter) {
  Softmax::Move moves[kFragments];
  bool moved = false, has_huge_pivot = false, matters = false, sees_keys = false;
  for_each_fragment([&](int i) {
    NegligibleGrowth negligible;
    if constexpr (kTerms.skips) negligible = {softmax[i], terms, first_row + i * kWarpRows};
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
  constexpr bool kHasSpareRegisters = kFragments * (kKeys + kValueDim) / 2 < 192;
  if constexpr (kHasSpareRegisters) rescale();
  for_each_fragment([&](int i) {
    softmax[i].weigh(scores[i], params.scale, moves[i]);
    drop_out(scores[i], params.terms, terms, first_row + i * kWarpRows);
    weights[i] = pack<Element>(scores[i]);
  });
  if constexpr (!kHasSpareRegisters) rescale();
  return true;
}

extern "C" __global__ __launch_bounds__(kComputingThreads, Variant::kResidentBlocks) void attention_forward(
    const __grid_constant__ ForwardParams params, const __grid_constant__ Variant::Program program) {
  Shared& shared = shared_memory<Shared>();
  const PlanView plan{program, specialize(params.tiles)};
  BlockWalk& walk = shared.walk;
  if (!walk.start<1>(plan, params.work)) return;

  const int warp = warp_index();
  const int first_row = warp * kOwnRows;
  const int key_head = walk[0].head / params.work.group;
  const auto keys_of = [&](u32 turn) {
    return rows_from(walk.slice(plan, 0), kKeyTiling, walk[turn].first_token(), key_head);
  };
  if (walk[0].exists()) {
    shared.q.load(params.q, walk.own_rows(plan));
    shared.k.load(params.k, keys_of(0));
  }

  Fragment<kValueDim> out[kFragments] = {};
  Softmax softmax[kFragments];
  SkipCounter counter;
  for (u32 turn = 0; uniform(walk[turn].exists()); ++turn) {
    walk.find(plan, turn + 1);
    const bool partial = uniform(walk[turn].partial);
    auto& bitmap = shared.bitmap_of_warp[warp];
    if (partial) {
      __syncwarp();
      bitmap.draw<1>(program, walk.slice(plan, walk[turn].head), walk.strip() * kQueries + (first_row & -kBitmapRows),
                     walk[turn].tile * kKeys, 0);
    }

    // ---- Q K^T, while V arrives
    await_copies();
    shared.v.load(params.v, keys_of(turn));
    if constexpr (kHasTileTerms) {
      shared.terms.fill<kComputingThreads>(params, walk.slice(plan, walk[turn].head), walk.strip() * kQueries,
                                           walk[turn].tile * kKeys, thread_anew());
    }
    Scores scores[kFragments] = {};
    add_product(scores, shared.q.rows(first_row), shared.k.rows());

    // ---- Softmax and P V, while the next K arrives
    await_copies();
    shared.k.load(params.k, keys_of(turn + 1));
    for_each_fragment(
        [&](int i) { products_to_scores(scores[i], params.terms, shared.terms, first_row + i * kWarpRows); });
    if (partial) {
      for_each_fragment([&](int i) { bitmap.hide(scores[i], first_row % kBitmapRows + i * kWarpRows, -infinity()); });
    }
    PackedFragment<kKeys> weights[kFragments];
    if (weigh(scores, weights, softmax, out, params, shared.terms, first_row, counter)) {
      add_product(out, weights, shared.v.columns());
    }
  }
  finish_copies();
  if constexpr (kTerms.skips) counter.report(params.skip_counts);

  for_each_fragment([&](int i) {
    OutputSums sums{softmax[i], out[i]};
    end_share(params, sums, walk.part(), warp * kFragments + i, walk.own_rows(plan, first_row + i * kWarpRows));
  });
}

}  // namespace tilewise::cuda
