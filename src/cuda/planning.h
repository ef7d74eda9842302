// The launches of device/planning.cuh.
#pragma once

#include <span>

#include "cuda/driver.h"
#include "mask/plan.h"

namespace tilewise::cuda {

void build_plans(std::span<const mask::Plan> plans, const Stream& stream);

}  // namespace tilewise::cuda
