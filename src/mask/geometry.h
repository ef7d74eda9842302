// Regions of the score matrix, and the two answers that a mask gives about them. Read by NVRTC too.
#pragma once

#include "core/portable.h"

namespace tilewise::mask {

// One score matrix: that of a sequence and a query head. Positions in it count from the sequence's first tokens.
struct Slice {
  int sequence, head;
  int queries, keys;
  int batch, first_query, first_key;  // where those tokens are in the tensors
};

struct Interval {
  int begin, end;

  bool operator==(const Interval&) const = default;
  TILEWISE_INLINE bool contains(Interval other) const { return begin <= other.begin && other.end <= end; }
  TILEWISE_INLINE bool overlaps(Interval other) const { return max(begin, other.begin) < min(end, other.end); }
};

// Never empty, and always inside its slice.
struct Rect {
  Interval queries, keys;
};

// What a rectangle may hold. A wrong `true` only costs time; a `false` is certain.
struct Cover {
  bool some_visible, some_hidden;

  TILEWISE_INLINE bool mixed() const { return some_visible && some_hidden; }

  // For two regions together.
  TILEWISE_INLINE static Cover join(Cover a, Cover b) {
    return {a.some_visible || b.some_visible, a.some_hidden || b.some_hidden};
  }

  // For two masks over one region.
  TILEWISE_INLINE Cover operator&(Cover other) const {
    return {some_visible && other.some_visible, some_hidden || other.some_hidden};
  }
  TILEWISE_INLINE Cover operator|(Cover other) const { return ~(~*this & ~other); }
  TILEWISE_INLINE Cover operator~() const { return {some_hidden, some_visible}; }
};

// Planning steps are written for a team of threads that share a loop and then combine their results, so that one source
// serves a warp and a CPU thread. This is the team of one.
struct Alone {
  static constexpr int kSize = 1;

  TILEWISE_INLINE static int rank() { return 0; }

  // A bit for each rank.
  TILEWISE_INLINE static u32 ballot(bool condition) { return condition ? 1 : 0; }

  // Afterwards, each rank sees what the others have written.
  TILEWISE_INLINE static void sync() {}

  // Other ranks may do so to the same word at once.
  TILEWISE_INLINE static void set_bits(u32& word, u32 bits) { word |= bits; }

  // Adds to a total, and returns what it was. On a GPU, other teams may do so at once.
  TILEWISE_INLINE static u64 take(u64& total, u64 count) { return (total += count) - count; }

  // Of 32 x 32 bits, whose rows the ranks share out.
  TILEWISE_INLINE static void transpose(u32 (&rows)[32]) {
    u32 low = 0x0000FFFF;
    for (int size = 16; size > 0; size /= 2, low ^= low << size) {
      for (int row = 0; row < 32; row = (row + size + 1) & ~size) {
        const u32 difference = (rows[row] >> size ^ rows[row + size]) & low;
        rows[row] ^= difference << size;
        rows[row + size] ^= difference;
      }
    }
  }

  template <class T, class Combine>
  TILEWISE_INLINE static T reduce(T value, Combine /*combine*/) {
    return value;
  }

  // Over the ranks up to and including this one.
  template <class T, class Combine>
  TILEWISE_INLINE static T scan(T value, Combine /*combine*/) {
    return value;
  }
};

constexpr int kWordBits = 32;

// The positions of `interval` among the 32 from `first` on.
TILEWISE_INLINE u32 word_of(Interval interval, int first) {
  return bits_from(interval.begin - first) & ~bits_from(interval.end - first);
}

// One bit for each of 32 * Words consecutive queries.
template <int Words>
struct Bits {
  u32 word[Words];

  template <class MakeWord>
  TILEWISE_INLINE static Bits from(MakeWord make_word) {
    Bits bits;
    TILEWISE_UNROLL
    for (int i = 0; i < Words; ++i) bits.word[i] = make_word(i);
    return bits;
  }

  TILEWISE_INLINE static Bits all(bool set) {
    return from([&](int) { return set ? ~0U : 0U; });
  }

  TILEWISE_INLINE static Bits of(Interval interval, int first) {
    const Interval from_first{interval.begin - first, interval.end - first};
    return from([&](int i) { return word_of(from_first, i * kWordBits); });
  }

  // The bits from position `first` on of a longer row, of which words_from(i) gives Words + 1 words from word i on.
  template <class WordsFrom>
  TILEWISE_INLINE static Bits cut(int first, WordsFrom words_from) {
    const Bits<Words + 1> row = words_from(first / kWordBits);
    return from(
        [&](int i) { return static_cast<u32>((u64{row.word[i + 1]} << kWordBits | row.word[i]) >> (first & 31)); });
  }

  TILEWISE_INLINE bool any() const {
    u32 all = 0;
    TILEWISE_UNROLL
    for (int i = 0; i < Words; ++i) all |= word[i];
    return all != 0;
  }

  TILEWISE_INLINE Bits operator&(const Bits& other) const {
    return from([&](int i) { return word[i] & other.word[i]; });
  }
  TILEWISE_INLINE Bits operator|(const Bits& other) const {
    return from([&](int i) { return word[i] | other.word[i]; });
  }
  TILEWISE_INLINE Bits operator~() const {
    return from([&](int i) { return ~word[i]; });
  }
};

}  // namespace tilewise::mask
