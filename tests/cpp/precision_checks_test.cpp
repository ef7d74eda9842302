// What Problem, both passes and append_kv say of bad dtypes, descales and out_scale.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <set>

#include "array.h"
#include "tables.h"
#include "throws.h"
#include "tilewise/cache.h"

namespace tilewise {
namespace {

// Three sequences, with 4 query heads and 2 of k and v.
class PrecisionChecks : public testing::Test {
 protected:
  using enum DType;
  static constexpr DType kE4m3 = float8_e4m3fn, kE5m2 = float8_e5m2;

  Tensor blank(Index shape, DType dtype) { return arrays_.emplace_back(shape, dtype).tensor(); }
  Tensor like_q(DType dtype) { return blank({3, 1, 4, 8}, dtype); }
  Tensor like_k(DType dtype) { return blank({3, 5, 2, 8}, dtype); }

  // Ones, but for its last entry.
  Tensor factor(int sequences, int heads, double last = 1, Device device = {}) {
    Array& array = arrays_.emplace_back(Index{sequences, heads, 1, 1}, float32, Strides::gaps, device);
    array.fill([&](Index at) { return at[0] == sequences - 1 && at[1] == heads - 1 ? last : 1; });
    return array.with_rank(2);
  }

  Problem problem(DType q, DType kv, const Options& options = {}) {
    return {like_q(q), like_k(kv), like_k(kv), options};
  }

  template <class Error = ValueError>
  testing::AssertionResult says(std::string_view start, const Precision& precision, DType dtype = kE4m3) {
    return throws<Error>(start, [&] { problem(dtype, dtype, {.precision = precision}); });
  }

  template <class Error = ValueError>
  testing::AssertionResult append_says(std::string_view start, DType from, DType to,
                                       const std::optional<Factor>& k_descale, const std::optional<Factor>& v_descale) {
    const Table lengths = Table::list({0, 0, 0});
    return throws<Error>(start, [&] {
      append_kv(like_k(to), like_k(to), like_k(from), like_k(from), {lengths.tensor()}, {}, k_descale, v_descale);
    });
  }

