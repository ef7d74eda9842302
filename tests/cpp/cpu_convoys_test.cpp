// Calls with so many strips that one thread takes them in convoys.
#include <gtest/gtest.h>

#include <vector>

#include "cpu/schedule.h"
#include "layout_experiments.h"

namespace tilewise {
namespace {

// Each has 80 strips of queries and 40 of keys: convoys of 5 and of 2 on one thread, and none on this many.
constexpr int kManyThreads = 5;

void expect_same_bits_in_convoys(Case c) {
  c.heads = 16;
  c.kv_heads = 8;
  c.queries = c.keys = 520;
  c.head_dim = 5;
  c.value_dim = 3;
  Experiment together(c), apart(c);
  together.run(1);
  apart.run(kManyThreads);
  EXPECT_TRUE(together.out.bytes() == apart.out.bytes());
  EXPECT_TRUE(together.lse.bytes() == apart.lse.bytes());
  EXPECT_EQ(together.counts.softmax_skipped, apart.counts.softmax_skipped);
  for (const auto gradient : {&Experiment::dq, &Experiment::dk, &Experiment::dv, &Experiment::d_bias,
                              &Experiment::d_alpha, &Experiment::d_delta}) {
    EXPECT_TRUE((together.*gradient).bytes() == (apart.*gradient).bytes());
  }
}

TEST(CpuConvoys, ShrinkAsThreadsAreAdded) {
  mask::TileMap tiles{};
  tiles.strips = 5;
  const auto convoys = [&](int threads) { return cpu::Convoys(1, 16, tiles, 8, threads); };
  EXPECT_EQ(convoys(1).places_of(0), (mask::Interval{0, 5}));
  EXPECT_EQ(convoys(2).places_of(1), (mask::Interval{2, 4}));
  EXPECT_EQ(convoys(kManyThreads).places_of(4), (mask::Interval{4, 5}));
  // So a workspace also serves fewer threads than it was sized for.
  for (int threads = 1; threads < 8; ++threads) EXPECT_LE(convoys(threads).places(), convoys(threads + 1).places());
}

TEST(CpuConvoys, StripsMayVisitDifferentTiles) { expect_same_bits_in_convoys({.mask = window(140, 9) | prefix(10)}); }

TEST(CpuConvoys, StripsMayBeOfDifferentSequences) {
  std::vector<int> queries{0, 40, 40, 45, 310, 510}, keys{0, 100, 110, 115, 380, 500};
  expect_same_bits_in_convoys({.dtype = DType::bfloat16, .layout = packed(queries, keys)});
}

TEST(CpuConvoys, WithTerms) {
  expect_same_bits_in_convoys(
      {.scale = 8,
       .mask = window(140),
       .terms = {
           .bias = Index{1, 16, 520, 1}, .gate = Gate::Activation::identity, .dropout = 0.25, .skip_threshold = 0.01}});
}

TEST(CpuConvoys, WithIndicesIntoPages) {
  expect_same_bits_in_convoys({.cache = {.lengths = {500}, .page_size = 8}, .indices = Index{1, 8, 1, 9}});
}

}  // namespace
}  // namespace tilewise
