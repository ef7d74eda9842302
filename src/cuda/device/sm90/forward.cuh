// The forward pass on Hopper. Blocks are persistent; each computing warpgroup owns 64 queries of a strip.
//
// The warpgroups take turns on the tensor cores. In its turn one starts this visit's Q K^T and the previous visit's
// P V, and then does softmax while the next has its turn. The loop does not break between strips: a strip's output is
// stored during the first visit of the next, and the stream's last, empty visit flushes the last strip.
#pragma once

#include "cuda/device/common/forward_results.cuh"
#include "cuda/device/sm90/bias_slots.cuh"
#include "cuda/device/sm90/pages.cuh"
#include "cuda/device/sm90/visit_stream.cuh"
#include "cuda/device/steps/scores.cuh"
#include "cuda/device/steps/skipping.cuh"

namespace tilewise::cuda {

struct Tiles : BiasSlots<> {
  Ring<Tile<kQueries, kDim>, 1> q;                   // one turn for each strip
  Ring<Tile<kKeys, kDim>, Variant::kStages> k;       // one turn for each visit
  Ring<Tile<kKeys, kValueDim>, Variant::kStages> v;  // the same, but it is that of the visit before
};

struct Shared : Tiles {
  Turns<1> q_turns;
  Turns<Variant::kStages> k_turns, v_turns;
  Ring<Votes<4>, 2> votes[kGroups];  // on each visit's P V
  VisitStream<Variant::kSharedBytes - sizeof(Tiles)> visits;
};
static_assert(sizeof(Shared) <= Variant::kSharedBytes);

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
    if (flags.first() && is_issuer()) Tile<kQueries, kDim>::prefetch(maps_.q, queries);
    if constexpr (Variant::kPaged) {
      const PagedKeys keys(params_.tiles.sequences.pages, visit.slice, visit.key, key_head_);
      keys.load_turn(shared_.k, shared_.k_turns, turn, maps_.k, maps_.k_steps);
      previous_keys_.load_turn(shared_.v, shared_.v_turns, turn, maps_.v, maps_.v_steps);
      previous_keys_ = keys;
    } else {
      load_turn(shared_.k, shared_.k_turns, turn, maps_.k,
                key_source(maps_.k_steps, visit.slice, visit.key, key_head_));
      load_turn(shared_.v, shared_.v_turns, turn, maps_.v, previous_values_);
      previous_values_ = key_source(maps_.v_steps, visit.slice, visit.key, key_head_);
    }
    if (flags.first()) ++strips_;
    if (!is_issuer()) return;
    if (flags.first()) load_turn(shared_.q, shared_.q_turns, strips_ - 1, maps_.q, queries);
    shared_.load_bias(turn, maps_.bias, params_.terms.bias, visit.slice, query, visit.key);
  }

 private:
  TILEWISE_INLINE static bool is_issuer() { return !Variant::kPaged || is_elected(); }

  Shared& shared_;
  const ForwardParams& params_;
  const TensorMaps& maps_;
  tma::Position previous_values_ = key_source({}, {}, kNowhere, 0);
  PagedKeys previous_keys_;
  int key_head_ = 0;
  u32 strips_ = 0;
};

// The large tiles come only with a band, which takes few registers to walk and to draw.
constexpr int kFeedingRegisters = kGroups == 3 ? 32 : kHoldsKeyBias && kKeys > 128 ? 40 : 56;

// A bias then has the wait for the turn and for Q K^T in which to arrive.
constexpr bool kFetchesBiasEarly = kFetchesBias && kValueDim / 2 + kKeys * 3 / 4 + HeldBias::kRegisters <= 192;

