// Runs the passes on the CPU or on an emulated GPU, and compares them with the oracle. Any subset of terms will do:
//
//   check({.terms = {.bias = Index{1, 2, 1, 170}, .softcap = 2, .sinks = true}});
#pragma once

#include <gtest/gtest.h>

#include "oracle.h"

namespace tilewise {

inline double rounding_of(DType dtype) { return std::ldexp(0.5, -mantissa_bits(dtype)); }

struct Tolerance {
  double of_terms;    // of each term of a sum
  double of_largest;  // of the largest element of the result
};

// Allows the errors of sums in fp32. A GPU also rounds the weight in each term, and then its gradient. Its tanh has a
// relative error of 2^-11, which the cap multiplies. Its weights have 16 bits beside float8 too, except on Hopper.
Tolerance tolerance_of(const Case& c);

// Also allows one rounding to the array's dtype. Equal terms share their errors, and the others' add up as independent
// ones do.
void expect_close(const char* name, const Array& array, const Sums& sums, Tolerance tolerance);
void check(Experiment& e);
void check(const Case& c);

// Gives keys [first, end) weights so small that skipping them shows only in the counts, and checks those too. The bias
// must vary along the keys, or be absent with the softcap.
void check_skipping(Case c, int first, int end);

}  // namespace tilewise
