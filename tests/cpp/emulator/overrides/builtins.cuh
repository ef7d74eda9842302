// What NVRTC declares before it reads a source, for the host compiler.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA chose the names

// Code that both compilers read takes the GPU's branches.
#define __CUDACC_RTC__ 1

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) alignas(bytes)
#define __shared__ static thread_local

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits == 0 ? 32 : __builtin_clz(bits); }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned count) {
  return (static_cast<unsigned long long>(high) << 32 | low) << (count < 32 ? count : 32) >> 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned count) {
  return __funnelshift_lc(low, high, count % 32);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return chosen;
}

// These read core/portable.h, which needs the above.
#include "runtime/instructions.h"
#include "runtime/kernel.h"

// For Module::shared_variables. Its alignment keeps them from 16 bytes into a page, where the sanitizers of GCC 12
// take what lies before for a header of glibc's, and crash.
extern "C" {
alignas(64) __attribute__((visibility("default"))) thread_local char any_shared_variable;
}

namespace tilewise::emulator {

struct Coordinates {
  u32 x, y, z;
};

// A kernel that declares no bound may have as many threads as any block.
constexpr int most_threads(int threads = 1024, int /*blocks_per_multiprocessor*/ = 1) { return threads; }

template <class... Parameters, class... Addresses>
void call(void (*kernel)(Parameters...), void** arguments, Addresses... taken) {
  if constexpr (sizeof...(taken) < sizeof...(Parameters)) {
    call(kernel, arguments + 1, taken..., *arguments);
  } else {
    kernel(*static_cast<const Parameters*>(taken)...);
  }
}

template <class T>
T shuffle_any(u32 lanes, T value, int source_lane) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(lanes, bits, source_lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// Fibers switch only where they ask to, so every plain access is atomic.
template <class T>
T exchange(T* word, T value) {
  const T old = *word;
  *word = value;
  give_way(value != old);
  return old;
}

inline float flush_subnormal(float x) { return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0, x) : x; }

}  // namespace tilewise::emulator

// Must follow each kernel, with its launch bounds. The stand-in for NVRTC adds it.
#define TILEWISE_EXPORT_KERNEL(name, ...)                                                             \
  extern "C" __attribute__((visibility("default"))) const ::tilewise::emulator::Kernel name##_kernel{ \
      [](void** arguments) { ::tilewise::emulator::call(name, arguments); },                          \
      ::tilewise::emulator::most_threads(__VA_ARGS__)};

#define threadIdx (::tilewise::emulator::Coordinates{::tilewise::emulator::thread_index(), 0, 0})
#define blockIdx (::tilewise::emulator::Coordinates{::tilewise::emulator::block_index(), 0, 0})
#define blockDim (::tilewise::emulator::Coordinates{::tilewise::emulator::block_threads(), 1, 1})
#define gridDim (::tilewise::emulator::Coordinates{::tilewise::emulator::grid_blocks(), 1, 1})

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads(int line = __builtin_LINE()) { tilewise::emulator::sync_block(false, line); }
inline int __syncthreads_count(int condition, int line = __builtin_LINE()) {
  return tilewise::emulator::sync_block(condition != 0, line);
}
inline int __syncthreads_or(int condition, int line = __builtin_LINE()) {
  return __syncthreads_count(condition, line) != 0;
}

inline void __syncwarp(unsigned lanes = ~0U) { tilewise::emulator::sync_warp(lanes); }
inline unsigned __ballot_sync(unsigned lanes, int condition) { return tilewise::emulator::ballot(lanes, condition); }
inline int __any_sync(unsigned lanes, int condition) { return __ballot_sync(lanes, condition) != 0; }

// As with CUDA's overloads, small integers become int.
template <class T>
auto __shfl_sync(unsigned lanes, T value, int lane) {
  return tilewise::emulator::shuffle_any(lanes, +value, lane);
}
template <class T>
auto __shfl_xor_sync(unsigned lanes, T value, int lane_xor) {
  return __shfl_sync(lanes, value, static_cast<int>(threadIdx.x) ^ lane_xor);
}

inline int atomicAdd(int* word, int term) { return tilewise::emulator::exchange<int>(word, 0U + *word + term); }
inline unsigned atomicAdd(unsigned* word, unsigned term) { return tilewise::emulator::exchange(word, *word + term); }
inline unsigned long long atomicAdd(unsigned long long* word, unsigned long long term) {
  return tilewise::emulator::exchange(word, *word + term);
}
inline unsigned atomicOr(unsigned* word, unsigned bits) { return tilewise::emulator::exchange(word, *word | bits); }
inline int atomicMax(int* word, int value) { return tilewise::emulator::exchange(word, tilewise::max(*word, value)); }
inline unsigned atomicMax(unsigned* word, unsigned value) {
  return tilewise::emulator::exchange(word, tilewise::max(*word, value));
}

template <class T>
T __ldg(const T* from) {
  return *from;
}

// All fibers see one memory, in the order of their turns.
inline void __threadfence() {}

[[noreturn]] inline void __trap() { tilewise::emulator::fault("the kernel trapped"); }
inline long long clock64() { return tilewise::emulator::clock(); }

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline float __logf(float x) { return __builtin_logf(x); }

// It multiplies by the reciprocal, which is zero for a huge divisor.
inline float __fdividef(float x, float divisor) {
  return __builtin_fabsf(divisor) > 0x1p126F ? x * __builtin_copysignf(0, divisor) : x / divisor;
}

extern "C" {
float exp2f(float x) noexcept;
float log2f(float x) noexcept;
float fabsf(float x) noexcept;
float fmaxf(float x, float y) noexcept;
float fminf(float x, float y) noexcept;
float fmaf(float x, float y, float z) noexcept;
void* memcpy(void* to, const void* from, decltype(sizeof 0) bytes) noexcept;
}

// NOLINTEND(bugprone-reserved-identifier)
