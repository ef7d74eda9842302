// Leaves that look visibility up in a table: of elements, of blocks, or of blocks and then elements.
//
// Indices are clamped. That broadcasts, and keeps a packed sequence that outgrows its table, an error that a GPU cannot
// report, inside it.
#pragma once

#include "mask/geometry.h"
#include "mask/integers.h"
#include "mask/sequences.h"

namespace tilewise::mask {

// Whether each value of a table is nonzero. Planning has to read them all anyway, and packs them, so that kernels load
// one word where they would have loaded 32 values of any type and stride.
struct BitTable {
  Integers values;
  int rows, columns;
  Digest<u32> words;  // [ceil(rows / 32), columns]
  int list_length;    // unless 0, a row of `values` instead lists so many columns that are set, or are out of range

  template <class Team>
  TILEWISE_INLINE void digest(i64 first, i64 step) const {
    if (list_length > 0) return digest_lists<Team>(first, step);
    for (i64 begin = first * kWordBits; begin < words.size(); begin += step * kWordBits) {
      for (i64 index = begin + Team::rank(); index < min(begin + kWordBits, words.size()); index += Team::kSize) {
        const auto place = words.place(index);
        const int row = static_cast<int>(place.index / columns) * kWordBits;
        const i64 top = values.offset(place.sequence, place.entry, row, static_cast<int>(place.index % columns));
        words.data[index] = values.with_elements([&](const auto* elements) {
          if (rows == 1) return elements[top] != 0 ? ~0U : 0U;
          u32 word = 0;
          for (int bit = 0; bit < kWordBits; ++bit) {
            word |= (elements[top + min(bit, rows - 1 - row) * values.stride[2]] != 0 ? 1U : 0U) << bit;
          }
          return word;
        });
      }
    }
  }

  // One team has all the words of 32 rows, so that no other clears what it has set.
  template <class Team>
  TILEWISE_INLINE void digest_lists(i64 first, i64 step) const {
    for (i64 begin = first * columns; begin < words.size(); begin += step * columns) {
      for (int column = Team::rank(); column < columns; column += Team::kSize) words.data[begin + column] = 0;
      Team::sync();
      const auto place = words.place(begin);
      const int top = static_cast<int>(place.index / columns) * kWordBits;
      for (int row = top; row < min(top + kWordBits, rows); ++row) {
        for (int index = Team::rank(); index < list_length; index += Team::kSize) {
          const i64 column = values.at(place.sequence, place.entry, row, index);
          if (column >= 0 && column < columns)
            Team::set_bits(words.data[begin + column], rows == 1 ? ~0U : 1U << (row - top));
        }
      }
    }
  }

  // Rows 32 * index and on, of one column.
  TILEWISE_INLINE u32 word(Slice slice, int index, int column) const {
    const u32* row =
        words.of(slice.sequence, values.entry_of(slice.head)) + i64{min(index, (rows - 1) / kWordBits)} * columns;
    return row[clamp(column, 0, columns - 1)];
  }

  TILEWISE_INLINE bool at(Slice slice, int row, int column) const {
    return (word(slice, row / kWordBits, column) >> (row & 31) & 1) != 0;
  }
};

// A bool for each element.
struct Dense {
  enum class Columns : u8 {
    tokens,     // of k
    positions,  // in each sequence, for indices
    last_keys   // of each sequence, for a tree. The earlier ones are visible, and the rows too are the sequence's own
  };

  BitTable keep;
  Columns columns;

  template <class Team>
  TILEWISE_INLINE void digest(Team /*team*/, i64 first, i64 step) const {
    keep.digest<Team>(first, step);
  }

  TILEWISE_INLINE int column_of(Slice slice, int key) const {
    if (columns == Columns::last_keys) return key - (slice.keys - slice.queries);
    return columns == Columns::tokens ? slice.first_key + key : key;
  }

  TILEWISE_INLINE Cover cover(Slice slice, Rect rect) const { return {true, column_of(slice, rect.keys.end - 1) >= 0}; }

  template <int Words>
  TILEWISE_INLINE Bits<Words> column(Slice slice, int key, int first_query) const {
    const int column = column_of(slice, key);
    const u32 before_tree = column < 0 ? ~0U : 0U;
    return Bits<Words>::cut((columns == Columns::last_keys ? 0 : slice.first_query) + first_query, [&](int first_word) {
      return Bits<Words + 1>::from([&](int i) { return before_tree | keep.word(slice, first_word + i, column); });
    });
  }
};

TILEWISE_INLINE Interval blocks_of(Interval tokens, int size) {
  return {tokens.begin / size, ceil_div(tokens.end, size)};
}

// Joins cover_of(row, column) over a rectangle of blocks.
template <class CoverOf>
TILEWISE_INLINE Cover cover_of_blocks(Interval rows, Interval columns, CoverOf cover_of) {
  // Many blocks are left to `inspect`, which a whole warp shares.
  constexpr int kMostBlocksToRead = 64;
  if (i64{rows.end - rows.begin} * (columns.end - columns.begin) > kMostBlocksToRead) return {true, true};
  Cover found{false, false};
  for (int row = rows.begin; row < rows.end && !found.mixed(); ++row) {
    for (int column = columns.begin; column < columns.end; ++column) found = Cover::join(found, cover_of(row, column));
  }
  return found;
}

// A bool for each block of any size.
struct Blocks {
  // How one side is cut into blocks.
  struct Grid {
    Divisor size;
    int offset;

