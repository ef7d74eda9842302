// The types of floats that kernels read and write, and conversions that need no special instruction. Read by NVRTC too.
#pragma once

#include "core/portable.h"

namespace tilewise {

enum class FloatType : u8 { float32, bfloat16, float16, e4m3, e5m2 };

TILEWISE_INLINE constexpr bool is_float8(FloatType type) { return type >= FloatType::e4m3; }

TILEWISE_INLINE constexpr int bytes_of(FloatType type) {
  return type == FloatType::float32 ? 4 : is_float8(type) ? 1 : 2;
}

TILEWISE_INLINE float float_with_bits(u32 bits) {
#ifdef __CUDACC_RTC__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

TILEWISE_INLINE u32 bits_of(float x) {
#ifdef __CUDACC_RTC__
  return __float_as_uint(x);
#else
  return __builtin_bit_cast(u32, x);
#endif
}

// Of a 16-bit type.
TILEWISE_INLINE float widen(u32 bits, FloatType type) {
  if (type == FloatType::bfloat16) return float_with_bits(bits << 16);
  const u32 moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
  return (bits & 0x7C00) == 0x7C00 ? float_with_bits(moved | 0x7F800000) : float_with_bits(moved) * 0x1p112F;
}

// e5m2 is the upper half of a float16. e4m3 has no infinity, and only its largest magnitude is NaN.
TILEWISE_INLINE float widen_float8(u32 bits, FloatType type) {
  if (type == FloatType::e5m2) return widen(bits << 8, FloatType::float16);
  const u32 moved = (bits & 0x80) << 24 | (bits & 0x7F) << 20;
  return (bits & 0x7F) == 0x7F ? float_with_bits(moved | 0x7F800000) : float_with_bits(moved) * 0x1p120F;
}

// To the nearest, ties to even. What is too large, infinity included, becomes the largest finite value.
TILEWISE_INLINE u32 round_to_float8(float x, FloatType type) {
  const bool is_e4m3 = type == FloatType::e4m3;
  const int dropped = is_e4m3 ? 20 : 21;  // bits of the mantissa
  const u32 least_normal = bits_of(is_e4m3 ? 0x1p-6F : 0x1p-14F);
  const u32 magnitude = bits_of(x) & 0x7FFFFFFF;
  const u32 limited = min(magnitude, bits_of(is_e4m3 ? 448.0F : 57344.0F));
  const u32 exponent = max(limited & 0x7F800000, least_normal);

  // The last place of this sum is that of the result, so the addition does the rounding. The steps that it counts
  // include a normal value's leading one, which carries into the exponent.
  const u32 anchor = exponent + (dropped << 23);
  const u32 steps = bits_of(float_with_bits(limited) + float_with_bits(anchor)) - anchor;
  const u32 sign = bits_of(x) >> 24 & 0x80, if_nan = magnitude > 0x7F800000 ? 0x7F : 0;
  return sign | if_nan | (((exponent - least_normal) >> dropped) + steps);
}

}  // namespace tilewise
