// What code that both the host compiler and NVRTC read has in place of the standard library.
#pragma once

#ifdef __CUDACC_RTC__
#define TILEWISE_INLINE __forceinline__
#define TILEWISE_UNROLL _Pragma("unroll")
#define TILEWISE_ROLLED _Pragma("unroll 1")
#else
#define TILEWISE_INLINE inline __attribute__((always_inline))
#define TILEWISE_UNROLL
#define TILEWISE_ROLLED
#endif

namespace tilewise {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <class T>
TILEWISE_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TILEWISE_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TILEWISE_INLINE constexpr T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

template <class T>
TILEWISE_INLINE constexpr T ceil_div(T x, T divisor) {
  return (x + divisor - 1) / divisor;
}

template <class T>
TILEWISE_INLINE constexpr T round_up(T x, T multiple) {
  return ceil_div(x, multiple) * multiple;
}

// Clears the lowest set bit, of which there must be one, and returns its position.
TILEWISE_INLINE int pop_lowest(u32& bits) {
#ifdef __CUDACC_RTC__
  const int position = __ffs(bits) - 1;
#else
  const int position = __builtin_ctz(bits);
#endif
  bits &= bits - 1;
  return position;
}

// The bits at `position` and above: all of them if it is negative, none if it is 32 or more.
TILEWISE_INLINE u32 bits_from(int position) {
#ifdef __CUDACC_RTC__
  return __funnelshift_lc(0, ~0U, max(position, 0));
#else
  return static_cast<u32>(~u64{0} << clamp(position, 0, 32));
#endif
}

TILEWISE_INLINE int bit_width(u32 x) {
#ifdef __CUDACC_RTC__
  return 32 - __clz(x);
#else
  return x == 0 ? 0 : 32 - __builtin_clz(x);
#endif
}

TILEWISE_INLINE int bit_count(u32 x) {
#ifdef __CUDACC_RTC__
  return __popc(x);
#else
  return __builtin_popcount(x);
#endif
}

// No length or count of batch entries or heads exceeds this, so a sum of four positions fits an int.
constexpr int kMaxLength = (1 << 29) - 1;

constexpr float kLog2E = 1.44269504088896341F;

}  // namespace tilewise
