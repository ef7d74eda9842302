// The bias, on its way to the lanes that need it.
#pragma once

#include "cuda/device/steps/tile_terms.cuh"

namespace tilewise::cuda {

constexpr bool kHasElementBias = kTerms.bias == scores::Bias::per_element;
constexpr bool kBiasByTma = Variant::kBiasPath == BiasPath::tiles;
constexpr bool kFetchesBias = kHasElementBias && !kBiasByTma;

// Shared memory answers slowly while products run, so Hopper's forward loop reads what it has registers for in advance.
constexpr bool kHoldsKeyBias =
    kTerms.bias == scores::Bias::per_key && Variant::kHopper && !Variant::kBackward && kValueDim <= 128;
constexpr int kHeldKeys = !kHoldsKeyBias ? 0 : kKeys <= 128 ? kKeys : 32;

// What a warp holds of it: 16 rows of one with a value for each element, as they were stored (see BiasPath), or the
// first keys of one for each key.
class HeldBias {
  static constexpr int kBytes = Variant::kWideBias ? 4 : 2;
  static constexpr bool kInPairs = Variant::kBiasPath != BiasPath::elements;
  static constexpr int kPerRegister = kInPairs && kBytes == 2 ? 2 : 1;

 public:
  static constexpr int kRegisters = kHasElementBias ? Scores::kSize / kPerRegister : kHeldKeys / 4;

  TILEWISE_INLINE void take(const PackedFragment<kScoreColumns>& rows) {
    TILEWISE_UNROLL
    for (int i = 0; i < kRegisters; ++i) bits_[i] = rows.value[i];
  }

  // From global memory. Elements beyond the sequence repeat the last ones, which costs less than leaving them out.
  TILEWISE_INLINE void fetch(const scores::Floats& bias, const TileTerms& tile, int first_row) {
    const i64 row_stride = bias.stride[Variant::kBackward ? 3 : 2];
    const int column_bytes = kInPairs ? kBytes : static_cast<int>(bias.stride[Variant::kBackward ? 2 : 3]) * kBytes;
    const int last_column = tile.last_column() - (kInPairs ? 1 : 0);
    const char* rows[2];
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + lane_row(half), tile.last_row());
      rows[half] = static_cast<const char*>(bias.data) + (tile.bias_offset + row * row_stride) * kBytes;
    }
    TILEWISE_UNROLL
    for (int i = 0; i < kRegisters * kPerRegister; i += kInPairs ? 2 : 1) {
      const int column = min(lane_column() + i / 4 * 8 + i % 2, max(last_column, 0));
      const char* const from = rows[i / 2 % 2] + i64{column} * column_bytes;
      if constexpr (kInPairs && kBytes == 4) {
        const uint2 pair = __ldg(reinterpret_cast<const uint2*>(from));
        bits_[i] = pair.x, bits_[i + 1] = pair.y;
      } else if constexpr (kInPairs || kBytes == 4) {
        bits_[i / kPerRegister] = __ldg(reinterpret_cast<const u32*>(from));
      } else {
        bits_[i] = __ldg(reinterpret_cast<const u16*>(from));
      }
    }
  }

  TILEWISE_INLINE void hold_keys(const TileTerms& tile) {
    TILEWISE_UNROLL
    for (int i = 0; i < kHeldKeys / 4; ++i) bits_[i] = __float_as_uint(tile.token_bias({0, 0, i / 2 * 8 + i % 2}));
    TILEWISE_UNROLL
    for (int i = 0; i < kHeldKeys / 4; ++i) pin_register(bits_[i]);
  }

  TILEWISE_INLINE float at(Place place, const TileTerms& tile) const {
    if (place.column < kHeldKeys) return __uint_as_float(bits_[place.column / 8 * 2 + place.column % 2]);
    if constexpr (!kHasElementBias) return tile.token_bias(place);
    const u32 bits = bits_[Scores::index(place.half, place.column) / kPerRegister];
    if constexpr (kBytes == 4) return __uint_as_float(bits);
    return kInPairs && place.column % 2 == 1 ? Element::unpack(bits).y : Element::unpack(bits).x;
  }

 private:
  u32 bits_[max(1, kRegisters)];
};

}  // namespace tilewise::cuda
