// Which tiles plans visit and in what order, against plain loops.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <tuple>
#include <vector>

#include "built_plan.h"
#include "tilewise/survey.h"

namespace tilewise::mask {
namespace {

void expect_exact(const Known& known, const Plan& plan, const RandomMasks& random, Pass pass, TileShape tile) {
  for (const Slice slice : random.slices()) {
    const auto fields = [](Slice s) {
      return std::tuple(s.sequence, s.head, s.queries, s.keys, s.batch, s.first_query, s.first_key);
    };
    ASSERT_EQ(fields(plan.tiles.sequences.slice(slice.sequence, slice.head)), fields(slice));
    const int strips = pass == Pass::forward ? ceil_div(slice.queries, tile.queries) : ceil_div(slice.keys, tile.keys);
    for (int strip = 0; strip < strips; ++strip) {
      ASSERT_EQ(planned_strip(plan, slice, strip),
                true_strip(slice, pass, tile, strip, [&](Rect rect) { return true_cover(known, slice, rect); }))
          << "sequence " << slice.sequence << ", head " << slice.head << ", strip " << strip;
    }
  }
}

// Counts are right, and the order lists each id once. Within a window, no strip follows one at most half as long.
// Packed over a cache, that holds among the long chunks, which come first, and among the rest.
void expect_long_strips_first(const Plan& plan, int batch, int head) {
  std::vector<int> order;
  int shortest = 0;
  bool among_chunks = false;
  for (int rank = 0; rank < plan.tiles.strips; ++rank) {
    if (rank % TileMap::kSortWindow == 0) shortest = kMaxLength, among_chunks = true;
    const int id = order.emplace_back(plan.tiles.id_at(batch, head, rank));
    ASSERT_TRUE(0 <= id && id < plan.tiles.strips);
    const PlacedTile strip = plan.tiles.strip_with_id(batch, head, id);
    if (plan.tiles.sequences.packed && plan.tiles.sequences.cached) {
      const bool is_chunk = strip.exists && strip.slice.queries > TileMap::kFewQueries;
      ASSERT_TRUE(among_chunks || !is_chunk);
      if (among_chunks && !is_chunk) shortest = kMaxLength, among_chunks = false;
    }
    int length = 0;
    if (strip.exists) for_each_tile(plan, strip.slice, strip.tile, [&](int, bool) { ++length; });
    ASSERT_TRUE(length == 0 || length < 2 * shortest) << length << " tiles after " << shortest;
    ASSERT_TRUE(length == 0 || !plan.tiles.sequences.is_padding(strip.slice));
    shortest = min(shortest, length);
    if (plan.tiles.stored) {
      ASSERT_EQ(plan.tiles.counts[plan.tiles.first_stored(batch, head) + id], length);
    }
  }
  if (plan.tiles.stored) {
    // A GPU's way of sorting must give the same.
    const i64 first = plan.tiles.first_stored(batch, head);
    std::fill_n(plan.tiles.order + first, plan.tiles.strips, -1);
    for (int id = 0; id < plan.tiles.strips; ++id) plan.tiles.place(first + id);
    EXPECT_TRUE(std::equal(order.begin(), order.end(), plan.tiles.order + first));
  }
  std::ranges::sort(order);
  EXPECT_EQ(std::ranges::adjacent_find(order), order.end());
}

class AnyPlan : public testing::TestWithParam<std::tuple<Arrangement, Pass>> {
 protected:
  Arrangement arrangement_ = std::get<0>(GetParam());
  Pass pass_ = std::get<1>(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Layouts, AnyPlan,
                         testing::Combine(testing::ValuesIn(kArrangements),
                                          testing::Values(Pass::forward, Pass::backward)));
INSTANTIATE_TEST_SUITE_P(Caches, AnyPlan,
                         testing::Values(std::tuple(Arrangement::cached, Pass::forward),
                                         std::tuple(Arrangement::cached, Pass::backward),
                                         std::tuple(Arrangement::packed_over_cache, Pass::forward)));

TEST_P(AnyPlan, StoredPlansAreExactAndOrdered) {
  for (unsigned seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    // Some strips span several words, and some sequences have more strips than a word has tiles.
    const bool is_long = seed % 4 == 0;
    RandomCall call{seed, arrangement_};
    if (is_long)
      call = seed % 8 == 0 ? RandomCall{seed, arrangement_, 2000, 60} : RandomCall{seed, arrangement_, 100, 1200};
    RandomMasks random(call);
    const Known known = random.expression(random.pick(1, 3));
    const TileShape tile = is_long ? TileShape{32, 8} : any_tile(random);
    const BuiltPlan plan(known.mask, random.shape(), random.layout(), pass_, tile);
    EXPECT_TRUE(ids_cover_every_token(plan->tiles.sequences, plan->tiles.owned));
    if (!plan->tiles.stored) continue;
    expect_exact(known, *plan, random, pass_, tile);
    for (const Slice slice : random.slices()) expect_long_strips_first(*plan, slice.batch, slice.head);
  }
}

TEST_P(AnyPlan, ABandIsExactAndNeedsStorageOnlyIfPacked) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    RandomMasks random({seed, arrangement_});
    const Known known = random.band();
    const TileShape tile = any_tile(random);
    expect_exact(known, *BuiltPlan(known.mask, random.shape(), random.layout(), pass_, tile), random, pass_, tile);
    Arena counter;
    lay_out_plan(known.mask, random.shape(), random.layout(), pass_, tile, counter);
    EXPECT_EQ(counter.used() > 0, random.layout().cu_seqlens_q() != nullptr);
  }
}

class Indexed : public testing::TestWithParam<Arrangement> {};

INSTANTIATE_TEST_SUITE_P(, Indexed,
                         testing::Values(Arrangement::batched, Arrangement::packed, Arrangement::cached,
                                         Arrangement::packed_over_cache));

TEST_P(Indexed, ForwardPlansListTheKeysAndBackwardPlansMaskTheRest) {
  for (unsigned seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE(seed);
    RandomMasks random({seed, GetParam(), 70, 150});
    const Known known = random.expression(1);
    const Table* indices = random.indices();
    Layout layout = random.layout();
    layout.indices = indices->tensor();
    const Problem problem = problem_of(random.shape(), {.mask = known.mask, .layout = layout});

    const BuiltPlan forward(problem, Pass::forward, {32, 64});
    EXPECT_FALSE(forward->tiles.stored);
    for (const Slice slice : random.slices()) {
      if (slice.queries == 0) continue;
      const int query = random.pick(0, slice.queries - 1);
      std::vector<int> found, expected;
      for (int index = 0; index <= forward->indices.count; ++index) {
        const int key = forward->indices.at(forward->tiles.sequences.slice(slice.sequence, slice.head), query, index);
        if (key == Indices::kNone) continue;
        if ((column<1>(forward->program, slice, key, query / 32 * 32).word[0] >> query % 32 & 1) != 0)
          found.push_back(key);
      }
      for (int key = 0; key < slice.keys; ++key) {
        if (random.lists(indices, slice, query, key) && known.sees(slice, query, key)) expected.push_back(key);
      }
      std::ranges::sort(found);
      ASSERT_EQ(found, expected);
    }

    if (backward_refusal(problem)) continue;
    const BuiltPlan backward(problem, Pass::backward, {32, 8});
    for (const Slice slice : random.slices()) {
      for (int key = 0; key < slice.keys; ++key) {
        const int first = kWordBits * random.pick(0, slice.queries / kWordBits);
        u32 expected = 0;
        for (int i = first; i < min(first + kWordBits, slice.queries); ++i) {
          if (known.sees(slice, i, key) && random.lists(indices, slice, i, key)) expected |= 1U << (i - first);
        }
        ASSERT_EQ(column<1>(backward->program, slice, key, first).word[0], expected) << "key " << key;
      }
    }
  }
}

TEST(Order, CausalStripsComeLongestFirst) {
  const Shape shape{.batch = 1, .heads = 1, .kv_heads = 1, .queries = 2000, .keys = 2000};
  for (const Pass pass : {Pass::forward, Pass::backward})
    expect_long_strips_first(*BuiltPlan(causal(), shape, {}, pass), 0, 0);
}

// Sequences that each have as many queries as keys.
class Packed {
 public:
  explicit Packed(const std::vector<i64>& lengths)
      : sums_({std::ssize(lengths) + 1}, DType::int32, false, sums_of(lengths)) {}

