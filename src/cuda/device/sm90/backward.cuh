// The backward pass on Hopper. Blocks are persistent; each of two computing warpgroups owns 64 keys of a strip and
// keeps their dK and dV in registers, over all query heads that share those keys.
//
// Scores are computed transposed, with keys as rows, so P and dS feed dV and dK straight from registers. For dQ, dS
// goes through shared memory, and the result is added to fp32 sums in global memory.
//
// Above head dim 128 the registers hold dK or dV but not both, so the loop runs twice: one sweep for dV, and one for dK
// and dQ. That computes S twice. Strips of half the keys would not, but would double the traffic of dQ.
#pragma once

#include "cuda/device/sm90/gradient_products.cuh"
#include "cuda/device/sm90/row_store.cuh"
#include "cuda/device/steps/score_gradients.cuh"

namespace tilewise::cuda {

// Where both sides would like more, the feeding one goes short. If some masks then make the painters spill, that costs
// least.
constexpr int kFeedingRegisters = kHasTileTerms || kTakesTurns ? 40 : 56;

// While the other warpgroup's products run, a read of shared memory takes hundreds of cycles. So where registers allow,
// the rows' terms are read before the turn: the offsets are held, and dP starts from -delta.
constexpr bool kReadsAhead = kTakesTurns && kQueries == 64 && !kHasLongTerms;
static_assert(!kReadsAhead || !kTerms.dropout, "dropout scales dP before delta is subtracted");

// With turns, it also waits for the `next` visit.
template <class Shared>
TILEWISE_INLINE void visit_tile(Shared& shared, const BackwardParams& params, VisitIndex at, VisitFlags flags, int warp,
                                Sums& sums, VisitFlags& next) {
  const int first_key = warp / 4 * kWarpgroupRows;
  const RowTermsAndPivots<kQueries>& rows = shared.rows[at.turn];

  const TileTerms& terms = shared.visits.wait_for_terms(at.turn);
  const int first_row = warp * kWarpRows;

  // ---- S and dP. A bias that is fetched arrives under S, in the registers of dP, which then waits for it to be used
  Scores weights, d_scores;
  const auto start_dp = [&](auto& tiles) {
    const auto values = tiles.v.rows(first_key);
    start_product<Element>(d_scores, values, tiles.d_out[at.turn].rows(), [](int, int) {}, /*adds=*/kReadsAhead);
  };
  HeldBias bias;
  if constexpr (kFetchesBias && !kHoldsSquare) bias.fetch(params.terms.bias, terms, first_row);
  if constexpr (kDOutHasOwnTurns) shared.d_out_turns.wait(at.tile_turn);
  if constexpr (kHoldsSquare) {
    // dP goes first, which gives Q longer to arrive.
    start_product<Element>(d_scores, shared.v.rows(first_key), shared.d_out[at.tile_turn].rows(),
                           [&](int share, int shares) { sums.square.add_share(params, warp, share, shares); });
    weights = sums.square.term;  // not for the value: ptxas finds no registers for S unless it is told to take these
    shared.query_turns.wait(at.turn);
  }
  HeldTerms<kQueries> offsets;
  bool has_pivots = false;
  if constexpr (kReadsAhead) {
    offsets.read(rows.terms.offset);
    for_each_with(d_scores, rows.terms.delta, [](float& x, int, int, float delta) { x = -delta; });
    pin(d_scores);
    has_pivots = uniform(rows.terms.has_pivots);
  }
  if constexpr (kTakesTurns) YourTurn::await(warp);
  start_product<Element>(weights, shared.k.rows(first_key), shared.q[at.turn].rows());
  if constexpr (kSumsBoth && !kFetchesBias) start_dp(shared);
  if constexpr (kTakesTurns) YourTurn::send(warp);
  shared.read_bias(at.tile_turn, bias, warp);
  if constexpr (!kReadsAhead) has_pivots = uniform(rows.terms.has_pivots);
  if constexpr (kHoldsSquare) {
    finish_products<1>(d_scores);
    shared.d_out_turns.release_for_warp(at.tile_turn);
  }

  // ---- P, under dP if that still runs
  finish_products<kSumsBoth && !kFetchesBias ? 1 : 0>(weights);
  if constexpr (kFetchesBias && kHoldsSquare) bias.fetch(params.terms.bias, terms, first_row);
  CapSlopes cap_slopes = products_to_scores(weights, params.terms, terms, bias, first_row);

  if constexpr (kSumsBoth && kFetchesBias) {
    pin(weights);
    start_dp(shared);
  }
  if (has_pivots) subtract_pivots(weights, rows);
  if constexpr (kReadsAhead) {
    scores_to_weights(weights, offsets, params.scale);
  } else {
    scores_to_weights(weights, rows.terms.offset, params.scale);
  }
  if (flags.partial()) shared.visits.wait_for_bitmap(at.turn).hide(weights, first_row, 0);
  if constexpr (kTerms.skips) shared.votes[at.tile_turn].cast(warp, !any_lane(!are_negligible(weights, terms)));
  drop_out(weights, params.terms, terms, first_row);
  if constexpr (kTerms.softcap && kSumsDk) {
    // The slopes need registers, so the weights wait for dP in 16 bits too.
    PackedFragment<kQueries> narrow = pack<Element>(weights);
    pin(narrow);
    weights = unpack<Element>(narrow);
  }
  if constexpr (kSumsDk) finish_products<0>(d_scores);
  if constexpr (kTerms.skips) {
    kBothGroups.sync();
    if (shared.votes[at.tile_turn].all_skip()) return pass_over(shared, params, at, warp, sums);
  }

  // ---- dS
  QuerySums query_sums{};
  if constexpr (kReadsAhead) {
    d_scores.for_each([&](float& x, int half, int column) { x *= weights.at(half, column); });
  } else if constexpr (kSumsDk) {
    through_softmax(d_scores, through_dropout(d_scores, weights, params.terms), rows.terms);
  }
  PackedFragment<kQueries> kept = pack<Element>(without_dropped(weights));
  if constexpr (kSumsBoth && !kTakesTurns)
    start_adding_product<Element>(sums.dv, kept, shared.d_out[at.turn].columns());
  if constexpr (kSumsDk) through_terms(d_scores, cap_slopes, query_sums, params.sums, terms, first_row);

  if constexpr (kTakesTurns) {
    next = add_all_gradients_in_turn(shared, at, warp, kept, pack<Element>(d_scores), query_sums, sums);
  } else if constexpr (kSumsBoth) {
    add_all_gradients(shared, at, warp, kept, pack<Element>(d_scores), query_sums, sums);
  } else if constexpr (kSumsDk) {
    add_dk_and_dq(shared, params, at, warp, pack<Element>(d_scores), query_sums, sums);
  } else {
    add_dv(shared, at, kept, sums);
  }
}

TILEWISE_INLINE void compute(Shared& shared, const BackwardParams& params) {
  const int warp = warp_index() - kWarpgroup / kWarp;
  Sums sums{};
  sums.square.clear();
  u32 strip = 0;
  u32 tile_turn = 0;
  VisitFlags next{};
  if constexpr (kTakesTurns) {
    if (warp / 4 == 1) YourTurn::send(warp);
    next = await_visit(shared, 0);
  }
  for (u32 turn = 0;; ++turn) {
    const VisitFlags flags = kTakesTurns ? next : await_visit(shared, turn);
    if (flags.empty()) {
      if constexpr (kHoldsSquare) shared.query_turns.wait(turn);
      shared.query_turns.release(turn);
      if (kHoldsSquare && sums.square.turn.strip != DqTurn::kNobody) {
        sums.square.add_share(params, warp);
        sums.square.turn.end(params, warp);
        sums.square.clear();
      }
      if (kTakesTurns && !flags.stop()) next = await_visit(shared, turn + 1);
    } else {
      if (flags.first()) shared.key_turns.wait(strip);
      visit_tile(shared, params, {turn, tile_turn++}, flags, warp, sums, next);
      if (flags.last()) shared.key_turns.release_for_warp(strip++);
    }
    if (flags.last()) {
      const Visit visit = shared.visits.visit(turn, params.tiles);
      const RowSpan rows = rows_from(visit.slice, kKeyTiling, visit.key + warp * kWarpRows, key_head(params, visit));
      const int first_row = u32(warp) % kComputingWarps * kWarpRows;  // a known range tells dK from dV at compile time
      const auto end = [&](GradientSums& own, bool is_dk) {
        end_share(params, own, visit.part, share_of(is_dk, first_row), rows, RowStore(shared, warp));
        own = {};
        pin(own);  // or the compiler clears them early, and keeps the old values in copies
      };
      if constexpr (kSumsDv) end(sums.dv, false);
      if constexpr (kSumsDk) end(sums.dk, true);
    }
    shared.visits.release(turn);
    if (flags.stop()) return;
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void attention_backward(const
                                                                             __grid_constant__ BackwardParams params,
                                                                             const
                                                                             __grid_constant__ Variant::Program program,
                                                                             const __grid_constant__ TensorMaps maps) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) init_barriers(shared);
  __syncthreads();
  await_previous_kernel();

  if (warp_index() < kWarpgroup / kWarp) {
    wgmma::shrink_registers<kFeedingRegisters>();
    shared.visits.produce(program, params, Loader<Shared>(shared, params, maps));
  } else {
    wgmma::grow_registers<computing_registers(kFeedingRegisters)>();
    compute(shared, params);
  }
}

}  // namespace tilewise::cuda
