// The blocks that a gate's threshold drops from a plan.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "built_plan.h"
#include "random_gates.h"

namespace tilewise::mask {
namespace {

constexpr int kBlock = KeptBlocks::kSize;

bool is_kept(const Plan& plan, Slice slice, int i, int j) {
  return plan.program.leaves.back().kept_blocks.at(slice, i / kBlock, j / kBlock);
}

void expect_bound_holds(const Plan& plan, const Known& known, const RandomGate& gate, Slice slice) {
  // Every row of a block shares its decision, so a sample of rows meets every block.
  for (int i = slice.head; i < slice.queries; i += 9) {
    double largest = -HUGE_VAL;
    double largest_dropped = -HUGE_VAL;
    for (int j = 0; j < slice.keys; ++j) {
      if (!known.sees(slice, i, j) || gate.bias_hides(slice, j)) continue;
      const double value = gate.at(slice, i, j);
      largest = std::fmax(largest, value);
      if (is_kept(plan, slice, i, j)) continue;
      ASSERT_TRUE(std::isfinite(value)) << "query " << i << ", key " << j;
      largest_dropped = std::max(largest_dropped, value);
    }
    ASSERT_TRUE(largest_dropped == -HUGE_VAL || largest_dropped < largest - gate.margin()) << "query " << i;
  }
}

// The plan of the mask alone has tiles of one block each.
void expect_tiles_follow_blocks(const Plan& gated, const Plan& plain, Slice slice, TileCounts& counts) {
  for (int strip = 0; strip * kBlock < slice.queries; ++strip) {
    std::vector<Tile> expected = planned_strip(plain, slice, strip);
    for (int tile = 0; tile < std::ssize(expected); ++tile) {
      if (!inspect(plain.program, slice, plain.tiles.rect(slice, strip, tile)).some_visible) continue;
      const bool kept = is_kept(gated, slice, strip * kBlock, tile * kBlock);
      ++counts.gate_tested;
      counts.gate_skipped += kept ? 0 : 1;
      EXPECT_EQ(planned_strip(gated, slice, strip)[tile] != Tile::skipped, kept);
    }
  }
}

class GateThreshold : public testing::TestWithParam<Arrangement> {};

INSTANTIATE_TEST_SUITE_P(, GateThreshold, testing::ValuesIn(kArrangements));

TEST_P(GateThreshold, DropsOnlyWhatItsBoundAllowsAndCountsIt) {
  i64 skipped = 0;
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RandomMasks random({seed, GetParam(), 300, GetParam() == Arrangement::packed ? 1600 : 700});
    const Known known = random.expression(random.pick(1, 2));
    RandomGate gate(random);
    TileCounts counts{}, expected{};
    const BuiltPlan forward(gate.problem(known.mask), Pass::forward, {kBlock, kBlock}, &counts);
    const BuiltPlan backward(gate.problem(known.mask), Pass::backward, any_tile(random));
    const BuiltPlan plain(known.mask, random.shape(), random.layout());
    for (const Slice& slice : random.slices()) {
      expect_bound_holds(*forward, known, gate, slice);
      expect_tiles_follow_blocks(*forward, *plain, slice, expected);
      const auto cover_of = [&](Rect rect) { return inspect(forward->program, slice, rect); };
      const TileShape tile{backward->tiles.visited.size, backward->tiles.owned.size};
      if (slice.keys == 0) continue;
      const int strip = random.pick(0, (slice.keys - 1) / tile.keys);
      EXPECT_EQ(planned_strip(*backward, slice, strip), true_strip(slice, Pass::backward, tile, strip, cover_of));
    }
    EXPECT_EQ(counts.gate_tested, expected.gate_tested);
    EXPECT_EQ(counts.gate_skipped, expected.gate_skipped);
    skipped += counts.gate_skipped;
  }
  EXPECT_GT(skipped, 30);
}

}  // namespace
}  // namespace tilewise::mask
