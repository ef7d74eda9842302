// The CPU kernels on caches and indices.
#include <gtest/gtest.h>

#include "cache_experiments.h"
#include "each_isa.h"

namespace tilewise {
namespace {

TEST_P(Cpu, Caches) {
  // Each instruction set gives an experiment another dtype.
  std::size_t turn = GetParam() == std::string("baseline") ? 0 : GetParam() == std::string("avx2") ? 1 : 2;
  for (const caches::Named& experiment : caches::kExperiments) {
    SCOPED_TRACE(experiment.name);
    experiment.run({Device{}, kDTypes[turn++ % 3]});
  }
}

}  // namespace
}  // namespace tilewise
