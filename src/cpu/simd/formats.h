// Conversions between floats and the formats of tensors. Narrowing rounds to nearest even, and keeps NaN. It
// keeps infinity too, except that float8 saturates.
#pragma once

#include "cpu/simd/vector.h"

namespace tilewise::cpu::TILEWISE_ISA {

constexpr u32 kInfinityBits = 0x7F800000;

// Drops the lowest `count` bits, rounding to nearest even.
TILEWISE_INLINE Words round_off(Words bits, int count) {
  return (bits + ((1U << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

struct Float32 {
  using Element = float;
  using Vector = Floats;

  TILEWISE_INLINE static Floats widen(Vector x) { return x; }
  TILEWISE_INLINE static Vector narrow(Floats x) { return x; }
};

struct BFloat16 {
  using Element = u16;
  using Vector = HalfWords;

  // GCC 12 would convert a wide vector half by half.
  TILEWISE_INLINE static Floats widen(Vector x) {
#if defined(__AVX512F__)
    return bit_cast<Floats>(bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bit_cast<__m256i>(x))) << 16);
#elif defined(__AVX2__)
    // A load broadcasts for free, which leaves one instruction. A byte with its top bit set selects zero.
    constexpr Words kBytes = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    const __m256i twice = _mm256_broadcastsi128_si256(bit_cast<__m128i>(x));
    return bit_cast<Floats>(_mm256_shuffle_epi8(twice, bit_cast<__m256i>(kBytes)));
#else
    return bit_cast<Floats>(__builtin_convertvector(x, Words) << 16);
#endif
  }

  TILEWISE_INLINE static Vector narrow(Floats x) {
    constexpr u32 kNan = 0x7FC0;
    return __builtin_convertvector(x == x ? round_off(bit_cast<Words>(x), 16) : kNan, Vector);
  }
};

struct Float16 {
  using Element = u16;
  using Vector = HalfWords;

#if defined(__AVX512F__)
  // The unmasked forms of these two draw a false warning from GCC 12.
  TILEWISE_INLINE static Floats widen(Vector x) { return _mm512_maskz_cvtph_ps(0xFFFF, bit_cast<__m256i>(x)); }
  TILEWISE_INLINE static Vector narrow(Floats x) {
    return bit_cast<Vector>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__) && defined(__F16C__)
  TILEWISE_INLINE static Floats widen(Vector x) { return _mm256_cvtph_ps(bit_cast<__m128i>(x)); }
  TILEWISE_INLINE static Vector narrow(Floats x) {
    return bit_cast<Vector>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__aarch64__)
  TILEWISE_INLINE static Floats widen(Vector x) { return vcvt_f32_f16(bit_cast<float16x4_t>(x)); }
  TILEWISE_INLINE static Vector narrow(Floats x) { return bit_cast<Vector>(vcvt_f16_f32(x)); }
#else
  static constexpr int kExtraBits = 13;  // of a float's mantissa
  static constexpr u32 kExtraBias = (127 - 15) << 23;
  static constexpr u32 kSmallestNormal = 0x0400, kInfinite = 0x7C00, kNan = 0x7E00;
  // The last bit of 0.5 is worth 2^-24, as is that of a subnormal half: adding the two aligns and rounds the latter.
  static constexpr u32 kOneHalfBits = 0x3F000000;

  TILEWISE_INLINE static Floats widen(Vector x) {
    const Words bits = __builtin_convertvector(x, Words);
    const Words magnitude = bits & 0x7FFF;
    const Words normal = (magnitude << kExtraBits) + kExtraBias;
    const Words subnormal = bit_cast<Words>(bit_cast<Floats>(magnitude | kOneHalfBits) - 0.5F);
    const Words wide = magnitude < kSmallestNormal ? subnormal
                       : magnitude < kInfinite     ? normal
                                                   : normal | kInfinityBits;
    return bit_cast<Floats>(wide | (bits << 16 & kSignBit));
  }

  TILEWISE_INLINE static Vector narrow(Floats x) {
    const Words bits = bit_cast<Words>(x);
    const Floats magnitude = bit_cast<Floats>(bits & ~kSignBit);
    const Words normal = round_off(bit_cast<Words>(magnitude) - kExtraBias, kExtraBits);
    const Words subnormal = bit_cast<Words>(magnitude + 0.5F) - kOneHalfBits;
    const Words number = magnitude < 0x1p-14F ? subnormal : magnitude < 0x1p16F ? normal : kInfinite;
    return __builtin_convertvector((x == x ? number : kNan) | (bits & kSignBit) >> 16, Vector);
  }
#endif
};

// GCC 12 would convert a wide vector half by half.
TILEWISE_INLINE HalfWords sign_extend(Bytes x) {
#if defined(__AVX512F__)
  return bit_cast<HalfWords>(_mm256_cvtepi8_epi16(bit_cast<__m128i>(x)));
#elif defined(__AVX2__)
  return bit_cast<HalfWords>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(bit_cast<i64>(x))));
#else
  using SignedBytes = signed char __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(bit_cast<SignedBytes>(x), HalfWords);
#endif
}

// Both types widen by way of float16, for which most CPUs have an instruction.
template <Format Type>
struct Float8 {
  using Element = u8;
  using Vector = Bytes;

  TILEWISE_INLINE static Floats widen(Vector x) {
    if constexpr (Type == Format::e5m2) return Float16::widen(sign_extend(x) << 8);
    // The exponent's top bit holds a copy of the sign, and must be set only for NaN: the one magnitude that carries
    // into it. Without that bit the exponent is 8 too low.
    const HalfWords moved = sign_extend(x) << 7;
    return Float16::widen(moved ^ ((moved + 0x80) & 0x4000)) * 0x1p8F;
  }

  // round_to_float8 has no branch, so the compiler turns this loop into vector instructions.
  TILEWISE_INLINE static Vector narrow(Floats x) {
    float wide[kLanes];
    u32 codes[kLanes];
    write(wide, x);
    for (int lane = 0; lane < kLanes; ++lane) codes[lane] = round_to_float8(wide[lane], Type);
    return __builtin_convertvector(read<Words>(codes), Vector);
  }
};

template <class Use>
TILEWISE_INLINE void with_format(Format format, Use use) {
  switch (format) {
    case Format::float32: return use(Float32{});
    case Format::bfloat16: return use(BFloat16{});
    case Format::float16: return use(Float16{});
    case Format::e4m3: return use(Float8<Format::e4m3>{});
    case Format::e5m2: return use(Float8<Format::e5m2>{});
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
