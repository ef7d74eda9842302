#pragma once

#include "cache/writes.h"
#include "tilewise/precision.h"

namespace tilewise::cache {

// Both have four axes, and agree in the last two. `from` is null for zeros. If it has another dtype, `to` is float8 and
// gets from / descale.
Transfer transfer_of(const Tensor* from, const Tensor& to, const std::optional<Factor>& descale = {});

}  // namespace tilewise::cache
