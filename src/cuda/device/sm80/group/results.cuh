// How a grouped strip ends: in O and lse or, split, in sums that a second kernel merges.
#pragma once

#include "cuda/device/common/row_end.cuh"
#include "cuda/device/ptx/launch.cuh"
#include "cuda/device/sm80/group/keys.cuh"

namespace tilewise::cuda {

// One row of a tile, which is empty if the tile has fewer.
TILEWISE_INLINE RowSpan span_of(const RowTile& tile, int index, mask::Divisor group) {
  const RowTile::Row row = tile.row(index, group);
  const int token = tile.slice.first_query + row.query;
  return {tile.slice.batch, row.head, token, index < tile.rows ? token + 1 : token, tile.slice.sequence};
}

TILEWISE_INLINE void store_results(const GroupView& view, const Softmax& softmax, Fragment<kOwnValues>& out,
                                   int first_value) {
  const auto span = [&](int half) {
    return span_of(view.tile, view.first_row + lane_row(half), view.params.list.group);
  };
  end_rows(view.params, softmax, out, span, first_value,
           [&](const auto& packed) { store_each_row(packed, view.params.out, span, first_value); });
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

// Four columns of a row, summed over some of its keys.
struct alignas(16) Merged {
  float4 values{};
  RowSum weights{-infinity(), 0};

  // Takes in source(i) for i = first, first + step, ... below `end`. Several loads go out before the first is used.
  template <class Source>
  TILEWISE_INLINE void absorb(int first, int step, int end, Scale scale, Source source) {
    constexpr int kAtOnce = 8;
    TILEWISE_ROLLED
    for (; first < end; first += kAtOnce * step) {
      Merged parts[kAtOnce];
      float pivot = weights.pivot;
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) parts[i] = source(min(first + i * step, end - 1));
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) pivot = fmaxf(pivot, parts[i].weights.pivot);
      Merged all{.weights = {pivot, 0}};
      all.add(*this, scale);
      TILEWISE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * step < end) all.add(parts[i], scale);
      }
      *this = all;
    }
  }

  TILEWISE_INLINE void add(const Merged& more, Scale scale) {
    const float factor = to_pivot(more.weights.pivot, weights.pivot, scale);
    values = {values.x + more.values.x * factor, values.y + more.values.y * factor, values.z + more.values.z * factor,
              values.w + more.values.w * factor};
    weights.sum += more.weights.sum * factor;
  }
};

// A block takes one row of a split tile at a time. Its warps take the parts in turn, and a lane has four columns at a
// time.
extern "C" __global__ __launch_bounds__(GroupList::kMostMergingWarps* kWarp, 1) void merge_parts(
    const __grid_constant__ GroupParams params) {
  __shared__ float4 values_of_warp[GroupList::kMostMergingWarps][kWarp];
  __shared__ RowSum weights_of_warp[GroupList::kMostMergingWarps];
  await_previous_kernel();
  const GroupList& list = params.list;
  const int warp = warp_index();
  const int warps = blockDim.x / kWarp;
  const int row = blockIdx.x % list.most_rows;
  const int split_tiles = list.totals->split_tiles;

  TILEWISE_ROLLED
  for (int index = blockIdx.x / list.most_rows; index < split_tiles; index += gridDim.x / list.most_rows) {
    const RowTile tile = list.split_tiles[index];
    TILEWISE_ROLLED
    for (int first = 0; row < tile.rows && words_of(first, kOutType) < params.out.columns; first += 4 * kWarp) {
      const int column = first + 4 * lane_index();
      Merged own;
      own.absorb(warp, warps, tile.parts, params.scale, [&](int part) {
        const float* const values = list.sums + tile.sums_of(row, part) * kValueDim + min(column, kValueDim - 4);
        return Merged{*reinterpret_cast<const float4*>(values), list.row_sums[tile.sums_of(row, part)]};
      });
      values_of_warp[warp][lane_index()] = own.values;
      if (lane_index() == 0) weights_of_warp[warp] = own.weights;
      __syncthreads();
      if (warp == 0) {
        own.absorb(1, 1, warps, params.scale,
                   [&](int other) { return Merged{values_of_warp[other][lane_index()], weights_of_warp[other]}; });
        const RowSpan at = span_of(tile, row, list.group);
        const float factor = end_row(params, own.weights, at, column == 0);
        store_pair(params.out, at, column, own.values.x * factor, own.values.y * factor);
        store_pair(params.out, at, column + 2, own.values.z * factor, own.values.w * factor);
      }
      __syncthreads();
    }
  }
}

}  // namespace tilewise::cuda
