// The tiles and bits that the Triton kernels are given, against plain loops.
#include <gtest/gtest.h>

#include <vector>

#include "built_lists.h"

namespace tilewise::mask {
namespace {

class Listed : public testing::TestWithParam<Arrangement> {};

INSTANTIATE_TEST_SUITE_P(Layouts, Listed, testing::ValuesIn(kArrangements));
INSTANTIATE_TEST_SUITE_P(Caches, Listed, testing::ValuesIn(kCacheArrangements));

TEST_P(Listed, ShowsJustWhatTheMaskDoes) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    // Some strips span several words, and have more partial tiles than there are shares.
    const bool is_long = seed % 4 == 0;
    RandomMasks random({seed, GetParam(), 100, is_long ? 500 : 150});
    const Known known = seed % 3 == 0 ? random.band() : random.expression(random.pick(1, 3));
    std::vector tiles{is_long ? TileShape{16, 8} : any_tile(random)};
    if (GetParam() != Arrangement::packed_over_cache)
      tiles.push_back(seed % 2 == 0 ? TileShape{16, 32} : any_tile(random));
    expect_true_lists(known, random, tiles);
  }
}

TEST(TileLists, NeedFewBitmapsForALongBand) {
  constexpr int kTokens = 1 << 16;
  const BuiltPlan plan(causal(), {.batch = 1, .heads = 1, .kv_heads = 1, .queries = kTokens, .keys = kTokens}, {});
  EXPECT_LE(TileLists{.map = plan->tiles}.most(plan->program).bitmaps, 8U * kTokens / 128);
}

TEST(TileLists, StayInsideArraysThatAreTooShort) {
  const Shape shape{.batch = 1, .heads = 1, .kv_heads = 1, .queries = 96, .keys = 96};
  HostStorage storage;
  const Plan plan = storage.hold(
      [&](Arena& arena) { return lay_out_stored_plans(causal(), shape, {}, std::array{TileShape{32, 32}}, arena)[0]; });
  build_on_host(plan, 1);
  BuiltLists whole(plan, {});
  ASSERT_EQ(whole.tiles, (std::vector{0, 1, 2, 0, 1, 0}));
  for (const TileLists::Sizes capacity : {TileLists::Sizes{5, 3}, TileLists::Sizes{6, 2}}) {
    std::vector<int> tiles(6, -1);
    const TileLists lists{plan.tiles, whole.strips.data(), nullptr, capacity, tiles.data(), whole.bitmaps.data()};
    cpu::backend().list(lists, TileLists::Step::fill, plan.program, {}, {});
    EXPECT_EQ(tiles, (std::vector{0, 1, 2, 0, 1, -1}));
  }
}

}  // namespace
}  // namespace tilewise::mask
