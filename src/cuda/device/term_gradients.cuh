// Turns the fp32 sums that a backward pass leaves for a score term into its gradient, in a fixed order.
#pragma once

#include "cuda/device/ptx/warp.cuh"

namespace tilewise::cuda {

TILEWISE_INLINE void store_rounded(void* to, FloatType type, i64 index, float value) {
  if (type == FloatType::float32) {
    static_cast<float*>(to)[index] = value;
  } else {
    static_cast<u16*>(to)[index] = type == FloatType::bfloat16 ? BFloat16::pack(value, 0) : Float16::pack(value, 0);
  }
}

// A team of threads for each value of the gradient.
template <int Team, class Combine>
TILEWISE_INLINE void reduce(const Reduction& job, Combine combine) {
  const int rank = threadIdx.x % Team;
  const i64 index = (i64{blockIdx.x} * kHelperThreads + threadIdx.x) / Team;
  if (index >= job.values()) return;
  const auto [batches, heads, tokens] = job.axes;
  const i64 token = index % tokens.kept, head = index / tokens.kept % heads.kept;
  const i64 batch = index / tokens.kept / heads.kept;

  float sum = 0;
  for (i64 b = batch * batches.joined; b < (batch + 1) * batches.joined; ++b) {
    for (i64 h = head * heads.joined; h < (head + 1) * heads.joined; ++h) {
      const float* const row = job.from + ((b * heads.size() + h) * tokens.kept + token) * tokens.joined;
      for (int i = rank; i < tokens.joined; i += Team) sum += row[i];
    }
  }
  sum = combine(sum) * job.factor;
  if (rank == 0) {
    store_rounded(job.to, job.type, batch * batches.stride + head * heads.stride + token * tokens.stride, sum);
  }
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void reduce_by_threads(const __grid_constant__ Reduction job) {
  reduce<1>(job, [](float sum) { return sum; });
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void reduce_by_blocks(const __grid_constant__ Reduction job) {
  constexpr int kWarps = kHelperThreads / kWarp;
  __shared__ float of_warp[kWarps];
  reduce<kHelperThreads>(job, [&](float own) {
    const float sum = sum_over_lanes<kWarp>(own);
    if (lane_index() == 0) of_warp[threadIdx.x / kWarp] = sum;
    __syncthreads();
    return sum_over_lanes<kWarps>(of_warp[lane_index() % kWarps]);
  });
}

// For sums that already have the gradient's layout, which may take gigabytes.
extern "C" __global__ __launch_bounds__(kHelperThreads) void round_sums(const __grid_constant__ Rounding job) {
  const i64 first = i64{blockIdx.x} * Rounding::kPerBlock + threadIdx.x;
  float sums[Rounding::kPerBlock / kHelperThreads];
  TILEWISE_UNROLL
  for (int i = 0; i < Rounding::kPerBlock; i += kHelperThreads) {
    sums[i / kHelperThreads] = job.from[min(first + i, job.count - 1)];
  }
  TILEWISE_UNROLL
  for (int i = 0; i < Rounding::kPerBlock; i += kHelperThreads) {
    if (first + i < job.count) store_rounded(job.to, job.type, first + i, sums[i / kHelperThreads]);
  }
}

}  // namespace tilewise::cuda
