// The forward pass on Hopper. Blocks are persistent; each computing warpgroup owns 64 queries of a strip.
//
// The warpgroups take turns on the tensor cores. In its turn one starts this visit's Q K^T and the previous visit's
// P V, and then does softmax while the next has its turn. The loop does not break between strips: a strip's output is
// stored during the first visit of the next, and the stream's last, empty visit flushes the last strip.
#pragma once

#include "cuda/device/common/forward_results.cuh"
#include "cuda/device/sm90/forward_loader.cuh"
#include "cuda/device/sm90/row_store.cuh"
#include "cuda/device/steps/scores.cuh"

namespace tilewise::cuda {

// A band takes few registers to walk and to draw. The largest tiles come only with one, except for float8 at head dim
// 256, where other masks spill a few words.
constexpr bool kIsTight = kMultipliesFloat8 ? kValueDim + kKeys >= 384 : kHoldsKeyBias && kKeys > 128;
constexpr int kFeedingRegisters = kGroups == 3 ? 32 : kIsTight ? 40 : 56;

// A bias then has the wait for the turn and for Q K^T in which to arrive.
constexpr bool kFetchesBiasEarly = kFetchesBias && kValueDim / 2 + kKeys * 3 / 4 + HeldBias::kRegisters <= 192;

// Where products are short, a warp's own instructions bound the loop. Most visits move no pivot, which a cheap bound
// can show without the rows' maxima. Under ALiBi, most scores are too far below zero for it.
constexpr bool kBoundsFirst = !kMultipliesFloat8 && kValueDim <= 128 && !kTerms.alibi;

// A branch that is taken stalls a warp for some 30 cycles. So there the turn is also compiled a second time for the
// usual visit, which has no flags. A third copy would outgrow the instruction cache, as would two with long terms.
constexpr bool kHasUsualTurn = kMultipliesFloat8 ? !kHasTileTerms : kValueDim <= 128 && !kHasLongTerms;

constexpr bool kReadsEachVisitsTerms = kTerms.changes_scores() || kTerms.dropout;

class ComputingWarp {
 public:
  TILEWISE_INLINE ComputingWarp(Shared& shared, const ForwardParams& params) : shared_(shared), params_(params) {}

  TILEWISE_INLINE void run() {
    if (group_ == kGroups - 1) next_turn_.arrive();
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
    constexpr bool kReadsVisit = !IsUsual || kReadsEachVisitsTerms;
    const u32 turn = turn_++;
    if (flags.first()) start_strip(turn, flags);
    HeldBias bias;
    if constexpr (kFetchesBiasEarly) bias.fetch(params_.terms.bias, shared_.visits.wait_for_terms(turn), first_row_);

    // ---- Both products, in this warpgroup's turn
    Scores scores;
    Products products{scores, weights_, out_, shared_.v_turns, turn};
    own_turn_.sync();
    const bool skips_product = skips_ && shared_.votes[group_][turn - 1].all_skip();
    products.start(shared_.q[strip_].rows(group_ * kWarpgroupRows), shared_.k[turn].rows(), shared_.v[turn],
                   skips_product);
    next_turn_.arrive();
    const TileTerms& terms = kReadsVisit ? shared_.visits.wait_for_terms(turn) : shared_.visits.unread_terms(turn);
    shared_.read_bias(turn, bias, warp_);
    bias.hold_keys(terms);
    NegligibleGrowth negligible;
    if (kTerms.skips && !flags.first()) negligible = {softmax_, threshold_, first_row_};
    if (kTerms.skips && flags.first()) threshold_ = {uniform(terms.negligible_weight), uniform(terms.last_query)};
    VisitFlags next{};
    const auto look_ahead = [&](float after = 0) {
      if (!flags.stop()) await_tiles(turn + 1, after);
      if constexpr (kLooksAhead || kTerms.skips) next = shared_.visits.flags(turn + 1);
    };
    if constexpr (kLooksAhead) look_ahead();
    if constexpr (!kReadsVisit) shared_.visits.release(turn);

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
    if (flags.first() || needs_maxima(scores, negligible)) {
      if (flags.first()) softmax_ = {}, weights_.start_strip();
      const Largest largest = Weights::largest_of(scores, deferred);
      if constexpr (kTerms.skips) {
        move = softmax_.compare(largest, params_.scale);
        skips_ = !any_lane(!negligible.covers(move));
      }
      if (!skips_) move = weights_.follow(scores, largest, softmax_, params_.scale);
    }
    // By the lane that releases V, which tells the loader.
    if constexpr (kTerms.skips) shared_.votes[group_][turn].cast(warp_ % 4, skips_, is_elected());

    // ptxas hoists the wait for P V to the top of its basic block. Waiting for the next K first starts a new block.
    const auto finish_values = [&](float after = 0) {
      if constexpr (!kLooksAhead) look_ahead(after);
      products.finish_values();
    };
    // After the branch, the wait would keep the packing from among the exponentials.
    if constexpr (kTerms.skips) finish_values();
    if (skips_) {
      counter_.count_skipped(negligible.sees_keys(move));
      weights_.skip();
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
    if constexpr (kReadsVisit) shared_.visits.release(turn);
    return kLooksAhead || kTerms.skips || flags.stop() ? next : shared_.visits.flags(turn + 1);
  }

  // If not, the visit moves no pivot and is not skipped. After one that was, the bound would most likely be in vain.
  TILEWISE_INLINE bool needs_maxima(Scores& scores, const NegligibleGrowth& negligible) const {
    if (!kBoundsFirst || skips_) return true;
    const Largest bound = largest_from_zero(scores);
    return any_lane(!softmax_.has_room_for(bound, params_.scale)) |
           (kTerms.skips && !any_lane(negligible.is_exceeded(bound, softmax_, params_.scale)));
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
  StripThreshold threshold_;
  bool skips_ = false;  // the latest visit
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
