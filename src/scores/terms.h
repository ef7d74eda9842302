// The score terms and their derivatives, for the CPU and the GPU alike. Read by NVRTC and by cpu/simd/ too.
//
// T is a float or a vector of them. Math has exp2, log2, tanh, reciprocal, abs, min, max, fma and splat for it.
#pragma once

#include "core/portable.h"

namespace tilewise::scores {

constexpr float kLn2 = 0.693147180559945309F;

// The axes of the score matrix along which a bias varies. One that varies along neither counts as per key.
enum class Bias : u8 { none, per_key, per_query, per_element };

enum class Gate : u8 { none, identity, logsigmoid };

// Which terms a pass has. For NVRTC this is a constant, so a term that is off leaves no code.
struct Kinds {
  Bias bias = Bias::none;  // by its strides
  Gate gate = Gate::none;
  bool softcap = false, alibi = false, sinks = false, dropout = false, skips = false;

  // The gradients that a backward pass is asked for.
  Bias d_bias = Bias::none;  // by its shape
  bool d_gate = false, d_sinks = false;

  bool operator==(const Kinds&) const = default;

  // If not, softmax takes q . k itself, and folds the scale into its exponent for free.
  TILEWISE_INLINE constexpr bool changes_scores() const {
    return bias != Bias::none || gate != Gate::none || softcap || alibi;
  }
};

struct Factors {
  float scale, cap, scale_over_cap;
};

// What the terms know of one element. Those that are off read nothing.
template <class T>
struct Element {
  T product;  // q . k
  T gate;     // alpha * delta
  T bias;
  T distance;  // d
  T alibi_slope;
};

template <class T>
struct Score {
  T value;
  T cap_slope;  // the derivative of the cap, or 1
};

template <class Math, class T>
TILEWISE_INLINE T activation(Gate gate, T x) {
  if (gate == Gate::identity) return x;
  const T tail = Math::log2(1.0F + Math::exp2(Math::abs(x) * -kLog2E));
  return Math::fma(tail, Math::splat(-kLn2), Math::min(x, Math::splat(0)));
}

template <class Math, class T>
TILEWISE_INLINE T activation_slope(Gate gate, T x) {
  return gate == Gate::identity ? Math::splat(1)
                                : Math::reciprocal(1.0F + Math::exp2(Math::min(x * kLog2E, Math::splat(126))));
}

// With ds the gradient of the score, that of the bias is ds, and that of the product is scale * ds * cap_slope. That of
// alpha * delta is the product's times activation_slope.
template <class Math, class T>
TILEWISE_INLINE Score<T> score(Kinds kinds, Factors factors, const Element<T>& of) {
  T x = kinds.gate == Gate::none ? of.product : of.product + activation<Math>(kinds.gate, of.gate);
  T cap_slope = Math::splat(1);
  if (kinds.softcap) {
    x = Math::tanh(x * factors.scale_over_cap);
    cap_slope = Math::fma(-x, x, cap_slope);
  }
  const T factor = Math::splat(kinds.softcap ? factors.cap : factors.scale);
  if (!kinds.alibi) return {kinds.bias == Bias::none ? x * factor : Math::fma(x, factor, of.bias), cap_slope};
  const T distance = Math::abs(of.distance);
  const T added = kinds.bias == Bias::none ? -of.alibi_slope * distance : Math::fma(-of.alibi_slope, distance, of.bias);
  return {Math::fma(x, factor, added), cap_slope};
}

// Dropout gives each query and each key a word of noise (see Inputs::noise), and mixes the two. So an element costs the
// same few instructions whichever way a kernel holds its tile. It is dropped if this is below Inputs::drop_below.
template <class Words>
TILEWISE_INLINE Words element_noise(Words of_query, Words of_key) {
  const Words x = (of_query ^ of_key) * 0x7FEB352DU;
  return (x ^ x >> 15) * 0x846CA68BU;
}

// A row's log-sum is pivot_logit + remainder; see Outputs::normalizers. A sink joins the remainder.
struct WithSink {
  float lse, remainder;
  float share;  // of the keys, which scales their weights
};

template <class Math>
TILEWISE_INLINE WithSink add_sink(float pivot_logit, float remainder, float sink) {
  const auto log_add = [](float a, float b) {
    // Equal infinities have no difference.
    return Math::max(a, b) + kLn2 * Math::log2(1 + (a == b ? 1 : Math::exp2(Math::abs(a - b) * -kLog2E)));
  };
  const float joined = log_add(remainder, sink - pivot_logit);
  return {log_add(pivot_logit + remainder, sink), joined,
          joined == remainder ? 1 : Math::exp2((remainder - joined) * kLog2E)};
}

// One row's term in the gradient of a sink, where `delta` is dO . O less the gradient of lse. The row must have an lse
// above -inf.
template <class Math>
TILEWISE_INLINE float sink_gradient(float sink, float lse, float delta) {
  return -delta * Math::exp2((sink - lse) * kLog2E);
}

}  // namespace tilewise::scores
