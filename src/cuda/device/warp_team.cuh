// How the steps that the CPU shares with the GPU are spread over a grid.
#pragma once

#include "cuda/device/ptx/warp.cuh"

namespace tilewise::cuda {

// A warp as a team; see mask::Alone.
struct WarpTeam {
  static constexpr int kSize = kWarp;

  TILEWISE_INLINE static int rank() { return lane_index(); }
  TILEWISE_INLINE static u32 ballot(bool condition) { return lanes_where(condition); }
  TILEWISE_INLINE static void sync() { __syncwarp(); }
  TILEWISE_INLINE static void set_bits(u32& word, u32 bits) { atomicOr(&word, bits); }
  TILEWISE_INLINE static u64 take(u64& total, u64 count) { return atomicAdd(&total, count); }
  TILEWISE_INLINE static void transpose(u32 (&rows)[1]) { rows[0] = transpose_bits(rows[0]); }

  template <class T, class Combine>
  TILEWISE_INLINE static T reduce(T value, Combine combine) {
    TILEWISE_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) value = combine(value, from_rank(value, rank() ^ distance));
    return value;
  }

  template <class T, class Combine>
  TILEWISE_INLINE static T scan(T value, Combine combine) {
    TILEWISE_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const T earlier = from_rank(value, rank() - distance);
      if (rank() >= distance) value = combine(earlier, value);
    }
    return value;
  }

  template <class T>
  TILEWISE_INLINE static T from_rank(T value, int other) {
    u32 words[ceil_div(sizeof(T), sizeof(u32))] = {};
    memcpy(words, &value, sizeof(T));
    for (u32& word : words) word = from_lane(word, other);
    memcpy(&value, words, sizeof(T));
    return value;
  }
};

constexpr int kHelperWarps = kHelperThreads / kWarp;

TILEWISE_INLINE i64 warp_in_grid() { return i64{blockIdx.x} * kHelperWarps + warp_index(); }

}  // namespace tilewise::cuda
