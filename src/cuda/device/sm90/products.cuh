// A turn's two products: this visit's Q K^T, and the P V that adds the visit before to `out`.
#pragma once

#include "cuda/device/sm90/transposed_values.cuh"
#include "cuda/device/sm90/weights.cuh"

namespace tilewise::cuda {

using Output = Fragment<kValueDim>;

// With 16 bits, P V comes second, and runs under softmax.
template <FloatType Stored>
struct ProductsOf {
  using Values = Tile<kKeys, kValueDim>;

  Scores& scores;
  WeightsOf<false>& weights;
  Output& out;
  Turns<Variant::kStages>& v_turns;
  u32 turn;

  template <class Q, class K>
  TILEWISE_INLINE void start(Q q, K k, const Values& v, bool skips) {
    start_product<Element>(scores, q, k);
    v_turns.wait(turn);
    if (skips) {
      wgmma::commit();
    } else {
      start_adding_product<Element>(out, weights.packed, v.columns());
    }
  }

  TILEWISE_INLINE void finish_scores() { finish_products<1>(scores); }

  TILEWISE_INLINE void finish_values() {
    finish_products<0>(out, weights.packed);
    v_turns.release_for_warp(turn);
  }
};

// Products of float8 keep only about 14 bits of their sums, so each visit's P V is summed apart, and then added to
// `out`. It borrows the registers of the scores for that, a piece at a time, and so comes first.
template <FloatType Stored>
  requires(is_float8(Stored))
struct ProductsOf<Stored> {
  using Values = TransposedValues;
  static constexpr int kPiece = kValueDim % kKeys == 0 ? kKeys : kValueDim == 96 ? 96 : 64;

  Scores& scores;
  WeightsOf<true>& weights;
  Output& out;
  Turns<Variant::kStages>& v_turns;
  u32 turn;

  // V must have landed.
  template <class Q, class K>
  TILEWISE_INLINE void start(Q q, K k, const Values& v, bool /*skips*/) {
    // ptxas would put the additions off, and then lack registers, unless the next product seems to read the piece.
    const bool never = gridDim.y == 0;
    Fragment<kPiece> own;
    auto& piece = kPiece == kKeys ? reinterpret_cast<Fragment<kPiece>&>(scores) : own;
    TILEWISE_UNROLL
    for (int first = 0; first < kValueDim; first += kPiece) {
      start_adding_product<wgmma::Float8<FloatType::e4m3, Stored>>(piece, weights.packed, v.rows(first),
                                                                   first > 0 && never);
      finish_products<0>(piece, weights.packed);
      if (first + kPiece == kValueDim) v_turns.release_for_warp(turn);
      piece.for_each([&](float x, int half, int column) {
        float& sum = out.at(half, first + column);
        sum = fmaf(sum, weights.rescale[half], x);
        pin_register(sum);
      });
    }
    start_product<wgmma::Float8<Stored, Stored>>(scores, q, k, [](int, int) {}, kPiece == kKeys && never);
  }

  TILEWISE_INLINE void finish_scores() { finish_products<0>(scores); }
  TILEWISE_INLINE static void finish_values() {}
};

using Products = ProductsOf<kKeyType>;
using Values = Products::Values;

}  // namespace tilewise::cuda
