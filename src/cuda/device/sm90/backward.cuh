// The backward pass on Hopper. Blocks are persistent; each of two computing warpgroups owns 64 keys of a strip and
// keeps their dK and dV in registers, over all query heads that share those keys.
//
// Scores are computed transposed, with keys as rows, so P and dS feed dV and dK straight from registers. For dQ, dS
// goes through shared memory, and the result is added to fp32 sums in global memory.
//
// Above head dim 128 the registers hold dK or dV but not both, so the loop runs twice: one sweep for dV, and one for dK
// and dQ. That computes S twice. Strips of half the keys would not, but would double the traffic of dQ.
#pragma once

#include "cuda/device/common/backward_results.cuh"
#include "cuda/device/sm90/backward_loader.cuh"
#include "cuda/device/steps/score_gradients.cuh"

namespace tilewise::cuda {

constexpr bool kSumsBoth = kSumsDk && kSumsDv;
constexpr bool kHoldsSquare = !kSumsDv;  // see HeldSquare

// With terms, one side must go short. If some masks then make the painters spill, that costs least.
constexpr int kFeedingRegisters = kHasTileTerms ? 40 : 56;

// Each warpgroup computes a square of 64 of dQ, beside the other's or below it, over the keys of both.
TILEWISE_INLINE Corner square_of(int group) {
  return kDim == kPanelColumns ? Corner{group * kWarpgroupRows, 0} : Corner{0, group * kPanelColumns};
}

TILEWISE_INLINE Corner rows_of_warp(Corner of_group, int warp) {
  return {of_group.query + warp % 4 * kWarpRows, of_group.column};
}

// A sweep for dK has no room for dQ in shared memory, and adding it from registers takes half as long as the products.
// So those additions start under a product; the square's, under the first of the next visit, even of another strip.
// Its turn ends before this block waits for another, or ordered blocks could wait for each other.
struct HeldSquare {
  Fragment<kQueries> term;  // it takes turns with S in the same registers
  DqTurn turn{0, DqTurn::kNobody};

  // Adding -0 changes no bit, so the next visit need not ask whether there is a square. Asking would split its product.
  TILEWISE_INLINE void clear() {
    term.for_each([](float& x, int, int) { x = -0.0F; });
    turn.strip = DqTurn::kNobody;
  }

