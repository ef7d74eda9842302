// The public C++ interface, used as a caller would: with its own outputs and workspace.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <deque>
#include <limits>
#include <vector>

#include "throws.h"
#include "tilewise/attention.h"

namespace tilewise {
namespace {

constexpr int kTokens = 6;
constexpr int kDim = 4;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

float& at(const Tensor& tensor, int index) { return static_cast<float*>(tensor.data)[index]; }

// Two causal documents of three tokens. With q = 0 each query averages the values it sees, and token j's value is j.
class Api : public testing::Test {
 protected:
  void SetUp() override {
    for (int index = 0; index < kTokens * kDim; ++index) at(v_, index) = std::floor(static_cast<float>(index) / kDim);
  }

  Tensor filled(std::initializer_list<std::int64_t> shape, float value) {
    Tensor tensor = Tensor::contiguous(nullptr, DType::float32, shape);
    tensor.data = floats_.emplace_back(tensor.elements(), value).data();
    return tensor;
  }

  Tensor tokens(float value) { return filled({1, kTokens, 1, kDim}, value); }

  // One line more than asked for follows the workspace.
  Resources workspace(std::size_t bytes) {
    return {.workspace = lines_.emplace_back(bytes / sizeof(Line) + 2).data(), .workspace_bytes = bytes};
  }

  Resources forward_workspace() { return workspace(forward_workspace_bytes(problem_, outputs_)); }
  Resources backward_workspace() { return workspace(backward_workspace_bytes(problem_, outputs_, gradients_)); }

  void expect_averages() const {
    constexpr float kAverages[] = {0, 0.5F, 1, 3, 3.5F, 4};
    for (int token = 0; token < kTokens; ++token) {
      EXPECT_NEAR(at(outputs_.out, token * kDim), kAverages[token], 1e-6);
      EXPECT_NEAR(at(outputs_.lse, token), std::log(token % 3 + 1), 1e-6);
    }
  }

