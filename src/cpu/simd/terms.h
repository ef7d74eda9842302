// The score terms, dropout and their derivatives, on one panel. Rows may be queries or keys, unless a comment says.
#pragma once

#include "cpu/simd/softmax.h"

namespace tilewise::cpu::TILEWISE_ISA {

TILEWISE_INLINE Floats gate_product(const PanelTerms& terms, int row, int column) {
  return terms.rows.gate[row] * read(terms.columns.gate + column);
}

TILEWISE_INLINE scores::Element<Floats> element(scores::Kinds kinds, const PanelTerms& terms, int row, int column,
                                                Floats product) {
  scores::Element<Floats> of{.product = product};
  if (kinds.gate != scores::Gate::none) of.gate = gate_product(terms, row, column);
  if (kinds.bias != scores::Bias::none) {
    of.bias = terms.bias.column_stride == 0 ? splat(*terms.bias.at(row)) : read(terms.bias.at(row) + column);
  }
  if (kinds.alibi) {
    // Its sign is wrong where rows are keys, which ALiBi does not see.
    const Integers distance = terms.rows.position[row] - read<Integers>(terms.columns.position + column);
    of.distance = __builtin_convertvector(distance, Floats);
    of.alibi_slope = read(terms.alibi_slopes + column);
  }
  return of;
}

// Lambdas copy the terms, so that the compiler knows that no store changes them.
inline void apply_terms(const Matrix& products, const PanelTerms& terms, const Matrix& cap_slopes) {
  const auto apply = [products, terms, cap_slopes](scores::Kinds kinds) TILEWISE_INLINE_LAMBDA {
    update(products, [&](int row, int column, Floats product) TILEWISE_INLINE_LAMBDA {
      const auto score = scores::score<Math>(kinds, terms.factors, element(kinds, terms, row, column, product));
      if (kinds.softcap && cap_slopes.rows != 0) write(cap_slopes.at(row) + column, score.cap_slope);
      return score.value;
    });
  };
  // A bias alone is one instruction, which asking for the other terms would outweigh. Its strides tell its kind.
  const bool only_bias = terms.kinds.gate == scores::Gate::none && !terms.kinds.softcap && !terms.kinds.alibi;
  only_bias ? apply({.bias = scores::Bias::per_element}) : apply(terms.kinds);
}

inline void drop(const Matrix& to, const Matrix& from, const PanelTerms& terms) {
  update(to, [from, terms](int row, int column, Floats) {
    const Words noise =
        scores::element_noise(terms.rows.noise[row] + Words{}, read<Words>(terms.columns.noise + column));
    return noise < terms.drop_below ? Floats{} : read(from.at(row) + column) * terms.kept_factor;
  });
}

inline void multiply_elements(const Matrix& panel, const Matrix& factors) {
  update(panel, [factors](int row, int column, Floats x) { return x * read(factors.at(row) + column); });
}

// Adds the sum of term(row, column) along each row of a panel to `sums`.
template <class Term>
TILEWISE_INLINE void add_along_rows(float* sums, int rows, Term term) {
  for (int row = 0; row < rows; ++row) {
    Floats sum{};
    TILEWISE_EACH_REGISTER
    for (int column = 0; column < kPanel; column += kLanes) sum += term(row, column);
    sums[row] += sum_of_lanes(sum);
  }
}

inline void add_row_sums(float* sums, const Matrix& panel) {
  add_along_rows(sums, panel.rows, [panel](int row, int column) { return read(panel.at(row) + column); });
}

inline void add_column_sums(float* sums, const Matrix& panel) {
  Floats totals[kPanelVectors] = {};
  for (int row = 0; row < panel.rows; ++row) {
    TILEWISE_EACH_REGISTER
    for (int j = 0; j < kPanelVectors; ++j) totals[j] += read(panel.at(row) + j * kLanes);
  }
  for (int j = 0; j < kPanelVectors; ++j) write(sums + j * kLanes, read(sums + j * kLanes) + totals[j]);
}

inline void gate_gradient(float* of_rows, float* of_columns, const Matrix& d_products, const PanelTerms& terms) {
  Floats totals[kPanelVectors] = {};
  add_along_rows(of_rows, d_products.rows, [&totals, d_products, terms](int row, int column) TILEWISE_INLINE_LAMBDA {
    const Floats slope = scores::activation_slope<Math>(terms.kinds.gate, gate_product(terms, row, column));
    const Floats d_gate = read(d_products.at(row) + column) * slope;
    totals[column / kLanes] = fma(d_gate, splat(terms.rows.gate[row]), totals[column / kLanes]);
    return d_gate * read(terms.columns.gate + column);
  });
  for (int j = 0; j < kPanelVectors; ++j) write(of_columns + j * kLanes, read(of_columns + j * kLanes) + totals[j]);
}

}  // namespace tilewise::cpu::TILEWISE_ISA
