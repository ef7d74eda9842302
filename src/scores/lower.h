// Turns a checked problem's score terms into what kernels hold.
#pragma once

#include "scores/inputs.h"
#include "tilewise/attention.h"

namespace tilewise::scores {

// `gradients` is null in the forward pass.
Kinds kinds_of(const Problem& problem, const Gradients* gradients);

Inputs inputs_of(const Problem& problem);

}  // namespace tilewise::scores
