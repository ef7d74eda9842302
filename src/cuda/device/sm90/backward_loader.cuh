// The shared memory of Hopper's backward pass, and the thread that fills it.
#pragma once

#include "cuda/device/common/query_tiles.cuh"
#include "cuda/device/sm90/bias_slots.cuh"
#include "cuda/device/sm90/dq_writer.cuh"
#include "cuda/device/sm90/visit_stream.cuh"
#include "cuda/device/steps/skipping.cuh"

namespace tilewise::cuda {

constexpr bool kSumsDk = Variant::kSumsDk;
constexpr bool kSumsDv = Variant::kSumsDv;
constexpr int kStages = Variant::kStages;

// A sweep for one gradient is done with Q and with dO at different times. One for both gains more by a single barrier.
constexpr bool kDOutHasOwnTurns = kSumsDk != kSumsDv;

// A T if the sweep needs one. Code that names it must be a template, so that `if constexpr` can discard it.
template <bool Needed, class T>
struct IfNeeded {};

template <class T>
struct IfNeeded<true, T> : T {};

struct Tiles : BiasSlots<> {
  Tile<kKeys, kDim> k;
  IfNeeded<kSumsDk, Tile<kKeys, kValueDim>> v;
  Ring<Tile<kQueries, kDim>, kStages> q;
  Ring<Tile<kQueries, kValueDim>, kStages> d_out;
  // With two, one warpgroup may write the next while the other reads this one.
  IfNeeded<kSumsDk, Ring<Tile<kKeys, kQueries>, kSumsDv ? 2 : 1>> d_scores;
  Ring<RowTermsAndPivots<kQueries>, kStages> rows;
  IfNeeded<kDqByTma, DqSlot> dq;
};

struct Shared : Tiles {
  Turns<1> key_turns;                     // of K and V: one for each strip with tiles
  Turns<kStages> query_turns;             // of Q and what is loaded with it: one for each visit
  Turns<kStages> d_out_turns;             // if kDOutHasOwnTurns: one for each visit with a tile
  Ring<Votes<kComputingWarps>, 2> votes;  // on each visit with a tile
  VisitStream<Variant::kSharedBytes - sizeof(Tiles)> visits;
};
static_assert(sizeof(Shared) <= Variant::kSharedBytes);

template <class Shared>
TILEWISE_INLINE void init_barriers(Shared& shared) {
  shared.key_turns.init(kComputingWarps);
  shared.query_turns.init(kComputingThreads);
  shared.d_out_turns.init(kComputingWarps);
  if constexpr (kDqByTma) shared.dq.turns.init(1, kComputingThreads);
  shared.init_bias();
  shared.visits.init();
  fence_for_async_access();
}

TILEWISE_INLINE int key_head(const BackwardParams& params, Visit visit) {
  return visit.slice.head / max(params.work.group, 1);
}

TILEWISE_INLINE u32 query_tile(const BackwardParams& params, Visit visit) {
  return query_tile(params, visit.slice, u32(visit.query) / kQueries);
}

template <class Shared>
class Loader {
 public:
  TILEWISE_INLINE Loader(Shared& shared, const BackwardParams& params, const TensorMaps& maps)
      : shared_(shared), params_(params), maps_(maps) {}

  // In the order in which the slots come free.
  TILEWISE_INLINE void operator()(u32 turn, Visit visit, VisitFlags flags) {
    if (flags.empty()) {
      shared_.query_turns.wait_until_free(turn);
      shared_.query_turns.publish(turn);
      if constexpr (kDqByTma) {
        dq_.skip(shared_.dq, params_);
        if (flags.stop()) dq_.skip(shared_.dq, params_);
      }
      return;
    }

    // K and V have one slot, which comes free only as the last strip ends. Until then they can get as far as L2.
    const int head = flags.first() ? key_head(params_, visit) : 0;
    const tma::Position keys = key_source(maps_.k_steps, visit.slice, visit.key, head);
    const tma::Position values = key_source(maps_.v_steps, visit.slice, visit.key, head);
    if (flags.first()) {
      shared_.k.prefetch(maps_.k, keys);
      if constexpr (kSumsDk) shared_.v.prefetch(maps_.v, values);
    }

    const u32 tile = query_tile(params_, visit);
    load_queries(turn, source(visit.slice, kQueryTiling, visit.query, visit.slice.head), tile);
    if constexpr (kDqByTma) dq_.advance(shared_.dq, params_, tile, visit);
    shared_.load_bias(tiles_++, maps_.bias, params_.terms.bias, visit.slice, visit.query, visit.key);

    if (!flags.first()) return;
    Barrier& landed = shared_.key_turns.expect(strips_++, sizeof(shared_.k) + (kSumsDk ? sizeof(shared_.v) : 0));
    shared_.k.load(maps_.k, keys, landed);
    if constexpr (kSumsDk) shared_.v.load(maps_.v, values, landed);
  }

 private:
  TILEWISE_INLINE void load_queries(u32 turn, tma::Position at, u32 tile) {
    if constexpr (kDOutHasOwnTurns) load_turn(shared_.d_out, shared_.d_out_turns, tiles_, maps_.d_out, at);
    constexpr u32 kBytes = sizeof(shared_.q) + sizeof(shared_.rows) + (kDOutHasOwnTurns ? 0 : sizeof(shared_.d_out));
    Barrier& landed = shared_.query_turns.expect(turn, kBytes / kStages);
    shared_.q[turn].load(maps_.q, at, landed);
    if constexpr (!kDOutHasOwnTurns) shared_.d_out[turn].load(maps_.d_out, at, landed);
    tma::load(shared_.rows[turn], row_terms(params_) + tile, landed);
  }

  Shared& shared_;
  const BackwardParams& params_;
  const TensorMaps& maps_;
  DqWriter dq_;
  u32 strips_ = 0, tiles_ = 0;
};

}  // namespace tilewise::cuda