  TILEWISE_INLINE void add_share(const BackwardParams& params, int warp, int share = 0, int shares = 1) const {
    dq_sums(params)[turn.tile].add(term, rows_of_warp(square_of(warp / 4), warp), share, shares);
  }
};

struct Sums {
  GradientSums dk, dv;
  HeldSquare square;
};

struct VisitIndex {
  u32 turn;
  u32 tile_turn;  // counts only the visits that have a tile
};

constexpr NamedBarrier kBothGroups{1, kComputingThreads};

// Both warpgroups' dS, for a product that sums over all keys.
template <class Shared>
TILEWISE_INLINE const auto& share_d_scores(Shared& shared, VisitIndex at, int warp,
                                           const PackedFragment<kQueries>& own) {
  if constexpr (!kSumsDv) kBothGroups.sync();  // the other one is done with the only slot
  shared.d_scores[at.tile_turn].store(own, warp * kWarpRows);
  fence_for_async_access();
  kBothGroups.sync();
  return shared.d_scores[at.tile_turn];
}

template <class Shared>
TILEWISE_INLINE void hand_over_dq(Shared& shared, VisitIndex at, int warp, const Fragment<kPanelColumns>& dq,
                                  const QuerySums& query_sums) {
  shared.dq.turns.wait_until_free(at.tile_turn);
  shared.dq.term.store(dq, rows_of_warp(square_of(warp / 4), warp));
  shared.dq.term.store(query_sums, warp);
  fence_for_async_access();
  shared.dq.turns.publish(at.tile_turn);
}

template <class Shared>
TILEWISE_INLINE DqTurn begin_dq_turn(Shared& shared, const BackwardParams& params, VisitIndex at, int warp) {
  const Visit visit = shared.visits.visit(at.turn, params.tiles);
  return DqTurn::begin(params, query_tile(params, visit), warp, visit.previous_strip, u32(visit.key) / kKeys);
}

// While dV runs, dS is shared; then dQ, and dK under its way out.
template <class Shared>
TILEWISE_INLINE void add_all_gradients(Shared& shared, VisitIndex at, int warp, PackedFragment<kQueries>& weights,
                                       PackedFragment<kQueries> d_scores, const QuerySums& query_sums, Sums& sums) {
  const auto& all_d_scores = share_d_scores(shared, at, warp, d_scores);

  Fragment<kPanelColumns> dq;
  const Corner square = square_of(warp / 4);
  start_product<Element>(dq, all_d_scores.columns(square.query), shared.k.columns(square.column));
  start_adding_product<Element>(sums.dk, d_scores, shared.q[at.turn].columns());
  finish_products<1>(dq, sums.dv, weights);
  hand_over_dq(shared, at, warp, dq, query_sums);
  finish_products<0>(sums.dk, d_scores);
  shared.query_turns.release(at.turn);
}

// dK under the sharing of dS; then dQ, while the next Q arrives. Each warpgroup first takes half of the columns that
// lie beyond the squares.
template <class Shared>
TILEWISE_INLINE void add_dk_and_dq(Shared& shared, const BackwardParams& params, VisitIndex at, int warp,
                                   PackedFragment<kQueries> d_scores, const QuerySums& query_sums, Sums& sums) {
  start_adding_product<Element>(sums.dk, d_scores, shared.q[at.turn].columns());
  sums.square.turn.end(params, warp);  // here its fence has a product to hide under
  const auto& all_d_scores = share_d_scores(shared, at, warp, d_scores);

  constexpr int kRestColumns = kDim == 256 ? 64 : 32;
  const Corner rest_corner{0, 2 * kPanelColumns + warp / 4 * kRestColumns};
  Fragment<kRestColumns> rest;
  start_product<Element>(rest, all_d_scores.columns(), shared.k.columns(rest_corner.column));
  finish_products<1>(sums.dk, d_scores);
  shared.query_turns.release(at.turn);

  const DqTurn turn = begin_dq_turn(shared, params, at, warp);
  dq_sums(params)[turn.tile].add(query_sums, warp);
  finish_products<0>(rest);
  Fragment<kQueries> square;
  start_product<Element>(square, all_d_scores.columns(), shared.k.columns(square_of(warp / 4).column),
                         [&](int share, int shares) {
                           dq_sums(params)[turn.tile].add(rest, rows_of_warp(rest_corner, warp), share, shares);
                         });
  finish_products<0>(square);
  sums.square = {square, turn};
}

template <class Shared>
TILEWISE_INLINE void add_dv(Shared& shared, VisitIndex at, PackedFragment<kQueries> weights, Sums& sums) {
  fence_for_async_access();  // for the rows' terms
  shared.query_turns.release(at.turn);
  start_adding_product<Element>(sums.dv, weights, shared.d_out[at.tile_turn].columns());
  finish_products<0>(sums.dv, weights);
  shared.d_out_turns.release_for_warp(at.tile_turn);
}

// A tile of negligible weights has no more products, but still takes its turn at dQ.
template <class Shared>
TILEWISE_INLINE void pass_over(Shared& shared, const BackwardParams& params, VisitIndex at, int warp, Sums& sums) {
  fence_for_async_access();  // for the rows' terms
  shared.query_turns.release(at.turn);
  if constexpr (kSumsBoth) {
    hand_over_dq(shared, at, warp, {}, {});
  } else if constexpr (kSumsDk) {
    sums.square.turn.end(params, warp);
    sums.square.clear();
    sums.square.turn = begin_dq_turn(shared, params, at, warp);
  } else {
    shared.d_out_turns.release_for_warp(at.tile_turn);
  }
}

template <class Shared>
TILEWISE_INLINE void visit_tile(Shared& shared, const BackwardParams& params, VisitIndex at, VisitFlags flags, int warp,
                                Sums& sums) {
  const int first_key = warp / 4 * kWarpgroupRows;
  const RowTermsAndPivots<kQueries>& rows = shared.rows[at.turn];

  const TileTerms& terms = shared.visits.wait_for_terms(at.turn);
  const int first_row = warp * kWarpRows;

  // ---- S and dP. A bias that is fetched arrives under S, in the registers of dP, which then waits for it to be used
  Scores weights, d_scores;
  const auto start_dp = [&](auto& tiles) {
    start_product<Element>(d_scores, tiles.v.rows(first_key), tiles.d_out[at.turn].rows());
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
  start_product<Element>(weights, shared.k.rows(first_key), shared.q[at.turn].rows());
  if constexpr (kSumsBoth && !kFetchesBias) start_dp(shared);
  shared.read_bias(at.tile_turn, bias, warp);
  const bool has_pivots = uniform(rows.terms.has_pivots);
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
  scores_to_weights(weights, rows.terms, params.scale);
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
  if constexpr (kSumsDk) through_softmax(d_scores, through_dropout(d_scores, weights, params.terms), rows.terms);
  PackedFragment<kQueries> kept = pack<Element>(without_dropped(weights));
  if constexpr (kSumsBoth) start_adding_product<Element>(sums.dv, kept, shared.d_out[at.turn].columns());
  if constexpr (kSumsDk) through_terms(d_scores, cap_slopes, query_sums, params.sums, terms, first_row);

  if constexpr (kSumsBoth) {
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
  for (u32 turn = 0;; ++turn) {
    if constexpr (kHoldsSquare) {
      shared.visits.wait(turn);
    } else {
      shared.query_turns.wait(turn);
    }
    const VisitFlags flags = shared.visits.flags(turn);
    if (flags.empty()) {
      if constexpr (kHoldsSquare) shared.query_turns.wait(turn);
      shared.query_turns.release(turn);
      if (kHoldsSquare && sums.square.turn.strip != DqTurn::kNobody) {
        sums.square.add_share(params, warp);
        sums.square.turn.end(params, warp);
        sums.square.clear();
      }
    } else {
      if (flags.first()) shared.key_turns.wait(strip);
      visit_tile(shared, params, {turn, tile_turn++}, flags, warp, sums);
      if (flags.last()) shared.key_turns.release_for_warp(strip++);
    }
    if (flags.last()) {
      const Visit visit = shared.visits.visit(turn, params.tiles);
      const RowSpan rows = rows_from(visit.slice, kKeyTiling, visit.key + warp * kWarpRows, key_head(params, visit));
      const int first_row = u32(warp) % kComputingWarps * kWarpRows;  // a known range tells dK from dV at compile time
      const auto end = [&](GradientSums& own, bool is_dk) {
        end_share(params, own, visit.part, share_of(is_dk, first_row), rows);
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

  if (warp_index() < kWarpgroup / kWarp) {
    wgmma::shrink_registers<kFeedingRegisters>();
    shared.visits.produce(program, params, Loader<Shared>(shared, params, maps));
  } else {
    wgmma::grow_registers<computing_registers(kFeedingRegisters)>();
    compute(shared, params);
  }
}

}  // namespace tilewise::cuda
