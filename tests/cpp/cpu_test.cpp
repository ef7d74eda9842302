// The CPU kernels on each instruction set that this CPU has.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "each_isa.h"
#include "experiment.h"

namespace tilewise {
namespace {

INSTANTIATE_TEST_SUITE_P(Isa, Cpu, testing::Values("baseline", "avx2", "avx512"),
                         [](const auto& test) { return std::string(test.param); });

TEST_P(Cpu, Lengths) {
  for (const int queries : {0, 1, 5, 33, 128, 263}) {
    for (const int keys : {0, 1, 2, 47, 128, 257}) {
      check({.queries = queries, .keys = keys});
      check(with_causal_mask({.queries = queries, .keys = keys}));
    }
  }
}

TEST_P(Cpu, HeadDims) {
  for (const DType dtype : kDTypes) {
    for (const auto& [d, dv] : {std::pair{1, 1}, {3, 256}, {256, 7}, {64, 64}, {72, 96}, {255, 129}}) {
      check(with_causal_mask(
          {.heads = 1, .queries = 37, .keys = 131, .head_dim = d, .value_dim = dv, .dtype = dtype, .scale = 0.1}));
    }
  }
}

TEST_P(Cpu, BatchesAndHeads) {
  check({.batch = 3, .heads = 6, .kv_heads = 2, .queries = 131, .keys = 40});
  check({.batch = 301, .heads = 1, .queries = 8, .keys = 8});
  check({.batch = 0});
  check({.heads = 0, .kv_heads = 0});
  check({.heads = 0, .kv_heads = 2});
}

TEST_P(Cpu, AnyStrides) {
  for (const DType dtype : kDTypes) {
    Case c{.batch = 2, .kv_heads = 2, .queries = 35, .keys = 130, .dtype = dtype};
    for (const Strides strides : {Strides::heads_first, Strides::dims_first, Strides::reversed, Strides::gaps}) {
      c.inputs = c.outputs = strides;
      check(c);
    }
    c.inputs = Strides::one_token;
    check(c);
  }
}

TEST_P(Cpu, Scales) {
  for (const double scale : {0.0, -0.25, 1e-60, 1.0}) check(with_causal_mask({.scale = scale}));
}

TEST_P(Cpu, Window) {
  check({.queries = 400, .keys = 400, .mask = window(70, 9), .visible = [](int, int, int i, int j) {
           return -9 <= i - j && i - j <= 70;
         }});
}

TEST_P(Cpu, ScatteredDocumentsOrPrefix) {
  std::vector<int> ids(500);
  for (int i = 0; i < 500; ++i) ids[i] = i < 400 ? i / 90 % 3 : i % 5;
  const Mask mask = (documents(Tensor::contiguous(ids.data(), DType::int32, {1, 500})) & causal()) | prefix(3);
  check({.queries = 500, .keys = 500, .mask = mask, .visible = [&](int, int, int i, int j) {
           return (ids[i] == ids[j] && j <= i) || j < 3;
         }});
}

TEST_P(Cpu, BlocksThatDifferWithinAGroup) {
  for (const int size : {1, 24, 128}) {
    const int count = (300 + size - 1) / size;
    std::mt19937 random(size);
    std::vector<std::uint8_t> keep(2 * count * count);
    for (auto& kept : keep) kept = random() % 3 == 0;
    check({.queries = 300,
           .keys = 300,
           .mask = blocks(Tensor::contiguous(keep.data(), DType::boolean, {1, 2, count, count}), size, size),
           .visible = [&](int, int h, int i, int j) { return keep[(h * count + i / size) * count + j / size] != 0; }});
  }
}

TEST_P(Cpu, HiddenTilesMayHoldNan) {
  std::uint8_t keep[] = {1, 0, 1, 0, 0, 0, 1, 0, 1};
  Experiment e({.queries = 384,
                .keys = 384,
                .mask = blocks(Tensor::contiguous(keep, DType::boolean, {1, 1, 3, 3})),
                .visible = [](int, int, int i, int j) { return i / 128 != 1 && j / 128 != 1; }});
  for (Array* input : {&e.q, &e.k, &e.v, &e.d_out}) {
    input->fill(
        [input, old = input->values()](Index at) { return at[1] / 128 == 1 ? kNan : old[input->position(at)]; });
  }
  check(e);
}

TEST_P(Cpu, HugeEqualInputs) {
  Experiment e({.head_dim = 64, .value_dim = 64, .dtype = DType::bfloat16, .scale = 0.125});
  for (Array* input : {&e.q, &e.k, &e.v}) input->fill([](Index) { return 133120; });
  e.d_lse.fill([](Index) { return 0; });
  check(e);
  EXPECT_EQ(e.out.values(), std::vector<double>(e.out.values().size(), 133120));
}

TEST_P(Cpu, HugeNegativeLogits) {
  Experiment e(with_causal_mask({.head_dim = 2, .scale = 0.3}));
  e.q.fill([](Index at) { return at[3] == 0 ? 7e5 : at[1] % 3; });
  e.k.fill([](Index at) { return at[3] == 0 ? -1 : at[1] % 7; });
  check(e);
}

TEST_P(Cpu, WeightsAreGoodToTwoUlps) {
  // Each query's second key has the weight 2^q, which is too small to change the sum.
  Experiment e({.heads = 1, .queries = 4096, .keys = 2, .head_dim = 1, .value_dim = 1, .scale = std::log(2.0)});
  e.q.fill([](Index at) { return -30 - at[1] / 1024.0; });
  for (Array* input : {&e.k, &e.v}) input->fill([](Index at) { return at[1]; });
  e.run();
  const auto q = e.q.values(), out = e.out.values();
  for (std::size_t i = 0; i < q.size(); ++i) ASSERT_NEAR(out[i], std::exp2(q[i]), std::exp2(std::floor(q[i]) - 22));
}

TEST_P(Cpu, NanReachesOnlyItsRow) {
  for (const DType dtype : kDTypes) {
    Experiment e({.dtype = dtype});
    e.q.fill([](Index at) { return at[1] == 7 ? kNan : 1; });
    e.run();
    const auto out = e.out.values();
    for (int i = 0; i < e.c.queries; ++i) EXPECT_EQ(std::isnan(out[e.out.position({0, i, 0, 0})]), i == 7);
  }
}

TEST_P(Cpu, RoundsEveryValueAndEveryTie) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const int step : {0, 1}) {
      // The output is the mean of two values: a bit pattern, and itself or the next.
      Experiment e({.batch = 256, .heads = 1, .queries = 1, .keys = 2, .value_dim = 256, .dtype = dtype, .scale = 0});
      const auto value = [&](int bits, int key) { return decode((bits + key * step) & 0xFFFF, dtype); };
      e.v.fill([&](Index at) { return value(at[0] * 256 + at[3], at[1]); });
      e.run();
      const auto out = e.out.values();
      for (int bits = 0; bits < 65536; ++bits) {
        const float sum = static_cast<float>(value(bits, 0)) + static_cast<float>(value(bits, 1));
        const double expected = decode(encode(sum / 2, dtype), dtype);
        ASSERT_TRUE(out[bits] == expected || (std::isnan(out[bits]) && std::isnan(expected))) << std::hex << bits;
      }
    }
  }
}

