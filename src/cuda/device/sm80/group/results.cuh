// How a grouped strip ends: in O and lse or, split, in sums that a second kernel merges.
#pragma once

#include "cuda/device/common/row_end.cuh"
#include "cuda/device/sm80/group/keys.cuh"

namespace tilewise::cuda {

// One row of a tile, which is empty if the tile has fewer.
TILEWISE_INLINE RowSpan span_of(const RowTile& tile, int index, mask::Divisor group) {
  const RowTile::Row row = tile.row(index, group);
  const int token = tile.slice.first_query + row.query;
  return {tile.slice.batch, row.head, token, index < tile.rows ? token + 1 : token};
}

TILEWISE_INLINE void store_results(const GroupView& view, const Softmax& softmax, Fragment<kOwnValues>& out,
                                   int first_value) {
  const GroupParams& params = view.params;
  const auto span = [&](int half) { return span_of(view.tile, view.first_row + lane_row(half), params.list.group); };
  float factors[2];
  TILEWISE_UNROLL
  for (int half = 0; half < 2; ++half) {
    factors[half] = end_row(params, softmax.total(half), span(half), 0, lane_column() == 0 && first_value == 0);
  }
  out.scale_rows(factors);
  store_each_row(pack<Element>(out), params.out, span, first_value);
}

TILEWISE_INLINE void store_part(const GroupView& view, int part, const Softmax& softmax, Fragment<kOwnValues>& out,
                                int first_value) {
  const GroupList& list = view.params.list;
  TILEWISE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowSum total = softmax.total(half);
    const int row = view.first_row + lane_row(half);
    if (row >= view.tile.rows) continue;
    const i64 index = view.tile.sums_of(row, part);
    if (lane_column() == 0 && first_value == 0) list.row_sums[index] = total;
    float* const to = list.sums + index * kValueDim + first_value + lane_column();
    TILEWISE_UNROLL
    for (int column = 0; column < kOwnValues; column += 8) {
      *reinterpret_cast<float2*>(to + column) = {out.at(half, column), out.at(half, column + 1)};
    }
  }
}

// A block for each row of each split tile. Its warps take the parts in turn, and a lane has four columns at a time.
extern "C" __global__ __launch_bounds__(GroupList::kMostMergingWarps* kWarp) void merge_parts(
    const __grid_constant__ GroupParams params) {
  __shared__ float4 of_warp[GroupList::kMostMergingWarps][kWarp];
  const GroupList& list = params.list;
  const int index = blockIdx.x / list.most_rows;
  const int row = blockIdx.x % list.most_rows;
  if (index >= list.counts->split_tiles) return;
  const RowTile tile = list.tiles[index];
  if (row >= tile.rows) return;
  const RowSum* const row_sums = list.row_sums + tile.sums_of(row, 0);
  const int warp = warp_index();
  const int warps = blockDim.x / kWarp;

  RowSum total{-infinity(), 0};
  for (int part = lane_index(); part < tile.parts; part += kWarp)
    total.pivot = fmaxf(total.pivot, row_sums[part].pivot);
  total.pivot = WarpTeam::reduce(total.pivot, [](float a, float b) { return fmaxf(a, b); });
  const auto factor = [&](int part) { return to_pivot(row_sums[part].pivot, total.pivot, params.scale); };
  for (int part = lane_index(); part < tile.parts; part += kWarp) total.sum += row_sums[part].sum * factor(part);
  total.sum = sum_over_lanes<kWarp>(total.sum);
  const RowSpan at = span_of(tile, row, list.group);
  const float last_factor = end_row(params, total, at, 0, threadIdx.x == 0);

  for (int first = 0; first < params.out.columns; first += 4 * kWarp) {
    const int column = first + 4 * lane_index();
    const bool exists = column < params.out.columns;
    float sum[4] = {};
    const auto add = [&](float4 terms, float times) {
      sum[0] += terms.x * times, sum[1] += terms.y * times, sum[2] += terms.z * times, sum[3] += terms.w * times;
    };
    // Several loads go out before the first is used.
    constexpr int kAtOnce = 8;
    for (int part = warp; exists && part < tile.parts; part += kAtOnce * warps) {
      float4 terms[kAtOnce];
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const i64 from = tile.sums_of(row, min(part + i * warps, tile.parts - 1)) * kValueDim + column;
        terms[i] = *reinterpret_cast<const float4*>(list.sums + from);
      }
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (part + i * warps < tile.parts) add(terms[i], factor(part + i * warps));
      }
    }
    of_warp[warp][lane_index()] = vector_of(sum);
    __syncthreads();
    if (warp == 0 && exists) {
      for (int other = 1; other < warps; ++other) add(of_warp[other][lane_index()], 1);
      *reinterpret_cast<uint2*>(params.out.row(at.batch, at.first, at.head) + column) = {
          Element::pack(sum[0] * last_factor, sum[1] * last_factor),
          Element::pack(sum[2] * last_factor, sum[3] * last_factor)};
    }
    __syncthreads();
  }
}

}  // namespace tilewise::cuda