  std::deque<Array> arrays_;
};

TEST_F(PrecisionChecks, AcceptExactlyTheTable) {
  std::set<std::array<DType, 3>> table{{float32, float32, float32}, {float64, float64, float64}};  // q, k and v, out
  for (const DType float8 : kFloat8DTypes) {
    for (const DType out : {bfloat16, float16, float32, float8}) table.insert({float8, float8, out});
    for (const DType q : {bfloat16, float16}) {
      table.insert({{q, q, q}, {q, q, float32}, {q, float8, q}, {q, float8, float32}});
    }
  }
  constexpr DType kAll[] = {float32, bfloat16, float16, float64, kE4m3, kE5m2, uint8};
  constexpr int kCount = std::size(kAll);
  for (int i = 0; i < kCount * kCount * kCount * kCount; ++i) {
    const DType q = kAll[i % kCount], k = kAll[i / kCount % kCount], v = kAll[i / kCount / kCount % kCount],
                out = kAll[i / kCount / kCount / kCount];
    std::string message;
    try {
      EXPECT_EQ(Problem(like_q(q), like_k(k), like_k(v), {.precision = {out}}).out_dtype(), out);
    } catch (const TypeError& error) {
      message = error.what();
      ASSERT_THAT(message, testing::HasSubstr("expected one of these combinations:\n  q, k, v float32"));
    }
    ASSERT_EQ(message.empty(), k == v && table.contains({q, k, out}))
        << name_of(q) << ", " << name_of(k) << ", " << name_of(v) << " to " << name_of(out);
  }
}

TEST_F(PrecisionChecks, NameTheDTypeThatDoesNotFit) {
  EXPECT_TRUE(throws<TypeError>("k has dtype float8_e4m3fn and q has float32", [&] { problem(float32, kE4m3); }));
  EXPECT_TRUE(throws<TypeError>("v has dtype float16 and k has float8_e5m2",
                                [&] { Problem(like_q(float16), like_k(kE5m2), like_k(float16)); }));
  EXPECT_TRUE(says<TypeError>("out_dtype is float8_e5m2 and q has dtype float8_e4m3fn", {kE5m2}));
}

TEST_F(PrecisionChecks, FactorsNeedFloat8) {
  EXPECT_TRUE(says("descale is given, but k and v have dtype bfloat16", {.v_descale = 1.0}, bfloat16));
  EXPECT_TRUE(says("out_scale is given, but the output has dtype bfloat16", {.out_scale = 1.0}));
}

TEST_F(PrecisionChecks, Numbers) {
  EXPECT_TRUE(says("descale: q is nan", {.q_descale = kNan}));
  EXPECT_TRUE(says("descale: v is -1e+39; expected a number that is finite as a float32", {.v_descale = -1e39}));
  EXPECT_TRUE(says("out_scale is 0; expected a number that is finite and not 0", {kE4m3, {}, {}, {}, 0.0}));
  EXPECT_TRUE(says("out_scale is 1e-50", {kE4m3, {}, {}, {}, 1e-50}));
  EXPECT_TRUE(says("q's descale * k's is 1e+40", {.q_descale = 1e20, .k_descale = 1e20}));
  EXPECT_TRUE(says("v's descale / out_scale is 1e+40", {kE4m3, {}, {}, 1e20, 1e-20}));
  EXPECT_TRUE(throws<ValueError>("scale * q's descale * k's is 1e+40",
                                 [&] { problem(kE4m3, kE4m3, {.scale = 1e20, .precision = {.k_descale = 1e20}}); }));
}

TEST_F(PrecisionChecks, Tensors) {
  constexpr Device kGpu{Device::Kind::cuda};
  EXPECT_TRUE(says("descale: q has shape [3, 4]; expected [B|1, Hkv|1] = [3|1, 2|1]", {.q_descale = factor(3, 4)}));
  EXPECT_TRUE(says<TypeError>("descale: k has dtype float16", {.k_descale = like_k(float16)}));
  EXPECT_TRUE(says("descale: k is on cuda:0; expected it on q's device", {.k_descale = factor(1, 1, 1, kGpu)}));
  EXPECT_TRUE(says("descale: v[2, 1] is inf", {.v_descale = factor(3, 2, kInfinity)}));
  EXPECT_TRUE(says("out_scale[0, 1] is 0", {kE4m3, {}, {}, {}, factor(1, 2, 0)}));
  EXPECT_NO_THROW(problem(kE4m3, kE4m3, {.precision = {.k_descale = factor(3, 1, 0)}}));
  EXPECT_TRUE(throws<ValueError>("x is on cuda:0; expected a copy on cpu",
                                 [&] { check_factor_values("x", factor(1, 1, 1, kGpu), FactorUse::divides); }));
}

TEST_F(PrecisionChecks, ValuesOnAGpuAreNotRead) {
  const auto on_gpu = [](Tensor tensor) {
    tensor.device.kind = Device::Kind::cuda;
    tensor.data = nullptr;
    return tensor;
  };
  const Tensor k = on_gpu(like_k(kE4m3));
  EXPECT_NO_THROW(Problem(on_gpu(like_q(kE4m3)), k, k, {.precision = {.k_descale = on_gpu(factor(3, 2))}}));
}

TEST_F(PrecisionChecks, TermsAndMasksAreNeverFloat8) {
  const auto with_bias = [&](DType q, DType bias) { problem(q, kE4m3, {.terms = {blank({1, 1, 1, 5}, bias)}}); };
  for (const DType bias : kDTypes) EXPECT_NO_THROW(with_bias(kE4m3, bias));
  EXPECT_TRUE(throws<TypeError>("bias has dtype float8_e4m3fn; expected float32, bfloat16 or float16",
                                [&] { with_bias(kE4m3, kE4m3); }));
  EXPECT_TRUE(throws<TypeError>("bias has dtype float16; expected float32 or q's, bfloat16",
                                [&] { with_bias(bfloat16, float16); }));
  EXPECT_TRUE(throws<TypeError>("blocks: keep has dtype float8_e5m2",
                                [&] { problem(kE4m3, kE4m3, {.mask = blocks(blank({1, 1, 1, 1}, kE5m2))}); }));
}

TEST_F(PrecisionChecks, Passes) {
  const Tensor lse = arrays_.emplace_back(Index{3, 4, 1, 1}, float32).rows();
  const auto size_backward = [&](const Problem& of, DType out, DType d_out, DType dq) {
    backward_workspace_bytes(of, {like_q(out), lse, blank({3, 4, 1, 2}, float32)},
                             {like_q(d_out), {}, like_q(dq), like_k(float16), like_k(float16)});
  };
  const Problem wide = problem(float16, float16, {.precision = {float32}});
  EXPECT_NO_THROW(size_backward(wide, float32, float32, float16));
  EXPECT_TRUE(throws<TypeError>("out has dtype float16; expected float32",
                                [&] { forward_workspace_bytes(wide, {like_q(float16), lse}); }));
  EXPECT_TRUE(throws<TypeError>("d_out has dtype float16; expected float32",
                                [&] { size_backward(wide, float32, float16, float16); }));
  EXPECT_TRUE(throws<TypeError>("dq has dtype float32; expected float16",
                                [&] { size_backward(wide, float32, float32, float32); }));
  EXPECT_TRUE(throws<UnsupportedError>("k and v have dtype float8_e5m2; a call with float8 has no backward pass",
                                       [&] { size_backward(problem(float16, kE5m2), float16, float16, float16); }));
}

TEST_F(PrecisionChecks, Append) {
  EXPECT_TRUE(append_says("descale is absent; expected one, since v has dtype float16", float16, kE4m3, 1.0, {}));
  EXPECT_TRUE(append_says("descale is given, but k has its cache's dtype, float16", float16, float16, 1.0, 1.0));
  EXPECT_TRUE(append_says("descale is given, but v has its cache's dtype, float8_e5m2", kE5m2, kE5m2, {}, 1.0));
  EXPECT_TRUE(append_says("descale: k is 0", float32, kE4m3, 0.0, 1.0));
  EXPECT_TRUE(append_says("descale: v[2, 0] is 0", float32, kE4m3, 1.0, factor(3, 1, 0)));
  EXPECT_TRUE(append_says("descale: k has shape [2, 2]", float32, kE4m3, factor(2, 2), 1.0));
  EXPECT_TRUE(append_says<TypeError>("k has dtype float8_e5m2; expected float32, bfloat16,", kE5m2, kE4m3, 1.0, 1.0));
  EXPECT_TRUE(append_says<TypeError>("k has dtype float64", float64, kE4m3, 1.0, 1.0));
  EXPECT_TRUE(append_says<TypeError>("k has dtype float8_e4m3fn; expected bfloat16", kE4m3, bfloat16, {}, {}));
}

}  // namespace
}  // namespace tilewise
