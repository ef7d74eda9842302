// The sm80 kernels on float8 and other output types.
#include <gtest/gtest.h>

#include "precision_experiments.h"
#include "stand_ins/gpus.h"

namespace tilewise::emulator {
namespace {

class EmulatedPrecisions : public testing::TestWithParam<caches::Named> {};

TEST_P(EmulatedPrecisions, MatchTheReference) { GetParam().run({kSm80, DType::bfloat16}); }

INSTANTIATE_TEST_SUITE_P(, EmulatedPrecisions, testing::ValuesIn(precisions::kExperiments),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tilewise::emulator
