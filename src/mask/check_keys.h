// Checks of the values that lead to keys: a page table and indices. All tensors are on the CPU.
#pragma once

#include "tilewise/attention.h"

namespace tilewise::mask {

// Throws ValueError. Everything else about the mask and the layout has been checked.
void check_keys(const Mask& mask, const Shape& shape, const Layout& layout);

}  // namespace tilewise::mask
