// The forward products for a few rows. Head dims lie along the lanes, and tokens are read in place, once.
#pragma once

#include "cpu/simd/formats.h"

namespace tilewise::cpu::TILEWISE_ISA {

constexpr int kNarrowRows = kPanel * 3 / 4;

// A block has up to this many rows, and about this many sums in registers.
constexpr int kNarrowBlockRows = 4;
constexpr int kNarrowSums = kLanes == 16 ? 16 : 8;

template <int Value>
struct Constant {
  static constexpr int kValue = Value;
};

// Calls visit(Constant<height>, first row) for blocks that cover `rows`.
template <int Height = kNarrowBlockRows, class Visit>
TILEWISE_INLINE void for_each_row_block(Interval rows, Visit visit) {
  for (; rows.begin + Height <= rows.end; rows.begin += Height) visit(Constant<Height>{}, rows.begin);
  if constexpr (Height > 1) for_each_row_block<Height - 1>(rows, visit);
}

template <class Stored>
TILEWISE_INLINE Floats read_dims(const char* token, int dim) {
  return Stored::widen(read<typename Stored::Vector>(token + dim * sizeof(typename Stored::Element)));
}

// Asks for later tokens as fast as a block reads its own, but one after the other. Blocks read across tokens, and
// memory is slower in that order.
template <class Stored>
class Lookahead {
 public:
  TILEWISE_INLINE Lookahead(const char* const* tokens, int dims)
      : token_(tokens), bytes_(round_up(dims, kLanes) * kSize) {}

  template <int Vectors>
  TILEWISE_INLINE void advance() {
    constexpr int kBytes = Vectors * kLanes * kSize, kStep = min(kBytes, kCacheLine);
    TILEWISE_EACH_REGISTER
    for (int done = 0; done < kBytes; done += kStep) {
      prefetch(*token_ + offset_, kStep);
      offset_ += kStep;
      if (offset_ >= bytes_) offset_ = 0, ++token_;
    }
  }

 private:
  static constexpr int kSize = sizeof(typename Stored::Element);

  const char* const* token_;
  int bytes_, offset_ = 0;
};

// Every dot product rounds alike, wherever it lies in whichever block.
template <class Stored, int Rows, int Keys>
TILEWISE_INLINE void dot_block(const Matrix& dots, const char* const* tokens, const Matrix& rows) {
  const char* token[Keys];
  TILEWISE_EACH_REGISTER
  for (int j = 0; j < Keys; ++j) token[j] = tokens[min(j, dots.rows - 1)];

  Lookahead<Stored> lookahead(tokens + Scattered::kAhead - Keys, rows.columns);
  Floats sums[round_up(Keys * Rows, 4)] = {};
  for (int dim = 0; dim < rows.columns; dim += kLanes) {
    lookahead.template advance<Keys>();
    Floats keys[Keys];
    TILEWISE_EACH_REGISTER
    for (int j = 0; j < Keys; ++j) keys[j] = read_dims<Stored>(token[j], dim);
    TILEWISE_EACH_REGISTER
    for (int i = 0; i < Rows; ++i) {
      const Floats row = in_register(read(rows.at(i) + dim));
      TILEWISE_EACH_REGISTER
      for (int j = 0; j < Keys; ++j) sums[j * Rows + i] = fma(row, keys[j], sums[j * Rows + i]);
    }
  }
  TILEWISE_EACH_REGISTER
  for (int first = 0; first < Keys * Rows; first += 4) {
    const Quad totals = sums_of_lanes(sums[first], sums[first + 1], sums[first + 2], sums[first + 3]);
    TILEWISE_EACH_REGISTER
    for (int n = first; n < first + 4; ++n) {
      if (n < Keys * Rows && n / Rows < dots.rows) *dots.at(n / Rows, n % Rows) = totals[n - first];
    }
  }
}

inline void dot_tokens(const Matrix& products, const Scattered& keys, const Matrix& queries) {
  with_format(keys.format, [dots = products, tokens = keys.tokens, rows = queries]<class Stored>(Stored) {
    constexpr int kKeys = kNarrowSums / kNarrowBlockRows;
    for (int key = 0; key < dots.rows; key += kKeys) {
      for_each_row_block({0, rows.rows}, [&]<class Height>(Height, int row) TILEWISE_INLINE_LAMBDA {
        const Interval block{row, row + Height::kValue};
        dot_block<Stored, Height::kValue, kKeys>(dots.rows_in({key, dots.rows}).columns_in(block), tokens + key,
                                                 rows.rows_in(block));
      });
    }
  });
}

// Adds to the dims from `dim` on, in blocks of `Vectors` and then in narrower ones.
template <class Stored, int Rows, int Vectors>
TILEWISE_INLINE void add_blocks(const Matrix& out, const Matrix& weights, const char* const* tokens, const float* decay,
                                int dim, Lookahead<Stored> lookahead) {
  for (; dim + (Vectors - 1) * kLanes < out.columns; dim += Vectors * kLanes) {
    Floats sums[Rows][Vectors] = {};
    for (int key = 0; key < weights.rows; ++key) {
      lookahead.template advance<Vectors>();
      Floats values[Vectors];
      TILEWISE_EACH_REGISTER
      for (int j = 0; j < Vectors; ++j) values[j] = read_dims<Stored>(tokens[key], dim + j * kLanes);
      TILEWISE_EACH_REGISTER
      for (int i = 0; i < Rows; ++i) {
        const Floats weight = splat(weights.at(key)[i]);
        TILEWISE_EACH_REGISTER
        for (int j = 0; j < Vectors; ++j) sums[i][j] = fma(weight, values[j], sums[i][j]);
      }
    }
    TILEWISE_EACH_REGISTER
    for (int i = 0; i < Rows; ++i) {
      const Floats factor = splat(decay == nullptr ? 1 : decay[i]);
      TILEWISE_EACH_REGISTER
      for (int j = 0; j < Vectors; ++j) {
        float* total = out.at(i) + dim + j * kLanes;
        write(total, fma(read(total), factor, sums[i][j]));
      }
    }
  }
  if constexpr (Vectors > 1) add_blocks<Stored, Rows, Vectors / 2>(out, weights, tokens, decay, dim, lookahead);
}

inline void add_tokens(const Matrix& sums, const Matrix& factors, const Scattered& values, const float* decay) {
  with_format(values.format, [out = sums, weights = factors, tokens = values.tokens, decay]<class Stored>(Stored) {
    // A block takes only some dims of each token, so it takes few tokens: they stay in cache until the next.
    constexpr int kKeys = 16;
    for (int key = 0; key < weights.rows; key += kKeys) {
      for_each_row_block({0, out.rows}, [&]<class Height>(Height, int row) TILEWISE_INLINE_LAMBDA {
        constexpr int kRows = Height::kValue, kVectors = min(kNarrowSums / (kRows == 3 ? 4 : kRows), 8);
        const Interval block{row, row + kRows};
        add_blocks<Stored, kRows, kVectors>(
            out.rows_in(block), weights.rows_in({key, min(key + kKeys, weights.rows)}).columns_in(block), tokens + key,
            key == 0 ? decay + row : nullptr, 0, {tokens + key + Scattered::kAhead, out.columns});
      });
    }
  });
}

}  // namespace tilewise::cpu::TILEWISE_ISA