TEST_P(Cpu, ThreadsChangeNoBit) {
  for (const Mask& mask : {Mask(), causal(), window(200, 50) | prefix(10)}) {
    const Case c{.queries = 900, .keys = 900, .head_dim = 8, .value_dim = 8, .mask = mask};
    Experiment alone(c);
    alone.run(1);
    for (const int threads : {2, 3, 16}) {
      Experiment e(c);
      e.run(threads);
      for (const auto result :
           {&Experiment::out, &Experiment::lse, &Experiment::dq, &Experiment::dk, &Experiment::dv}) {
        EXPECT_TRUE((e.*result).bytes() == (alone.*result).bytes()) << threads << " threads";
      }
    }
  }
}

TEST(CpuBackend, RejectsAnIsaThatItCannotRun) {
  for (const char* name : {"avx3", "avx2", "avx512"}) {
    if (cpu_has(name)) continue;
    const IsaChoice choice(name);
    EXPECT_THROW(Experiment({}).run(), ValueError) << name;
  }
}

TEST(CpuBackend, RefusalsNameTheValue) {
  const auto reason = [](DType dtype, int head_dim, int value_dim) {
    const Array q({1, 1, 1, head_dim}, dtype), v({1, 1, 1, value_dim}, dtype);
    return refusal(Problem(q.tensor(), q.tensor(), v.tensor())).value_or("");
  };
  EXPECT_EQ(reason(DType::float16, 576, 512), "");
  EXPECT_TRUE(reason(DType::float64, 8, 8).starts_with("q has dtype float64"));
  EXPECT_TRUE(reason(DType::float32, 577, 8).starts_with("q has head dim 577"));
  EXPECT_TRUE(reason(DType::float32, 8, 513).starts_with("v has head dim 513"));
}

TEST(CpuBackend, LongDocumentsNeedLittleWorkspace) {
  constexpr int kTokens = 262144;
  constexpr int kDim = 64;
  std::vector<int> ids(kTokens);
  std::vector<float> memory(2 * kTokens);  // sizing reads none of it
  const auto view = [&](std::initializer_list<std::int64_t> shape) {
    return Tensor::contiguous(memory.data(), DType::float32, shape);
  };
  const Tensor x = view({1, kTokens, 1, kDim});
  const Mask mask = causal() & documents(Tensor::contiguous(ids.data(), DType::int32, {1, kTokens}));
  const Problem problem(x, x, x, {.mask = mask});
  const Outputs outputs{x, view({1, 1, kTokens}), view({1, 1, kTokens, 2})};
  constexpr std::size_t kLimit = 16 << 20;
  EXPECT_LT(forward_workspace_bytes(problem, outputs, 16), kLimit);
  EXPECT_LT(backward_workspace_bytes(problem, outputs, {x, std::nullopt, x, x, x}, 16),
            kLimit + kTokens * kDim * sizeof(float));
}

}  // namespace
}  // namespace tilewise
