#pragma once

#include "cache/writes.h"
#include "tilewise/tensor.h"

namespace tilewise::cache {

// Both have four axes, and agree in their dtype and in the last two. `from` is null for zeros.
Transfer transfer_of(const Tensor* from, const Tensor& to);

}  // namespace tilewise::cache