  struct alignas(Resources::kAlignment) Line {
    std::byte bytes[Resources::kAlignment];
  };

  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<Line>> lines_;
  std::int32_t ids_[kTokens] = {7, 7, 7, 2, 2, 2};
  Tensor q_ = tokens(0), k_ = tokens(1), v_ = tokens(0);
  Problem problem_{q_, k_, v_, {.mask = documents(Tensor::contiguous(ids_, DType::int32, {1, kTokens})) & causal()}};
  Outputs outputs_{tokens(kNaN), filled({1, 1, kTokens}, kNaN), filled({1, 1, kTokens, 2}, kNaN)};
  Gradients gradients_{.d_out = tokens(1), .dq = tokens(kNaN), .dk = tokens(kNaN), .dv = tokens(kNaN)};
};

TEST_F(Api, RunsBothPasses) {
  forward(problem_, outputs_, forward_workspace());
  expect_averages();
  backward(problem_, outputs_, gradients_, backward_workspace());
  constexpr double kWeightSums[] = {1 + 1. / 2 + 1. / 3, 1. / 2 + 1. / 3, 1. / 3};
  for (int token = 0; token < kTokens; ++token) {
    EXPECT_NEAR(at(gradients_.dv, token * kDim), kWeightSums[token % 3], 1e-6);
  }
}

TEST_F(Api, ForwardNeedsNoNormalizers) {
  outputs_.normalizers.reset();
  forward(problem_, outputs_, forward_workspace());
  expect_averages();
}

TEST_F(Api, WritesOnlyTheElementsOfAStridedOutput) {
  const Tensor wide = filled({1, kTokens, 1, 2 * kDim}, -1);
  outputs_.out = wide;
  outputs_.out.shape[3] = kDim;
  outputs_.out.strides[3] = 2;
  forward(problem_, outputs_, forward_workspace());
  for (int index = 0; index < wide.elements(); ++index) EXPECT_EQ(at(wide, index) == -1, index % 2 == 1) << index;
  EXPECT_NEAR(at(wide, 2 * kTokens * kDim - 2), 4, 1e-6);
}

TEST_F(Api, APlanSparesLaterCallsTheAnalysis) {
  const Problem planned(q_, k_, v_, {.mask = plan(problem_, workspace(plan_bytes(problem_)))});
  const std::size_t bytes = forward_workspace_bytes(planned, outputs_);
  EXPECT_LT(bytes, forward_workspace_bytes(problem_, outputs_));
  forward(planned, outputs_, workspace(bytes));
  expect_averages();
}

TEST_F(Api, PackedSequencesWorkWithAndWithoutAPlan) {
  std::int32_t sums[] = {0, 3, 3, 6};
  const Tensor cu_seqlens = Tensor::contiguous(sums, DType::int32, {4});
  Options options{.mask = causal(), .layout = {.packing = Packing{cu_seqlens, cu_seqlens}}};
  problem_ = Problem(q_, k_, v_, options);
  forward(problem_, outputs_, forward_workspace());
  expect_averages();

  options.mask = plan(problem_, workspace(plan_bytes(problem_)));
  problem_ = Problem(q_, k_, v_, options);
  outputs_.out = tokens(kNaN);
  forward(problem_, outputs_, forward_workspace());
  expect_averages();
}

TEST_F(Api, RejectsASmallWorkspace) {
  const auto short_of = [](Resources resources) {
    --resources.workspace_bytes;
    return resources;
  };
  EXPECT_TRUE(throws<ValueError>("workspace has", [&] { forward(problem_, outputs_, short_of(forward_workspace())); }));
  EXPECT_TRUE(throws<ValueError>("workspace has",
                                 [&] { backward(problem_, outputs_, gradients_, short_of(backward_workspace())); }));
  EXPECT_TRUE(throws<ValueError>("workspace has", [&] { plan(problem_, short_of(workspace(plan_bytes(problem_)))); }));
  EXPECT_TRUE(std::isnan(at(outputs_.out, 0)));
}

TEST_F(Api, RejectsANullWorkspace) {
  EXPECT_TRUE(
      throws<ValueError>("workspace has 0", [&] { forward(problem_, outputs_, {.workspace_bytes = 1 << 30}); }));
}

TEST_F(Api, RejectsAMisalignedWorkspace) {
  Resources resources = forward_workspace();
  resources.workspace = static_cast<std::byte*>(resources.workspace) + Resources::kAlignment / 2;
  EXPECT_TRUE(throws<ValueError>("workspace is misaligned", [&] { forward(problem_, outputs_, resources); }));
}

TEST_F(Api, RejectsZeroThreads) {
  Resources resources = forward_workspace();
  resources.threads = 0;
  EXPECT_TRUE(throws<ValueError>("threads is 0", [&] { forward(problem_, outputs_, resources); }));
}

TEST_F(Api, RejectsWrongOutputs) {
  const auto with = [&](auto change) {
    return [this, change] {
      Outputs outputs = outputs_;
      change(outputs);
      forward(problem_, outputs, forward_workspace());
    };
  };
  EXPECT_TRUE(throws<ValueError>("out has shape", with([](Outputs& o) { --o.out.shape[3]; })));
  EXPECT_TRUE(throws<TypeError>("out has dtype", with([](Outputs& o) { o.out.dtype = DType::float16; })));
  EXPECT_TRUE(throws<ValueError>("out is on cuda:0", with([](Outputs& o) { o.out.device = {Device::Kind::cuda}; })));
  EXPECT_TRUE(throws<ValueError>("lse has shape", with([](Outputs& o) { o.lse = o.out; })));
  EXPECT_TRUE(throws<TypeError>("lse has dtype", with([](Outputs& o) { o.lse.dtype = DType::float64; })));
  EXPECT_TRUE(throws<ValueError>("lse has gaps", with([](Outputs& o) { o.lse.strides[2] = 2; })));
  EXPECT_TRUE(throws<ValueError>("normalizers has shape", with([](Outputs& o) { o.normalizers = o.lse; })));
}

TEST_F(Api, RejectsWrongGradients) {
  const auto with = [&](auto change) {
    return [this, change] {
      Gradients gradients = gradients_;
      change(gradients);
      backward(problem_, outputs_, gradients, backward_workspace());
    };
  };
  EXPECT_TRUE(throws<ValueError>("d_out has shape", with([](Gradients& g) { --g.d_out.shape[1]; })));
  EXPECT_TRUE(throws<ValueError>("d_lse has shape", with([](Gradients& g) { g.d_lse = g.d_out; })));
  EXPECT_TRUE(throws<TypeError>("dq has dtype", with([](Gradients& g) { g.dq.dtype = DType::bfloat16; })));
  EXPECT_TRUE(throws<ValueError>("dk has shape", with([](Gradients& g) { --g.dk.shape[1]; })));
  EXPECT_TRUE(throws<ValueError>("dv has shape", with([](Gradients& g) { g.dv = {}; })));
}

TEST_F(Api, BackwardNeedsNormalizers) {
  const Resources resources = backward_workspace();
  outputs_.normalizers.reset();
  EXPECT_TRUE(
      throws<ValueError>("normalizers is absent", [&] { backward(problem_, outputs_, gradients_, resources); }));
}

TEST_F(Api, RejectsWrongInputs) {
  EXPECT_TRUE(throws<ValueError>("k has shape", [&] { return Problem(q_, outputs_.lse, v_); }));
  EXPECT_TRUE(throws<ValueError>("scale is", [&] { return Problem(q_, k_, v_, {.scale = kNaN}); }));
  EXPECT_TRUE(throws<ValueError>("blocks: size", [&] { return Problem(q_, k_, v_, {.mask = blocks(q_, 0, 8)}); }));
  EXPECT_TRUE(throws<ValueError>("prefix: n is -1", [] { return prefix(-1); }));
}

TEST_F(Api, RejectsWrongGradientsOfTerms) {
  const Tensor bias = filled({1, 1, kTokens, kTokens}, 0);
  const Problem problem(q_, k_, v_, {.terms = {.bias = bias}});
  const auto size = [&] { return backward_workspace_bytes(problem, outputs_, gradients_); };
  gradients_.d_bias = filled({1, 1, 1, kTokens}, kNaN);
  EXPECT_TRUE(throws<ValueError>("d_bias has shape [1, 1, 1, 6]", size));
  gradients_.d_bias = bias;
  gradients_.d_bias->dtype = DType::float16;
  EXPECT_TRUE(throws<TypeError>("d_bias has dtype float16", size));
  gradients_.d_bias = bias;
  gradients_.d_bias->strides[2] = 0;
  EXPECT_TRUE(throws<ValueError>("d_bias has gaps", size));
  gradients_.d_bias.reset();
  gradients_.d_delta = filled({1, kTokens, 1}, kNaN);
  EXPECT_TRUE(throws<ValueError>("d_delta is given without a gate", size));
}

TEST_F(Api, RejectsWrongTileCounts) {
  const auto size = [&] { return forward_workspace_bytes(problem_, outputs_); };
  outputs_.tile_counts = filled({2}, 0);
  EXPECT_TRUE(throws<ValueError>("tile_counts has shape [2]", size));
  outputs_.tile_counts = filled({4}, 0);
  EXPECT_TRUE(throws<TypeError>("tile_counts has dtype float32", size));
}

TEST_F(Api, ThrowsItsRefusal) {
  EXPECT_EQ(refusal(problem_), std::nullopt);
  Tensor elsewhere = q_;
  elsewhere.device = {Device::Kind::other};
  const Problem problem(elsewhere, elsewhere, elsewhere);
  const std::string reason = refusal(problem).value_or("");
  EXPECT_NE(reason, "");
  EXPECT_TRUE(throws<UnsupportedError>(reason, [&] { return plan_bytes(problem); }));
}

}  // namespace
}  // namespace tilewise
