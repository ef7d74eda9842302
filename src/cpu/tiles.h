// How both passes view the caller's tensors and their own scratch.
#pragma once

#include <algorithm>

#include "core/arena.h"
#include "cpu/kernels.h"
#include "precision/lower.h"

namespace tilewise::cpu {

// The most queries and keys in a tile, and the built-in choice: block-sparse masks come in this size, and a smaller
// tile is loaded more often.
constexpr int kTile = 128;

inline int length_of(Interval interval) { return interval.end - interval.begin; }

// Run `index` of kTile entries, cut to their length. A sequence's tiles are the plan's.
inline Interval tile_span(int index, int length) { return {index * kTile, min((index + 1) * kTile, length)}; }

// Calls visit(part) for consecutive parts of [0, count), of which only the last may be shorter than `size`.
template <class Visit>
void for_each_part(int count, int size, Visit visit) {
  for (int first = 0; first < count; first += size) visit(Interval{first, min(first + size, count)});
}

// Elements of any tensor, `stride` apart from `offset` on, as the dims of one token.
inline Tokens one_token(const Tensor& tensor, i64 offset, i64 stride) {
  const auto size = static_cast<i64>(size_of(tensor.dtype));
  return {static_cast<char*>(tensor.data) + offset * size, precision::float_type_of(tensor.dtype), 0, stride * size};
}

// The tokens from `first` on, of a tensor [B, S, H, D].
inline Tokens tokens_of(const Tensor& tensor, int batch, int head, int first) {
  const auto stride = [&, size = static_cast<i64>(size_of(tensor.dtype))](int axis) {
    return tensor.strides[axis] * size;
  };
  return {static_cast<char*>(tensor.data) + batch * stride(0) + first * stride(1) + head * stride(2),
          precision::float_type_of(tensor.dtype), stride(1), stride(3)};
}

// A slice's tokens from `first` on, of a tensor shaped like q, or like k.
inline Tokens queries_of(const Tensor& tensor, mask::Slice slice, int first) {
  return tokens_of(tensor, slice.batch, slice.head, slice.first_query + first);
}
inline Tokens keys_of(const Tensor& tensor, mask::Slice slice, int kv_head, int first) {
  return tokens_of(tensor, slice.batch, kv_head, slice.first_key + first);
}

// The index of a slice's query in a contiguous [B, H, Sq].
inline i64 row_index(const Shape& shape, mask::Slice slice, int query) {
  return (i64{slice.batch} * shape.heads + slice.head) * shape.queries + slice.first_query + query;
}

// Rows lie an odd number of cache lines apart, so that the rows of a panel spread over all sets of the cache.
inline Matrix take_matrix(Arena& arena, int rows, int columns) {
  constexpr int kLine = 16;
  const int stride = round_up(columns, kMaxPanel) + kLine;
  return {arena.take<float>(round_up(rows, 4) * stride), rows, columns, stride};
}

// Clears up to the end of the last panel, for panels of `panel` columns.
inline void clear(const Matrix& matrix, int panel) {
  for (int row = 0; row < matrix.rows; ++row) std::fill_n(matrix.at(row), round_up(matrix.columns, panel), 0.0F);
}

// Some number of Scratch(shape, kinds, arena): one for each thread, or each place in a convoy.
template <class Scratch>
class Scratches {
 public:
  Scratches(const Shape& shape, scores::Kinds kinds, int count, Arena& workspace) : shape_(shape), kinds_(kinds) {
    Arena counter;
    Scratch{shape, kinds, counter};
    bytes_ = static_cast<i64>(counter.used());
    memory_ = workspace.take<std::byte>(count * bytes_);
  }

  Scratch operator[](int index) const {
    Arena own(memory_ + index * bytes_);
    return {shape_, kinds_, own};
  }

 private:
  Shape shape_;
  scores::Kinds kinds_;
  i64 bytes_;
  std::byte* memory_;
};

}  // namespace tilewise::cpu