    TILEWISE_INLINE int block_of(int token) const { return size.into(token + offset); }
    TILEWISE_INLINE Interval blocks_of(Interval tokens) const {
      return {block_of(tokens.begin), block_of(tokens.end - 1) + 1};
    }
  };

  BitTable keep;
  Grid queries, keys;

  template <class Team>
  TILEWISE_INLINE void digest(Team /*team*/, i64 first, i64 step) const {
    keep.digest<Team>(first, step);
  }

  TILEWISE_INLINE Cover cover(Slice slice, Rect rect) const {
    return cover_of_blocks(queries.blocks_of(rect.queries), keys.blocks_of(rect.keys), [&](int row, int column) {
      const bool kept = keep.at(slice, row, column);
      return Cover{kept, !kept};
    });
  }

  template <int Words>
  TILEWISE_INLINE Bits<Words> column(Slice slice, int key, int first_query) const {
    const Interval rows = queries.blocks_of({first_query, min(first_query + Words * kWordBits, slice.queries)});
    auto bits = Bits<Words>::all(keep.at(slice, rows.begin, keys.block_of(key)));
    // Each further block overrides the bits from its start on. Most tiles have none.
    TILEWISE_ROLLED
    for (int row = rows.begin + 1; row < rows.end; ++row) {
      const auto onwards = Bits<Words>::of({row * queries.size.value - queries.offset, kMaxLength}, first_query);
      bits = keep.at(slice, row, keys.block_of(key)) ? bits | onwards : bits & ~onwards;
    }
    return bits;
  }
};

// The blocks that a gate's threshold leaves: a bit for each, in every batch entry and head. See mask/gate.h.
struct KeptBlocks {
  static constexpr int kSize = 128;

  u32* words;  // [batch, heads, words_per_set]
  i64 words_per_set;
  int words_per_row, spare_words, heads;
  bool packed;

  TILEWISE_INLINE u32* row(Slice slice, int index) const {
    const i64 first = packed ? first_word_of(slice.sequence, slice.first_query / kSize, slice.first_key / kSize,
                                             words_per_row, spare_words)
                             : 0;
    return words + (i64{slice.batch} * heads + slice.head) * words_per_set + first + i64{index} * words_per_row;
  }

  TILEWISE_INLINE bool at(Slice slice, int index, int column) const {
    return (row(slice, index)[column / kWordBits] >> (column & 31) & 1) != 0;
  }

  TILEWISE_INLINE Cover cover(Slice slice, Rect rect) const {
    return cover_of_blocks(blocks_of(rect.queries, kSize), blocks_of(rect.keys, kSize), [&](int index, int column) {
      const bool kept = at(slice, index, column);
      return Cover{kept, !kept};
    });
  }

  template <int Words>
  TILEWISE_INLINE Bits<Words> column(Slice slice, int key, int first_query) const {
    return Bits<Words>::from([&](int i) {
      return at(slice, min(first_query + i * kWordBits, slice.queries - 1) / kSize, key / kSize) ? ~0U : 0U;
    });
  }
};

// As Mask::BitTiles.
struct BitTiles {
  static constexpr int kSize = 128;
  static constexpr int kHidden = -1;
  static constexpr int kVisible = -2;

  Integers codes;
  int rows, columns;
  const u32* bitmaps;  // [count, kSize keys, kSize / 32]
  int count;

  TILEWISE_INLINE i64 code_at(Slice slice, int row, int column) const {
    return codes.at(slice.sequence, codes.entry_of(slice.head), min(row, rows - 1), min(column, columns - 1));
  }

  TILEWISE_INLINE Cover cover(Slice slice, Rect rect) const {
    return cover_of_blocks(blocks_of(rect.queries, kSize), blocks_of(rect.keys, kSize), [&](int row, int column) {
      const i64 code = code_at(slice, row, column);
      return Cover{code != kHidden, code != kVisible};
    });
  }

  template <int Words>
  TILEWISE_INLINE Bits<Words> column(Slice slice, int key, int first_query) const {
    return Bits<Words>::from([&](int i) {
      const int query = first_query + i * kWordBits;
      const i64 code = code_at(slice, query / kSize, key / kSize);
      if (code < 0 || code >= count) return code == kVisible ? ~0U : 0U;
      return bitmaps[((code * kSize + key % kSize) * kSize + query % kSize) / kWordBits];
    });
  }
};

}  // namespace tilewise::mask
