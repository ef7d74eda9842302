// Matrix products and sums. A product broadcasts the elements of its left factor, which may therefore lie in any order.
#pragma once

#include "cpu/simd/vector.h"

namespace tilewise::cpu::TILEWISE_ISA {

// Hands `Rows` rows and one panel of a b to finish(row, column, sum). Each sum starts from zero, so a total over many
// tiles gathers the rounding errors of a short chain within each and a short one across them.
template <int Rows, class Finish>
TILEWISE_INLINE void multiply_block(const Matrix& a, const Matrix& b, int row, int column, Finish finish) {
  Floats sums[Rows][kPanelVectors] = {};
  const float* left = a.at(row);
  const float* right = b.data + column;
#pragma GCC unroll 4
  for (int step = 0; step < b.rows; ++step, left += a.column_stride, right += b.row_stride) {
    TILEWISE_EACH_REGISTER
    for (int i = 0; i < Rows; ++i) {
      const Floats element = splat(left[i * a.row_stride]);
      TILEWISE_EACH_REGISTER
      for (int j = 0; j < kPanelVectors; ++j) sums[i][j] = fma(element, read(right + j * kLanes), sums[i][j]);
    }
  }
  TILEWISE_EACH_REGISTER
  for (int i = 0; i < Rows; ++i) {
    TILEWISE_EACH_REGISTER
    for (int j = 0; j < kPanelVectors; ++j) finish(row + i, column + j * kLanes, sums[i][j]);
  }
}

// Covers the rows from `row` on with blocks of nearly equal height: a last block of one or two rows would have too few
// independent sums to hide the latency of an FMA.
template <int Rows, class Finish>
TILEWISE_INLINE void multiply_panel(const Matrix& a, const Matrix& b, int row, int column, Finish finish) {
  const int blocks = ceil_div(a.rows - row, Rows);
  const int tall_blocks = a.rows - row - blocks * (Rows - 1);
  for (int block = 0; block < tall_blocks; ++block, row += Rows) multiply_block<Rows>(a, b, row, column, finish);
  if constexpr (Rows > 1) {
    if (row < a.rows) multiply_panel<Rows - 1>(a, b, row, column, finish);
  }
}

// By value, so that the compiler knows that no store changes the views.
template <class Finish>
TILEWISE_INLINE void product(const Matrix a, const Matrix b, Finish finish) {
  for (int column = 0; column < b.columns; column += kPanel) multiply_panel<kBlockRows>(a, b, 0, column, finish);
}

inline void multiply(const Matrix& c, const Matrix& a, const Matrix& b) {
  product(a, b, [c](int row, int column, Floats sum) { write(c.at(row) + column, sum); });
}

inline void multiply_add(const Matrix& c, const Matrix& a, const Matrix& b, const float* decay) {
  product(a, b, [c, decay](int row, int column, Floats sum) {
    float* total = c.at(row) + column;
    write(total, fma(read(total), decay == nullptr ? splat(1) : read(decay + column), sum));
  });
}

inline void dot_columns(float* dots, const Matrix& a, const Matrix& b) {
  for (int column = 0; column < a.columns; column += kLanes) {
    Floats sum{};
    for (int row = 0; row < a.rows; ++row) sum = fma(read(a.at(row) + column), read(b.at(row) + column), sum);
    write(dots + column, sum);
  }
}

inline void add(const Matrix& sum, const Matrix& term) {
  const int columns = sum.columns;
  for (int row = 0; row < sum.rows; ++row) {
    float* to = sum.at(row);
    const float* from = term.at(row);
    for (int column = 0; column < columns; column += kLanes) {
      write(to + column, read(to + column) + read(from + column));
    }
  }
}

}  // namespace tilewise::cpu::TILEWISE_ISA
