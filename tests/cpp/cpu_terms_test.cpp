// The score terms on the CPU.
#include <gtest/gtest.h>

#include <limits>
#include <vector>

#include "each_isa.h"
#include "layout_experiments.h"

namespace tilewise {
namespace {

using Slopes = TermChoice::Slopes;
constexpr Gate::Activation kLogsigmoid = Gate::Activation::logsigmoid, kIdentity = Gate::Activation::identity;

Case small(Case c) {
  c.head_dim = 16;  // a whole number of vectors, so that dq's sum must grow for the terms
  c.value_dim = 3;
  return c;
}

TermChoice every_term(Index bias) {
  return {.bias = bias,
          .bias_has_holes = true,
          .softcap = 2,
          .alibi = Slopes::per_sequence,
          .gate = kLogsigmoid,
          .sinks = true,
          .dropout = 0.25};
}

TEST_P(Cpu, EachTermAlone) {
  for (const TermChoice& terms : std::initializer_list<TermChoice>{{.softcap = 0.5},
                                                                   {.softcap = 1e6},
                                                                   {.alibi = Slopes::per_head},
                                                                   {.gate = kLogsigmoid, .d_alpha = false},
                                                                   {.gate = kIdentity, .d_delta = false},
                                                                   {.sinks = true},
                                                                   {.dropout = 0.5}}) {
    // The first queries see no key.
    check(with_causal_mask(small({.queries = 140, .keys = 131, .scale = -0.3, .terms = terms})));
  }
}

TEST_P(Cpu, EveryTermInEachDTypeAndStrides) {
  int turn = 0;
  for (const Strides strides :
       {Strides::contiguous, Strides::dims_first, Strides::reversed, Strides::gaps, Strides::one_token}) {
    Case c = small({.queries = 131, .keys = 150, .terms = every_term({1, 2, 131, 150})});
    c.dtype = c.terms.dtype = kDTypes[++turn % 3];
    c.terms.strides = strides;
    check(with_causal_mask(c));
  }
}

TEST(CpuTerms, BiasInEveryShape) {
  for (int shape = 0; shape < 24; ++shape) {
    const Index bias{1 + shape % 2, 1 << shape % 3, shape / 6 % 2 == 0 ? 1 : 9, shape / 12 == 0 ? 1 : 131};
    SCOPED_TRACE(testing::PrintToString(bias));
    check(small({.batch = 2, .heads = 4, .kv_heads = 2, .queries = 9, .keys = 131, .terms = {.bias = bias}}));
  }
}

TEST(CpuTerms, ExpandedBiasHasAGradientInItsOwnShape) {
  Experiment e(small({.terms = {.bias = Index{1, 2, 150, 170}}}));
  e.bias.fill([](Index at) { return (at[1] + at[3]) % 5; });
  check(e);
  const auto of_copies = e.d_bias.bytes();
  e.d_bias.fill([](Index) { return kNan; });

  ScoreTerms terms = e.score_terms();
  terms.bias = e.bias.tensor();
  terms.bias->strides[2] = 0;
  const Problem problem(e.q.tensor(), e.k.tensor(), e.v.tensor(), {.scale = e.c.scale, .terms = terms});
  const Outputs outputs{e.out.tensor(), e.lse.rows(), e.normalizers.tensor()};
  backward(problem, outputs, e.gradients(),
           Workspace(backward_workspace_bytes(problem, outputs, e.gradients())).resources());
  EXPECT_TRUE(e.d_bias.bytes() == of_copies);
}

TEST(CpuTerms, EmptySizesGiveZeroGradients) {
  check({.batch = 0, .terms = every_term({1, 1, 150, 170})});
  check({.batch = 0, .terms = every_term({1, 1, 1, 170})});
  check({.heads = 0, .terms = every_term({1, 1, 150, 170})});
  check({.queries = 0, .terms = every_term({1, 2, 1, 170})});
  check({.keys = 0, .terms = every_term({1, 2, 150, 1})});
}

TEST(CpuTerms, PackedAndSliced) {
  std::vector<int> queries{0, 37, 37, 187, 190}, keys{0, 37, 42, 243, 243};
  for (const Layout& layout : {packed(queries, keys), Layout{.offsets = Offsets{300, 210}}}) {
    for (const Index& bias : {Index{1, 1, 200, 250}, {1, 2, 1, 250}, {1, 2, 200, 1}}) {
      check(with_causal_mask(small({.queries = 200, .keys = 250, .layout = layout, .terms = every_term(bias)})));
    }
  }
}

TEST_P(Cpu, LowestFloatsStayFinite) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  Experiment e(small({.heads = 3, .queries = 4, .terms = {.bias = Index{1, 1, 4, 170}, .sinks = true}}));
  e.bias.fill([&](Index at) { return std::array{kLowest, -kInfinity, at[3] < 140 ? kLowest : 0, 0.0}[at[2]]; });
  e.sinks.fill([&](Index at) { return std::array{-kInfinity, 0.75 * kLowest, 1.0}[at[0]]; });
  check(e);
}

TEST_P(Cpu, SkipsFaintKeys) {
  check_skipping(with_causal_mask(small({.queries = 45, .keys = 520})), 128, 384);
  check_skipping(small({.queries = 45, .keys = 520, .terms = every_term({1, 1, 1, 520})}), 100, 400);
}

TEST_P(Cpu, SkipsOnlyWeightsBelowTheThreshold) {
  constexpr int kKeys = 1024;
  constexpr double kThreshold = 0.5;
  // Tile t has one score, which is near the limit for some query and head; v shows the weight of each tile.
  Experiment e({.heads = 8,
                .kv_heads = 1,
                .queries = 40,
                .keys = kKeys,
                .head_dim = 1,
                .value_dim = 8,
                .scale = 1,
                .terms = {.skip_threshold = kThreshold}});
  e.q.fill([](Index at) { return 0.3 + 0.1 * at[2] + 0.002 * at[1]; });
  e.k.fill([](Index at) { return -(at[1] / 128); });
  e.v.fill([](Index at) { return at[1] / 128 == at[3]; });
  e.run();
  const auto found = e.out.values(), exact = expected_of(e).out.values;
  double largest_dropped = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i] == 0) largest_dropped = std::max(largest_dropped, exact[i] / 128);
  }
  EXPECT_LT(largest_dropped, kThreshold / kKeys);
  EXPECT_GT(largest_dropped, kThreshold / kKeys / 4);
}

