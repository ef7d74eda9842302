// What a call adds to q . k, and what it may leave out. With d as in mask.h:
//
//   s = scale * (q . k + g(alpha * delta))
//   s = softcap * tanh(s / softcap)
//   s += bias - alibi_slope * |d|
//   lse = log(exp(sink) + the sum of exp(s) over visible keys)
//
// Each tensor is float32 or of q's dtype; beside float8 queries, float32, bfloat16 or float16. Packed, one with an
// entry per token is a single batch entry. With offsets it covers only the slice.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewise/tensor.h"

namespace tilewise {

struct Gate {
  enum class Activation : std::uint8_t { logsigmoid, identity };

  Tensor alpha, delta;  // [B, Sq, H] and [B, Sk, Hkv]
  Activation activation = Activation::logsigmoid;

  // In (0, 1]. An element may be dropped if its scale * g is more than -log(threshold) below the largest among its
  // row's visible keys. Both passes drop the same ones, and load none of their tiles.
  std::optional<double> threshold;
};

// Drops weights after the softmax, and scales the rest by 1 / (1 - probability). Which ones depends on nothing but the
// seed, the sequence, the head and the two positions.
struct Dropout {
  double probability = 0;  // in [0, 1)
  Tensor seed;             // int64 [1], on the problem's device, so that a captured graph can change it
};

struct ScoreTerms {
  std::optional<Tensor> bias;          // [B|1, H|Hkv|1, Sq|1, Sk|1]; -inf hides an element
  std::optional<double> softcap;       // positive
  std::optional<Tensor> alibi_slopes;  // [H], or [B, H] with an entry per sequence
  std::optional<Tensor> sinks;         // [H]
  std::optional<Gate> gate;
  std::optional<Dropout> dropout;

  // Positive. An element may be dropped if its exact weight is below skip_threshold / n, where n is the number of keys
  // at d >= 0 under a causal mask, and Sk otherwise.
  std::optional<double> skip_threshold;
};

// What the two thresholds did in one forward pass. A threshold that is not set tests nothing.
struct TileCounts {
  std::int64_t gate_tested, gate_skipped;        // blocks of 128 x 128 that the mask leaves
  std::int64_t softmax_tested, softmax_skipped;  // the pieces of tiles that a kernel can skip by themselves
};

}  // namespace tilewise
