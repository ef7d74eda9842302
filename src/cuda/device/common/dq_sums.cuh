// dQ is summed over strips in fp32, in global memory, a tile of queries at a time.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/ptx/atomic.cuh"

namespace tilewise::cuda {

// Where shared memory has room for a term, Hopper moves it by TMA (sm90/dq_writer.cuh). Otherwise warps add their
// registers to sums that start at zero.
constexpr bool kDqByTma = Variant::kHopper && Variant::kSumsDk && Variant::kSumsDv;

// Where a fragment starts in its tile.
struct Corner {
  int query, column;
};

// The gradients of score terms that are sums over keys. Of each 32 queries, a lane has one.
struct QuerySums {
  static constexpr int kCount = query_sums_of(kTerms);
  static constexpr int kAlpha = 0, kBias = kTerms.d_gate ? 1 : 0;

  float of[max(1, kCount)][kQueries / kWarp];

  TILEWISE_INLINE static int query_of_lane() { return lane_index() / 8 * 8 + lane_column() + lane_index() / 4 % 2; }
};

// dQ, and then each warp's QuerySums. It has the order of the registers that hold it, so a warp touches consecutive
// addresses. Hopper adds four floats at once; elsewhere a lane's four lie 32 apart.
class QueryGradientTile {
  static constexpr int kVectors = (kDim + QuerySums::kCount * kComputingWarps) * kQueries / 4;

 public:
  template <int Columns>
  TILEWISE_INLINE void store(const Fragment<Columns>& term, Corner at) {
    for_each_vector<Columns>(at, [&](float4* vectors, int i) { vectors[lane_index()] = vector_of(term.value + i); });
  }

  // All of a term, or one of `shares` about equal shares of it.
  template <int Columns>
  TILEWISE_INLINE void add(const Fragment<Columns>& term, Corner at, int share = 0, int shares = 1) {
    for_each_vector<Columns>(at, [&](float4* vectors, int i) {
      if (i * shares / term.kSize != share) return;
      if constexpr (Variant::kHopper) {
        add_atomically(vectors + lane_index(), vector_of(term.value + i));
      } else {
        TILEWISE_UNROLL
        for (int j = 0; j < 4; ++j) add_atomically(&own_float(vectors, j), term.value[i + j]);
      }
    });
  }

  template <int Columns>
  TILEWISE_INLINE Fragment<Columns> load(Corner at) {
    Fragment<Columns> sum;
    for_each_vector<Columns>(at, [&](float4* vectors, int i) {
      const float4 own = Variant::kHopper ? vectors[lane_index()]
                                          : float4{own_float(vectors, 0), own_float(vectors, 1), own_float(vectors, 2),
                                                   own_float(vectors, 3)};
      unpack_vector(own, sum.value + i);
    });
    return sum;
  }

  TILEWISE_INLINE void store(const QuerySums& terms, int warp) {
    for_each_sum(terms, warp, [](float& sum, float term) { sum = term; });
  }

  TILEWISE_INLINE void add(const QuerySums& terms, int warp) {
    for_each_sum(terms, warp, [](float& sum, float term) { add_atomically(&sum, term); });
  }

  // Over all warps, for this lane's query among the 32 from `first` on.
  TILEWISE_INLINE float total(int which, int first) {
    float total = 0;
    for (int warp = 0; warp < kComputingWarps; ++warp) total += sum_of(which, warp, first);
    return total;
  }

  // By a block of kHelperThreads.
  TILEWISE_INLINE void clear() {
    for (int i = threadIdx.x; i < kVectors; i += kHelperThreads) vectors_[i] = {};
  }

 private:
  // Calls f(vectors, i) for the 32 vectors that hold the warp's values i to i + 3.
  template <int Columns, class F>
  TILEWISE_INLINE void for_each_vector(Corner at, F f) {
    float4* const first = vectors_ + (at.query * kDim + at.column * kWarpRows) / 4;
    TILEWISE_UNROLL
    for (int i = 0; i < Fragment<Columns>::kSize; i += 4) f(first + i / 4 * kWarp, i);
  }

  TILEWISE_INLINE static float& own_float(float4* vectors, int index) {
    return reinterpret_cast<float*>(vectors)[index * kWarp + lane_index()];
  }

  TILEWISE_INLINE float& sum_of(int which, int warp, int first) {
    return own_float(vectors_, ((kDim + which * kComputingWarps + warp) * kQueries + first) / kWarp);
  }

  template <class F>
  TILEWISE_INLINE void for_each_sum(const QuerySums& terms, int warp, F f) {
    TILEWISE_UNROLL
    for (int which = 0; which < QuerySums::kCount; ++which) {
      TILEWISE_UNROLL
      for (int i = 0; i < kQueries / kWarp; ++i) f(sum_of(which, warp, i * kWarp), terms.of[which][i]);
    }
  }

  float4 vectors_[kVectors];
};

static_assert(sizeof(QueryGradientTile) == Variant::kDqSumBytes);

TILEWISE_INLINE QueryGradientTile* dq_sums(const BackwardParams& params) {
  return reinterpret_cast<QueryGradientTile*>(params.dq_sums);
}

// A warp adds its registers to a tile between `begin` and `end`. Unless the pass is ordered, those do nothing.
struct DqTurn {
  static_assert(kComputingWarps <= kStatesPerTile);

  static constexpr int kNobody = -1;

  u32 tile;
  int strip;

  // Waits for the same warp of the strip whose turn comes before (-1 if none does). That strip was drawn earlier, and
  // blocks work in the order of their draws, so the waits cannot form a cycle.
  TILEWISE_INLINE static DqTurn begin(const BackwardParams& params, u32 tile, int warp, int previous_strip, int strip) {
    if constexpr (Variant::kOrdered) {
      const i64 start = Variant::kWatchdog ? clock64() : 0;
      while (any_lane(load_acquire(&params.dq_states[tile].of_warp[warp]) != static_cast<u32>(previous_strip + 1))) {
        if (Variant::kWatchdog && clock64() - start > kWatchdogCycles) __trap();
      }
    }
    return {tile, strip};
  }

  TILEWISE_INLINE void end(const BackwardParams& params, int warp) const {
    if constexpr (Variant::kOrdered) {
      __syncwarp();  // the release then covers every lane's additions
      if (lane_index() == 0 && strip != kNobody) store_release(&params.dq_states[tile].of_warp[warp], strip + 1);
    }
  }
};

}  // namespace tilewise::cuda
