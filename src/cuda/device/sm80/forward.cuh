// The forward pass from Ampere on, for many queries: a strip is a tile of one head's.
#pragma once

#include "cuda/device/common/forward_results.cuh"
#include "cuda/device/sm80/block_walk.cuh"
#include "cuda/device/sm80/forward_loop.cuh"
#include "cuda/device/steps/masking.cuh"

namespace tilewise::cuda {

// Each warp draws its own bitmap, of whole words of queries.
constexpr int kBitmapRows = round_up(kOwnRows, mask::kWordBits);

struct Shared {
  Tile<kQueries, kDim> q;
  KeyValueSlots slots;
  Bitmap<kBitmapRows, kKeys, false> bitmap_of_warp[kComputingWarps];
  BlockWalk walk;
  TileTerms terms;
};
static_assert(sizeof(Shared) <= Variant::kSharedBytes);

// Its state is in shared memory, since the loop has no register to spare.
class HeadStrip {
 public:
  TILEWISE_INLINE HeadStrip(Shared& shared, const ForwardParams& params, const PlanView& plan)
      : shared_(shared),
        params_(params),
        plan_(plan),
        walk_(shared.walk),
        key_head_(walk_[0].head / params.work.group) {}

  TILEWISE_INLINE int first_row() const { return warp_ * kOwnRows; }
  TILEWISE_INLINE static int first_value() { return 0; }
  TILEWISE_INLINE const TileTerms& terms() const { return shared_.terms; }
  TILEWISE_INLINE bool has_visit(u32 turn) const { return uniform(walk_[turn].exists()); }
  TILEWISE_INLINE bool is_partial() const { return partial_; }

  TILEWISE_INLINE void load_queries(Tile<kQueries, kDim>& to) const { to.load(params_.q, walk_.own_rows(plan_)); }
  TILEWISE_INLINE void load_keys(KeyTile& to, u32 turn) const { to.load(params_.k, keys_of(turn)); }
  TILEWISE_INLINE void load_values(ValueTile& to, u32 turn) const { to.load(params_.v, keys_of(turn)); }

  TILEWISE_INLINE void begin_visit(u32 turn) {
    walk_.find(plan_, turn + 1);
    partial_ = uniform(walk_[turn].partial);
    if (!partial_) return;
    __syncwarp();
    shared_.bitmap_of_warp[warp_].draw<1>(plan_.program, slice_of(turn), first_query() + (first_row() & -kBitmapRows),
                                          walk_[turn].tile * kKeys, 0);
  }

  // A barrier lies before this, and one after.
  TILEWISE_INLINE void fill_terms(u32 turn) {
    if constexpr (kHasTileTerms) {
      shared_.terms.fill<kComputingThreads>(params_, slice_of(turn), first_query(), walk_[turn].tile * kKeys,
                                            thread_anew());
    }
  }

  TILEWISE_INLINE void score(Scores& products, int fragment) const {
    if constexpr (Variant::kHasScales) {
      const RowSpan rows = walk_.own_rows(plan_);
      const float descale = params_.scales.of_products(rows.sequence, rows.head);
      products.scale_rows({descale, descale});
    }
    products_to_scores(products, params_.terms, terms(), row_of(fragment));
  }

  TILEWISE_INLINE void hide(Scores& scores, int fragment) const {
    shared_.bitmap_of_warp[warp_].hide(scores, first_row() % kBitmapRows + fragment * kWarpRows, -infinity());
  }

  TILEWISE_INLINE static bool scout(Scores (& /*scores*/)[kFragments]) { return false; }

  TILEWISE_INLINE NegligibleGrowth negligible_growth(const Softmax& softmax, int fragment) const {
    return {softmax, terms(), row_of(fragment)};
  }

  TILEWISE_INLINE void end(const Softmax& softmax, const Output& out, int fragment) const {
    OutputSums sums{softmax, out};
    end_share(params_, sums, walk_.part(), warp_ * kFragments + fragment, walk_.own_rows(plan_, row_of(fragment)));
  }

 private:
  TILEWISE_INLINE int row_of(int fragment) const { return first_row() + fragment * kWarpRows; }
  TILEWISE_INLINE int first_query() const { return walk_.strip() * kQueries; }
  TILEWISE_INLINE mask::Slice slice_of(u32 turn) const { return walk_.slice(plan_, walk_[turn].head); }

  TILEWISE_INLINE RowSpan keys_of(u32 turn) const {
    return rows_from(walk_.slice(plan_, 0), kKeyTiling, walk_[turn].first_token(), key_head_);
  }

  Shared& shared_;
  const ForwardParams& params_;
  const PlanView& plan_;
  BlockWalk& walk_;
  const int key_head_;
  const int warp_ = warp_index();
  bool partial_ = false;
};

extern "C" __global__ __launch_bounds__(kComputingThreads, Variant::kResidentBlocks) void attention_forward(
    const __grid_constant__ ForwardParams params, const __grid_constant__ Variant::Program program) {
  Shared& shared = shared_memory<Shared>();
  const PlanView plan{program, specialize(params.tiles)};
  if (!shared.walk.start<1>(plan, params.work)) return;
  HeadStrip strip(shared, params, plan);
  run_strip(strip, shared.q, shared.slots, params);
}

}  // namespace tilewise::cuda
