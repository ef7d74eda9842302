// Tile lists for tests, and what they ought to hold.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "built_plan.h"
#include "mask/on_host.h"

namespace tilewise::mask {

// Those of one plan, in arrays of exactly their size that start as garbage.
struct BuiltLists {
  BuiltLists(const Plan& plan, Device device) : strips(plan.tiles.stored_strips()) {
    TileLists lists{.map = plan.tiles, .strips = strips.data(), .totals = &totals};
    backend_of(device).list(lists, TileLists::Step::count, plan.program, device, {});
    const TileLists::Sizes most = lists.most(plan.program);
    EXPECT_LE(totals.tiles, most.tiles);
    EXPECT_LE(totals.bitmaps, most.bitmaps);
    tiles.resize(totals.tiles, -1);
    bitmaps.resize(totals.bitmaps * lists.words_per_token() * plan.tiles.owned.size, 0xA5A5A5A5);
    lists.capacity = totals;
    lists.tiles = tiles.data();
    lists.bitmaps = bitmaps.data();
    backend_of(device).list(lists, TileLists::Step::fill, plan.program, device, {});
  }

  std::vector<ListedStrip> strips;
  TileLists::Sizes totals{};
  std::vector<int> tiles;
  std::vector<u32> bitmaps;
};

// Reads one strip as a kernel does, and compares each element with the truth.
inline void expect_true_strip(const BuiltLists& lists, const ListedStrip& strip, const Known& known, Slice slice,
                              bool owns_keys, int owned, int visited) {
  const int across = owns_keys ? slice.queries : slice.keys;
  const int tokens = owns_keys ? slice.keys : slice.queries;
  const int words = ceil_div(visited, 32);
  std::vector<i64> place_of_tile(ceil_div(across, visited), -1);
  for (i64 place = 0; place < strip.full + strip.partial; ++place) {
    ASSERT_EQ(std::exchange(place_of_tile.at(lists.tiles.at(strip.first_tile + place)), place), -1);
  }
  for (int tile = 0; tile < std::ssize(place_of_tile); ++tile) {
    const i64 place = place_of_tile[tile];
    const bool is_partial = place >= strip.full;
    bool has_any = false;
    for (int row = 0; row < owned; ++row) {
      const int own = static_cast<int>(strip.tile) * owned + row;
      if (own >= tokens && !owns_keys && !is_partial) break;  // a query that is never stored
      for (int column = 0; column < visited; ++column) {
        const int other = tile * visited + column;
        const bool sees =
            own < tokens && other < across && known.sees(slice, owns_keys ? other : own, owns_keys ? own : other);
        bool is_shown = place >= 0;
        if (is_partial) {
          const i64 bitmap = strip.first_bitmap + place - strip.full;
          is_shown = (lists.bitmaps.at((bitmap * words + column / 32) * owned + row) >> column % 32 & 1) != 0;
        }
        if (is_shown != sees) FAIL() << "owned token " << own << " and visited token " << other;
        has_any |= sees;
      }
    }
    ASSERT_EQ(place >= 0, has_any) << "tile " << tile;
  }
}

// Lists the mask for each pass that it is given a tile for.
inline void expect_true_lists(const Known& known, const RandomMasks& random, const std::vector<TileShape>& tiles,
                              Device device = {}) {
  HostStorage storage;
  const std::vector<Plan> plans = storage.hold(
      [&](Arena& arena) { return lay_out_stored_plans(known.mask, random.shape(), random.layout(), tiles, arena); });
  backend_of(device).build(plans, device, {});
  for (const Plan& plan : plans) {
    const TileMap& map = plan.tiles;
    const BuiltLists lists(plan, device);
    for (const Slice slice : random.slices()) {
      const ListedStrip* set = lists.strips.data() + map.first_stored(slice.batch, slice.head);
      for (int tile = 0; tile * map.owned.size < map.owned.length(slice); ++tile) {
        SCOPED_TRACE(testing::Message() << "sequence " << slice.sequence << ", head " << slice.head << ", strip "
                                        << tile);
        const int id = map.sequences.first_tile_id(slice, map.owned) + tile;
        const ListedStrip& strip = set[set[id].rank_of_id];
        ASSERT_EQ(map.id_at(slice.batch, slice.head, static_cast<int>(&strip - set)), id);
        ASSERT_EQ((std::vector{strip.id, strip.tile, strip.queries, strip.keys, strip.first_query, strip.first_key}),
                  (std::vector<i64>{id, tile, slice.queries, slice.keys, slice.first_query, slice.first_key}));
        if (map.sequences.is_padding(slice)) {
          ASSERT_TRUE(strip.is_padding != 0 && strip.full + strip.partial == 0);
          continue;
        }
        ASSERT_EQ(slice.batch + strip.sequence, slice.sequence);
        ASSERT_EQ(slice.batch + strip.key_entry, random.layout().cache ? slice.sequence : slice.batch);
        ASSERT_NO_FATAL_FAILURE(
            expect_true_strip(lists, strip, known, slice, map.owned.of_keys, map.owned.size, map.visited.size));
      }
    }
  }
}

}  // namespace tilewise::mask
