// Float8, descales and output types on the CPU.
#include <gtest/gtest.h>

#include "core/float_types.h"
#include "cpu/isa.h"
#include "each_isa.h"
#include "float8_values.h"
#include "precision/lower.h"
#include "precision_experiments.h"

namespace tilewise {
namespace {

// The tests' own conversions are the reference for all others.
TEST(Float8, TheReferenceHasTheValuesOfTheStandard) {
  using precisions::kE4m3, precisions::kE5m2;
  for (const auto& [dtype, bits, value] : {std::tuple{kE4m3, 0x01, 0x1p-9},
                                           {kE4m3, 0x38, 1},
                                           {kE4m3, 0xFE, -448},
                                           {kE5m2, 0x01, 0x1p-16},
                                           {kE5m2, 0x3C, 1},
                                           {kE5m2, 0xFB, -57344}}) {
    EXPECT_EQ(decode(bits, dtype), value);
    EXPECT_EQ(encode(value, dtype), bits);
  }
  EXPECT_TRUE(std::isnan(decode(0x7F, kE4m3)));
  EXPECT_EQ(decode(0x7C, kE5m2), kInfinity);
  EXPECT_EQ(encode(kInfinity, kE5m2), 0x7B);
  EXPECT_EQ(encode(17, kE4m3), encode(16, kE4m3));
  EXPECT_EQ(encode(19, kE4m3), encode(20, kE4m3));
}

TEST(Float8, ScalarsWidenExactlyAndRoundToNearestEven) {
  for (const DType dtype : kFloat8DTypes) {
    const FloatType type = precision::float_type_of(dtype);
    for (unsigned bits = 0; bits < 256; ++bits) {
      EXPECT_PRED2(is_same_value, widen_float8(bits, type), decode(bits, dtype)) << bits;
    }
    for (const float x : rounding_boundaries(dtype)) EXPECT_EQ(round_to_float8(x, type), encode(x, dtype)) << x;
  }
}

// With one key the output is its value. One query reads it in place, and many from a copy.
TEST_P(Cpu, WidensEveryFloat8) {
  for (const DType dtype : kFloat8DTypes) {
    for (const int queries : {1, 40}) {
      Experiment e(
          precisions::with_float32_out({.heads = 1, .queries = queries, .keys = 1, .value_dim = 256, .dtype = dtype}));
      auto* const bytes = static_cast<u8*>(e.v.tensor().data);
      std::iota(bytes, bytes + 256, 0);
      e.run();
      const auto out = e.out.values();
      for (std::size_t i = 0; i < out.size(); ++i) ASSERT_PRED2(is_same_value, out[i], decode(i % 256, dtype)) << i;
    }
  }
}

TEST_P(Cpu, RoundsToFloat8AtEveryBoundary) {
  for (const DType dtype : kFloat8DTypes) {
    std::vector<float> floats = rounding_boundaries(dtype);
    const int count = static_cast<int>(floats.size());
    floats.resize(round_up(count, cpu::kMaxPanel));
    std::vector<u8> bytes(count);
    cpu::choose_kernels().store({reinterpret_cast<char*>(bytes.data()), precision::float_type_of(dtype), 0, 1},
                                {floats.data(), 1, count, 0}, 1);
    for (int i = 0; i < count; ++i) EXPECT_EQ(bytes[i], encode(floats[i], dtype)) << floats[i];
  }
}

TEST_P(Cpu, Precisions) {
  const DType dtype = GetParam() == std::string("avx2") ? DType::float16 : DType::bfloat16;
  for (const caches::Named& experiment : precisions::kExperiments) {
    SCOPED_TRACE(experiment.name);
    experiment.run({Device{}, dtype});
  }
}

TEST(CpuPrecision, EveryRowOfTheTable) {
  const Case small = with_causal_mask({.batch = 2, .kv_heads = 2, .queries = 35, .keys = 50});
  for (const DType float8 : kFloat8DTypes) {
    for (const DType out : {DType::bfloat16, DType::float16, DType::float32, float8}) {
      check(precisions::with_float8(small, float8, out));
    }
  }
  for (const DType dtype : kDTypes) {
    const Case c = caches::Target{{}, dtype}(small);
    check(precisions::with_float32_out(c));
    if (dtype == DType::float32) continue;
    for (const DType float8 : kFloat8DTypes) {
      for (const DType out : {dtype, DType::float32}) check(precisions::with_float8_kv(c, float8, out));
    }
  }
}

// The keys are faint only once the descale has turned their sign.
TEST(CpuPrecision, SkipsByTheRealScores) {
  Case c{.queries = 45, .keys = 520, .dtype = precisions::kE4m3, .terms = {.skip_threshold = 1e-6}};
  c.precision.k_descale = {FactorChoice::Form::number, -2};
  Experiment e(c);
  e.q.fill([&, old = e.q.values()](Index at) { return at[3] == 0 ? 1 : old[e.q.position(at)]; });
  e.k.fill([&, old = e.k.values()](Index at) { return at[3] == 0 && at[1] / 128 == 2 ? 128 : old[e.k.position(at)]; });
  check(e);
  EXPECT_GT(e.counts.softmax_skipped, 0);
}

}  // namespace
}  // namespace tilewise
