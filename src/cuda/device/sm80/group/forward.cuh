// The forward pass for few queries, for indices and for large head dims, on every GPU. A strip's rows are queries of
// all the heads that share a head of k, so K and V are read once. Strips are split evenly over the GPU, and merged.
//
// A block may be as small as one warp. Its loads then wait for each other, but a multiprocessor holds enough such
// blocks to keep memory busy.
#pragma once

#include "cuda/device/sm80/forward_loop.cuh"
#include "cuda/device/sm80/group/assignment.cuh"
#include "cuda/device/sm80/group/results.cuh"
#include "cuda/device/sm80/group/terms.cuh"

namespace tilewise::cuda {

static_assert(kFragments == 1);

struct Shared {
  Tile<kQueries, kDim> q;
  KeyValueSlots slots;
};
static_assert(sizeof(Shared) <= Variant::kSharedBytes);

class GroupStrip {
 public:
  TILEWISE_INLINE GroupStrip(const GroupView& view, int part, int first_value)
      : view_(view), walk_(view, part), terms_(view), part_(part), first_value_(first_value) {
    next_ = walk_.next(view_, next_scouts_);
    if (next_.exists()) terms_.read_rows();
  }

  TILEWISE_INLINE int first_row() const { return view_.first_row; }
  TILEWISE_INLINE int first_value() const { return first_value_; }
  TILEWISE_INLINE const GroupTerms& terms() const { return terms_; }
  TILEWISE_INLINE bool has_visit(u32 /*turn*/) const { return next_.exists(); }
  TILEWISE_INLINE bool is_partial() const { return keys_.partial; }

  TILEWISE_INLINE void load_queries(Tile<kQueries, kDim>& to) {
    const Rows& q = view_.params.q;
    const mask::Slice slice = view_.tile.slice;
    const auto offset_of = [&](int index) -> i64 {
      const RowTile::Row row = view_.row(index);
      return index < view_.tile.rows ? q.offset(slice.batch, slice.first_query + row.query, row.head) : -1;
    };
    if constexpr (is_float8(kKeyType)) {
      const float descale = view_.params.scales.of_products(slice.sequence, slice.head) * kWidenedUnit<kKeyType>;
      const NarrowedQueries queries(q.columns, [&](int half) {
        const i64 offset = offset_of(first_row() + lane_row(half));
        return offset < 0 ? nullptr : q.data + offset;
      });
      if (first_value_ == 0) to.store(queries.rows, first_row());
      descale_[0] = queries.unit[0] * descale, descale_[1] = queries.unit[1] * descale;
    } else {
      to.gather(q, [&](int first, int more) { return offset_of(first + more); });
    }
  }

  TILEWISE_INLINE void load_keys(KeyTile& to, u32 /*turn*/) const {
    if (next_.exists()) next_.load(to, view_.params.k, view_.key_head());
  }

  TILEWISE_INLINE void load_values(ValueTile& to, u32 /*turn*/) const {
    keys_.load(to, view_.params.v, view_.key_head());
  }

  TILEWISE_INLINE void begin_visit(u32 /*turn*/) {
    keys_ = next_, scouts_ = next_scouts_;
    next_ = walk_.next(view_, next_scouts_);
    terms_.read_keys(keys_);
  }

  TILEWISE_INLINE static void fill_terms(u32 /*turn*/) {}

  TILEWISE_INLINE void score(Scores& products, int /*fragment*/) const {
    if constexpr (is_float8(kKeyType)) products.scale_rows(descale_);
    products_to_scores(products, view_.params.terms, terms_, terms_, first_row());
  }

  TILEWISE_INLINE void hide(Scores& scores, int /*fragment*/) const { keys_.hide(scores); }

  // Returns whether the visit was only for this.
  TILEWISE_INLINE bool scout(Scores (&scores)[1]) {
    if (!kTerms.skips || !scouts_) return false;
    Softmax::Move move = scouted_.follow(Largest::of(scores[0]), view_.params.scale);
    scouted_.subtract_huge_pivots(scores[0], move);
    scouted_.weigh(scores[0], view_.params.scale, move);
    return true;
  }

  TILEWISE_INLINE NegligibleGrowth negligible_growth(const Softmax& softmax, int /*fragment*/) const {
    NegligibleGrowth negligible{softmax, terms_, first_row()};
    negligible.add_witness(scouted_, terms_, first_row(), view_.params.scale);
    return negligible;
  }

  TILEWISE_INLINE void end(const Softmax& softmax, Output& out, int /*fragment*/) const {
    if (view_.tile.parts > 1) {
      store_part(view_, part_, softmax, out, first_value_);
    } else {
      store_results(view_, softmax, out, first_value_);
    }
  }

 private:
  const GroupView& view_;
  VisitWalk walk_;
  GroupTerms terms_;
  VisitKeys keys_, next_;
  bool scouts_ = false, next_scouts_ = false;
  Softmax scouted_;
  int part_, first_value_;
  float descale_[2] = {};  // of each row's products with float8
};

extern "C" __global__ __launch_bounds__(kComputingThreads, Variant::kResidentBlocks) void attention_forward(
    const __grid_constant__ GroupParams params, const __grid_constant__ Variant::Program program) {
  await_previous_kernel();
  let_next_kernel_start();
  const GroupList& list = params.list;
  const PlanView plan{program, specialize(params.tiles), list.group.value};
  GroupedStrip dealt;
  if (!(Variant::kDealsItself ? deal_to_self(params, plan.tiles.sequences, dealt) : find_dealt(list, dealt))) return;
  const auto [tile, part, split_tile] = assignment_in(dealt, params);
  if (tile.parts > 1 && part == 0 && threadIdx.x == 0) list.split_tiles[split_tile] = tile;

  constexpr int kWarpsDown = kQueries / kWarpRows;
  const int warp = warp_index();
  const GroupView view{params, plan, tile, warp % kWarpsDown * kWarpRows};
  GroupStrip strip(view, part, kValueShares == 1 ? 0 : warp / kWarpsDown * kOwnValues);
  Shared& shared = shared_memory<Shared>();
  run_strip(strip, shared.q, shared.slots, params);
}

}  // namespace tilewise::cuda
