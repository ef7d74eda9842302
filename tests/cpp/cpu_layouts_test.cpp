// The CPU kernels on packed sequences and slices.
#include <gtest/gtest.h>

#include <vector>

#include "layout_experiments.h"

namespace tilewise {
namespace {

TEST(CpuLayouts, AnyMask) {
  for (const mask::Arrangement arrangement : mask::kArrangements) {
    for (unsigned seed = 0; seed < 8; ++seed) {
      SCOPED_TRACE(testing::Message() << "arrangement " << static_cast<int>(arrangement) << ", seed " << seed);
      mask::RandomMasks random({seed, arrangement, 300, 300});
      const mask::Known known = random.expression(random.pick(1, 3));
      check(with_random_mask({.head_dim = 5, .value_dim = 3}, random, known));
    }
  }
}

TEST(CpuLayouts, NoSequencesAtAll) {
  std::vector<int> sums{0};
  check({.layout = packed(sums, sums), .visible = [](int, int, int, int) { return false; }});
}

TEST(CpuLayouts, ASequenceHasTheSameBitsAloneBatchedAndPacked) {
  // Alone, the last has no stored plan and so visits some empty tiles, which it skips when packed.
  for (const Mask& mask : {Mask(), causal(), window(200, 50) | prefix(10), window(250) & ~window(250, -4)}) {
    Case c{.queries = 290, .keys = 421, .mask = mask};
    Experiment alone(c);
    alone.run(1);
    for (const double x : alone.dq.values()) ASSERT_TRUE(std::isfinite(x));

    c.batch = 3;
    expect_same_among_nans(alone, c, 1, 0, 0);

    std::vector<int> queries{0, 37, 37, 327, 330}, keys{0, 130, 135, 556, 600};
    expect_same_among_nans(alone, {.queries = 350, .keys = 610, .mask = mask, .layout = packed(queries, keys)}, 0, 37,
                           135);
  }
}

TEST(CpuLayouts, PaddingGetsZerosWhateverItHolds) {
  std::vector<int> sums{0, 144, 432};
  Experiment e({.queries = 600, .keys = 434, .layout = packed(sums, sums)});
  for (Array* input : {&e.q, &e.k, &e.v, &e.d_out, &e.d_lse}) input->fill([](Index) { return kNan; });
  e.run();
  for (const Array* result : {&e.out, &e.dq, &e.dk, &e.dv}) {
    const std::vector<double> values = result->values();
    for (std::size_t at = result->position({0, 432, 0, 0}); at < values.size(); ++at) ASSERT_EQ(values[at], 0);
  }
  const std::vector<double> lse = e.lse.values();
  for (int query = 432; query < 600; ++query) ASSERT_EQ(lse[e.lse.position({0, 1, query, 0})], -kInfinity);
}

TEST(CpuLayouts, ThreadsChangeNoBitOfPackedGradients) {
  std::vector<int> sums{0, 700, 700, 708, 1500};
  const Case c{.queries = 1510, .keys = 1510, .mask = window(200, 50) | prefix(10), .layout = packed(sums, sums)};
  Experiment alone(c);
  alone.run(1);
  for (const int threads : {2, 5, 16}) {
    Experiment e(c);
    e.run(threads);
    EXPECT_TRUE(e.dq.bytes() == alone.dq.bytes()) << threads << " threads";
  }
}

}  // namespace
}  // namespace tilewise
