// A stored plan as plain arrays, for kernels that cannot run its program: the tiles that each strip visits, and the
// bits of the partial ones. Read by NVRTC too.
//
// `count` gives each strip its share of the arrays, and `fill` writes them. In between, a caller may read the totals to
// size the arrays exactly.
#pragma once

#include "mask/tile_map.h"

namespace tilewise::mask {

// It serves every batch entry and head of its set. An id that no strip has gets one without tokens.
struct ListedStrip {
  i64 id, tile;
  i64 queries, keys, first_query, first_key;  // of its slice

  // To be added to the batch entry of the queries, for the sequence and for the batch entry of the keys.
  i64 sequence, key_entry;
  i64 is_padding;

  // Its list has the full tiles and then the partial ones, each in rising order. A full tile holds no token past the
  // end of the visited side, so it can be loaded without a bound.
  i64 first_tile, full, partial, first_bitmap;

  i64 rank_of_id;  // not about this strip: where its set has the one whose id is this one's rank
};

struct TileLists {
  enum class Step : u8 { count, fill };

  // Teams that fill one strip. Under some masks, all of its tiles are partial.
  static constexpr int kShares = 16;

  struct Sizes {
    u64 tiles, bitmaps;
  };

  TileMap map;
  ListedStrip* strips;  // [batches, entries, strips], in the map's order
  Sizes* totals;        // zeros before `count`

  Sizes capacity;  // a strip that reaches past it is left unwritten
  int* tiles;

  // [partial tiles, words, owned tokens]: a token's bit i in word w is set if it meets visited token 32 * w + i.
  // Those past the tile may hold anything.
  u32* bitmaps;

  TILEWISE_INLINE int words_per_token() const { return ceil_div(map.visited.size, kWordBits); }

  // The largest totals, whatever the tensors hold.
  template <class Program>
  TILEWISE_INLINE Sizes most(const Program& program) const {
    const Sequences& sequences = map.sequences;
    const i64 across = sequences.tile_ids(map.visited);
    const bool share_keys = sequences.packed && !sequences.cached;
    // Packed sequences share out the tiles across, and only the last strip of each is not whole.
    const i64 tiles_of_set = across * (share_keys ? map.strips - sequences.count : map.strips);

    // Bands and prefixes make a tile partial only if one of their straight edges, or the sequence's, runs through it.
    i64 edges = 2;
    bool is_straight = share_keys || !sequences.packed;
    program.for_each_op([&](Op op) {
      edges += is_leaf(op) ? 2 : 0;
      is_straight &= !is_leaf(op) || op == Op::band || op == Op::prefix;
    });
    const i64 bitmaps_of_set = is_straight ? min(tiles_of_set, edges * (map.strips + across)) : tiles_of_set;
    const u64 sets = static_cast<u64>(map.batches) * map.entries;
    return {sets * tiles_of_set, sets * bitmaps_of_set};
  }

  TILEWISE_INLINE i64 tasks(Step step) const { return map.stored_strips() * (step == Step::fill ? kShares : 1); }

  template <class Team = Alone>
  TILEWISE_INLINE void count(i64 task) const {
    const i64 first = task - task % map.strips;
    const int id = map.order[task];
    const PlacedTile strip = map.stored_strip(first + id);
    int partial = 0;
    for (int index = Team::rank(); index < word_count(strip); index += Team::kSize) {
      partial += bit_count(word(strip, index).partial);
    }
    partial = Team::reduce(partial, [](int a, int b) { return a + b; });
    if (Team::rank() != 0) return;

    const Slice slice = strip.exists ? strip.slice : Slice{};
    const int visited = map.counts[first + id];
    ListedStrip& listed = strips[task];
    listed.id = id;
    listed.tile = strip.exists ? strip.tile : 0;
    listed.queries = slice.queries;
    listed.keys = slice.keys;
    listed.first_query = slice.first_query;
    listed.first_key = slice.first_key;
    listed.is_padding = map.sequences.is_padding(slice);
    listed.sequence = listed.is_padding ? 0 : slice.sequence - slice.batch;
    listed.key_entry = map.sequences.cached ? listed.sequence : 0;
    listed.first_tile = static_cast<i64>(Team::take(totals->tiles, visited));
    listed.full = visited - partial;
    listed.partial = partial;
    listed.first_bitmap = static_cast<i64>(Team::take(totals->bitmaps, partial));
    strips[first + id].rank_of_id = task - first;
  }

