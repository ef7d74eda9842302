// Which configuration a pass runs with. The problem must be one that its device's back end serves.
#pragma once

#include "backend.h"

namespace tilewise {

tuning::Key tuning_key(const Problem& problem, Pass pass);

// The stored one, unless it cannot run or the problem is deterministic.
std::optional<tuning::Config> tuned_config(const Problem& problem, Pass pass);

inline tuning::Config config_for(const Problem& problem, Pass pass) {
  return tuned_config(problem, pass).value_or(tuning::Config{});
}

}  // namespace tilewise
