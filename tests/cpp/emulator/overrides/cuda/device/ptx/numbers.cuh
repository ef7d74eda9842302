// In place of cuda/device/ptx/numbers.cuh.
#pragma once

#include "runtime/instructions.h"

namespace tilewise::cuda {

template <emulator::Format Format>
struct EmulatedElement {
  static constexpr emulator::Format kFormat = Format;

  static u32 pack(float low, float high) {
    return emulator::narrow(low, Format) | u32{emulator::narrow(high, Format)} << 16;
  }

  static float2 unpack(u32 pair) {
    return {emulator::widen(pair & 0xFFFF, Format), emulator::widen(pair >> 16, Format)};
  }
};

using BFloat16 = EmulatedElement<emulator::Format::bfloat16>;
using Float16 = EmulatedElement<emulator::Format::float16>;

// They change only the order of instructions.
inline void pin_register(float& /*x*/) {}
inline void pin_register(u32& /*x*/) {}

inline float infinity() { return __builtin_inff(); }

inline float max_or_nan(float a, float b) { return a != a || b != b ? __builtin_nanf("") : __builtin_fmaxf(a, b); }

inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

inline float fast_log2(float x) { return __builtin_log2f(emulator::flush_subnormal(x)); }
inline float fast_reciprocal(float x) { return emulator::flush_subnormal(1 / emulator::flush_subnormal(x)); }
inline float fast_tanh(float x) { return __builtin_tanhf(x); }

inline u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) { return (where_set & mask) | (elsewhere & ~mask); }

}  // namespace tilewise::cuda
