// Floats on which rounding to float8 can go wrong.
#pragma once

#include "array.h"

namespace tilewise {

// Each value of the type, each tie and the floats beside both, with either sign; and what is too small or too large.
inline std::vector<float> rounding_boundaries(DType dtype) {
  using Limits = std::numeric_limits<float>;
  std::vector<float> all{Limits::quiet_NaN(), Limits::infinity(), Limits::max(), Limits::min(), 1e6};
  for (unsigned bits = 0; bits <= largest_bits(dtype) + 1; ++bits) {
    const double value = magnitude_of(bits, dtype), tie = (value + magnitude_of(bits + 1, dtype)) / 2;
    for (const float x : {static_cast<float>(value), static_cast<float>(tie)}) {
      all.insert(all.end(), {std::nextafter(x, 0.0F), x, std::nextafter(x, Limits::max())});
    }
  }
  for (const float x : std::vector(all)) all.push_back(-x);
  return all;
}

inline bool is_same_value(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace tilewise
