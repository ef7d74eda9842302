// Elementary functions of each lane.
#pragma once

#include "cpu/simd/vector.h"

namespace tilewise::cpu::TILEWISE_ISA {

// 2^x for x < 127, to about 1 ulp; NaN stays NaN. A result too small to move a sum of weights is exactly zero, with
// enough room to spare that its products are not subnormal either, which many CPUs handle a hundred times slower.
//
// The steps form one long chain, and a CPU looks too few instructions ahead to overlap many of those by itself. So each
// step is taken for all vectors in turn.
template <int Count>
TILEWISE_INLINE void exp2_in_place(Floats (&x)[Count]) {
  // With this bias, the lowest exponent has the bits of zero. The polynomial makes up for the rest of a float's bias.
  constexpr int kBias = -kLowestExponent;
  constexpr float kRest = u64{1} << (127 - kBias);
  // Adding this rounds to an integer, and leaves that in the last bits as a biased exponent.
  constexpr float kRounder = 0x1.8p23F + kBias;
  // Cephes' polynomial for 2^f on [-0.5, 0.5].
  constexpr float kFirstTerm = 1.535336188e-4F;
  constexpr float kTerms[] = {1.339887440e-3F, 9.618437358e-3F, 5.550332471e-2F, 2.402264791e-1F, 6.931472029e-1F, 1};

  Floats rounded[Count], sums[Count];
  const auto each = [](auto step) TILEWISE_INLINE_LAMBDA {
    TILEWISE_EACH_REGISTER
    for (int i = 0; i < Count; ++i) step(i);
  };
  each([&](int i) { x[i] = maximum(splat(kLowestExponent), x[i]); });
  each([&](int i) { rounded[i] = x[i] + kRounder; });
  each([&](int i) { x[i] -= rounded[i] - kRounder; });
  each([&](int i) { sums[i] = splat(kFirstTerm * kRest); });
  TILEWISE_EACH_REGISTER
  for (const float term : kTerms) each([&](int i) { sums[i] = fma(sums[i], x[i], splat(term * kRest)); });
  each([&](int i) { x[i] = sums[i] * bit_cast<Floats>(bit_cast<Words>(rounded[i]) << 23); });
}

TILEWISE_INLINE Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2_in_place(one);
  return one[0];
}

// For x >= 0, to about 2 ulps. Zero counts as 2^-127 and infinity as 2^128, and NaN is lost.
TILEWISE_INLINE Floats log2(Floats x) {
  constexpr int kRootOfHalf = 0x3F3504F3;
  const Integers exponent = (bit_cast<Integers>(x) - kRootOfHalf) >> 23;
  const Floats near_one = bit_cast<Floats>(bit_cast<Words>(x) - (bit_cast<Words>(exponent) << 23));

  // The series of 2 atanh(s), where |s| < 0.172.
  const Floats s = (near_one - 1) / (near_one + 1);
  Floats sum{};
  TILEWISE_EACH_REGISTER
  for (int power = 9; power > 0; power -= 2) sum = fma(sum, s * s, splat(2 * kLog2E / static_cast<float>(power)));
  return fma(sum, s, __builtin_convertvector(exponent, Floats));
}

TILEWISE_INLINE Floats abs(Floats x) { return bit_cast<Floats>(bit_cast<Words>(x) & ~kSignBit); }

// To about 2 ulps, near zero too, so that a high cap costs small scores no digits.
TILEWISE_INLINE Floats tanh(Floats x) {
  const Floats far = 1 - 2 / (exp2(minimum(abs(x) * (2 * kLog2E), splat(64))) + 1);

  // Cephes' polynomial.
  const Floats square = x * x;
  Floats sum = fma(splat(-5.70498872745e-3F), square, splat(2.06390887954e-2F));
  sum = fma(sum, square, splat(-5.37397155531e-2F));
  sum = fma(sum, square, splat(1.33314422036e-1F));
  sum = fma(sum, square, splat(-3.33332819422e-1F));
  return abs(x) > 0.625F ? bit_cast<Floats>(bit_cast<Words>(far) | (bit_cast<Words>(x) & kSignBit))
                         : fma(sum * square, x, x);
}

// For the formulas of scores/terms.h.
struct Math {
  TILEWISE_INLINE static Floats splat(float x) { return TILEWISE_ISA::splat(x); }
  TILEWISE_INLINE static Floats fma(Floats a, Floats b, Floats c) { return TILEWISE_ISA::fma(a, b, c); }
  TILEWISE_INLINE static Floats min(Floats a, Floats b) { return minimum(a, b); }
  TILEWISE_INLINE static Floats abs(Floats x) { return TILEWISE_ISA::abs(x); }
  TILEWISE_INLINE static Floats reciprocal(Floats x) { return 1 / x; }
  TILEWISE_INLINE static Floats exp2(Floats x) { return TILEWISE_ISA::exp2(x); }
  TILEWISE_INLINE static Floats log2(Floats x) { return TILEWISE_ISA::log2(x); }
  TILEWISE_INLINE static Floats tanh(Floats x) { return TILEWISE_ISA::tanh(x); }
};

}  // namespace tilewise::cpu::TILEWISE_ISA
