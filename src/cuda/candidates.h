// The configurations that may replace the built-in ones.
#pragma once

#include <vector>

#include "cuda/config.h"

namespace tilewise::cuda {

// Whether this workload's own can run. The sizes have no say, since the problems that share an entry differ in those.
bool admits(const Workload& workload);

// Those worth timing, the likeliest first. The workload has the built-in one.
std::vector<tuning::Config> candidates_for(const Workload& workload, Machine machine);

// What runs, with the built-in choices filled in.
tuning::Config config_in_effect(const Workload& workload);

}  // namespace tilewise::cuda
