// Which tiles of the score matrices a pass visits. Read by NVRTC too.
//
// A strip is the tiles that one unit of work visits: a row of them forward, where it owns queries, and a column
// backward, where it owns keys.
#pragma once

#include "mask/program.h"
#include "mask/sequences.h"

namespace tilewise::mask {

// 32 consecutive tiles of a strip. A partial tile needs its bits from `column`. In any other visited tile, every key
// exists and every query that exists sees it.
struct alignas(8) TileWord {
  u32 visited, partial;
};

struct TileMap {
  // Only this many strips are sorted together, since the sort takes quadratic time.
  static constexpr int kSortWindow = 2048;

  // A GPU has another kernel for sequences with no more queries than this.
  static constexpr int kFewQueries = 32;

  Sequences sequences;
  Tiling owned, visited;  // the side that strips own, and the other; tiles of queries are 16 or multiples of 32
  int strips;             // the ids of `owned` in a batch entry
  int words_per_strip;    // enough for the longest sequence that the tensors could hold

  // The mask has batches x entries distinct sets of strips; the others repeat them.
  int batches, entries;
  Divisor heads_per_entry;

  // Without tensors or packing nothing is stored: `cover` is then a few comparisons, for a rectangle of any size.
  bool stored;
  i64 words_per_set;
  TileWord* words;  // [batches, entries, words_per_set]
  int* counts;      // [batches, entries, strips]: the tiles visited
  int* order;       // [batches, entries, strips]: the ids, long strips first

  // [batches, entries, ids of `visited`]: the last strip that visits each tile of queries, or 0. It bounds a search
  // that only a GPU's ordered backward pass makes, so only a GPU's backward plan fills it.
  int* last_strips;

  TILEWISE_INLINE i64 last_strips_size() const {
    return owned.of_keys ? i64{batches} * entries * sequences.tile_ids(visited) : 0;
  }

  TILEWISE_INLINE int& last_strip(Slice slice, int tile) const {
    return last_strips[set_of(slice.batch, slice.head) * sequences.tile_ids(visited) +
                       sequences.first_tile_id(slice, visited) + tile];
  }

  TILEWISE_INLINE i64 stored_strips() const { return i64{batches} * entries * strips; }

  TILEWISE_INLINE i64 set_of(int batch, int head) const {
    return i64{batches == 1 ? 0 : batch} * entries + heads_per_entry.into(head);
  }

  // The index of id 0 among the stored strips, and the strip at an index.
  TILEWISE_INLINE i64 first_stored(int batch, int head) const { return set_of(batch, head) * strips; }
  TILEWISE_INLINE PlacedTile stored_strip(i64 index) const {
    const i64 set = index / strips;
    return strip_with_id(static_cast<int>(set / entries), static_cast<int>(set % entries) * heads_per_entry.value,
                         static_cast<int>(index % strips));
  }

  TILEWISE_INLINE PlacedTile strip_with_id(int batch, int head, int id) const {
    return sequences.locate(batch, head, owned, id);
  }

  // Under a causal mask the last queries and the first keys have the longest strips. This is its own inverse.
  TILEWISE_INLINE int causal_rank(int id) const { return owned.of_keys ? id : strips - 1 - id; }

  // The id to start after `rank` others of its batch entry and head.
  TILEWISE_INLINE int id_at(int batch, int head, int rank) const {
    return stored ? order[first_stored(batch, head) + rank] : causal_rank(rank);
  }

  // How many tiles a strip of this slice could visit. Only that many bits of its words are written.
  TILEWISE_INLINE int tiles_in(Slice slice) const {
    return sequences.is_padding(slice) ? 0 : ceil_div(visited.length(slice), visited.size);
  }

  TILEWISE_INLINE i64 word_offset(int owned_origin, int visited_origin, int sequence) const {
    return first_word_of(sequence, owned_origin / owned.size, visited_origin / visited.size, words_per_strip,
                         sequences.spare_words(words_per_strip));
  }

  TILEWISE_INLINE TileWord* words_of(Slice slice, int strip) const {
    const i64 first = sequences.packed ? word_offset(owned.origin(slice), visited.origin(slice), slice.sequence) : 0;
    return words + set_of(slice.batch, slice.head) * words_per_set + first + i64{strip} * words_per_strip;
  }

  // `count` tiles of a strip from `tile` on, cut to the slice.
  TILEWISE_INLINE Rect rect(Slice slice, int strip, int tile, int count = 1) const {
    const Interval own = owned.span(slice, strip);
    const Interval other = visited.span(slice, tile, count);
    return owned.of_keys ? Rect{other, own} : Rect{own, other};
  }

  // A tile that reaches past the last key is partial, whatever the mask says.
  TILEWISE_INLINE bool is_partial(Rect tile, Cover found) const {
    const int tile_keys = owned.of_keys ? owned.size : visited.size;
    return found.some_visible && (found.some_hidden || tile.keys.end - tile.keys.begin < tile_keys);
  }

  // Packed queries over a cache mix such sequences with long chunks.
  TILEWISE_INLINE bool is_decoding(Slice slice) const {
    return sequences.packed && sequences.cached && slice.queries <= kFewQueries;
  }

  // What `order` goes by. Long chunks precede all other ids, so that their kernel can stop after them.
  TILEWISE_INLINE int length_class(const int* counts_of_set, int id) const {
    const int length = bit_width(counts_of_set[id]);
    if (!sequences.packed || !sequences.cached) return length;
    const PlacedTile strip = strip_with_id(0, 0, id);
    return strip.exists && !is_decoding(strip.slice) ? kWordBits + length : length;
  }

  // Enters one strip into `order`, once all counts are known. Strips within a factor of two keep their sequence,
  // since neighbours read the same tiles and should run together.
  template <class Team = Alone>
  TILEWISE_INLINE void place(i64 index) const {
    const int id = static_cast<int>(index % strips);
    const i64 first = index - id;
    const int length = length_class(counts + first, id);
    const int own = causal_rank(id);
    const int window = own / kSortWindow * kSortWindow;
    int ahead = 0;
    for (int other = window + Team::rank(); other < min(window + kSortWindow, strips); other += Team::kSize) {
      const int other_length = length_class(counts + first, causal_rank(other));
      ahead += other_length > length || (other_length == length && other < own) ? 1 : 0;
    }
    ahead = Team::reduce(ahead, [](int a, int b) { return a + b; });
    if (Team::rank() == 0) order[first + window + ahead] = id;
  }
};

}  // namespace tilewise::mask
