// Which kernels a GPU gets, and whether their tiles fit it. None of this needs a GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "cuda/compiler.h"
#include "cuda/config.h"

namespace tilewise::cuda {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Optional;

constexpr Machine kT4{.capability = 75, .shared_bytes = 64 << 10};
constexpr Machine kA100{.capability = 80, .shared_bytes = 163 << 10};
constexpr Machine kRtx4090{.capability = 89, .shared_bytes = 99 << 10};
constexpr Machine kH100{.capability = 90, .shared_bytes = 227 << 10};
constexpr Machine kB200{.capability = 100, .shared_bytes = 227 << 10};
constexpr Machine kRtx5090{.capability = 120, .shared_bytes = 99 << 10};

class Families : public testing::Test {
 protected:
  static void name(const char* family) { setenv("TILEWISE_CUDA_KERNELS", family, 1); }

  void SetUp() override { name("auto"); }
  void TearDown() override { unsetenv("TILEWISE_CUDA_KERNELS"); }
};

TEST_F(Families, EachGpuGetsTheFastestThatItRuns) {
  for (const auto& [machine, family] : {std::pair{kA100, Family::sm80},
                                        {kRtx4090, Family::sm86},
                                        {kH100, Family::sm90},
                                        {kB200, Family::sm80},
                                        {kRtx5090, Family::sm86}}) {
    EXPECT_EQ(family_refusal(machine), std::nullopt) << machine.capability;
    EXPECT_EQ(family_for(machine), family) << machine.capability;
  }
  EXPECT_THAT(family_refusal(kT4), Optional(AllOf(HasSubstr("7.5"), HasSubstr("use a newer GPU"))));
}

TEST_F(Families, ANamedOneIsTakenOrRefused) {
  name("sm80");
  EXPECT_EQ(family_for(kH100), Family::sm80);
  EXPECT_THAT(family_refusal(kRtx4090), Optional(AllOf(HasSubstr("99 KB"), HasSubstr("unset TILEWISE_CUDA_KERNELS"))));
  name("sm90");
  EXPECT_THAT(family_refusal(kB200), Optional(HasSubstr("cannot run the sm90 kernels")));
  name("sm70");
  EXPECT_THROW(family_refusal(kH100), ValueError);
}

// A multiprocessor has 1 KB more than a block may take, and keeps 1 KB for each block.
bool fits_its_family(const Sweep& sweep) {
  return sweep.resident_blocks * (sweep.shared_bytes() + 1024) <= shared_bytes_of(sweep.family) + 1024;
}

TEST(Sweeps, HoldEveryHeadDimAndFitTheirFamily) {
  for (const Family family : {Family::sm86, Family::sm80, Family::sm90}) {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      for (int dims = 0; dims < kMaxHeadDim * kMaxHeadDim; ++dims) {
        const Shape shape{1, 1, 1, 4096, 4096, 1 + dims / kMaxHeadDim, 1 + dims % kMaxHeadDim};
        for (const Sweep& sweep : sweeps_for({shape, pass, family})) {
          ASSERT_GE(sweep.head_dim, shape.head_dim);
          ASSERT_GE(sweep.value_dim, shape.value_dim);
          ASSERT_GE(min(sweep.tile.queries, sweep.tile.keys), kSmallestTile);
          ASSERT_TRUE(fits_its_family(sweep));
        }
      }
    }
  }
}

// Each term at its largest in shared memory.
constexpr scores::Kinds kAllTerms{
    .bias = scores::Bias::per_key, .gate = scores::Gate::logsigmoid, .softcap = true, .dropout = true, .skips = true};

TEST(Sweeps, FitTheirFamilyWithScoreTerms) {
  for (const Family family : {Family::sm86, Family::sm80}) {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      for (int dim = 32; dim <= kMaxHeadDim; dim += 32) {
        const Shape shape{1, 1, 1, 4096, 4096, dim, dim};
        const Sweep sweep = sweeps_for({.shape = shape, .pass = pass, .family = family, .terms = {kAllTerms}}).front();
        EXPECT_TRUE(fits_its_family(sweep)) << "head dim " << dim << " takes " << sweep.shared_bytes() << " bytes";
      }
    }
  }
}

// Another width rounds differently.
TEST(Sweeps, ADeterministicForwardPassHasOneWidthForEveryLayoutOfItsBias) {
  const auto width = [](int dim, Terms terms) {
    const Shape shape{1, 1, 1, 4096, 4096, dim, dim};
    return sweeps_for({.shape = shape, .pass = Pass::forward, .deterministic = true, .terms = terms}).front().tile.keys;
  };
  constexpr scores::Kinds kPerElement{.bias = scores::Bias::per_element};
  for (int dim = 32; dim <= kMaxHeadDim; dim += 32) {
    const int packed = width(dim, {.kinds = kPerElement, .bias_path = BiasPath::elements});
    EXPECT_EQ(width(dim, {.kinds = kPerElement, .bias_path = BiasPath::pairs}), packed) << dim;
    EXPECT_EQ(width(dim, {.kinds = kPerElement, .bias_path = BiasPath::tiles}), packed) << dim;
    EXPECT_EQ(width(dim, {.kinds = {.bias = scores::Bias::per_key}}), packed) << "one query alone, " << dim;
  }
}

TEST(Compiler, SaysWhatToUpdate) {
  EXPECT_EQ(compiler_refusal(120, 13), std::nullopt);
  EXPECT_THAT(compiler_refusal(990, 13), Optional(AllOf(HasSubstr("99.0"), HasSubstr("newer CUDA"))));
  EXPECT_THAT(compiler_refusal(80, 11), Optional(HasSubstr("update the driver")));
}

}  // namespace
}  // namespace tilewise::cuda
