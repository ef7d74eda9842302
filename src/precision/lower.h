// Turns a checked problem's precision into what kernels hold.
#pragma once

#include "core/float_types.h"
#include "precision/scales.h"
#include "tilewise/attention.h"

namespace tilewise::precision {

// For a dtype that kernels read or write.
FloatType float_type_of(DType dtype);

Multiplier multiplier_of(const std::optional<Factor>& factor);

Scales scales_of(const Problem& problem);

}  // namespace tilewise::precision
