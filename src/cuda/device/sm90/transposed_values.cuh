// V for float8 products, which cannot transpose it themselves. A kernel before the main loop writes each tile to the
// workspace, just as it will lie in shared memory.
#pragma once

#include "cuda/device/common/strip.cuh"
#include "cuda/device/sm90/tile.cuh"

namespace tilewise::cuda {

constexpr bool kMultipliesFloat8 = is_float8(kKeyType);

// A row for each column of v. Of every 16 keys, the four whose weights a lane holds lie together.
using TransposedValues = Tile<kValueDim, kKeys / 2>;

// One that does not exist is the tile of zeros.
TILEWISE_INLINE TransposedValues* transposed_values(const ForwardParams& params, mask::Slice slice, int key, int head) {
  const ValueTiles& tiles = params.value_tiles;
  const i64 owner = Variant::kCached ? slice.sequence : slice.batch;
  const int first = Variant::kCached ? 0 : specialize(params.tiles).sequences.first_tile_id(slice, kKeyTiling);
  const i64 index = (owner * params.v.heads + head) * tiles.per_head + first + key / kKeys;
  return static_cast<TransposedValues*>(tiles.data) + (key < slice.keys ? index : tiles.count(params.v.heads));
}

// Transposes the 4 x 4 bytes of four words.
TILEWISE_INLINE void transpose_bytes(u32 (&to)[4], u32 a, u32 b, u32 c, u32 d) {
  TILEWISE_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const u32 ab = __byte_perm(a, b, i == 0 ? 0x5140 : 0x7362), cd = __byte_perm(c, d, i == 0 ? 0x5140 : 0x7362);
    to[i] = __byte_perm(ab, cd, 0x5410);
    to[i + 1] = __byte_perm(ab, cd, 0x7632);
  }
}

// A thread takes four columns of 16 keys at a time. Keys and columns that do not exist are zero.
TILEWISE_INLINE void transpose_tile(TransposedValues& tile, const ForwardParams& params, mask::Slice slice,
                                    int first_key, int head) {
  const mask::Sequences sequences = specialize(params.tiles).sequences;
  constexpr int kFours = kValueDim / 4;
  for (int task = threadIdx.x; task < kFours * kKeys / 16; task += kHelperThreads) {
    const int column = task % kFours * 4, key = task / kFours * 16;
    u32 of_key[16] = {};
    TILEWISE_UNROLL
    for (int i = 0; i < 16; ++i) {
      if (first_key + key + i >= slice.keys || column / 2 >= params.v.columns) continue;
      const mask::KeyRow row = sequences.row_of(slice, first_key + key + i);
      if (!Variant::kPaged || row.exists())
        of_key[i] = __ldg(reinterpret_cast<const u32*>(params.v.row(row.page, row.slot, head) + column / 2));
    }
    u32 of_lane[4][4];
    TILEWISE_UNROLL
    for (int i = 0; i < 8; i += 2)
      transpose_bytes(of_lane[i / 2], of_key[i], of_key[i + 1], of_key[i + 8], of_key[i + 9]);
    TILEWISE_UNROLL
    for (int i = 0; i < 4; ++i)
      tile.vector(column + i, key / 2) = {of_lane[0][i], of_lane[1][i], of_lane[2][i], of_lane[3][i]};
  }
}

// A block for each tile. Neighbours differ in their head, and so read the same tokens.
extern "C" __global__ __launch_bounds__(kHelperThreads) void transpose_values(const
                                                                              __grid_constant__ ForwardParams params) {
  if constexpr (kMultipliesFloat8) {
    static_assert(!kMultipliesFloat8 || sizeof(TransposedValues) == value_tile_bytes(kKeys, kValueDim));
    __shared__ TransposedValues tile;
    const mask::TileMap tiles = specialize(params.tiles);
    mask::PlacedTile at{};
    int head = 0;
    if (blockIdx.x < params.value_tiles.count(params.v.heads)) {
      head = blockIdx.x % params.v.heads;
      const int id = blockIdx.x / params.v.heads % params.value_tiles.per_head;
      const int owner = blockIdx.x / params.v.heads / params.value_tiles.per_head;
      at = tiles.sequences.locate(owner, 0, kKeyTiling, id);
      if constexpr (Variant::kCached) at = {tiles.sequences.slice(owner, 0), id, true};
      if (at.tile * kKeys >= at.slice.keys || tiles.is_decoding(at.slice) || tiles.sequences.is_padding(at.slice))
        return;
    }
    transpose_tile(tile, params, at.slice, at.tile * kKeys, head);
    fence_for_async_access();
    __syncthreads();
    if (threadIdx.x == 0) {
      tma::store(transposed_values(params, at.slice, at.tile * kKeys, head), tile);
      tma::wait_until_read();
    }
  }
}

}  // namespace tilewise::cuda
