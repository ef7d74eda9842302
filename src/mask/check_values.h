#pragma once

#include "tilewise/attention.h"

namespace tilewise::mask {

// Throws ValueError for a bad index. The tensors are on the CPU and have the right shapes.
void check_values(const Mask& mask, const Shape& shape, const Layout& layout);

// Of packed sequences among `tokens`.
void check_origins(std::string_view name, const Tensor& origins, int tokens);

}  // namespace tilewise::mask
