// A warp's 16 rows of a matrix, spread over its lanes' registers as tensor cores want them.
#pragma once

#include "cuda/device/ptx/numbers.cuh"
#include "cuda/device/ptx/warp.cuh"

namespace tilewise::cuda {

// A lane has two rows, 8 apart, and of every 8 columns the two at 2 * (lane % 4).
TILEWISE_INLINE int lane_row(int half) { return lane_index() / 4 + 8 * half; }
TILEWISE_INLINE int lane_column() { return lane_index() % 4 * 2; }

// fp32 values, as a product leaves them.
template <int Columns>
struct Fragment {
  static constexpr int kSize = Columns / 2;

  float value[kSize];

  // Calls f(value, half, column), where the value's true column is column + lane_column().
  template <class F>
  TILEWISE_INLINE void for_each(F f) {
    TILEWISE_UNROLL
    for (int i = 0; i < kSize; ++i) f(value[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  // The value at a place that for_each names.
  TILEWISE_INLINE static int index(int half, int column) { return column / 8 * 4 + half * 2 + column % 2; }
  TILEWISE_INLINE float& at(int half, int column) { return value[index(half, column)]; }

  TILEWISE_INLINE void scale_rows(const float (&factor)[2]) {
    for_each([&](float& x, int half, int) { x *= factor[half]; });
  }
};

// The same values rounded to 16 bits: the left operand of a next product, or a result.
template <int Columns>
struct PackedFragment {
  static constexpr int kSize = Columns / 4;

  u32 value[kSize];
};

template <class Element, int Columns>
TILEWISE_INLINE PackedFragment<Columns> pack(const Fragment<Columns>& wide) {
  PackedFragment<Columns> packed;
  TILEWISE_UNROLL
  for (int i = 0; i < packed.kSize; ++i) packed.value[i] = Element::pack(wide.value[2 * i], wide.value[2 * i + 1]);
  return packed;
}

template <class Element, int Columns>
TILEWISE_INLINE Fragment<Columns> unpack(const PackedFragment<Columns>& packed) {
  Fragment<Columns> wide;
  TILEWISE_UNROLL
  for (int i = 0; i < packed.kSize; ++i) {
    const float2 pair = Element::unpack(packed.value[i]);
    wide.value[2 * i] = pair.x;
    wide.value[2 * i + 1] = pair.y;
  }
  return wide;
}

TILEWISE_INLINE float4 vector_of(const float* four) { return {four[0], four[1], four[2], four[3]}; }

TILEWISE_INLINE void unpack_vector(float4 vector, float* four) {
  four[0] = vector.x, four[1] = vector.y, four[2] = vector.z, four[3] = vector.w;
}

// Every lane's T, a struct of floats, in memory. It is laid out so that the lanes touch consecutive addresses.
template <class T>
class WarpImage {
  static constexpr int kVectors = sizeof(T) / sizeof(float4);
  static_assert(sizeof(T) % sizeof(float4) == 0);

 public:
  TILEWISE_INLINE void store(const T& own) {
    const auto* floats = reinterpret_cast<const float*>(&own);
    TILEWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) vectors_[i][lane_index()] = vector_of(floats + 4 * i);
  }

  TILEWISE_INLINE T load() const {
    T own;
    auto* floats = reinterpret_cast<float*>(&own);
    TILEWISE_UNROLL
    for (int i = 0; i < kVectors; ++i) unpack_vector(vectors_[i][lane_index()], floats + 4 * i);
    return own;
  }

 private:
  float4 vectors_[kVectors][kWarp];
};

// Where a warp's rows lie in a tensor. Those from `end` on belong to another sequence, or to none.
struct RowSpan {
  int batch, head, first, end;
  int sequence;

  TILEWISE_INLINE bool is_empty() const { return first >= end; }
};

// The lane's row `half` goes to the first of row_of(half). Lanes first trade pairs so that each holds whole vectors:
// stores of 4 bytes would take three times as long.
template <int Columns, class RowOf>
TILEWISE_INLINE void store_each_row(const PackedFragment<Columns>& rows, const Rows& to, RowOf row_of,
                                    int first_column) {
  TILEWISE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowSpan at = row_of(half);
    const int own_column = first_column + lane_index() % 4 * kVectorColumns;
    u16* const row = to.row(at.batch, at.first, at.head) + own_column;
    TILEWISE_UNROLL
    for (int column = 0; column < Columns; column += 4 * kVectorColumns) {
      const u32* const pairs = rows.value + column / 4 + half;
      u32 vector[4] = {pairs[0], pairs[2], pairs[4], pairs[6]};
      transpose_quad(vector);
      if (!at.is_empty() && own_column + column < to.columns) {
        *reinterpret_cast<uint4*>(row + column) = {vector[0], vector[1], vector[2], vector[3]};
      }
    }
  }
}

// For rows that follow each other.
TILEWISE_INLINE auto each_row_of(RowSpan at) {
  return [=](int half) { return RowSpan{at.batch, at.head, at.first + lane_row(half), at.end, at.sequence}; };
}

// Stores such rows straight from the registers.
struct DirectStore {
  template <int Columns>
  TILEWISE_INLINE void operator()(const PackedFragment<Columns>& rows, const Rows& to, RowSpan at) const {
    store_each_row(rows, to, each_row_of(at), 0);
  }
};

}  // namespace tilewise::cuda
