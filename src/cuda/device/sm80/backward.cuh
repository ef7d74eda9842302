// The backward pass for every GPU from Ampere on. A block runs one strip, and keeps its keys' dK and dV in registers,
// over all query heads that share those keys. Scores are computed transposed, with keys as rows.
//
// Warps work in pairs, on the same keys:
//
//   one      S = K Q^T     ->  P   ->  dV += P dO
//                              |
//   other    dP = V dO^T   ->  dS  ->  dK += dS Q
//
// With one sum to hold, a warp has registers for twice the keys, and so reads Q and dO half as often. P passes through
// shared memory, where dS then replaces it. From there all warps compute dQ.
#pragma once

#include "cuda/device/common/backward_results.cuh"
#include "cuda/device/common/query_tiles.cuh"
#include "cuda/device/sm80/block_walk.cuh"
#include "cuda/device/sm80/tile.cuh"
#include "cuda/device/steps/masking.cuh"
#include "cuda/device/steps/score_gradients.cuh"
#include "cuda/device/steps/skipping.cuh"

namespace tilewise::cuda {

constexpr int kPairs = kComputingWarps / 2;
constexpr int kStages = Variant::kStages;

using PairBitmap = Bitmap<kQueries, round_up(kOwnRows, mask::kWordBits), true>;

struct VisitSlot {
  Tile<kQueries, kDim> q, d_out;
  Tile<kKeys, kQueries> scores[kTerms.softcap ? 2 : 1];  // the bitmaps, then P, then dS; and the cap's slopes
  RowTerms<kQueries> terms;
  TileTerms tile_terms;
  Votes<kPairs> votes;

  TILEWISE_INLINE void load(const BackwardParams& params, mask::Slice slice, Step step, int first_key) {
    const RowSpan rows = rows_from(slice, kQueryTiling, step.first_token(), slice.head);
    q.load(params.q, rows);
    d_out.load(params.d_out, rows);
    constexpr u32 kTermVectors = sizeof(terms) / kVectorBytes;
    static_assert(kTermVectors <= kComputingThreads);
    const auto* from = reinterpret_cast<const uint4*>(row_terms(params) + query_tile(params, slice, max(step.tile, 0)));
    if (const u32 thread = thread_anew(); thread < kTermVectors) {
      start_copy(shared_address(&terms) + thread * kVectorBytes, from + thread, step.exists());
    }
    if constexpr (kHasTileTerms)
      tile_terms.fill<kComputingThreads>(params, slice, step.first_token(), first_key, thread_anew());
  }
};

struct Shared {
  Tile<kKeys, kDim> k, v;
  VisitSlot slots[kStages];
  BlockWalk walk;
};
static_assert(sizeof(Shared) <= Variant::kSharedBytes);

struct Role {
  int pair;
  bool is_dk;

  TILEWISE_INLINE static Role of(int warp) { return {warp % kPairs, warp >= kPairs}; }

