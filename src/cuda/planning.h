// The launches of device/planning.cuh and device/evictions.cuh.
#pragma once

#include <span>

#include "cuda/driver.h"
#include "mask/evictions.h"
#include "mask/plan.h"

namespace tilewise::cuda {

void build_plans(std::span<const mask::Plan> plans, const Stream& stream);
void launch_evictions(const mask::Evictions& job, const Stream& stream);

}  // namespace tilewise::cuda
