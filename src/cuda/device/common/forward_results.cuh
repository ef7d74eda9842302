// What a forward strip sums, and how that becomes O and lse.
#pragma once

#include "cuda/device/common/parts.cuh"
#include "cuda/device/steps/softmax.cuh"

namespace tilewise::cuda {

TILEWISE_INLINE bool is_padding(const mask::TileMap& tiles, RowSpan queries) {
  return Variant::kPacked && queries.first >= tiles.sequences.origins[tiles.sequences.count].query;
}

struct OutputSums {
  Softmax softmax;
  Fragment<kValueDim> out;

  TILEWISE_INLINE void add(const ForwardParams& params, const WarpImage<OutputSums>& part) {
    OutputSums more = part.load();
    float factor[2], more_factor[2];
    softmax.absorb(more.softmax, params.scale, factor, more_factor);
    out.for_each(
        [&](float& x, int half, int column) { x = x * factor[half] + more.out.at(half, column) * more_factor[half]; });
  }

  TILEWISE_INLINE void store(const ForwardParams& params, int /*share*/, RowSpan rows) {
    float inverse[2];
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Normalizer normalizer = softmax.finish(half, inverse[half]);
      float lse = normalizer.pivot * params.scale.unit + normalizer.remainder;
      if (kTerms.sinks && !is_padding(params.tiles, rows)) {
        const scores::WithSink joined = scores::add_sink<FastMath>(normalizer.pivot * params.scale.unit,
                                                                   normalizer.remainder, params.terms.sink(rows.head));
        lse = joined.lse;
        normalizer.remainder = joined.remainder;
        inverse[half] *= joined.share;
      }
      if constexpr (kTerms.dropout) inverse[half] *= params.terms.kept_factor;

      const int query = rows.first + lane_row(half);
      if (lane_column() != 0 || query >= rows.end) continue;
      const i64 index = (i64{rows.batch} * params.out.heads + rows.head) * params.out.tokens + query;
      params.lse[index] = lse;
      if (params.normalizers != nullptr) params.normalizers[index] = normalizer;
    }
    out.scale_rows(inverse);
    store_rows(pack<Element>(out), params.out, rows);
  }
};

extern "C" __global__ __launch_bounds__(kWarp, 1) void join_strips(const __grid_constant__ ForwardParams params) {
  join_parts<OutputSums>(params);
}

}  // namespace tilewise::cuda
