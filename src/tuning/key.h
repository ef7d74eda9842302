// The kinds of problem that share a tuned configuration.
#pragma once

#include <compare>
#include <string>

#include "mask/plan.h"

namespace tilewise::tuning {

// What runs a pass, as its back end names it.
struct Kernels {
  std::string device;  // the model
  std::string name;

  auto operator<=>(const Kernels&) const = default;
};

// Keys are stored, so their words and buckets must mean the same in every release.
struct Key {
  static Key of(const Problem& problem, Pass pass, Kernels kernels);
  auto operator<=>(const Key&) const = default;

  Kernels kernels;
  std::string pass;    // forward, backward or decode
  std::string dtypes;  // of q, of k and v, and of the output
  int head_dim = 0, value_dim = 0;
  int group = 0;
  std::string mask;      // its form, in postfix order
  std::string features;  // the layout and the score terms

  // Rounded up to a power of two, so that a growing sequence seldom gets a new key.
  i64 matrices = 0;  // sequences x heads
  i64 queries = 0, keys = 0;
};

}  // namespace tilewise::tuning
