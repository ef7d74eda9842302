// The shared memory of Hopper's forward pass, and the thread that fills it.
#pragma once

#include "cuda/device/sm90/bias_slots.cuh"
#include "cuda/device/sm90/pages.cuh"
#include "cuda/device/sm90/products.cuh"
#include "cuda/device/sm90/visit_stream.cuh"
#include "cuda/device/steps/skipping.cuh"

namespace tilewise::cuda {

// With float8, a turn waits for the next one's tiles while its own Q K^T runs, so K must come sooner.
constexpr bool kLooksAhead = kMultipliesFloat8;
constexpr int kKeyStages = Variant::kStages + (kLooksAhead ? 1 : 0);

struct Tiles : BiasSlots<> {
  Ring<Tile<kQueries, kDimWords>, 1> q;        // one turn for each strip
  Ring<Tile<kKeys, kDimWords>, kKeyStages> k;  // one turn for each visit
  Ring<Values, Variant::kStages> v;            // the same, but it is that of the visit before
};

struct Shared : Tiles {
  Turns<1> q_turns;
  Turns<kKeyStages> k_turns;
  Turns<Variant::kStages> v_turns;
  Ring<Votes<4>, 2> votes[kGroups];  // on each visit's P V
  VisitStream<Variant::kSharedBytes - sizeof(Tiles)> visits;
};
static_assert(sizeof(Shared) <= Variant::kSharedBytes);

// Where a visit's keys lie, in k or in v.
TILEWISE_INLINE auto locate(const ForwardParams& params, CacheSteps steps, mask::Slice slice, int key, int head) {
  if constexpr (Variant::kPaged) {
    return PagedKeys(params.tiles.sequences.pages, slice, key, head);
  } else {
    return key_source(steps, slice, key, head);
  }
}

TILEWISE_INLINE auto locate_values(const ForwardParams& params, const TensorMaps& maps, mask::Slice slice, int key,
                                   int head) {
  if constexpr (kMultipliesFloat8) {
    return transposed_values(params, slice, key, head);
  } else {
    return locate(params, maps.v_steps, slice, key, head);
  }
}

class Loader {
 public:
  TILEWISE_INLINE Loader(Shared& shared, const ForwardParams& params, const TensorMaps& maps)
      : shared_(shared), params_(params), maps_(maps) {}

  // In the order in which the slots come free. Q's is last, so Q goes ahead as far as L2.
  TILEWISE_INLINE void operator()(u32 turn, Visit visit, VisitFlags flags) {
    const int head = visit.slice.head;
    const int query = flags.empty() ? kNowhere : visit.query;
    const tma::Position queries = source(visit.slice, kQueryTiling, query, head);
    if (flags.first()) key_head_ = head / params_.work.group;
    if (flags.first() && is_issuer()) Tile<kQueries, kDimWords>::prefetch(maps_.q, queries);
    const auto keys = locate(params_, maps_.k_steps, visit.slice, visit.key, key_head_);
    const auto values = locate_values(params_, maps_, visit.slice, visit.key, key_head_);
    load(shared_.k, shared_.k_turns, turn, keys, maps_.k, maps_.k_steps);
    if constexpr (kMayWithholdValues) follow_votes(turn, flags);
    if (!is_withholding()) load_values(turn, previous_values_);
    earlier_values_ = previous_values_;
    previous_values_ = values;
    if (flags.first()) ++strips_;
    if (!is_issuer()) return;
    if (flags.first()) load_turn(shared_.q, shared_.q_turns, strips_ - 1, maps_.q, queries);
    shared_.load_bias(turn, maps_.bias, params_.terms.bias, visit.slice, query, visit.key);
  }

 private:
  TILEWISE_INLINE static bool is_issuer() { return !Variant::kPaged || is_elected(); }

  // Skipped visits pass faster than L2 can bring both K and V. So in a run of them, each V is withheld for a turn,
  // until the warps have voted on its product. It comes late if one needs it, which a short run would not repay.
  static constexpr bool kMayWithholdValues = kTerms.skips && !kMultipliesFloat8 && !Variant::kPaged;
  TILEWISE_INLINE bool is_withholding() const { return skipped_ >= 4; }

  // Settles the last turn's V, if that was withheld.
  TILEWISE_INLINE void follow_votes(u32 turn, VisitFlags flags) {
    if (turn < 2) return;
    shared_.v_turns.wait_until_free(turn - 2 + Variant::kStages);  // each warp votes before it releases V
    bool is_skipped = true;
    for (auto& of_group : shared_.votes) is_skipped &= of_group[turn - 2].is_unanimous();
    if (is_withholding() && is_skipped) shared_.v_turns.publish(turn - 1);
    if (is_withholding() && !is_skipped) load_values(turn - 1, earlier_values_);
    skipped_ = is_skipped && !flags.first() ? skipped_ + 1 : 0;
  }

  TILEWISE_INLINE void load_values(u32 turn, const auto& from) {
    load(shared_.v, shared_.v_turns, turn, from, maps_.v, maps_.v_steps);
  }

  template <class Slots, int Stages>
  TILEWISE_INLINE static void load(Slots& slots, Turns<Stages>& turns, u32 turn, tma::Position at, const TensorMap& map,
                                   CacheSteps /*steps*/) {
    load_turn(slots, turns, turn, map, at);
  }

  template <class Slots, int Stages>
  TILEWISE_INLINE static void load(Slots& slots, Turns<Stages>& turns, u32 turn, const PagedKeys& keys,
                                   const TensorMap& map, CacheSteps steps) {
    keys.load_turn(slots, turns, turn, map, steps);
  }

  template <class Slots, int Stages>
  TILEWISE_INLINE static void load(Slots& slots, Turns<Stages>& turns, u32 turn, const TransposedValues* tile,
                                   const TensorMap& /*map*/, CacheSteps /*steps*/) {
    if (is_issuer()) tma::load(slots[turn], tile, turns.expect(turn, sizeof(*tile)));
  }

  Shared& shared_;
  const ForwardParams& params_;
  const TensorMaps& maps_;
  decltype(locate_values(params_, maps_, {}, 0, 0)) previous_values_ = locate_values(params_, maps_, {}, kNowhere, 0);
  decltype(previous_values_) earlier_values_ = previous_values_;  // of the visit before that
  int key_head_ = 0;
  int skipped_ = 0;  // visits in a row
  u32 strips_ = 0;
};

}  // namespace tilewise::cuda
