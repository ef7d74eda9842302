// The 16-bit element types, and fast functions of floats and bits.
#pragma once

#include "core/portable.h"

namespace tilewise::cuda {

struct BFloat16 {
  static constexpr char kProductTypes[] = "f32.bf16.bf16";
  static constexpr char kWarpgroupProduct[] = "k16.f32.bf16.bf16";

  TILEWISE_INLINE static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  TILEWISE_INLINE static float2 unpack(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
};

struct Float16 {
  static constexpr char kProductTypes[] = "f32.f16.f16";
  static constexpr char kWarpgroupProduct[] = "k16.f32.f16.f16";

  TILEWISE_INLINE static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  TILEWISE_INLINE static float2 unpack(u32 pair) {
    float2 wide;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(wide.x), "=f"(wide.y)
        : "r"(pair));
    return wide;
  }
};

// Fixes a value in a register here: the compiler can neither move its uses across this point nor see how it was made.
TILEWISE_INLINE void pin_register(float& x) { asm volatile("" : "+f"(x)::"memory"); }
TILEWISE_INLINE void pin_register(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

TILEWISE_INLINE float infinity() { return __int_as_float(0x7F800000); }

// Unlike fmaxf, it does not pass over a NaN.
TILEWISE_INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TILEWISE_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TILEWISE_INLINE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TILEWISE_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its relative error is up to 2^-11.
TILEWISE_INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Written in C++, this compiles to three instructions.
TILEWISE_INLINE u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(where_set) : "r"(elsewhere), "r"(mask));
  return where_set;
}

}  // namespace tilewise::cuda
