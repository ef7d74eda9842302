// The vector types of the instruction set being compiled, which TILEWISE_ISA names.
//
// All of simd/ lives in that name's namespace and uses no standard header. So no symbol is common to two builds, and
// the linker cannot hand AVX code to a caller that expects the baseline.
#pragma once

#if defined(__FMA__) || defined(__F16C__) || defined(__AVX512F__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/kernels.h"

// Loops over registers must be unrolled for their arrays to stay out of memory.
#define TILEWISE_EACH_REGISTER _Pragma("GCC unroll 16")
#define TILEWISE_INLINE_LAMBDA __attribute__((always_inline))

namespace tilewise::cpu::TILEWISE_ISA {

// A product holds kBlockRows x kPanelVectors sums in registers, beside one row of its right factor.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kPanelVectors = 2, kBlockRows = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2, kBlockRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kPanelVectors = 4, kBlockRows = 5;
#else
constexpr int kLanes = 4, kPanelVectors = 2, kBlockRows = 5;
#endif

constexpr int kPanel = kLanes * kPanelVectors;
static_assert(kMaxLanes % kLanes == 0 && kMaxPanel % kPanel == 0);

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Quad = float __attribute__((vector_size(4 * sizeof(float))));
using Words = u32 __attribute__((vector_size(kLanes * sizeof(u32))));
using Integers = int __attribute__((vector_size(kLanes * sizeof(int))));
using HalfWords = u16 __attribute__((vector_size(kLanes * sizeof(u16))));
using Bytes = u8 __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr u32 kSignBit = 0x80000000;

template <class To, class From>
TILEWISE_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Value = Floats>
TILEWISE_INLINE Value read(const void* address) {
  Value value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <class Value>
TILEWISE_INLINE void write(void* address, Value value) {
  __builtin_memcpy(address, &value, sizeof value);
}

constexpr int kCacheLine = 64;

// Into the second-level cache, which can wait for more lines at once than the first.
TILEWISE_INLINE void prefetch(const char* address, int bytes) {
  constexpr int kSecondLevel = 2;
  for (int offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(address + offset, 0, kSecondLevel);
}

// Keeps the compiler from loading a value anew for each instruction that uses it.
TILEWISE_INLINE Floats in_register(Floats x) {
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

// Subtracting zero changes no value, not even -0, so only the broadcast remains.
TILEWISE_INLINE Floats splat(float x) { return x - Floats{}; }

// Gives b if either is NaN, as x86 does in one instruction. GCC 12 finds that only if neither is a constant.
TILEWISE_INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Gives a if either is NaN.
TILEWISE_INLINE Floats minimum(Floats a, Floats b) { return b < a ? b : a; }

TILEWISE_INLINE float sum_of_lanes(Floats x) {
  float quarters[4] = {x[0], x[1], x[2], x[3]};
  TILEWISE_EACH_REGISTER
  for (int lane = 4; lane < kLanes; ++lane) quarters[lane % 4] += x[lane];
  return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

// In each four lanes: a0 + a2, b0 + b2, a1 + a3, b1 + b3.
TILEWISE_INLINE Floats zip_sums(Floats a, Floats b) {
#if defined(__AVX512F__)
  // The unmasked forms draw a false warning from GCC 12.
  return _mm512_maskz_unpacklo_ps(0xFFFF, a, b) + _mm512_maskz_unpackhi_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
#else
  return Floats{a[0], b[0], a[1], b[1]} + Floats{a[2], b[2], a[3], b[3]};
#endif
}

TILEWISE_INLINE Quad sums_of_lanes(Floats a, Floats b, Floats c, Floats d) {
  const Floats x = zip_sums(zip_sums(a, c), zip_sums(b, d));
  Quad sums{x[0], x[1], x[2], x[3]};
  TILEWISE_EACH_REGISTER
  for (int lane = 4; lane < kLanes; lane += 4) sums += Quad{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
  return sums;
}

// Of the result of a comparison.
TILEWISE_INLINE bool all_lanes(Integers holds) {
  u64 pairs[kLanes / 2], all = ~u64{0};
  write(pairs, holds);
  TILEWISE_EACH_REGISTER
  for (const u64 pair : pairs) all &= pair;
  return all == ~u64{0};
}

// a * b + c. The compiler may fuse nothing else, since some sums must round alike in two places.
TILEWISE_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

}  // namespace tilewise::cpu::TILEWISE_ISA
