// From the gradient of the scores to that of the products, and on the way to those of the terms. Rows are keys.
//
// A sum over queries stays within a warp, and is added to its key's in global memory. A sum over keys spans warps and
// strips, as dQ does, so it travels with dQ, and is as ordered as that is.
#pragma once

#include "cuda/device/common/dq_sums.cuh"
#include "cuda/device/steps/scores.cuh"

namespace tilewise::cuda {

// Adds up the lanes' sums for their two rows, and adds those to their keys'.
TILEWISE_INLINE void add_to_keys(float* sums, const TileTerms& tile, int first_row, const float (&own)[2]) {
  const int half = lane_index() % 2;
  float sum = (half == 0 ? own[0] : own[1]) + from_partner(half == 0 ? own[1] : own[0], 1);
  sum += from_partner(sum, 2);
  const int key = first_row + lane_row(half);
  if (lane_index() % 4 < 2 && key <= tile.last_key) add_atomically(sums + tile.key_sums_offset + key, sum);
}

// Adds each column's sum of term(half, column). At each exchange a lane gives away half of its columns.
template <class Term>
TILEWISE_INLINE void add_to_queries(float (&sums)[kQueries / kWarp], Term term) {
  TILEWISE_UNROLL
  for (int first = 0; first < kQueries; first += kWarp) {
    float own[8];
    TILEWISE_UNROLL
    for (int i = 0; i < 8; ++i) own[i] = term(0, first + i / 2 * 8 + i % 2) + term(1, first + i / 2 * 8 + i % 2);
    TILEWISE_UNROLL
    for (int kept = 4; kept > 0; kept /= 2) {
      const bool upper = lane_index() & 4 * kept;
      TILEWISE_UNROLL
      for (int i = 0; i < kept; ++i) {
        own[i] = (upper ? own[i + kept] : own[i]) + from_partner(upper ? own[i] : own[i + kept], 4 * kept);
      }
    }
    sums[first / kWarp] += own[0];
  }
}

TILEWISE_INLINE void add_to_elements(const scores::Floats& sums, const TileTerms& tile, int first_row, Scores& terms) {
  const int keys = static_cast<int>(sums.stride[2]);
  const i64 own = tile.element_sums_offset + i64{lane_column()} * keys + first_row + lane_row(0);
  const int columns_left[2] = {first_row + lane_row(0) <= tile.last_key ? tile.last_query - lane_column() : -1,
                               first_row + lane_row(1) <= tile.last_key ? tile.last_query - lane_column() : -1};
  void* const data = const_cast<void*>(sums.data);
  terms.for_each([&](float x, int half, int column) {
    const i64 offset = i64{column} * keys + 8 * half;
    if constexpr (Variant::kStoresBiasGradient) {
      if (column <= columns_left[half]) (static_cast<u16*>(data) + own)[offset] = Element::pack(x, 0);
    } else {
      add_atomically_if(column <= columns_left[half], static_cast<float*>(data) + own + offset, x);
    }
  });
}

// The scale is left to the end of the pass, for the gate as for dQ and dK.
TILEWISE_INLINE void through_terms(Scores& gradient, const CapSlopes& cap_slopes, QuerySums& query_sums,
                                   const TermSums& sums, const TileTerms& tile, int first_row) {
  if constexpr (kTerms.d_bias == scores::Bias::per_key) {
    float of_keys[2] = {};
    gradient.for_each([&](float x, int half, int) { of_keys[half] += x; });
    add_to_keys(sums.bias, tile, first_row, of_keys);
  }
  if constexpr (kTerms.d_bias == scores::Bias::per_query) {
    add_to_queries(query_sums.of[QuerySums::kBias], [&](int half, int column) { return gradient.at(half, column); });
  }
  if constexpr (kTerms.d_bias == scores::Bias::per_element) add_to_elements(sums.elements, tile, first_row, gradient);

  if constexpr (kTerms.softcap) {
    Scores slopes = unpack<Float16>(cap_slopes);
    gradient.for_each([&](float& x, int half, int column) { x *= slopes.at(half, column); });
  }

  if constexpr (kTerms.d_gate) {
    const auto of_gate = [&](Place at) {
      return gradient.at(at.half, at.column) *
             scores::activation_slope<FastMath>(kTerms.gate, tile.alpha(at) * tile.delta(at));
    };
    // One walk serves both sums, so that no slope is held or computed twice.
    float of_keys[2] = {};
    add_to_queries(query_sums.of[QuerySums::kAlpha], [&](int half, int column) {
      const Place at{first_row, half, column};
      const float term = of_gate(at);
      of_keys[half] += term * tile.alpha(at);
      return term * tile.delta(at);
    });
    add_to_keys(sums.delta, tile, first_row, of_keys);
  }
}

}  // namespace tilewise::cuda
