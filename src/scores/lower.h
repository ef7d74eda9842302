// Turns a checked problem's score terms into what kernels hold.
#pragma once

#include "scores/inputs.h"
#include "tilewise/attention.h"

namespace tilewise::scores {

// Where a view puts each axis of a tensor.
enum Role : u8 { kBatch, kHead, kQuery, kKey };

Floats view(const Tensor& tensor, int heads, std::initializer_list<Role> roles);

// `gradients` is null in the forward pass.
Kinds kinds_of(const Problem& problem, const Gradients* gradients);

Inputs inputs_of(const Problem& problem);

}  // namespace tilewise::scores
