// A GPU plans and evaluates masks whose values nobody has checked. Whatever they hold, it must stay inside its tensors
// and agree with itself. These tests say most under -fsanitize=address,undefined.
#include <gtest/gtest.h>

#include <tuple>

#include "built_plan.h"

namespace tilewise::mask {
namespace {

void expect_consistent(const Plan& plan, const Shape& shape, Pass pass, TileShape tile) {
  const TileMap& tiles = plan.tiles;
  ASSERT_TRUE(ids_cover_every_token(tiles.sequences, tiles.owned));
  ASSERT_TRUE(ids_cover_every_token(tiles.sequences, tiles.visited));
  for (int task = 0; task < shape.batch * shape.heads * tiles.strips; ++task) {
    const int batch = task / tiles.strips / shape.heads, head = task / tiles.strips % shape.heads;
    const PlacedTile strip = tiles.strip_with_id(batch, head, tiles.id_at(batch, head, task % tiles.strips));
    if (!strip.exists || !tiles.stored || tiles.sequences.is_padding(strip.slice)) continue;
    ASSERT_EQ(planned_strip(plan, strip.slice, strip.tile),
              true_strip(strip.slice, pass, tile, strip.tile,
                         [&](Rect rect) { return inspect(plan.program, strip.slice, rect); }));
    // Kernels ask about whole tiles, which reach past the slice.
    const int last_query = max(strip.slice.queries - 1, 0) / kWordBits * kWordBits;
    ASSERT_FALSE(column<6>(plan.program, strip.slice, strip.slice.keys + tile.keys, last_query).any());
  }
}

class UncheckedValues : public testing::TestWithParam<std::tuple<Arrangement, int>> {};

INSTANTIATE_TEST_SUITE_P(Kinds, UncheckedValues,
                         testing::Combine(testing::ValuesIn(kArrangements),
                                          testing::Range(0, RandomMasks::kKindsOfLeaf)));
INSTANTIATE_TEST_SUITE_P(Caches, UncheckedValues,
                         testing::Combine(testing::ValuesIn(kCacheArrangements),
                                          testing::Range(0, RandomMasks::kKindsOfLeaf)));

TEST_P(UncheckedValues, GiveAConsistentPlan) {
  const auto [arrangement, kind] = GetParam();
  for (unsigned trial = 0; trial < (arrangement == Arrangement::packed ? 150 : 20); ++trial) {
    SCOPED_TRACE(trial);
    const int most = trial % 5 == 0 ? 300 : 40;
    RandomMasks random({.seed = 1000 * kind + trial,
                        .arrangement = arrangement,
                        .most_queries = most,
                        .most_keys = most,
                        .unchecked = true});
    const Mask mask = random.leaf(kind).mask;
    const TileShape tile = any_tile(random);
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      if (pass == Pass::backward && arrangement == Arrangement::packed_over_cache) continue;
      expect_consistent(*BuiltPlan(mask, random.shape(), random.layout(), pass, tile), random.shape(), pass, tile);
    }
  }
}

}  // namespace
}  // namespace tilewise::mask