  template <class Team = Alone, class Program>
  TILEWISE_INLINE void fill(const Program& program, i64 task) const {
    const i64 ranked = task / kShares;
    const int share = static_cast<int>(task % kShares);
    const ListedStrip listed = strips[ranked];
    if ((share > 0 && share >= listed.partial) ||
        static_cast<u64>(listed.first_tile + listed.full + listed.partial) > capacity.tiles ||
        static_cast<u64>(listed.first_bitmap + listed.partial) > capacity.bitmaps) {
      return;
    }
    const PlacedTile strip = map.stored_strip(ranked - ranked % map.strips + listed.id);
    int* full_tiles = tiles + listed.first_tile;
    int* const partial_tiles = full_tiles + listed.full;
    int drawn = 0;
    for (int index = 0; index < word_count(strip); ++index) {
      auto [visited, partial] = word(strip, index);
      const int first = index * kWordBits;
      if (share == 0) {
        append<Team>(full_tiles, first, visited & ~partial);
        append<Team>(partial_tiles + drawn, first, partial);
        full_tiles += bit_count(visited & ~partial);
      }
      for (; partial != 0; ++drawn) {
        const int tile = first + pop_lowest(partial);
        if (drawn % kShares == share) draw<Team>(program, strip, tile, listed.first_bitmap + drawn);
      }
    }
  }

 private:
  TILEWISE_INLINE int word_count(const PlacedTile& strip) const {
    return strip.exists ? ceil_div(map.tiles_in(strip.slice), kWordBits) : 0;
  }

  // The map lets a full tile reach past the last query.
  TILEWISE_INLINE TileWord word(const PlacedTile& strip, int index) const {
    const TileWord stored = map.words_of(strip.slice, strip.tile)[index];
    const int whole_tiles = map.visited.length(strip.slice) / map.visited.size;
    return {stored.visited, stored.partial | (stored.visited & bits_from(whole_tiles - index * kWordBits))};
  }

  template <class Team>
  TILEWISE_INLINE static void append(int* list, int first, u32 bits) {
    for (int bit = Team::rank(); bit < kWordBits && (bits >> bit) != 0; bit += Team::kSize) {
      if ((bits >> bit & 1) != 0) list[bit_count(bits & ~bits_from(bit))] = first + bit;
    }
  }

  // In squares of 32 x 32. `column` gives a key's bits, so they are transposed if the strip owns queries.
  template <class Team, class Program>
  TILEWISE_INLINE void draw(const Program& program, const PlacedTile& strip, int tile, i64 bitmap) const {
    constexpr int kHeld = kWordBits / Team::kSize;
    const Rect rect = map.rect(strip.slice, strip.tile, tile);
    const bool owns_keys = map.owned.of_keys;
    for (int along = 0; along < words_per_token(); ++along) {
      u32* const words = bitmaps + (bitmap * words_per_token() + along) * map.owned.size;
      for (int owned = 0; owned < map.owned.size; owned += kWordBits) {
        const int first_query = rect.queries.begin + (owns_keys ? along * kWordBits : owned);
        const int first_key = rect.keys.begin + (owns_keys ? owned : along * kWordBits);
        u32 square[kHeld];
        for (int i = 0; i < kHeld; ++i) {
          const int key = first_key + i + Team::rank();
          const u32 seen_by = column<1>(program, strip.slice, key, first_query & -kWordBits).word[0];
          square[i] = key < rect.keys.end ? seen_by >> first_query % kWordBits : 0;
        }
        if (!owns_keys) Team::transpose(square);
        for (int i = 0; i < kHeld; ++i) {
          if (const int token = owned + i + Team::rank(); token < map.owned.size) words[token] = square[i];
        }
      }
    }
  }
};

}  // namespace tilewise::mask