TEST_P(Cpu, SkippedTilesNeedNoValues) {
  Experiment e(small({.queries = 45, .keys = 400, .terms = {.bias = Index{1, 1, 1, 400}, .skip_threshold = 1e-6}}));
  e.bias.fill([](Index at) { return at[3] / 128 == 1 ? -50 : 0; });
  e.v.fill([](Index at) { return at[1] / 128 == 1 ? kNan : 1; });
  e.run();
  for (const Array* result : {&e.out, &e.dq, &e.dk, &e.dv, &e.d_bias}) {
    EXPECT_TRUE(std::ranges::all_of(result->values(), [](double x) { return std::isfinite(x); }));
  }
}

TEST(CpuTerms, ThreadsChangeNoBit) {
  // Each batch entry and head visits other tiles, so strips must wait past sharers that have nothing to add.
  std::vector<std::uint8_t> keep(2 * 4 * 2 * 2);
  for (std::size_t i = 0; i < keep.size(); ++i) keep[i] = i % 3 != 0 && i % 7 != 0;
  for (const Index& bias :
       {Index{1, 1, 140, 135}, {2, 1, 140, 135}, {1, 2, 140, 135}, {1, 4, 140, 135}, {1, 1, 140, 1}}) {
    SCOPED_TRACE(testing::PrintToString(bias));
    const Case c = small(
        {.batch = 2,
         .heads = 4,
         .kv_heads = 2,
         .queries = 140,
         .keys = 135,
         .mask = blocks(Tensor::contiguous(keep.data(), DType::boolean, {2, 4, 2, 2})),
         .visible = [&](int b, int h, int i, int j) { return keep[((b * 4 + h) * 2 + i / 128) * 2 + j / 128] != 0; },
         .terms = {.bias = bias, .gate = kIdentity, .sinks = true}});
    Experiment first(c);
    check(first);
    for (const int threads : {1, 3, 8}) {
      Experiment e(c);
      e.run(threads);
      for (const auto result : {&Experiment::dq, &Experiment::dk, &Experiment::d_bias, &Experiment::d_alpha,
                                &Experiment::d_delta, &Experiment::d_sinks}) {
        EXPECT_TRUE((e.*result).bytes() == (first.*result).bytes()) << threads << " threads";
      }
    }
  }
}

TEST(CpuTerms, SharedBiasNeedsOneSumOfItsOwnSize) {
  constexpr int kBatch = 8, kHeads = 8, kTokens = 4096;
  std::vector<float> memory(1);  // sizing reads none of it
  const auto view = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    return Tensor::contiguous(memory.data(), dtype, shape);
  };
  const Tensor x = view(DType::bfloat16, {kBatch, kTokens, kHeads, 16});
  const Tensor bias = view(DType::bfloat16, {1, 1, kTokens, kTokens});
  const Outputs outputs{x, view(DType::float32, {kBatch, kHeads, kTokens}),
                        view(DType::float32, {kBatch, kHeads, kTokens, 2})};
  const Problem problem(x, x, x, {.terms = {.bias = bias}});
  const auto bytes = [&](std::optional<Tensor> d_bias) {
    return backward_workspace_bytes(problem, outputs, {.d_out = x, .dq = x, .dk = x, .dv = x, .d_bias = d_bias}, 4);
  };
  EXPECT_LT(bytes(std::nullopt), kBatch * kHeads * kTokens * 128);
  EXPECT_LT(bytes(bias) - bytes(std::nullopt), bias.elements() * sizeof(float) + (1 << 20));
}

}  // namespace
}  // namespace tilewise
