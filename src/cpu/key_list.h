// The keys of one tile, and where they lie in memory.
#pragma once

#include <numeric>
#include <span>

#include "cpu/rows.h"

namespace tilewise::cpu {

// Positions in a sequence.
struct KeyList {
  explicit KeyList(Interval keys) : count(length_of(keys)), consecutive(true) {
    std::iota(position, position + count, keys.begin);
  }

  // One tile of the rows' indices, less those that name no key.
  KeyList(const mask::Indices& indices, const Rows& rows, int tile) : count(0), consecutive(false) {
    const Interval span = tile_span(tile, indices.count);
    for (int index = span.begin; index < span.end; ++index) {
      position[count] = indices.at(rows.slice, rows.queries.begin, index);
      count += position[count] == mask::Indices::kNone ? 0 : 1;
    }
  }

  int count;
  bool consecutive;
  int position[kTile];
};

// What a Scattered points to.
class Addresses {
 public:
  // Of one head of k or v.
  Scattered of_keys(const Tensor& tensor, int kv_head, std::span<const mask::KeyRow> rows) {
    const Tokens first = tokens_of(tensor, 0, kv_head, 0);
    const i64 page_stride = tensor.strides[0] * static_cast<i64>(size_of(tensor.dtype));
    const auto address_of = [&](mask::KeyRow row) {
      return row.exists() ? first.data + row.page * page_stride + row.slot * first.token_stride : nullptr;
    };
    end_ = std::ranges::transform(rows, tokens_, address_of).out;
    std::fill_n(end_, Scattered::kAhead, end_[-1]);
    return {tokens_, first.format, first.dim_stride};
  }

  // Lets the kernel that reads these keys ask for the start of what is read next.
  void lead_to(const Scattered& next) { std::copy_n(next.tokens, Scattered::kAhead, end_); }

  Scattered of_rows(const Matrix& matrix) {
    for (int row = 0; row < matrix.rows + Scattered::kAhead; ++row) {
      tokens_[row] = reinterpret_cast<const char*>(matrix.at(min(row, matrix.rows - 1)));
    }
    return {tokens_, Format::float32, sizeof(float)};
  }

 private:
  const char* tokens_[kTile + Scattered::kAhead];
  const char** end_ = tokens_;
};

}  // namespace tilewise::cpu
