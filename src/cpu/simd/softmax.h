// Masking, the softmax and its derivative, on one panel of scores. Only skipping looks across lanes.
#pragma once

#include "cpu/simd/functions.h"

namespace tilewise::cpu::TILEWISE_ISA {

// Replaces each vector of a panel with change(row, column, vector).
template <class Change>
TILEWISE_INLINE void update(const Matrix panel, Change change) {
  for (int row = 0; row < panel.rows; ++row) {
    TILEWISE_EACH_REGISTER
    for (int column = 0; column < kPanel; column += kLanes) {
      float* vector = panel.at(row) + column;
      write(vector, change(row, column, read(vector)));
    }
  }
}

// More would not fit the registers of AVX2.
constexpr int kExponentialsAtOnce = 4;

// Replaces each vector of a panel with 2^exponent(row, column, vector), and shows that to note(column, power).
template <int Vectors, int Rows = max(kExponentialsAtOnce / Vectors, 1), class Exponent, class Note>
TILEWISE_INLINE void exponentiate(const Matrix panel, Exponent exponent, Note note, int row = 0) {
  for (; row + Rows <= panel.rows; row += Rows) {
    Floats x[Rows * Vectors];
    TILEWISE_EACH_REGISTER
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int column = i % Vectors * kLanes;
      x[i] = exponent(row + i / Vectors, column, read(panel.at(row + i / Vectors) + column));
    }
    exp2_in_place(x);
    TILEWISE_EACH_REGISTER
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int column = i % Vectors * kLanes;
      write(panel.at(row + i / Vectors) + column, x[i]);
      note(column, x[i]);
    }
  }
  if constexpr (Rows > 1) exponentiate<Vectors, 1>(panel, exponent, note, row);
}

TILEWISE_INLINE Floats hide_unless(Words visible, Floats scores) { return visible == 0 ? splat(-kInfinity) : scores; }

inline void hide_by_row(const Matrix& scores, const u32* words, int first_bit) {
  Words lane_bits{};
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1U << (first_bit + lane);
  update(scores, [&](int row, int column, Floats x) { return hide_unless(lane_bits << column & words[row], x); });
}

inline void hide_by_column(const Matrix& scores, const u32* words, int first_bit) {
  update(scores, [&](int row, int column, Floats x) {
    return hide_unless(read<Words>(words + column) & 1U << (first_bit + row), x);
  });
}

// Whether holds(row, column, vector) is true in every lane. It looks at a few rows at a time, so that a panel that must
// be kept costs next to nothing.
template <class Holds>
TILEWISE_INLINE bool all_of(const Matrix panel, Holds holds) {
  constexpr int kRows = 8;
  for (int first = 0; first < panel.rows; first += kRows) {
    Integers all = ~Integers{};
    for (int row = first; row < min(first + kRows, panel.rows); ++row) {
      TILEWISE_EACH_REGISTER
      for (int column = 0; column < kPanel; column += kLanes) all &= holds(row, column, read(panel.at(row) + column));
    }
    if (!all_lanes(all)) return false;
  }
  return true;
}

// A row's final sum is no less than its running one, so a weight that is negligible now stays so.
inline bool negligible_so_far(const Matrix& scores, const RunningSoftmax& softmax, float rate, float log2_limit) {
  Floats limits[kPanelVectors];
  Integers no_query[kPanelVectors] = {};
  for (int j = 0; j < kPanelVectors; ++j) limits[j] = log2(read(softmax.sum + j * kLanes)) + log2_limit;
  for (int column = scores.columns; column < kPanel; ++column) no_query[column / kLanes][column % kLanes] = ~0;
  return all_of(scores, [&](int, int column, Floats x) {
    const int j = column / kLanes;
    return ((x - read(softmax.maximum + column)) * rate < limits[j]) | (x == -kInfinity) | no_query[j];
  });
}

template <int Vectors>
TILEWISE_INLINE void step_vectors(const Matrix& scores, const RunningSoftmax softmax, float rate) {
  Floats pivots[Vectors];
  for (int j = 0; j < Vectors; ++j) pivots[j] = read(softmax.maximum + j * kLanes);
  for (int row = 0; row < scores.rows; ++row) {
    TILEWISE_EACH_REGISTER
    for (int j = 0; j < Vectors; ++j) pivots[j] = maximum(read(scores.at(row) + j * kLanes), pivots[j]);
  }
  for (int j = 0; j < Vectors; ++j) {
    const Floats previous = read(softmax.maximum + j * kLanes);
    write(softmax.maximum + j * kLanes, pivots[j]);
    // A query that has seen no key yet must not subtract -inf from -inf.
    pivots[j] = pivots[j] == -kInfinity ? Floats{} : pivots[j];
    write(softmax.decay + j * kLanes, exp2((previous - pivots[j]) * rate));
  }

  // Subtracting before scaling is exact near the maximum, however large that is.
  Floats sums[Vectors] = {};
  exponentiate<Vectors>(
      scores, [&](int, int column, Floats x) { return (x - pivots[column / kLanes]) * rate; },
      [&](int column, Floats weight) { sums[column / kLanes] += weight; });
  for (int j = 0; j < Vectors; ++j) {
    write(softmax.sum + j * kLanes, fma(read(softmax.sum + j * kLanes), read(softmax.decay + j * kLanes), sums[j]));
  }
}

inline void softmax_step(const Matrix& scores, const RunningSoftmax& softmax, float rate) {
  scores.columns <= kLanes ? step_vectors<1>(scores, softmax, rate)
                           : step_vectors<kPanelVectors>(scores, softmax, rate);
}

inline void normalize(const Matrix& out, const float* sums) {
  const int columns = out.columns;
  for (int row = 0; row < out.rows; ++row) {
    float* floats = out.at(row);
    const float sum = sums[row];
    for (int column = 0; column < columns; column += kLanes) {
      write(floats + column, sum == 0 ? Floats{} : read(floats + column) / sum);
    }
  }
}

TILEWISE_INLINE Floats log2_weight(Floats score, const QueryTerms& query, float rate) {
  return fma(score - query.pivot, splat(rate), -splat(query.log2_sum));
}

inline bool negligible(const Matrix& scores, const QueryTerms* queries, float rate, float log2_limit) {
  return all_of(scores, [&](int row, int, Floats x) { return log2_weight(x, queries[row], rate) < log2_limit; });
}

inline void recompute_weights(const Matrix& scores, const QueryTerms* queries, float rate) {
  exponentiate<kPanelVectors>(
      scores, [&](int row, int, Floats x) { return log2_weight(x, queries[row], rate); }, [](int, Floats) {});
}

inline void softmax_gradient(const Matrix& gradient, const Matrix& weights, const QueryTerms* queries) {
  update(gradient, [weights, queries](int row, int column, Floats d_weight) {
    return read(weights.at(row) + column) * (d_weight - queries[row].mean_d_weight);
  });
}

}  // namespace tilewise::cpu::TILEWISE_ISA
