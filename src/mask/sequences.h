// Where each sequence lies in the tensors: in a batch entry of its own, packed end to end, or in a cache. Read by NVRTC
// too.
#pragma once

#include "mask/geometry.h"
#include "mask/integers.h"
#include "mask/pages.h"

namespace tilewise::mask {

// A cutting of every sequence's queries, or keys, into tiles that start at its origin.
struct Tiling {
  bool of_keys;
  int size;

  TILEWISE_INLINE int length(Slice slice) const { return of_keys ? slice.keys : slice.queries; }
  TILEWISE_INLINE int origin(Slice slice) const { return of_keys ? slice.first_key : slice.first_query; }

  // `count` tiles from `tile` on, cut to the sequence.
  TILEWISE_INLINE Interval span(Slice slice, int tile, int count = 1) const {
    return {tile * size, min((tile + count) * size, length(slice))};
  }
};

// Where a packed sequence's strips start, in words of 32 tiles. Only whole owned tiles get room for
// `words_per_strip`. Beside those, each sequence gets the room that one of its own strips needs, by the rule that gives
// tiles their ids. So many short sequences take little memory. See Sequences::spare_words.
TILEWISE_INLINE i64 first_word_of(int sequence, int owned_tiles_before, int visited_tiles_before, int words_per_strip,
                                  int spare_words) {
  return i64{owned_tiles_before} * words_per_strip + visited_tiles_before / kWordBits + i64{sequence} * spare_words;
}

struct PlacedTile {
  Slice slice;
  int tile;
  bool exists;
};

// The tiles of a batch entry have ids. Packed, those of sequence s start at origin / size + s: that leaves a few ids
// unused, but needs no sum over the sequences, and the host knows how many there are without reading any length.
//
// The packed tokens after the last sequence form one more, the padding, in which nothing is visible.
//
// With a cache only the queries are ever packed, and every sequence's keys start at 0.
struct Sequences {
  struct alignas(8) Origin {
    int query, key;
  };

  int queries, keys;  // in one batch entry of the tensors
  bool packed;
  int count;  // packed ones
  Integers cu_seqlens_q, cu_seqlens_k;
  Origin* origins;  // [count + 2]: those of the sequences and of the padding, then the end

  bool cached, paged;
  Integers lengths;  // its data is null without them
  Pages pages;

  // Whatever cu_seqlens hold, the origins rise and stay inside the tensors.
  template <class Team = Alone>
  TILEWISE_INLINE void find_origins() const {
    const auto later = [](Origin a, Origin b) { return Origin{max(a.query, b.query), max(a.key, b.key)}; };
    Origin latest{0, 0};
    for (int first = 0; first < count + 2; first += Team::kSize) {
      const int sequence = first + Team::rank();
      Origin own = sequence == 0 ? latest : Origin{queries, cached ? 0 : keys};
      if (sequence > 0 && sequence <= count) {
        own = {min(cu_seqlens_q.clamped(0, 0, 0, sequence), queries),
               cached ? 0 : min(cu_seqlens_k.clamped(0, 0, 0, sequence), keys)};
      }
      own = Team::scan(later(own, latest), later);
      if (sequence < count + 2) origins[sequence] = own;
      latest = Team::reduce(own, later);
    }
  }

  TILEWISE_INLINE Slice slice(int sequence, int head) const {
    if (!packed) return {sequence, head, queries, cached ? cached_keys(sequence) : keys, sequence, 0, 0};
    const Origin begin = origins[sequence];
    const Origin end = origins[sequence + 1];
    const int own_keys = !cached ? end.key - begin.key : sequence < count ? cached_keys(sequence) : 0;
    return {sequence, head, end.query - begin.query, own_keys, 0, begin.query, begin.key};
  }

  TILEWISE_INLINE int cached_keys(int sequence) const {
    return lengths.data == nullptr ? keys : min(lengths.clamped(0, 0, 0, sequence), keys);
  }

  // For a key inside the slice.
  TILEWISE_INLINE KeyRow row_of(Slice slice, int key) const {
    if (paged) return pages.row_of(slice.sequence, key);
    return {cached ? slice.sequence : slice.batch, slice.first_key + key};
  }

  // What each packed sequence gets beyond its share of the tokens. Keys in a cache have no share to go by.
  TILEWISE_INLINE int spare_words(int words_per_strip) const { return cached ? words_per_strip : 1; }

  TILEWISE_INLINE bool is_padding(Slice of) const { return packed && of.sequence == count; }

  TILEWISE_INLINE int tile_ids(Tiling tiling) const {
    const int tokens = tiling.of_keys ? keys : queries;
    return packed ? tokens / tiling.size + count + 1 : ceil_div(tokens, tiling.size);
  }

  TILEWISE_INLINE int first_tile_id(Slice of, Tiling tiling) const {
    return packed ? tiling.origin(of) / tiling.size + of.sequence : 0;
  }

  TILEWISE_INLINE PlacedTile locate(int batch, int head, Tiling tiling, int id) const {
    if (!packed) {
      const Slice own = slice(batch, head);
      return {own, id, !cached || id * tiling.size < tiling.length(own)};
    }
    Interval candidates{0, count + 1};
    while (candidates.end - candidates.begin > 1) {
      const int middle = (candidates.begin + candidates.end) / 2;
      const int origin = tiling.of_keys ? origins[middle].key : origins[middle].query;
      candidates =
          origin / tiling.size + middle <= id ? Interval{middle, candidates.end} : Interval{candidates.begin, middle};
    }
    const Slice found = slice(candidates.begin, head);
    const int tile = id - first_tile_id(found, tiling);
    return {found, tile, tile * tiling.size < tiling.length(found)};
  }
};

}  // namespace tilewise::mask
