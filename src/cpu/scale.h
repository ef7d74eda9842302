#pragma once

#include <cmath>
#include <numbers>

#include "scores/terms.h"

namespace tilewise::cpu {

// The softmax scale, split so that kernels need only a positive one: then the largest score has the largest weight, and
// a hidden one stays -inf. A scale of zero clears q instead. Terms that change scores apply the scale themselves.
struct Scale {
  Scale(double scale, scores::Kinds kinds) {
    if (kinds.changes_scores()) {
      rest = scale;
      return;
    }
    to_logit = rest = std::abs(scale);
    const bool is_zero = static_cast<float>(scale) == 0;
    sign = is_zero ? 0 : scale < 0 ? -1 : 1;
    rate = is_zero ? 1 : static_cast<float>(to_logit * std::numbers::log2e);
  }

  float sign = 1;       // multiplies q as it is loaded
  double rest;          // what that leaves of the scale
  double to_logit = 1;  // multiplies a score
  float rate = kLog2E;  // multiplies differences of scores, for a power of two
};

}  // namespace tilewise::cpu