  TILEWISE_INLINE int first_row() const { return pair * kOwnRows; }
  TILEWISE_INLINE NamedBarrier weights_stored() const { return {1 + pair, 2 * kWarp}; }
  TILEWISE_INLINE PairBitmap& bitmap(VisitSlot& slot) const { return slot.scores[0].borrow<PairBitmap>(first_row()); }
};

// Adds one visit to a warp's dK or dV, and leaves dS in the slot. find_pivots() gives the visit's terms in global
// memory.
template <class FindPivots>
TILEWISE_INLINE void add_visit(GradientSums (&sums)[kFragments], QuerySums& query_sums, Shared& shared, VisitSlot& slot,
                               Role role, bool partial, const BackwardParams& params, FindPivots find_pivots) {
  const auto row = [&](int i) { return role.first_row() + i * kWarpRows; };
  Scores scores[kFragments] = {};  // or their gradient
  add_product(scores, (role.is_dk ? shared.v : shared.k).rows(role.first_row()),
              (role.is_dk ? slot.d_out : slot.q).rows());

  bool skips = false;
  if (role.is_dk) {
    role.weights_stored().sync();
    if (kTerms.skips && slot.votes.skips(role.pair)) return;  // P is zero, and so stands for dS
    for_each_fragment([&](int i) {
      const Scores marked = unpack<Element>(slot.scores[0].fragment(row(i)));
      through_softmax(scores[i], through_dropout(scores[i], marked, params.terms), slot.terms);
      CapSlopes cap_slopes{};
      if constexpr (kTerms.softcap) cap_slopes = slot.scores[1].fragment(row(i));
      through_terms(scores[i], cap_slopes, query_sums, params.sums, slot.tile_terms, row(i));
    });
  } else {
    for_each_fragment([&](int i) {
      const CapSlopes cap_slopes = products_to_scores(scores[i], params.terms, slot.tile_terms, row(i));
      if constexpr (kTerms.softcap) slot.scores[1].store(cap_slopes, row(i));
    });
    if (uniform(slot.terms.has_pivots)) for_each_fragment([&](int i) { subtract_pivots(scores[i], find_pivots()); });
    for_each_fragment([&](int i) { scores_to_weights(scores[i], slot.terms.offset, params.scale); });
    if (partial) for_each_fragment([&](int i) { role.bitmap(slot).hide(scores[i], i * kWarpRows, 0); });
    if constexpr (kTerms.skips) {
      bool matters = false;
      for_each_fragment([&](int i) { matters |= !are_negligible(scores[i], slot.tile_terms); });
      skips = !any_lane(matters);
      slot.votes.cast(role.pair, skips);
      if (skips) for_each_fragment([&](int i) { scores[i] = {}; });
    }
    for_each_fragment([&](int i) { drop_out(scores[i], params.terms, slot.tile_terms, row(i)); });
  }
  __syncwarp();
  PackedFragment<kQueries> packed[kFragments];
  for_each_fragment([&](int i) {
    packed[i] = pack<Element>(scores[i]);
    slot.scores[0].store(packed[i], row(i));
    if (kTerms.dropout && !role.is_dk) packed[i] = pack<Element>(without_dropped(scores[i]));
  });
  // It would be enough to arrive, but racecheck loses track of a warp that does not wait.
  if (!role.is_dk) role.weights_stored().sync();

  if (!skips) add_product(sums, packed, (role.is_dk ? slot.q : slot.d_out).columns());
}

// A warp's pieces of dS K. Square ones read the least, but there must be enough of them.
TILEWISE_INLINE void add_dq_pieces(QueryGradientTile& sums, const Shared& shared, const VisitSlot& slot, int warp) {
  constexpr int kColumns = 32;
  constexpr int kRows = 2 * (kQueries / 32 * kDim / kColumns) > kComputingWarps ? 32 : 16;
  constexpr int kPieces = kQueries / kRows * kDim / kColumns;
  TILEWISE_ROLLED
  for (int first = 0; first < kPieces; first += kComputingWarps) {
    const u32 piece = first + warp;
    if (kPieces % kComputingWarps != 0 && piece >= kPieces) break;
    const int query = piece % (kQueries / kRows) * kRows;
    const int column = piece / (kQueries / kRows) * kColumns;
    Fragment<kColumns> dq[kRows / kWarpRows] = {};
    add_product(dq, slot.scores[0].columns(query), shared.k.columns(column));
    TILEWISE_UNROLL
    for (int i = 0; i < kRows / kWarpRows; ++i) sums.add(dq[i], {query + i * kWarpRows, column});
  }
}

TILEWISE_INLINE void end_strip(const BackwardParams& params, const PlanView& plan, const BlockWalk& walk,
                               GradientSums (&sums)[kFragments]) {
  const Role role = Role::of(warp_index());  // anew, which spares the main loop a register
  for_each_fragment([&](int i) {
    const int row = role.first_row() + i * kWarpRows;
    end_share(params, sums[i], walk.part(), share_of(role.is_dk, row), walk.own_rows(plan, row));
  });
}

extern "C" __global__ __launch_bounds__(kComputingThreads, Variant::kResidentBlocks) void attention_backward(
    const __grid_constant__ BackwardParams params, const __grid_constant__ Variant::Program program) {
  Shared& shared = shared_memory<Shared>();
  const PlanView plan{program, specialize(params.tiles)};
  BlockWalk& walk = shared.walk;
  if (!walk.start<2>(plan, params.work)) return;

  const int warp = warp_index();
  const Role role = Role::of(warp);
  const auto exists = [&](u32 turn) { return uniform(walk[turn].exists()); };
  const auto slice_of = [&](u32 turn) { return walk.slice(plan, walk[turn].head); };
  const auto load = [&](u32 turn) {
    shared.slots[turn % kStages].load(params, slice_of(turn), walk[turn], walk.strip() * kKeys);
  };
  const auto tile_of = [&](u32 turn) { return query_tile(params, slice_of(turn), walk[turn].tile); };
  const auto add_dq = [&](u32 turn, const QuerySums& query_sums) {
    const VisitSlot& slot = shared.slots[turn % kStages];
    const DqTurn dq_turn = DqTurn::begin(params, tile_of(turn), warp, walk[turn].previous_strip, walk.strip());
    if (!kTerms.skips || !slot.votes.all_skip()) add_dq_pieces(dq_sums(params)[dq_turn.tile], shared, slot, warp);
    if (role.is_dk) dq_sums(params)[dq_turn.tile].add(query_sums, warp);
    dq_turn.end(params, warp);
  };

  if (exists(0)) {
    shared.k.load(params.k, walk.own_rows(plan));
    shared.v.load(params.v, walk.own_rows(plan));
  }
  load(0);
  await_copies();

  GradientSums sums[kFragments] = {};
  u32 turn = 0;
  for (; exists(turn); ++turn) {
    VisitSlot& slot = shared.slots[turn % kStages];
    walk.find(plan, turn + 2);
    const bool partial = uniform(walk[turn].partial);
    if (partial && !role.is_dk) {
      role.bitmap(slot).draw<1>(program, slice_of(turn), walk[turn].first_token(),
                                walk.strip() * kKeys + role.first_row(), 0);
      __syncwarp();
    }
    if constexpr (kStages == 2) load(turn + 1);
    QuerySums query_sums{};
    add_visit(sums, query_sums, shared, slot, role, partial, params,
              [&]() -> auto& { return row_terms(params)[tile_of(turn)]; });

    if constexpr (kStages == 2) {
      // The dK warps do their dQ after the barrier, while the others get ahead on the P that they will wait for. Those
      // do theirs before the next barrier, while the dK warps catch up. So one of a pair is always multiplying.
      if (role.is_dk) await_copies();
      if (role.is_dk || turn > 0) add_dq(role.is_dk ? turn : turn - 1, query_sums);
      if (!role.is_dk) await_copies();
    } else {
      __syncthreads();
      load(turn + 1);
      add_dq(turn, query_sums);
      await_copies();
    }
  }
  if (kStages == 2 && !role.is_dk && turn > 0) add_dq(turn - 1, {});

  end_strip(params, plan, walk, sums);
}

}  // namespace tilewise::cuda