  Shape shape(int padding = 0) const {
    const int tokens = static_cast<int>(sums_.at(sums_.tensor().shape[0] - 1)) + padding;
    return {.batch = 1, .heads = 1, .kv_heads = 1, .queries = tokens, .keys = tokens};
  }
  Layout layout() const { return {.packing = Packing{sums_.tensor(), sums_.tensor()}}; }

 private:
  static std::vector<i64> sums_of(const std::vector<i64>& lengths) {
    std::vector<i64> sums(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), sums.begin() + 1);
    return sums;
  }

  Table sums_;
};

TEST(Order, SpansSeveralSortWindows) {
  std::vector<i64> lengths(1500);
  for (i64 b = 0; b < std::ssize(lengths); ++b) lengths[b] = b * b % 701;
  const Packed packed(lengths);
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    const BuiltPlan plan(causal(), packed.shape(), packed.layout(), pass);
    ASSERT_GT(plan->tiles.strips, 2 * TileMap::kSortWindow);
    expect_long_strips_first(*plan, 0, 0);
  }
}

TEST(Storage, ManyShortSequencesNeedLittle) {
  const Packed packed(std::vector<i64>(65536, 8));
  Arena counter;
  lay_out_plan(causal(), packed.shape(), packed.layout(), Pass::forward, {128, 128}, counter);
  EXPECT_LT(counter.used(), 8U << 20);
}

