// The arithmetic that the formulas in scores/terms.h run on.
#pragma once

#include "cuda/device/ptx/numbers.cuh"

namespace tilewise::cuda {

struct FastMath {
  TILEWISE_INLINE static float splat(float x) { return x; }
  TILEWISE_INLINE static float abs(float x) { return fabsf(x); }
  TILEWISE_INLINE static float min(float a, float b) { return fminf(a, b); }
  TILEWISE_INLINE static float max(float a, float b) { return fmaxf(a, b); }
  TILEWISE_INLINE static float fma(float a, float b, float c) { return fmaf(a, b, c); }
  TILEWISE_INLINE static float exp2(float x) { return fast_exp2(x); }
  TILEWISE_INLINE static float log2(float x) { return fast_log2(x); }
  TILEWISE_INLINE static float reciprocal(float x) { return fast_reciprocal(x); }
  TILEWISE_INLINE static float tanh(float x) { return fast_tanh(x); }
};

}  // namespace tilewise::cuda
