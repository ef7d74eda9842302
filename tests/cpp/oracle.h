// What both passes must give, by a plain loop in double precision. Of the library it uses only dropout's noise.
#pragma once

#include "case.h"

namespace tilewise {

// Each element of a result, and the sum of the squares of its terms.
struct Sums {
  explicit Sums(std::size_t size) : values(size), squares(size) {}

  void add_multiple(std::size_t at, double factor, const double* terms, int count) {
    double *const value = &values[at], *const square = &squares[at];
    for (int i = 0; i < count; ++i) {
      const double term = factor * terms[i];
      value[i] += term;
      square[i] += term * term;
    }
  }

  void add(std::size_t at, double term) { add_multiple(at, 1, &term, 1); }

  std::vector<double> values, squares;
};

struct Expected {
  Sums out, lse, dq, dk, dv, d_bias, d_alpha, d_delta, d_sinks;
};

Expected expected_of(const Experiment& experiment);

}  // namespace tilewise
