// The checks of a layout that go beyond tilewise::check_mask.
#pragma once

#include "tilewise/attention.h"

namespace tilewise::mask {

// For a cache of `sequences`, whose keys have the pages of `shape`.
void check_cache(const Cache& cache, int sequences, const Shape& shape, Device device, std::string_view k_name);

// `shape` with a cache's `keys`: at most `limit`, as far as its capacity and the mask's key axes allow. The tensors
// need not have been checked.
Shape with_most_keys(Shape shape, const Mask& mask, const Layout& layout, std::int64_t limit);

}  // namespace tilewise::mask
