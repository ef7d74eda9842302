// Builds a stored plan in three launches. mask/plan.cpp builds the same ones on the CPU.
#pragma once

#include "cuda/device/ptx/launch.cuh"
#include "cuda/device/warp_team.cuh"

namespace tilewise::cuda {

extern "C" __global__ __launch_bounds__(kHelperThreads, 1) void digest_tensors(
    const __grid_constant__ TileMaps maps, const __grid_constant__ Variant::Program program) {
  let_next_kernel_start();
  await_previous_kernel();
  const mask::Sequences& sequences = maps.of_pass[0].sequences;
  if (sequences.packed && warp_in_grid() == 0) sequences.find_origins<WarpTeam>();
  const mask::TileMap& backward = maps.of_pass[1];
  for (i64 i = warp_in_grid() * kWarp + lane_index(); i < backward.last_strips_size();
       i += i64{gridDim.x} * kHelperThreads) {
    backward.last_strips[i] = 0;
  }
  mask::digest<WarpTeam>(program, warp_in_grid(), i64{gridDim.x} * kHelperWarps);
}

// One block per strip, one thread per tile. A tile that the summaries leave in doubt takes a whole warp; such tiles
// come in runs, so neighbours go to different warps.
extern "C" __global__ __launch_bounds__(kHelperThreads, 1) void classify_tiles(
    const __grid_constant__ TileMaps maps, const __grid_constant__ Variant::Program program) {
  __shared__ bool visited[kHelperThreads], partial[kHelperThreads];
  let_next_kernel_start();
  await_previous_kernel();
  i64 stored = blockIdx.x;
  const mask::TileMap& tiles = maps.with_strip(stored);
  const mask::PlacedTile strip = tiles.stored_strip(stored);
  const mask::Slice slice = strip.slice;
  const int length = strip.exists ? tiles.tiles_in(slice) : 0;
  const int warp = warp_index();

  int count = 0;
  for (int first = 0; first < length; first += kHelperThreads) {
    const auto rect_of = [&](int lane) { return tiles.rect(slice, strip.tile, first + lane * kHelperWarps + warp); };
    const int own = lane_index() * kHelperWarps + warp;
    mask::Cover found{};
    if (first + own < length) found = mask::cover(program, slice, rect_of(lane_index()));
    for (u32 in_doubt = lanes_where(found.mixed()); in_doubt != 0;) {
      const int lane = pop_lowest(in_doubt);
      const mask::Cover exact = mask::inspect<WarpTeam>(program, slice, rect_of(lane));
      if (lane == lane_index()) found = exact;
    }
    if (tiles.owned.of_keys && found.some_visible) atomicMax(&tiles.last_strip(slice, first + own), strip.tile);
    visited[own] = found.some_visible;
    partial[own] = tiles.is_partial(rect_of(lane_index()), found);
    __syncthreads();

    const mask::TileWord word{lanes_where(visited[threadIdx.x]), lanes_where(partial[threadIdx.x])};
    const int index = first / mask::kWordBits + warp;
    if (lane_index() == 0 && index * mask::kWordBits < length) tiles.words_of(slice, strip.tile)[index] = word;
    count += __syncthreads_count(found.some_visible);
  }
  if (threadIdx.x == 0) tiles.counts[stored] = count;
}

extern "C" __global__ __launch_bounds__(kHelperThreads, 1) void order_strips(const __grid_constant__ TileMaps maps) {
  let_next_kernel_start();
  await_previous_kernel();
  i64 stored = warp_in_grid();
  if (stored >= maps.stored_strips()) return;
  const mask::TileMap& tiles = maps.with_strip(stored);
  tiles.place<WarpTeam>(stored);
}

}  // namespace tilewise::cuda
