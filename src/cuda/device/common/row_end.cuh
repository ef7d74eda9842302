// The end of one row of the forward pass.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/steps/softmax.cuh"

namespace tilewise::cuda {

TILEWISE_INLINE bool is_padding(const mask::TileMap& tiles, RowSpan queries) {
  return Variant::kPacked && queries.first >= tiles.sequences.origins[tiles.sequences.count].query;
}

// Returns what turns the row's sum of weighted values into O. A lane that `writes` stores its lse and normalizer.
TILEWISE_INLINE float end_row(const ForwardParams& params, RowSum total, RowSpan rows, int row, bool writes) {
  float factor = total.sum == 0 ? 0 : __fdividef(1, total.sum);
  Normalizer normalizer{total.sum == 0 ? 0 : total.pivot, __logf(total.sum)};
  float lse = normalizer.pivot * params.scale.unit + normalizer.remainder;
  if (kTerms.sinks && !is_padding(params.tiles, rows)) {
    const scores::WithSink joined = scores::add_sink<FastMath>(normalizer.pivot * params.scale.unit,
                                                               normalizer.remainder, params.terms.sink(rows.head));
    lse = joined.lse;
    normalizer.remainder = joined.remainder;
    factor *= joined.share;
  }
  if constexpr (kTerms.dropout) factor *= params.terms.kept_factor;

  if (const int query = rows.first + row; writes && query < rows.end) {
    const i64 index = (i64{rows.batch} * params.out.heads + rows.head) * params.out.tokens + query;
    params.lse[index] = lse;
    if (params.normalizers != nullptr) params.normalizers[index] = normalizer;
  }
  return factor;
}

}  // namespace tilewise::cuda
