// The forward pass on Hopper. Blocks are persistent; each computing warpgroup owns 64 queries of a strip.
//
// The warpgroups take turns on the tensor cores. In its turn one starts this visit's Q K^T and the previous visit's
// P V, and then does softmax while the next has its turn. The loop does not break between strips: a strip's output is
// stored during the first visit of the next, and the stream's last, empty visit flushes the last strip.
#pragma once

#include "cuda/device/common/forward_results.cuh"
#include "cuda/device/sm90/bias_slots.cuh"
#include "cuda/device/sm90/pages.cuh"
#include "cuda/device/sm90/products.cuh"
#include "cuda/device/sm90/row_store.cuh"
#include "cuda/device/sm90/visit_stream.cuh"
#include "cuda/device/steps/scores.cuh"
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
    load(shared_.v, shared_.v_turns, turn, previous_values_, maps_.v, maps_.v_steps);
    previous_values_ = values;
    if (flags.first()) ++strips_;
    if (!is_issuer()) return;
    if (flags.first()) load_turn(shared_.q, shared_.q_turns, strips_ - 1, maps_.q, queries);
    shared_.load_bias(turn, maps_.bias, params_.terms.bias, visit.slice, query, visit.key);
  }

 private:
  TILEWISE_INLINE static bool is_issuer() { return !Variant::kPaged || is_elected(); }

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
  int key_head_ = 0;
  u32 strips_ = 0;
};

// A band takes few registers to walk and to draw. The largest tiles come only with one, except for float8 at head dim
// 256, where other masks spill a few words.
constexpr bool kIsTight = kMultipliesFloat8 ? kValueDim + kKeys >= 384 : kHoldsKeyBias && kKeys > 128;
constexpr int kFeedingRegisters = kGroups == 3 ? 32 : kIsTight ? 40 : 56;

// A bias then has the wait for the turn and for Q K^T in which to arrive.
constexpr bool kFetchesBiasEarly = kFetchesBias && kValueDim / 2 + kKeys * 3 / 4 + HeldBias::kRegisters <= 192;

// Where products are short, a warp's own instructions bound the loop. Most visits move no pivot, which a cheap bound
// can show without the rows' maxima.
constexpr bool kBoundsFirst = !kHasTileTerms && !kMultipliesFloat8 && kValueDim <= 128;

// A branch that is taken stalls a warp for some 30 cycles. So there the turn is also compiled a second time for the
// usual visit, which has no flags. A third copy would outgrow the instruction cache.
constexpr bool kHasUsualTurn = kBoundsFirst || (kMultipliesFloat8 && !kHasTileTerms);

class ComputingWarp {
 public:
  TILEWISE_INLINE ComputingWarp(Shared& shared, const ForwardParams& params) : shared_(shared), params_(params) {}

  TILEWISE_INLINE void run() {
    if (group_ == kGroups - 1) next_turn_.arrive();
    if constexpr (kTerms.skips) shared_.votes[group_][~0U].cast(warp_ % 4, true);
    await_tiles(0);
    for (VisitFlags flags = shared_.visits.flags(0);;) {
      if constexpr (kHasUsualTurn) {
        TILEWISE_ROLLED
        while (flags.bits == 0 && (!kMultipliesFloat8 || defers_)) flags = take_turn<true>({0});
      }
      const VisitFlags next = take_turn<false>(flags);
      if (flags.stop()) break;
      flags = next;
    }
    if constexpr (kTerms.skips) counter_.report(params_.skip_counts);
  }

