// Moves tiles between the caller's tensors and the workspace.
#pragma once

#include "cpu/simd/formats.h"

namespace tilewise::cpu::TILEWISE_ISA {

// How many of a token's first `dims` elements can move as whole vectors.
template <class Element>
TILEWISE_INLINE int vector_dims(i64 dim_stride, int dims) {
  return dim_stride == sizeof(Element) ? dims / kLanes * kLanes : 0;
}

template <class Stored>
TILEWISE_INLINE void load_token(float* floats, const char* token, int dims, i64 dim_stride, float factor) {
  using Element = typename Stored::Element;
  using Vector = typename Stored::Vector;
  int dim = 0;
  for (; dim < vector_dims<Element>(dim_stride, dims); dim += kLanes) {
    write(floats + dim, Stored::widen(read<Vector>(token + dim * sizeof(Element))) * factor);
  }
  for (; dim < round_up(dims, kPanel); dim += kLanes) {
    Element gathered[kLanes] = {};
    for (int lane = 0; lane < min(kLanes, dims - dim); ++lane) {
      gathered[lane] = read<Element>(token + (dim + lane) * dim_stride);
    }
    write(floats + dim, Stored::widen(read<Vector>(gathered)) * factor);
  }
}

TILEWISE_INLINE void clear_token(float* floats, int dims) {
  for (int dim = 0; dim < round_up(dims, kPanel); dim += kLanes) write(floats + dim, Floats{});
}

inline void load(const Matrix& matrix, const Tokens& tokens, float factor) {
  with_format(tokens.format, [to = matrix, from = tokens, factor]<class Stored>(Stored) {
    for (int row = 0; row < to.rows; ++row) {
      load_token<Stored>(to.at(row), from.data + row * from.token_stride, to.columns, from.dim_stride, factor);
    }
  });
}

inline void gather(const Matrix& matrix, const Scattered& tokens) {
  with_format(tokens.format, [to = matrix, from = tokens]<class Stored>(Stored) {
    using Element = typename Stored::Element;
    const int bytes = vector_dims<Element>(from.dim_stride, to.columns) * sizeof(Element);
    for (int row = 0; row < to.rows; ++row) {
      if (const char* later = from.tokens[row + Scattered::kAhead]) prefetch(later, bytes);
      const char* token = from.tokens[row];
      token == nullptr ? clear_token(to.at(row), to.columns)
                       : load_token<Stored>(to.at(row), token, to.columns, from.dim_stride, 1);
    }
  });
}

inline void store(const Tokens& tokens, const Matrix& matrix, float factor) {
  with_format(tokens.format, [to = tokens, from = matrix, factor]<class Stored>(Stored) {
    using Element = typename Stored::Element;
    const int whole = vector_dims<Element>(to.dim_stride, from.columns);
    for (int row = 0; row < from.rows; ++row) {
      char* token = to.data + row * to.token_stride;
      const float* floats = from.at(row);
      int dim = 0;
      for (; dim < whole; dim += kLanes) {
        write(token + dim * sizeof(Element), Stored::narrow(read(floats + dim) * factor));
      }
      for (; dim < from.columns; dim += kLanes) {
        const auto narrowed = Stored::narrow(read(floats + dim) * factor);
        for (int lane = 0; lane < min(kLanes, from.columns - dim); ++lane) {
          write<Element>(token + (dim + lane) * to.dim_stride, narrowed[lane]);
        }
      }
    }
  });
}

inline void transpose(const Matrix& target, const Matrix& source) {
  const Matrix to = target, from = source;  // which no store can change
  const auto zip_low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto zip_high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  for (int row = 0; row < from.rows; row += 4) {
    for (int column = 0; column < from.columns; column += 4) {
      const auto in = [&](int i) { return read<Quad>(from.at(row + i) + column); };
      const Quad low_even = zip_low(in(0), in(2)), low_odd = zip_low(in(1), in(3));
      const Quad high_even = zip_high(in(0), in(2)), high_odd = zip_high(in(1), in(3));
      write(to.at(column) + row, zip_low(low_even, low_odd));
      write(to.at(column + 1) + row, zip_high(low_even, low_odd));
      write(to.at(column + 2) + row, zip_low(high_even, high_odd));
      write(to.at(column + 3) + row, zip_high(high_even, high_odd));
    }
  }
}

// Transposed transfers take a panel of tokens at a time through rows on the stack.
struct Staging {
  static constexpr int kStride = kMaxBackwardDim + kMaxLanes;

  alignas(Floats) float floats[kPanel * kStride];

  TILEWISE_INLINE Matrix matrix(int tokens, int dims) { return {floats, tokens, dims, kStride}; }
};

TILEWISE_INLINE Tokens skip(Tokens tokens, int count) {
  tokens.data += count * tokens.token_stride;
  return tokens;
}

inline void load_transposed(const Matrix& to, const Tokens& from, float factor) {
  Staging staging;
  const Matrix panel = staging.matrix(kPanel, to.rows);
  for (int first = 0; first < to.columns; first += kPanel) {
    const int count = min(kPanel, to.columns - first);
    load(panel.rows_in({0, count}), skip(from, first), factor);
    for (int row = count; row < kPanel; ++row) clear_token(panel.at(row), panel.columns);
    transpose(to.columns_in({first, first + kPanel}), panel);
  }
}

inline void store_transposed(const Tokens& to, const Matrix& from, float factor) {
  Staging staging;
  for (int first = 0; first < from.columns; first += kPanel) {
    const Matrix panel = staging.matrix(min(kPanel, from.columns - first), from.rows);
    transpose(panel, from.columns_in({first, first + panel.rows}));
    store(skip(to, first), panel, factor);
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
