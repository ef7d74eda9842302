// Products with tiles of float8, which are widened to float16 on their way from shared memory.
//
// ldmatrix moves words, so of every 16 columns a lane gets the four from 4 * (lane % 4) on, where mma expects two
// pairs 8 apart. Q's columns are permuted to match K's, and O's are put back at the end.
#pragma once

#include "cuda/device/ptx/float8.cuh"
#include "cuda/device/sm80/tile.cuh"

namespace tilewise::cuda {

// sums += a k^T.
template <class Sum, class Left, int Words, u32 PanelBytes>
TILEWISE_INLINE void add_widened_product(Sum (&sums)[1], const Left& a, Operand<Words, false, PanelBytes> k) {
  TILEWISE_UNROLL
  for (int word = 0; word < Words; word += kProductDepth) {
    u32 left[2][4];
    fetch_left(left[0], a, 0, 2 * word);
    fetch_left(left[1], a, 0, 2 * word + kProductDepth);
    TILEWISE_UNROLL
    for (int key = 0; key < 2 * Sum::kSize; key += 16) {
      u32 stored[4];
      k.template load<false>(stored, key, word);
      TILEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32 right[2] = {to_float16<kKeyType>(stored[i], 0), to_float16<kKeyType>(stored[i], 1)};
        mma<Float16>(&sums[0].at(0, key + i / 2 * 8), left[i % 2], right);
      }
    }
  }
}

// sums += a v. Of every 16 columns of v, the even ones go to the first 8 sums and the odd ones to the others.
template <class Sum, class Left, int Keys, u32 PanelBytes>
TILEWISE_INLINE void add_widened_product(Sum (&sums)[1], const Left& a, Operand<Keys, true, PanelBytes> v) {
  TILEWISE_UNROLL
  for (int key = 0; key < Keys; key += kProductDepth) {
    u32 left[4];
    fetch_left(left, a, 0, key);
    TILEWISE_UNROLL
    for (int word = 0; word < Sum::kSize; word += 16) {
      u32 stored[4];
      v.template load<false>(stored, word, key);
      // Each has two columns of two keys.
      for (u32& four : stored) four = __byte_perm(four, 0, 0x3120);
      TILEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32 right[2] = {to_float16<kKeyType>(stored[i & 2], i % 2), to_float16<kKeyType>(stored[i | 1], i % 2)};
        mma<Float16>(&sums[0].at(0, 2 * word + 8 * i), left, right);
      }
    }
  }
}

// Turns such sums into an ordinary fragment.
template <int Columns>
TILEWISE_INLINE void restore_columns(Fragment<Columns>& sums) {
  Fragment<Columns> mixed = sums;
  sums.for_each([&](float& x, int half, int column) {
    const int holder = (lane_index() & ~3) + (column & 8) / 4 + lane_index() % 4 / 2;
    const int first = (column & ~15) + column % 2 * 8;
    const float pair[2] = {from_lane(mixed.at(half, first), holder), from_lane(mixed.at(half, first + 1), holder)};
    x = (lane_index() % 2 == 0 ? pair[0] : pair[1]) * kWidenedUnit<kKeyType>;
  });
}

// A warp's rows of q as float16, with permuted columns. A row of bfloat16 may not fit that range, so a power of two
// brings its largest value to 2^14.
class NarrowedQueries {
  static constexpr FloatType kType = Variant::kQueryType;

 public:
  // The lane's row `half` starts at row_of(half), or is zero if that is null.
  template <class RowOf>
  TILEWISE_INLINE NarrowedQueries(int words, RowOf row_of) {
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u16* const row = row_of(half);
      for_each_four(half, [&](int column, u32& low, u32& high) {
        const int word = words_of(column, kType);
        const bool exists = row != nullptr && word < words;
        if constexpr (is_float8(kType)) {
          const u32 four = exists ? *reinterpret_cast<const u32*>(row + word) : 0;
          low = to_float16<kType>(four, 0), high = to_float16<kType>(four, 1);
        } else {
          const uint2 four = exists ? *reinterpret_cast<const uint2*>(row + word) : uint2{};
          low = four.x, high = four.y;
        }
      });
    }
    if constexpr (kType == FloatType::bfloat16) narrow(0), narrow(1);
  }

  PackedFragment<kDim> rows;
  float unit[2] = {kWidenedUnit<kType>, kWidenedUnit<kType>};  // what a value of each row is worth

 private:
  template <class F>
  TILEWISE_INLINE void for_each_four(int half, F f) {
    TILEWISE_UNROLL
    for (int i = 0; i < rows.kSize; i += 4)
      f(4 * i + 2 * lane_column(), rows.value[i + half], rows.value[i + half + 2]);
  }

  TILEWISE_INLINE void narrow(int half) {
    constexpr u32 kExponent = 0x7F800000;
    u32 largest = 0;
    const auto note = [&](u32 pair) { largest = max(largest, max(pair & kExponent, pair << 16 & kExponent)); };
    for_each_four(half, [&](int, u32 low, u32 high) { note(low), note(high); });
    largest = max(largest, from_partner(largest, 1));
    largest = max(largest, from_partner(largest, 2));
    unit[half] = clamp(float_with_bits(largest) * 0x1p-14F, 0x1p-126F, 0x1p113F);
    const float factor = float_with_bits(bits_of(0x1p127F) - bits_of(unit[half]));
    const auto convert = [&](u32& pair) {
      const float2 wide = BFloat16::unpack(pair);
      pair = Float16::pack(wide.x * factor, wide.y * factor);
    };
    for_each_four(half, [&](int, u32& low, u32& high) { convert(low), convert(high); });
  }
};

}  // namespace tilewise::cuda