 private:
  // Returns the next visit's flags.
  template <bool IsUsual>
  TILEWISE_INLINE VisitFlags take_turn(VisitFlags flags) {
    const u32 turn = turn_++;
    if (flags.first()) start_strip(turn, flags);
    HeldBias bias;
    if constexpr (kFetchesBiasEarly) bias.fetch(params_.terms.bias, shared_.visits.wait_for_terms(turn), first_row_);

    // ---- Both products, in this warpgroup's turn
    Scores scores;
    Products products{scores, weights_, out_, shared_.v_turns, turn};
    own_turn_.sync();
    const bool skips_product = kTerms.skips && shared_.votes[group_][turn - 1].all_skip();
    products.start(shared_.q[strip_].rows(group_ * kWarpgroupRows), shared_.k[turn].rows(), shared_.v[turn],
                   skips_product);
    next_turn_.arrive();
    const TileTerms& terms = shared_.visits.wait_for_terms(turn);
    shared_.read_bias(turn, bias, warp_);
    bias.hold_keys(terms);
    NegligibleGrowth negligible;
    if (kTerms.skips && !flags.first()) negligible = {softmax_, terms, first_row_};
    VisitFlags next{};
    const auto look_ahead = [&](float after = 0) {
      if (!flags.stop()) await_tiles(turn + 1, after);
      if constexpr (kLooksAhead || kTerms.skips) next = shared_.visits.flags(turn + 1);
    };
    if constexpr (kLooksAhead) look_ahead();
    if constexpr (IsUsual) shared_.visits.release(turn);

    // ---- Softmax, while P V may still run
    products.finish_scores();
    shared_.k_turns.release_for_warp(turn);
    if (flags.last()) shared_.q_turns.release_for_warp(strip_);
    if constexpr (kFetchesBias && !kFetchesBiasEarly) bias.fetch(params_.terms.bias, terms, first_row_);
    const bool defers = kMultipliesFloat8 && !kTerms.changes_scores() && (IsUsual || defers_);
    if (Variant::kHasScales && !defers) scores.scale_rows({descale_, descale_});
    const float deferred = defers ? descale_ : 1;
    products_to_scores(scores, params_.terms, terms, bias, first_row_);
    if (flags.partial()) shared_.visits.wait_for_bitmap(turn).hide(scores, first_row_, -infinity());
    const Softmax earlier = softmax_;
    Softmax::Move move = softmax_.stay(params_.scale);
    if (!kBoundsFirst || flags.first() || any_lane(!softmax_.has_room_for(largest_from_zero(scores), params_.scale))) {
      if (flags.first()) softmax_ = {}, weights_.start_strip();
      move = weights_.follow(scores, softmax_, params_.scale, deferred);
    }
    const bool skips = kTerms.skips && !any_lane(!negligible.covers(move));
    if constexpr (kTerms.skips) shared_.votes[group_][turn].cast(warp_ % 4, skips);

    // ptxas hoists the wait for P V to the top of its basic block. Waiting for the next K first starts a new block.
    const auto finish_values = [&](float after = 0) {
      if constexpr (!kLooksAhead) look_ahead(after);
      products.finish_values();
    };
    // After the branch, the wait would keep the packing from among the exponentials.
    if constexpr (kTerms.skips) finish_values();
    if (skips) {
      counter_.count_skipped(negligible.sees_keys(move));
      weights_.packed = {};
    } else {
      if (!flags.empty()) counter_.count_kept();
      const float halfway = weights_.weigh(scores, softmax_, move, params_.scale, deferred);
      drop_out(scores, params_.terms, terms, first_row_);
      pin(scores);
      // After the bound's branch, ptxas would put off all the exponentials until that block.
      if constexpr (!kTerms.skips) finish_values(kBoundsFirst ? halfway : 0);
      weights_.take(scores);
    }

    // ---- `out` now has all of the visits before this one
    if (flags.first()) {
      end_strip(earlier, turn);
    } else if (move.moved) {
      out_.scale_rows(move.rescale);
    }
    if constexpr (!IsUsual) shared_.visits.release(turn);
    return kLooksAhead || kTerms.skips || flags.stop() ? next : shared_.visits.flags(turn + 1);
  }

  TILEWISE_INLINE void await_tiles(u32 turn, float after = 0) {
    shared_.k_turns.wait_after(after, turn);
    if constexpr (kLooksAhead) shared_.v_turns.wait(turn);
  }

  TILEWISE_INLINE void start_strip(u32 turn, VisitFlags flags) {
    if (Variant::kHasScales && !flags.empty()) {
      const mask::Slice slice = shared_.visits.visit(turn, params_.tiles).slice;
      descale_ = params_.scales.of_products(slice.sequence, slice.head);
      defers_ = uniform(Weights::can_defer(descale_, params_.scale));
    }
    shared_.q_turns.wait(++strip_);
  }

  // Stores the strip before this turn's.
  TILEWISE_INLINE void end_strip(const Softmax& softmax, u32 turn) {
    out_.scale_rows({Weights::kUnit, Weights::kUnit});
    OutputSums sums{softmax, out_};
    end_share(params_, sums, part_, warp_, rows_, RowStore(shared_, warp_));
    const Visit visit = shared_.visits.visit(turn, params_.tiles);
    rows_ = rows_from(visit.slice, kQueryTiling, visit.query + first_row_, visit.slice.head);
    part_ = visit.part;
    out_ = {};
  }

  Shared& shared_;
  const ForwardParams& params_;
  const int warp_ = warp_index() - kWarpgroup / kWarp;
  const int group_ = warp_ / 4;
  const int first_row_ = warp_ * kWarpRows;
  const NamedBarrier own_turn_{1 + group_, 2 * kWarpgroup};
  const NamedBarrier next_turn_{1 + (group_ + 1) % kGroups, 2 * kWarpgroup};

  u32 turn_ = 0, strip_ = ~0U;
  float descale_ = 1;
  bool defers_ = false;  // whether that goes into the exponent
  Softmax softmax_;
  Weights weights_;
  SkipCounter counter_;

  Output out_{};
  // Of the strip that it belongs to:
  RowSpan rows_ = rows_from({.queries = params_.out.tokens}, kQueryTiling, kNowhere, 0);
  int part_ = WorkList::kWhole;
};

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
  await_previous_kernel();

  if (warp_index() < kWarpgroup / kWarp) {
    wgmma::shrink_registers<kFeedingRegisters>();
    shared.visits.produce(program, params, Loader(shared, params, maps));
  } else {
    wgmma::grow_registers<computing_registers(kFeedingRegisters)>();
    ComputingWarp(shared, params).run();
  }
}

}  // namespace tilewise::cuda