TEST(Survey, ListsTilesWhereTheTensorsHaveThem) {
  const Packed packed({5, 0, 260});
  std::vector<std::tuple<int, int, int, int, bool>> found;
  for (const VisitedTile tile : visited_tiles(causal(), packed.shape(300), packed.layout(), 0, 0)) {
    found.emplace_back(tile.first_query, tile.queries, tile.first_key, tile.keys, tile.partial);
  }
  const decltype(found) expected{{0, 5, 0, 5, true},         {5, 128, 5, 128, true},  {133, 128, 5, 128, false},
                                 {133, 128, 133, 128, true}, {261, 4, 5, 128, false}, {261, 4, 133, 128, false},
                                 {261, 4, 261, 4, true}};
  EXPECT_EQ(found, expected);
  EXPECT_DOUBLE_EQ(tile_density(causal(), packed.shape(300), packed.layout()), 7.0 / 10);
}

TEST(Survey, DensityAveragesOverBatchAndHeads) {
  const Table keep({2, 2, 1, 2}, DType::boolean, false, {1, 1, 0, 1, 0, 0, 0, 0});
  const Shape shape{.batch = 2, .heads = 6, .kv_heads = 2, .queries = 100, .keys = 256};
  EXPECT_DOUBLE_EQ(tile_density(blocks(keep.tensor()), shape), 3.0 / 8);
  EXPECT_EQ(visited_tiles(blocks(keep.tensor()), shape, {}, 0, 2).size(), 2U);
  EXPECT_EQ(visited_tiles(blocks(keep.tensor()), shape, {}, 0, 3).size(), 1U);
  EXPECT_EQ(visited_tiles(blocks(keep.tensor()), shape, {}, 1, 0).size(), 0U);
  EXPECT_THROW(visited_tiles(blocks(keep.tensor()), shape, {}, 0, 6), ValueError);
}

TEST(Survey, RunsJoinAdjacentTilesOfEachEntry) {
  const Table keep({1, 2, 1, 4}, DType::boolean, false, {1, 1, 0, 1, 0, 1, 1, 1});
  const Shape shape{.batch = 3, .heads = 6, .kv_heads = 2, .queries = 100, .keys = 400};
  std::vector<std::array<int, 4>> found;
  for (const VisitedRun run : visited_runs(blocks(keep.tensor()), shape)) {
    found.push_back({run.first_query, run.queries, run.first_key, run.keys});
  }
  EXPECT_EQ(found, (std::vector<std::array<int, 4>>{{0, 100, 0, 256}, {0, 100, 384, 16}, {0, 100, 128, 272}}));
}

TEST(Survey, CountsOnlyTheTilesWithinEachLength) {
  const Table lengths({2}, DType::int32, false, {100, 512});
  const Shape shape{.batch = 2, .heads = 1, .kv_heads = 1, .queries = 1, .keys = 1024, .pages = 2, .page_size = 1024};
  const Layout layout{.cache = Cache{lengths.tensor()}};
  EXPECT_DOUBLE_EQ(tile_density(window(100), shape, layout), 2.0 / 5);
  EXPECT_EQ(visited_tiles(window(100), shape, layout, 1, 0).at(0).first_key, 384);
}

TEST(Survey, DensityIsZeroWithoutTiles) {
  EXPECT_EQ(tile_density(causal(), {.batch = 1, .heads = 1, .kv_heads = 1, .queries = 0, .keys = 9}), 0);
  EXPECT_EQ(tile_density(causal(), {.batch = 0, .heads = 1, .kv_heads = 1, .queries = 9, .keys = 9}), 0);
  EXPECT_EQ(tile_density(causal(), {.batch = 1, .heads = 0, .kv_heads = 0, .queries = 9, .keys = 9}), 0);
}

}  // namespace
}  // namespace tilewise::mask
