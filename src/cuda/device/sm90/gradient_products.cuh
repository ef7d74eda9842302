// The second half of a visit in Hopper's backward pass: the products that take P and dS into dV, dK and dQ. Each kind
// of sweep has its own order for them.
#pragma once

#include "cuda/device/common/backward_results.cuh"
#include "cuda/device/sm90/backward_loader.cuh"

namespace tilewise::cuda {

constexpr bool kSumsBoth = kSumsDk && kSumsDv;
constexpr bool kHoldsSquare = !kSumsDv;  // see HeldSquare

// In step, both warpgroups would take exponentials while the tensor cores idle. Turns keep them a product apart, but
// need registers, which some terms do not leave. With 128 queries, some masks of three leaves spill too.
constexpr int kLeaves = sizeof(Variant::Program) / sizeof(mask::Leaf);
constexpr bool kHasBulkyTerms = kTerms.softcap || kTerms.d_gate || kHasElementBias ||
                                (kTerms.d_bias != scores::Bias::none && kTerms.d_bias != scores::Bias::per_key);
// The vote on skipping a tile keeps the warpgroups in step.
constexpr bool kTakesTurns = kSumsBoth && !kHasBulkyTerms && !kTerms.skips && (kQueries == 64 || kLeaves < 3);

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

// A signal from each warpgroup to the other.
template <int FirstBarrier>
struct Signal {
  TILEWISE_INLINE static void send(int warp) { NamedBarrier{FirstBarrier + 1 - warp / 4, kComputingThreads}.arrive(); }
  TILEWISE_INLINE static void await(int warp) { NamedBarrier{FirstBarrier + warp / 4, kComputingThreads}.sync(); }
};

using YourTurn = Signal<2>;  // twice a visit: for S and dP, and for the other three
using DScoresStored = Signal<4>;

template <class Shared>
TILEWISE_INLINE VisitFlags await_visit(Shared& shared, u32 turn) {
  if constexpr (kHoldsSquare) {
    shared.visits.wait(turn);
  } else {
    shared.query_turns.wait(turn);
  }
  return shared.visits.flags(turn);
}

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

// The slot must be free.
template <class Shared>
TILEWISE_INLINE void hand_over_dq(Shared& shared, VisitIndex at, int warp, const Fragment<kPanelColumns>& dq,
                                  const QuerySums& query_sums) {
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
  shared.dq.turns.wait_until_free(at.tile_turn);
  hand_over_dq(shared, at, warp, dq, query_sums);
  finish_products<0>(sums.dk, d_scores);
  shared.query_turns.release(at.turn);
}

// dV and dK first, which gives the other warpgroup time for its dS; then dQ. Returns the next visit's flags.
template <class Shared>
TILEWISE_INLINE VisitFlags add_all_gradients_in_turn(Shared& shared, VisitIndex at, int warp,
                                                     PackedFragment<kQueries>& weights,
                                                     PackedFragment<kQueries> d_scores, const QuerySums& query_sums,
                                                     Sums& sums) {
  auto& all_d_scores = shared.d_scores[at.tile_turn];
  all_d_scores.store(d_scores, warp * kWarpRows);
  fence_for_async_access();
  DScoresStored::send(warp);
  pin(weights, d_scores);

  YourTurn::await(warp);
  start_adding_product<Element>(sums.dv, weights, shared.d_out[at.turn].columns());
  start_adding_product<Element>(sums.dk, d_scores, shared.q[at.turn].columns());
  DScoresStored::await(warp);
  Fragment<kPanelColumns> dq;
  const Corner square = square_of(warp / 4);
  start_product<Element>(dq, all_d_scores.columns(square.query), shared.k.columns(square.column));
  YourTurn::send(warp);

  finish_products<1>(sums.dv, weights, sums.dk, d_scores);
  shared.query_turns.release(at.turn);
  shared.dq.turns.wait_until_free(at.tile_turn);
  const VisitFlags next = await_visit(shared, at.turn + 1);
  finish_products<0>(dq);
  hand_over_dq(shared, at, warp, dq, query_sums);
  return next;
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
    shared.dq.turns.wait_until_free(at.tile_turn);
    hand_over_dq(shared, at, warp, {}, {});
  } else if constexpr (kSumsDk) {
    sums.square.turn.end(params, warp);
    sums.square.clear();
    sums.square.turn = begin_dq_turn(shared, params, at, warp);
  } else {
    shared.d_out_turns.release_for_warp(at.tile_turn);
  }
}

}  // namespace tilewise::cuda
