// A call's score terms as kernels hold them. Read by NVRTC too.
#pragma once

#include "scores/floats.h"
#include "scores/terms.h"

namespace tilewise::scores {

// SplitMix64's output for one step from `state`, with `step` in place of its counter.
TILEWISE_INLINE u64 split_mix(u64 state, u64 step) {
  u64 x = state + (step + 1) * 0x9E3779B97F4A7C15ULL;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
  return x ^ x >> 31;
}

// Positions count from a slice's first tokens. The packed padding is no sequence, and must not be asked about.
struct Inputs {
  Factors factors;
  Floats bias, alpha, delta, alibi_slopes, sinks;

  const u64* seed;
  u32 drop_below;
  float kept_factor;  // 1 / (1 - p)

  float skip_threshold;
  bool is_causal;  // whether the mask hides all keys at d < 0

  bool has_offsets;
  int query_offset, key_offset;

  TILEWISE_INLINE int distance(mask::Slice slice, int query, int key) const {
    return query - key + (has_offsets ? query_offset - key_offset : slice.keys - slice.queries);
  }

  TILEWISE_INLINE float alibi_slope(mask::Slice slice) const {
    return alibi_slopes.at(alibi_slopes.offset(slice.sequence, slice.head, 0, 0));
  }

  TILEWISE_INLINE float sink(int head) const { return sinks.at(sinks.offset(0, head, 0, 0)); }

  // Of a query, or a key; see element_noise.
  TILEWISE_INLINE u32 noise(mask::Slice slice, bool of_key, int token) const {
    const u64 of_slice = split_mix(split_mix(*seed, slice.sequence), slice.head);
    return split_mix(of_slice, of_key ? 2 * (key_offset + token) + 1 : 2 * (query_offset + token)) >> 32;
  }

  // The weight below which this query, and any before it, may drop an element. No weight is above 1, and a higher limit
  // would let the forward pass drop scores whose weights overflow in the backward one.
  TILEWISE_INLINE float negligible_weight(mask::Slice slice, int query) const {
    const int behind = distance(slice, query, 0) + key_offset + 1;
    const int keys = max(1, is_causal ? behind : max(behind, key_offset + slice.keys));
    return min(skip_threshold / static_cast<float>(keys), 1.0F);
  }
};

}  // namespace tilewise::scores
