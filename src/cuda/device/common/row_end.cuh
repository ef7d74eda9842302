// The end of the forward pass's rows: their factor and lse, and their one rounding.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/ptx/float8.cuh"
#include "cuda/device/steps/softmax.cuh"

namespace tilewise::cuda {

TILEWISE_INLINE bool is_padding(const mask::TileMap& tiles, RowSpan queries) {
  return Variant::kPacked && queries.first >= tiles.sequences.origins[tiles.sequences.count].query;
}

// For the first of `rows`: returns what turns its sum of weighted values into O. A lane that `writes` stores its lse
// and normalizer.
TILEWISE_INLINE float end_row(const ForwardParams& params, RowSum total, RowSpan rows, bool writes) {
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
  // The padding has no scales, and no keys either.
  if (Variant::kHasScales && total.sum != 0) factor *= params.scales.of_output(rows.sequence, rows.head);

  if (writes && !rows.is_empty()) {
    const i64 index = (i64{rows.batch} * params.out.heads + rows.head) * params.out.tokens + rows.first;
    params.lse[index] = lse;
    if (params.normalizers != nullptr) params.normalizers[index] = normalizer;
  }
  return factor;
}

constexpr FloatType kOutType = Variant::kOutType;

// Two values of a row of O, if it has those columns.
TILEWISE_INLINE void store_pair(const Rows& out, RowSpan at, int column, float low, float high) {
  const int word = words_of(column, kOutType);
  if (at.is_empty() || word >= out.columns) return;
  u16* const to = out.row(at.batch, at.first, at.head) + word;
  if constexpr (kOutType == FloatType::float32) {
    *reinterpret_cast<float2*>(to) = {low, high};
  } else if constexpr (is_float8(kOutType)) {
    *to = pack_float8<kOutType>(low, high);
  } else {
    *reinterpret_cast<u32*>(to) =
        kOutType == FloatType::bfloat16 ? BFloat16::pack(low, high) : Float16::pack(low, high);
  }
}

// Ends a warp's rows, of which it has the columns from `first_column` on. The lane's row `half` is the first of
// row_of(half). Rows of 16-bit values go to store(packed).
template <int Columns, class RowOf, class Store>
TILEWISE_INLINE void end_rows(const ForwardParams& params, const Softmax& softmax, Fragment<Columns>& out, RowOf row_of,
                              int first_column, Store store) {
  float factors[2];
  TILEWISE_UNROLL
  for (int half = 0; half < 2; ++half) {
    factors[half] = end_row(params, softmax.total(half), row_of(half), lane_column() == 0 && first_column == 0);
  }
  out.scale_rows(factors);
  if constexpr (kOutType == FloatType::bfloat16) {
    store(pack<BFloat16>(out));
  } else if constexpr (kOutType == FloatType::float16) {
    store(pack<Float16>(out));
  } else {
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowSpan at = row_of(half);
      TILEWISE_UNROLL
      for (int column = 0; column < Columns; column += 8) {
        store_pair(params.out, at, first_column + lane_column() + column, out.at(half, column),
                   out.at(half, column + 1));
      }
    }
  }
}

}  // namespace tilewise::cuda
