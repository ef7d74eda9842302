// What the host and the kernels must agree on about score terms: their room in shared memory, and their gradients'
// sums.
#pragma once

#include "scores/inputs.h"

namespace tilewise::cuda {

// Whether a main loop needs TileTerms. Sinks come in only after it.
constexpr bool has_tile_terms(scores::Kinds kinds) { return kinds.changes_scores() || kinds.dropout || kinds.skips; }

// How a bias with a value for each element reaches the registers.
enum class BiasPath : u8 {
  elements,  // each by a load of its own
  pairs,     // forward, where each even key and the next are aligned for one load
  tiles,     // by TMA, where shared memory has room
};

// The words in TileTerms that have a value for each query or key.
struct TokenTermsLayout {
  struct Array {
    int first, size;
    bool of_keys;
  };

  Array bias, alpha, delta, query_noise, key_noise;
  int words;

  static constexpr TokenTermsLayout of(scores::Kinds kinds, int queries, int keys) {
    int words = 0;
    const auto take = [&](bool needed, bool of_keys) {
      const Array array{words, !needed ? 0 : of_keys ? keys : queries, of_keys};
      words += array.size;
      return array;
    };
    const bool per_key = kinds.bias == scores::Bias::per_key;
    const bool gate = kinds.gate != scores::Gate::none;
    return {take(per_key || kinds.bias == scores::Bias::per_query, per_key),
            take(gate, false),
            take(gate, true),
            take(kinds.dropout, false),
            take(kinds.dropout, true),
            words};
  }
};

constexpr int tile_terms_bytes(scores::Kinds kinds, int queries, int keys) {
  return 64 + TokenTermsLayout::of(kinds, queries, keys).words * static_cast<int>(sizeof(u32));
}

// How many gradients are sums over keys.
constexpr int query_sums_of(scores::Kinds kinds) {
  return (kinds.d_bias == scores::Bias::per_query ? 1 : 0) + (kinds.d_gate ? 1 : 0);
}

// Where the backward pass sums the terms' gradients, in fp32. Only those that it is asked for have memory.
struct TermSums {
  scores::Floats elements;  // contiguous, like the bias; see Terms::stores_bias_gradient
  float* bias;              // [batch, heads, keys or queries]
  float* alpha;             // [batch, heads, queries]
  float* delta;             // [batch, heads, keys]
  float* sinks;             // [batch, heads, queries]
};

// From sums [batch, heads, tokens] to a gradient that has one value for each run of `joined` along each axis.
struct Reduction {
  struct Axis {
    int kept, joined;
    i64 stride;  // in the gradient

    TILEWISE_INLINE int size() const { return kept * joined; }
  };

  const float* from;
  void* to;
  FloatType type;
  float factor;
  Axis axes[3];

  TILEWISE_INLINE i64 values() const { return i64{axes[0].kept} * axes[1].kept * axes[2].kept; }
};

struct Rounding {
  static constexpr int kPerBlock = 2048;

  const float* from;
  void* to;
  FloatType type;
  i64 count;
};

}  // namespace tilewise::cuda
