// From the products q . k to the scores that softmax takes, and dropout after it. Both passes go through here.
#pragma once

#include "cuda/device/steps/bias.cuh"
#include "cuda/device/steps/math.cuh"

namespace tilewise::cuda {

// The derivative of the cap at each score, in fp16. Nothing computes it unless a backward pass has a cap.
using CapSlopes = PackedFragment<kScoreColumns>;

template <class Terms, class Bias>
TILEWISE_INLINE CapSlopes products_to_scores(Scores& products, const scores::Inputs& inputs, const Terms& tile,
                                             const Bias& bias, int first_row) {
  Scores slopes{};
  products.for_each([&](float& x, int half, int column) {
    if constexpr (kTerms.changes_scores()) {
      const Place at{first_row, half, column};
      const auto score = scores::score<FastMath, float>(kTerms, inputs.factors,
                                                        {.product = x,
                                                         .gate = tile.alpha(at) * tile.delta(at),
                                                         .bias = bias.at(at, tile),
                                                         .distance = kTerms.alibi ? tile.distance_at(at) : 0,
                                                         .alibi_slope = kTerms.alibi ? tile.slope(at) : 0});
      x = score.value;
      slopes.at(half, column) = score.cap_slope;
    } else if constexpr (Variant::kNegativeScale) {
      x = -x;  // softmax folds |scale| into its exponent for free
    }
  });
  return pack<Float16>(slopes);
}

// For a loop that does not fetch its bias ahead.
TILEWISE_INLINE CapSlopes products_to_scores(Scores& products, const scores::Inputs& inputs, const TileTerms& tile,
                                             int first_row) {
  HeldBias bias;
  if constexpr (kHasElementBias) bias.fetch(inputs.bias, tile, first_row);
  return products_to_scores(products, inputs, tile, bias, first_row);
}

// The forward pass clears dropped weights. The backward pass still needs them, so it marks them by their sign.
template <class Terms>
TILEWISE_INLINE void drop_out(Scores& weights, const scores::Inputs& inputs, const Terms& tile, int first_row) {
  if constexpr (kTerms.dropout) {
    weights.for_each([&](float& x, int half, int column) {
      if (tile.noise({first_row, half, column}) < inputs.drop_below) x = Variant::kBackward ? -x : 0;
    });
  }
}

TILEWISE_INLINE Scores without_dropped(Scores marked) {
  if constexpr (kTerms.dropout) marked.for_each([](float& x, int, int) { x = x < 0 ? 0 : x; });
  return marked;
}

// Turns the gradient of the weights after dropout into that before it, and takes the marks off.
TILEWISE_INLINE Scores through_dropout(Scores& gradient, Scores marked, const scores::Inputs& inputs) {
  if constexpr (kTerms.dropout) {
    marked.for_each([&](float& weight, int half, int column) {
      gradient.at(half, column) *= weight < 0 ? 0 : inputs.kept_factor;
      weight = fabsf(weight);
    });
  }
  return marked;
}

}  // namespace tilewise::cuda
