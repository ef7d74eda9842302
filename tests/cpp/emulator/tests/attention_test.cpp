// The sm80 kernels against the reference. Each new dtype, padded head dim, form of mask, GPU, sign of scale, packing
// or determinism costs a compile, so these tests share them where they can.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <tuple>
#include <vector>

#include "cuda/passes.h"
#include "cuda/schedule.h"
#include "layout_experiments.h"
#include "runtime/launch.h"
#include "stand_ins/gpus.h"
#include "tests/any_leaf.h"

namespace tilewise::emulator {
namespace {

using mask::Arrangement;

constexpr DType kBFloat16 = DType::bfloat16, kFloat16 = DType::float16;

Case on_sm80(Case c) {
  c.device = kSm80;
  c.dtype = kBFloat16;
  return c;
}

// With q = 0 each visible key has the same weight. v and d_out then make out and dv count the visible elements, a few
// to each column, so that one too many or too few is far beyond any rounding.
void check_visibility(Case c) {
  constexpr int kColumns = 61;  // prime, so that no exchange of rows or words keeps their columns
  c.value_dim = 64;
  Experiment e(c);
  e.q.fill([](Index) { return 0; });
  e.v.fill([](Index at) { return at[1] % kColumns == at[3]; });
  e.d_out.fill([&](Index at) {
    int seen = 0;
    for (int key = 0; at[1] % kColumns == at[3] && key < c.keys; ++key) seen += c.visible(at[0], at[2], at[1], key);
    return seen;
  });
  check(e);
}

cuda::WorkList work_of(const Case& c, Pass pass) {
  const Experiment e(c);
  const Problem problem = e.problem();
  const cuda::Machine machine = cuda::driver().gpus[c.device.index].machine;
  const cuda::Workload workload = cuda::Workload::of(problem, pass, cuda::family_for(machine));
  const cuda::Sweep sweep = cuda::sweeps_for(workload).front();
  Arena nowhere;
  const mask::Plan plan = mask::lay_out_plan(c.mask, problem.shape(), c.layout, pass, sweep.tile, nowhere);
  return cuda::work_list(workload, sweep, plan.tiles, machine);
}

// ---- One band, at head dim 64

TEST(EmulatedAttention, OneTile) {
  check(on_sm80({.heads = 1, .queries = 64, .keys = 128, .head_dim = 64, .value_dim = 64}));
}

TEST(EmulatedAttention, Lengths) {
  for (const auto& [queries, keys] :
       {std::pair{0, 0}, {0, 47}, {33, 0}, {1, 1}, {1, 257}, {263, 2}, {128, 128}, {129, 200}}) {
    const Case c = on_sm80({.heads = 1, .queries = queries, .keys = keys, .head_dim = 16, .value_dim = 8});
    check(c);
    check_visibility(with_causal_mask(c));
  }
}

TEST(EmulatedAttention, BatchesAndHeads) {
  check(on_sm80({.batch = 2, .heads = 6, .kv_heads = 2, .queries = 131, .keys = 40}));
  check(on_sm80({.batch = 0}));
  check(on_sm80({.heads = 0, .kv_heads = 0}));
  check(on_sm80({.heads = 0, .kv_heads = 2}));
}

TEST(EmulatedAttention, AnyStrides) {
  Case c = on_sm80({.batch = 2, .kv_heads = 2, .queries = 35, .keys = 70, .head_dim = 24, .value_dim = 16});
  for (const Strides strides :
       {Strides::heads_first, Strides::dims_first, Strides::reversed, Strides::gaps, Strides::unaligned}) {
    SCOPED_TRACE(static_cast<int>(strides));
    c.inputs = c.outputs = strides;
    check(c);
  }
  c.inputs = Strides::one_token;
  check(c);
}

TEST(EmulatedAttention, Scales) {
  for (const double scale : {0.0, 1e-60, 3.0, 1e4, 1e12}) {
    Experiment e(on_sm80(with_causal_mask({.heads = 1, .queries = 70, .keys = 300, .scale = scale})));
    // The products are then exact, or their errors would be scaled too.
    for (Array* input : {&e.q, &e.k}) {
      input->fill([input, old = input->values()](Index at) { return std::round(2 * old[input->position(at)]); });
    }
    check(e);
  }
}

TEST(EmulatedAttention, SplitStrips) {
  const Case few_queries = on_sm80(with_causal_mask({.heads = 1, .queries = 40, .keys = 1700}));
  ASSERT_GT(work_of(few_queries, Pass::forward).later_parts, 1);
  ASSERT_EQ(work_of(few_queries, Pass::backward).split_strips(), 0);
  check(few_queries);

  const Case few_keys = on_sm80({.queries = 800, .keys = 140});
  ASSERT_EQ(work_of(few_keys, Pass::forward).split_strips(), 0);
  ASSERT_GT(work_of(few_keys, Pass::backward).later_parts, 1);
  check(few_keys);
}

// ---- Every choice of tile

class EmulatedHeadDims : public testing::TestWithParam<Case> {};

TEST_P(EmulatedHeadDims, MatchTheReference) {
  Case c = GetParam();
  c.queries = 135;
  c.keys = 150;
  check(with_causal_mask(c));

  // One strip, whose parts are joined.
  c.heads = 1;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    c.queries = pass == Pass::forward ? 20 : 650;
    c.keys = pass == Pass::forward ? 650 : 20;
    if (work_of(c, pass).split_strips() > 0) check(c);
  }
}

INSTANTIATE_TEST_SUITE_P(
    , EmulatedHeadDims,
    testing::Values(Case{.head_dim = 96, .value_dim = 96, .dtype = kFloat16, .scale = -0.1, .device = kSm80},
                    Case{.head_dim = 128, .value_dim = 128, .dtype = kBFloat16, .scale = 0.1, .device = kSm80},
                    Case{.head_dim = 192, .value_dim = 128, .dtype = kFloat16, .scale = 0.1, .device = kSm80},
                    Case{.head_dim = 256, .value_dim = 256, .dtype = kBFloat16, .scale = 0.1, .device = kSm80},
                    Case{.head_dim = 40, .value_dim = 77, .dtype = kBFloat16, .scale = 0.2, .device = kSm86},
                    Case{.head_dim = 128, .value_dim = 104, .dtype = kFloat16, .scale = 0.1, .device = kSm86},
                    Case{.head_dim = 192, .value_dim = 192, .dtype = kBFloat16, .scale = -0.1, .device = kSm86},
                    Case{.head_dim = 255,
                         .value_dim = 129,
                         .dtype = kFloat16,
                         .scale = 0.1,
                         .device = kSm86,
                         .deterministic = true}),
    [](const auto& test) {
      return concat("sm", kGpus[test.param.device.index].capability, "_", test.param.head_dim, "_",
                    test.param.value_dim);
    });

// ---- Every kind of leaf

Case with_any_leaf(const AnyLeaf& leaf) {
  const bool packed = leaf.random().layout().packing.has_value();
  const Case c{
      .head_dim = 8, .value_dim = 8, .dtype = kFloat16, .device = packed ? kSm86 : kSm80, .deterministic = packed};
  return with_random_mask(c, leaf.random(), leaf.known());
}

class EmulatedMasks : public testing::TestWithParam<Arrangement> {};

TEST_P(EmulatedMasks, ShowExactlyWhatTheyShould) {
  for (int kind = 0; kind < AnyLeaf::kKinds; ++kind) {
    SCOPED_TRACE(testing::Message() << "kind " << kind);
    const int most = GetParam() == Arrangement::packed ? 150 : 250;
    const AnyLeaf leaf({static_cast<unsigned>(kind), GetParam(), most, most}, kind);
    check_visibility(with_any_leaf(leaf));
  }
}

// AddressSanitizer checks the addresses. Whatever the mask then shows, every result must be written.
TEST_P(EmulatedMasks, StayInsideTheTensorsWhateverTheyHold) {
  for (int kind = 0; kind < AnyLeaf::kKinds; ++kind) {
    SCOPED_TRACE(testing::Message() << "kind " << kind);
    const AnyLeaf leaf({static_cast<unsigned>(100 + kind), GetParam(), 70, 140, true}, kind);
    Experiment e(with_any_leaf(leaf));
    e.run();
    for (const Array* result : {&e.out, &e.lse, &e.dq, &e.dk, &e.dv}) {
      EXPECT_TRUE(std::ranges::none_of(result->values(), [](double x) { return std::isnan(x); }));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, EmulatedMasks, testing::ValuesIn(mask::kArrangements), arrangement_name);

// ---- Packed sequences

TEST(EmulatedPacking, NeighboursAndPaddingMayHoldNan) {
  std::vector<int> queries{0, 37, 37, 187, 190}, keys{0, 37, 42, 243, 246};
  const auto sequence_of = [](const std::vector<int>& sums, int token) {
    return std::ranges::upper_bound(sums, token) - sums.begin() - 1;
  };
  Experiment e(on_sm80({.queries = 200,
                        .keys = 400,
                        .head_dim = 128,
                        .value_dim = 128,
                        .scale = 0.1,
                        .mask = causal(),
                        .layout = packed(queries, keys),
                        .visible = [&](int, int, int i, int j) {
                          const auto own = sequence_of(queries, i);
                          return own < 4 && own == sequence_of(keys, j) && keys[own + 1] - j >= queries[own + 1] - i;
                        }}));
  const auto spoil_all_but_the_third = [&](Array& array, int token_axis, const std::vector<int>& sums) {
    array.fill([&, old = array.values()](Index at) {
      return sequence_of(sums, at[token_axis]) == 2 ? old[array.position(at)] : kNan;
    });
  };
  for (Array* input : {&e.q, &e.d_out}) spoil_all_but_the_third(*input, 1, queries);
  for (Array* input : {&e.k, &e.v}) spoil_all_but_the_third(*input, 1, keys);
  spoil_all_but_the_third(e.d_lse, 2, queries);
  check(e);
}

// ---- Determinism and long strips, without a stored plan and with one

Case with_sinks(Case c) {
  c.mask = window(100, 30) | prefix(5);
  c.visible = [shift = c.keys - c.queries](int, int, int i, int j) {
    return (-30 <= i + shift - j && i + shift - j <= 100) || j < 5;
  };
  c.device = kSm86;
  c.dtype = kBFloat16;
  c.deterministic = true;
  return c;
}

// Tokens near the end of a long side, and others here and there, belong to the short side's two documents.
class ScatteredDocuments {
 public:
  ScatteredDocuments(int queries, int keys) : query_ids_(ids(queries)), key_ids_(ids(keys)) {}

  Case make_case() {
    const auto view = [](std::vector<int>& ids) {
      return Tensor::contiguous(ids.data(), DType::int32, {1, std::ssize(ids)});
    };
    return {.heads = 1,
            .queries = static_cast<int>(query_ids_.size()),
            .keys = static_cast<int>(key_ids_.size()),
            .head_dim = 8,
            .value_dim = 8,
            .dtype = kFloat16,
            .mask = documents(view(query_ids_), view(key_ids_)),
            .visible = [this](int, int, int i, int j) { return query_ids_[i] == key_ids_[j]; },
            .device = kSm120,
            .deterministic = true};
  }

 private:
  static std::vector<int> ids(int tokens) {
    std::vector<int> all(tokens);
    for (int i = 0; i < tokens; ++i) all[i] = i % 9001 < 150 || tokens - i < 400 ? i / 200 % 2 : tokens;
    return all;
  }

  std::vector<int> query_ids_, key_ids_;
};

// Rounding dQ to 16 bits hides most changes in the order of its sum. Here the first and the last keys' terms cancel,
// and dwarf the others, so that order shows.
std::vector<unsigned char> sensitive_dq(const Case& c, u32 seed) {
  Experiment e(c);
  e.q.fill([](Index) { return 0; });
  e.v.fill([](Index) { return 0; });
  e.k.fill([&, old = e.k.values()](Index at) {
    return at[1] == 0 ? 3e4 : at[1] == c.keys - 1 ? -3e4 : old[e.k.position(at)] / 64;
  });
  seed_schedule(seed);
  e.run();
  return e.dq.bytes();
}

TEST(EmulatedDeterminism, TheScheduleChangesNoBit) {
  const Case unordered = on_sm80({.heads = 1, .queries = 64, .keys = 900, .head_dim = 8, .value_dim = 8});
  Case ordered = unordered;
  ordered.deterministic = true;
  const auto first_unordered = sensitive_dq(unordered, 0), first_ordered = sensitive_dq(ordered, 0);
  bool unordered_differs = false;
  for (u32 seed = 1; seed < 5; ++seed) {
    unordered_differs |= sensitive_dq(unordered, seed) != first_unordered;
    EXPECT_TRUE(sensitive_dq(ordered, seed) == first_ordered) << "seed " << seed;
  }
  EXPECT_TRUE(unordered_differs) << "these inputs do not show the order of the sum";
}

TEST(EmulatedDeterminism, StripsWaitOnlyForThoseThatVisitTheTile) {
  const Case sinks = with_sinks({.heads = 4, .queries = 600, .keys = 600, .head_dim = 8, .value_dim = 8});
  ASSERT_GT(work_of(sinks, Pass::backward).first_parts, 1);
  check(sinks);
  check(ScatteredDocuments(390, 800).make_case());
}

constexpr int kLong = 1030 * 64;  // more than 32 words of tiles

TEST(EmulatedLongStrips, WithoutAStoredPlan) {
  check(with_sinks({.heads = 1, .queries = 10, .keys = kLong, .head_dim = 8, .value_dim = 8}));
}

TEST(EmulatedLongStrips, WithAStoredPlan) {
  check(ScatteredDocuments(10, kLong).make_case());
  check(ScatteredDocuments(kLong, 10).make_case());
}

TEST(EmulatedAttention, APlanServesLaterCalls) {
  ScatteredDocuments documents(300, 450);
  Experiment e(documents.make_case());
  const Workspace storage(plan_bytes(e.problem()));
  e.c.mask = plan(e.problem(), storage.resources());
  check(e);
}

// ---- Refusals

TEST(EmulatedRefusals, SayWhatToDo) {
  const auto reason = [](Device device, DType dtype) {
    return refusal(Experiment({.dtype = dtype, .device = device}).problem()).value_or("");
  };
  using testing::ContainsRegex;
  for (const Device device : {kSm80, kSm86, kSm120}) EXPECT_EQ(reason(device, kFloat16), "");
  EXPECT_THAT(reason(kSm75, kFloat16), ContainsRegex("has compute capability 7\\.5.*need 8\\.0.*use a newer GPU"));
  EXPECT_THAT(reason(kNewerThanNvrtc, kFloat16),
              ContainsRegex("NVRTC 13\\.0 cannot compile for compute capability 15\\.0; install"));
  EXPECT_THAT(reason(kSm80, DType::float32), ContainsRegex("q has dtype float32.*cast"));
  EXPECT_THROW(Experiment({.dtype = kFloat16, .device = kSm75}).run(), UnsupportedError);
}

}  // namespace
}  // namespace tilewise::emulator