TILEWISE_INLINE void compute(Shared& shared, const ForwardParams& params) {
  const int warp = warp_index() - kWarpgroup / kWarp;
  const int group = warp / 4;
  const int first_row = warp * kWarpRows;
  const NamedBarrier own_turn{1 + group, 2 * kWarpgroup};
  const NamedBarrier next_turn{1 + (group + 1) % kGroups, 2 * kWarpgroup};
  if (group == kGroups - 1) next_turn.arrive();

  Fragment<kValueDim> out{};
  PackedFragment<kKeys> weights{};
  Softmax softmax;
  // Of the strip that `out` belongs to:
  RowSpan rows = rows_from({.queries = params.out.tokens}, kQueryTiling, kNowhere, 0);
  int part = WorkList::kWhole;
  u32 strip = ~0U;
  SkipCounter counter;
  if constexpr (kTerms.skips) shared.votes[group][~0U].cast(warp % 4, true);

  shared.k_turns.wait(0);
  VisitFlags flags = shared.visits.flags(0);
  for (u32 turn = 0;; ++turn) {
    if (flags.first()) shared.q_turns.wait(++strip);

    HeldBias bias;
    if constexpr (kFetchesBiasEarly) bias.fetch(params.terms.bias, shared.visits.wait_for_terms(turn), first_row);

    // ---- Both products, in this warpgroup's turn
    Scores scores;
    own_turn.sync();
    const bool skips_product = kTerms.skips && shared.votes[group][turn - 1].all_skip();
    start_product<Element>(scores, shared.q[strip].rows(group * kWarpgroupRows), shared.k[turn].rows());
    shared.v_turns.wait(turn);
    if (skips_product) {
      wgmma::commit();
    } else {
      start_adding_product<Element>(out, weights, shared.v[turn].columns());
    }
    next_turn.arrive();
    const TileTerms& terms = shared.visits.wait_for_terms(turn);
    shared.read_bias(turn, bias, warp);
    bias.hold_keys(terms);
    NegligibleGrowth negligible;
    if (kTerms.skips && !flags.first()) negligible = {softmax, terms, first_row};

    // ---- Softmax, while P V runs
    finish_products<1>(scores);
    shared.k_turns.release_for_warp(turn);
    if (flags.last()) shared.q_turns.release_for_warp(strip);
    if constexpr (kFetchesBias && !kFetchesBiasEarly) bias.fetch(params.terms.bias, terms, first_row);
    products_to_scores(scores, params.terms, terms, bias, first_row);
    if (flags.partial()) shared.visits.wait_for_bitmap(turn).hide(scores, first_row, -infinity());
    const Largest largest = Largest::of(scores);
    const Softmax earlier = softmax;
    if (flags.first()) softmax = {};
    Softmax::Move move = softmax.follow(largest, params.scale);
    const bool moved = any_lane(move.moved);
    const bool skips = kTerms.skips && !any_lane(!negligible.covers(move));
    if constexpr (kTerms.skips) shared.votes[group][turn].cast(warp % 4, skips);

    // ptxas hoists the wait for P V to the top of its basic block. Waiting for the next K first starts a new block.
    VisitFlags next_flags{};
    const auto finish_pv = [&] {
      if (!flags.stop()) shared.k_turns.wait(turn + 1);
      if constexpr (kTerms.skips) next_flags = shared.visits.flags(turn + 1);
      finish_products<0>(out, weights);
      shared.v_turns.release_for_warp(turn);
    };
    // After the branch, the wait would keep the packing from among the exponentials.
    if constexpr (kTerms.skips) finish_pv();
    if (skips) {
      counter.count_skipped(negligible.sees_keys(move));
      weights = {};
    } else {
      if (!flags.empty()) counter.count_kept();
      if (any_lane(move.has_huge_pivot())) softmax.subtract_huge_pivots(scores, move);
      softmax.weigh(scores, params.scale, move);
      drop_out(scores, params.terms, terms, first_row);
      pin(scores);
      if constexpr (!kTerms.skips) finish_pv();
      weights = pack<Element>(scores);
    }

    // ---- `out` now has all of the visits before this one
    if (flags.first()) {
      OutputSums sums{earlier, out};
      end_share(params, sums, part, warp, rows);
      const Visit visit = shared.visits.visit(turn, params.tiles);
      rows = rows_from(visit.slice, kQueryTiling, visit.query + first_row, visit.slice.head);
      part = visit.part;
      out = {};
    } else if (moved) {
      out.scale_rows(move.rescale);
    }
    shared.visits.release(turn);
    if (flags.stop()) break;
    flags = kTerms.skips ? next_flags : shared.visits.flags(turn + 1);
  }
  if constexpr (kTerms.skips) counter.report(params.skip_counts);
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void attention_forward(const
                                                                            __grid_constant__ ForwardParams params,
                                                                            const
                                                                            __grid_constant__ Variant::Program program,
                                                                            const __grid_constant__ TensorMaps maps) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.q_turns.init(kComputingWarps);
    shared.k_turns.init(kComputingWarps);
    shared.v_turns.init(kComputingWarps);
    shared.init_bias();
    shared.visits.init();
    fence_for_async_access();
  }
  __syncthreads();

  if (warp_index() < kWarpgroup / kWarp) {
    wgmma::shrink_registers<kFeedingRegisters>();
    shared.visits.produce(program, params, Loader(shared, params, maps));
  } else {
    wgmma::grow_registers<computing_registers(kFeedingRegisters)>();
    compute(shared, params);
  }
}

}  // namespace tilewise::cuda
