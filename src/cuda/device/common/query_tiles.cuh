// The backward pass's sums for each tile of queries, and the kernels that set them up and round them into dQ.
// Both run one block per tile.
#pragma once

#include "cuda/device/common/dq_sums.cuh"
#include "cuda/device/steps/softmax.cuh"

namespace tilewise::cuda {

static_assert(sizeof(RowTermsAndPivots<kQueries>) == row_terms_bytes(kQueries, true));

// The index of a slice's tile in the arrays of the workspace.
TILEWISE_INLINE u32 query_tile(const BackwardParams& params, mask::Slice slice, int tile) {
  const mask::Sequences sequences = specialize(params.tiles).sequences;
  return (slice.batch * params.dq.heads + slice.head) * sequences.tile_ids(kQueryTiling) +
         sequences.first_tile_id(slice, kQueryTiling) + tile;
}

// Heads vary fastest, as in memory, so that blocks that run together touch the same pages.
TILEWISE_INLINE mask::PlacedTile tile_of_block(const BackwardParams& params) {
  const mask::Sequences sequences = specialize(params.tiles).sequences;
  const u32 ids = sequences.tile_ids(kQueryTiling);
  const u32 index = blockIdx.x / params.dq.heads;
  return sequences.locate(index / ids, blockIdx.x % params.dq.heads, kQueryTiling, index % ids);
}

TILEWISE_INLINE RowTermsAndPivots<kQueries>* row_terms(const BackwardParams& params) {
  return static_cast<RowTermsAndPivots<kQueries>*>(params.row_terms);
}

// In a contiguous [batch, heads, queries].
TILEWISE_INLINE i64 row_index(const BackwardParams& params, RowSpan rows, int row) {
  return (i64{rows.batch} * params.dq.heads + rows.head) * params.dq.tokens + rows.first + row;
}

TILEWISE_INLINE float dot(uint4 a, uint4 b) {
  const auto of_pairs = [](u32 first, u32 second) {
    const float2 x = Element::unpack(first), y = Element::unpack(second);
    return x.x * y.x + x.y * y.y;
  };
  return (of_pairs(a.x, b.x) + of_pairs(a.y, b.y)) + (of_pairs(a.z, b.z) + of_pairs(a.w, b.w));
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void prepare_rows(  //
    const __grid_constant__ BackwardParams params) {
  constexpr int kLanesPerRow = kValueDim <= 64 ? 8 : kValueDim <= 128 ? 16 : 32;
  constexpr int kRowsAtOnce = kHelperThreads / kLanesPerRow;
  const mask::PlacedTile own = tile_of_block(params);
  if (!own.exists) return;
  const RowSpan at = rows_from(own.slice, kQueryTiling, own.tile * kQueries, own.slice.head);
  const u32 tile = query_tile(params, own.slice, own.tile);
  const int column = threadIdx.x % kLanesPerRow * kVectorColumns;

  // All loads go out before the first is used.
  uint4 out[kQueries / kRowsAtOnce] = {}, d_out[kQueries / kRowsAtOnce] = {};
  TILEWISE_UNROLL
  for (int i = 0; i < kQueries / kRowsAtOnce; ++i) {
    const int query = at.first + i * kRowsAtOnce + threadIdx.x / kLanesPerRow;
    if (query >= at.end || column >= params.out.columns) continue;
    out[i] = *reinterpret_cast<const uint4*>(params.out.row(at.batch, query, at.head) + column);
    d_out[i] = *reinterpret_cast<const uint4*>(params.d_out.row(at.batch, query, at.head) + column);
  }
  Normalizer normalizer{0, -infinity()};
  float d_lse = 0;
  const bool has_row = threadIdx.x < kQueries && at.first + threadIdx.x < at.end;
  const i64 index = row_index(params, at, threadIdx.x);
  if (has_row) {
    normalizer = params.normalizers[index];
    if (params.d_lse != nullptr) d_lse = params.d_lse[index];
  }
  if (threadIdx.x < kStatesPerTile) params.dq_states[tile].of_warp[threadIdx.x] = 0;
  if constexpr (!kDqByTma) dq_sums(params)[tile].clear();

  __shared__ float row_sums[kQueries];
  TILEWISE_UNROLL
  for (int i = 0; i < kQueries / kRowsAtOnce; ++i) {
    const float sum = sum_over_lanes<kLanesPerRow>(dot(out[i], d_out[i]));
    if (column == 0) row_sums[i * kRowsAtOnce + threadIdx.x / kLanesPerRow] = sum;
  }
  __syncthreads();

  if (kTerms.d_sinks && has_row) {
    const float lse = params.lse[index];
    params.sums.sinks[index] = lse == -infinity() ? 0
                                                  : scores::sink_gradient<FastMath>(params.terms.sink(at.head), lse,
                                                                                    row_sums[threadIdx.x] - d_lse);
  }
  RowTermsAndPivots<kQueries>& rows = row_terms(params)[tile];
  const bool has_pivot =
      threadIdx.x < kQueries && set_row(rows, threadIdx.x, normalizer, row_sums[threadIdx.x] - d_lse, params.scale);
  const bool has_pivots = __syncthreads_or(has_pivot);
  if (threadIdx.x == 0) rows.terms.has_pivots = has_pivots;
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void finish_dq(const __grid_constant__ BackwardParams params) {
  const mask::PlacedTile own = tile_of_block(params);
  if (!own.exists) return;
  const u32 tile = query_tile(params, own.slice, own.tile);

  const auto has_terms = [&] { return !kDqByTma || params.dq_states[tile].of_warp[0] != 0; };

  if (const int first = threadIdx.x / kWarp * kWarp; QuerySums::kCount > 0 && first < kQueries) {
    const RowSpan rows = rows_from(own.slice, kQueryTiling, own.tile * kQueries + first, own.slice.head);
    const auto finish = [&](float* sums, int which) {
      if (rows.first + QuerySums::query_of_lane() >= rows.end) return;
      sums[row_index(params, rows, QuerySums::query_of_lane())] =
          has_terms() ? dq_sums(params)[tile].total(which, first) : 0;
    };
    if constexpr (kTerms.d_gate) finish(params.sums.alpha, QuerySums::kAlpha);
    if constexpr (kTerms.d_bias == scores::Bias::per_query) finish(params.sums.bias, QuerySums::kBias);
  }

  constexpr int kColumns = kDim % 64 == 0 ? 64 : 32;
  constexpr u32 kPiecesDown = kQueries / kWarpRows;
  for (u32 piece = threadIdx.x / kWarp; piece < kPiecesDown * kDim / kColumns; piece += kHelperThreads / kWarp) {
    const Corner corner{static_cast<int>(piece % kPiecesDown * kWarpRows),
                        static_cast<int>(piece / kPiecesDown * kColumns)};
    const RowSpan rows = rows_from(own.slice, kQueryTiling, own.tile * kQueries + corner.query, own.slice.head);
    if (rows.is_empty()) continue;
    Fragment<kColumns> dq = dq_sums(params)[tile].load<kColumns>(corner);
    if (!has_terms()) dq = {};
    dq.scale_rows({params.scale.value, params.scale.value});
    store_each_row(pack<Element>(dq), params.dq, each_row_of(rows), corner.column);
  }
}

}  // namespace tilewise::cuda
