// Conversions of float8, two values at a time. Ada and later GPUs have instructions for them.
#pragma once

#include "core/float_types.h"

namespace tilewise::cuda {

// The low or the high two bytes of a word, each in the upper half of 16 bits. For e5m2, that is its float16.
TILEWISE_INLINE u32 spread_bytes(u32 four, int half) { return __byte_perm(four, 0, half == 0 ? 0x1404 : 0x3424); }

#if __CUDA_ARCH__ >= 890

// As round_to_float8.
template <FloatType Type>
TILEWISE_INLINE u16 pack_float8(float low, float high) {
  u16 pair;
  if constexpr (Type == FloatType::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Four at once, which lets the compiler join the pairs for free.
TILEWISE_INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

constexpr float kE4m3Unit = 1;

TILEWISE_INLINE u32 e4m3_to_float16(u32 four, int half) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(four >> 16 * half)));
  return pair;
}

#else

template <FloatType Type>
TILEWISE_INLINE u16 pack_float8(float low, float high) {
  return round_to_float8(low, Type) | round_to_float8(high, Type) << 8;
}

constexpr float kE4m3Unit = 256;  // the exponent keeps its own bias

TILEWISE_INLINE u32 e4m3_to_float16(u32 four, int half) {
  const u32 pair = spread_bytes(four, half);
  const u32 magnitudes = pair >> 1 & 0x3F803F80;
  const u32 nans = (magnitudes + 0x00800080) & 0x40004000;
  return (pair & 0x80008000) | magnitudes | nans;
}

#endif

// The low or the high two bytes of a word as float16, in units of kWidenedUnit. Nothing is rounded.
template <FloatType Type>
TILEWISE_INLINE u32 to_float16(u32 four, int half) {
  return Type == FloatType::e4m3 ? e4m3_to_float16(four, half) : spread_bytes(four, half);
}

template <FloatType Type>
constexpr float kWidenedUnit = Type == FloatType::e4m3 ? kE4m3Unit : 1;

}  // namespace tilewise::cuda
