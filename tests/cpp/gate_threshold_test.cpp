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

// Packed queries over pages in reverse order, with NaN in every slot that is not in use.
TEST(CachedGateThreshold, DropsWhatItDropsForEachSequenceAlone) {
  constexpr int kPageSize = 7, kPagesEach = 150, kPages = 3 * kPagesEach, kQueries = 340;
  std::vector<int> lengths{700, 0, 1000}, origins{0, 200, 201, 331}, table(kPages);
  std::vector<float> alpha(kQueries, 1), paged(kPages * kPageSize, NAN), delta(3 * kPagesEach * kPageSize);
  for (int i = 0; i < kPages; ++i)
    table[i] = i % kPagesEach * kPageSize < lengths[i / kPagesEach] ? kPages - 1 - i : 1 << 30;
  for (int b = 0; b < 3; ++b) {
    for (int j = 0; j < lengths[b]; ++j) {
      const float value = (j / kBlock + b) % 3 == 0 ? 5 : -50;
      delta[b * kPagesEach * kPageSize + j] = paged[table[b * kPagesEach + j / kPageSize] * kPageSize + j % kPageSize] =
          value;
    }
  }
  const auto gated = [&](int queries, Tensor of_keys, const Layout& layout) {
    const Gate gate{Tensor::contiguous(alpha.data(), DType::float32, {1, queries, 1}), of_keys,
                    Gate::Activation::identity, 0.5};
    const int rows = static_cast<int>(of_keys.shape[1]);
    return problem_of({1, 1, 1, queries, rows, 1, 1, kPages, rows},
                      {.mask = causal(), .layout = layout, .terms = {.gate = gate}});
  };
  const Cache cache{Tensor::contiguous(lengths.data(), DType::int32, {3}),
                    Tensor::contiguous(table.data(), DType::int32, {3, kPagesEach}),
                    Tensor::contiguous(origins.data(), DType::int32, {4})};
  TileCounts counts{}, expected{};
  const BuiltPlan together(
      gated(kQueries, Tensor::contiguous(paged.data(), DType::float32, {kPages, kPageSize, 1}), {.cache = cache}),
      Pass::forward, {64, 64}, &counts);
  for (int b = 0; b < 3; ++b) {
    const Slice slice = together->tiles.sequences.slice(b, 0);
    const Tensor own = Tensor::contiguous(&delta[b * kPagesEach * kPageSize], DType::float32, {1, lengths[b], 1});
    const BuiltPlan alone(gated(slice.queries, own, {}), Pass::forward, {64, 64}, &expected);
    for (int strip = 0; strip * 64 < slice.queries; ++strip) {
      EXPECT_EQ(planned_strip(*together, slice, strip),
                planned_strip(*alone, alone->tiles.sequences.slice(0, 0), strip));
    }
  }
  EXPECT_EQ(counts.gate_tested, expected.gate_tested);
  EXPECT_EQ(counts.gate_skipped, expected.gate_skipped);
  EXPECT_GT(counts.gate_skipped, 10);
}

}  // namespace
}  // namespace tilewise::mask
