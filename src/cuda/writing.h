// The launch of device/writing.cuh.
#pragma once

#include "cache/writes.h"
#include "cuda/driver.h"

namespace tilewise::cuda {

void launch_writes(const cache::Writes& writes, const Stream& stream);

}  // namespace tilewise::cuda
