// What the score terms know of one tile, in shared memory. Whoever feeds a main loop fills it, so the loop holds no
// register for any term, and never meets a tensor's strides or dtype.
#pragma once

#include "cuda/device/common/strip.cuh"

namespace tilewise::cuda {

constexpr bool kHasTileTerms = has_tile_terms(kTerms);
// Those that take several instructions for each score.
constexpr bool kHasLongTerms = kTerms.gate != scores::Gate::none || kTerms.dropout;

// Scores have queries as columns backward, and keys forward.
constexpr int kScoreColumns = Variant::kBackward ? kQueries : kKeys;
using Scores = Fragment<kScoreColumns>;

// One of a lane's scores, as Fragment::for_each names it, in the warp whose rows start at `first_row` of the tile.
struct Place {
  int first_row, half, column;

  TILEWISE_INLINE int row() const { return first_row + lane_row(half); }
};

class alignas(16) TileTerms {
  static constexpr TokenTermsLayout kLayout = TokenTermsLayout::of(kTerms, kQueries, kKeys);

 public:
  // Of the tile's first element, in the bias and in its gradient's sums.
  i64 bias_offset, element_sums_offset, key_sums_offset;
  int last_query, last_key;  // that exist, counted within the tile
  float distance, alibi_slope, negligible_weight;

  // By `Threads` threads. A tile that is nowhere gets zeros, and no tensor is read for it.
  template <int Threads, class Params>
  TILEWISE_INLINE void fill(const Params& params, mask::Slice slice, int query, int key, int thread) {
    const scores::Inputs& inputs = params.terms;
    const bool exists = query < slice.queries && key < slice.keys;
    const int queries = exists ? min(kQueries, slice.queries - query) : 0;
    const int keys = exists ? min(kKeys, slice.keys - key) : 0;

    // All loads go out before the first store.
    constexpr int kTurns = ceil_div(max(kQueries, kKeys), Threads);
    float bias[kTurns] = {}, alpha[kTurns] = {}, delta[kTurns] = {}, slope = 0;
    if (exists) {
      TILEWISE_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const int own_query = query + min(turn * Threads + thread, queries - 1);
        const int own_key = key + min(turn * Threads + thread, keys - 1);
        if constexpr (kTerms.bias == scores::Bias::per_key) bias[turn] = inputs.bias.at(slice, 0, own_key);
        if constexpr (kTerms.bias == scores::Bias::per_query) bias[turn] = inputs.bias.at(slice, own_query, 0);
        if constexpr (kTerms.gate != scores::Gate::none) {
          alpha[turn] = inputs.alpha.at(slice, own_query, 0);
          delta[turn] = Variant::kPaged ? inputs.delta.at(params.tiles.sequences.row_of(slice, own_key), slice.head)
                                        : inputs.delta.at(slice, 0, own_key);
        }
      }
      if constexpr (kTerms.alibi) slope = inputs.alibi_slope(slice);
    }

    TILEWISE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int token = turn * Threads + thread;
      set<kLayout.bias>(token, __float_as_uint(bias[turn]));
      set<kLayout.alpha>(token, __float_as_uint(alpha[turn]));
      set<kLayout.delta>(token, __float_as_uint(delta[turn]));
      if constexpr (kTerms.dropout) {
        set<kLayout.query_noise>(token, inputs.noise(slice, false, exists ? query + token : 0));
        set<kLayout.key_noise>(token, inputs.noise(slice, true, exists ? key + token : 0));
      }
    }

    if (thread != 0) return;
    last_query = max(queries - 1, 0);
    last_key = max(keys - 1, 0);
    if constexpr (kTerms.bias == scores::Bias::per_element) {
      bias_offset = exists ? inputs.bias.offset(slice, query, key) : 0;
    }
    if constexpr (kTerms.alibi) {
      distance = inputs.distance(slice, query, key);
      alibi_slope = slope;
    }
    if constexpr (kTerms.skips) negligible_weight = inputs.negligible_weight(slice, query + queries - 1);
    if constexpr (Variant::kBackward) {
      if constexpr (kTerms.d_bias == scores::Bias::per_element) {
        element_sums_offset = exists ? params.sums.elements.offset(slice, query, key) : 0;
      }
      key_sums_offset = (i64{slice.batch} * params.dq.heads + slice.head) * params.dk.tokens + slice.first_key + key;
    }
  }

  TILEWISE_INLINE float token_bias(Place at) const { return __uint_as_float(get<kLayout.bias>(at)); }
  TILEWISE_INLINE float alpha(Place at) const { return __uint_as_float(get<kLayout.alpha>(at)); }
  TILEWISE_INLINE float delta(Place at) const { return __uint_as_float(get<kLayout.delta>(at)); }

  TILEWISE_INLINE float slope(Place /*at*/) const { return alibi_slope; }

  // Forward only.
  TILEWISE_INLINE float negligible(Place /*at*/) const { return negligible_weight; }
  TILEWISE_INLINE bool has_query(Place at) const { return at.row() <= last_query; }

  TILEWISE_INLINE u32 noise(Place at) const {
    return scores::element_noise(get<kLayout.query_noise>(at), get<kLayout.key_noise>(at));
  }

  // All but the last addition is the same for a lane's scores, and that one for each two on a diagonal.
  TILEWISE_INLINE float distance_at(Place at) const {
    constexpr int kSign = Variant::kBackward ? -1 : 1;
    const float own = distance + kSign * (at.first_row + lane_row(0) - lane_column());
    return own + kSign * (8 * at.half - at.column);
  }

  TILEWISE_INLINE int last_row() const { return Variant::kBackward ? last_key : last_query; }
  TILEWISE_INLINE int last_column() const { return Variant::kBackward ? last_query : last_key; }

 private:
  template <TokenTermsLayout::Array Of>
  static constexpr bool kIsOfRows = Of.of_keys == Variant::kBackward;

  // Of every 16 columns, a lane's four lie together.
  template <TokenTermsLayout::Array Of>
  TILEWISE_INLINE void set(int token, u32 word) {
    const int place = kIsOfRows<Of> ? token : (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
    if (token < Of.size) words_[Of.first + place] = word;
  }

  template <TokenTermsLayout::Array Of>
  TILEWISE_INLINE u32 get(Place at) const {
    if constexpr (Of.size == 0) return 0;
    if constexpr (kIsOfRows<Of>) return words_[Of.first + at.row()];
    const uint4 four = reinterpret_cast<const uint4*>(words_ + Of.first)[at.column / 16 * 4 + lane_index() % 4];
    return at.column % 16 < 8 ? (at.column % 2 == 0 ? four.x : four.y) : (at.column % 2 == 0 ? four.z : four.w);
  }

  alignas(16) u32 words_[max(1, kLayout.words)];
};
static_assert(sizeof(TileTerms) <= tile_terms_bytes(kTerms, kQueries, kKeys));

}  // namespace tilewise::cuda
