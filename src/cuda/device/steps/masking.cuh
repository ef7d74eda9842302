// The visible elements of a partial tile, as bits in shared memory.
#pragma once

#include "cuda/device/steps/fragment.cuh"
#include "mask/program.h"

namespace tilewise::cuda {

// Its rows are those of the scores: queries, or keys if ByKey.
template <int Queries, int Keys, bool ByKey>
class alignas(16) Bitmap {
  static constexpr int kQueryWords = Queries / mask::kWordBits;
  static constexpr int kKeyWords = ceil_div(Keys, mask::kWordBits);
  static constexpr int kRows = ByKey ? Keys : Queries;
  static constexpr int kColumns = ByKey ? Queries : Keys;
  static constexpr int kWords = ByKey ? kQueryWords : kKeyWords;
  static constexpr int kWholeWords = kColumns / mask::kWordBits;

 public:
  // A warp draws one of so many pieces of the keys, a key per lane.
  template <int Pieces, class Program>
  TILEWISE_INLINE void draw(const Program& program, mask::Slice slice, int first_query, int first_key, int piece) {
    constexpr int kTurns = ceil_div(kKeyWords, Pieces);
    const auto key_at = [&](int turn) { return (turn * Pieces + piece) * mask::kWordBits + lane_index(); };
    mask::Bits<kQueryWords> seen_by[kTurns] = {};
    // Asked once here, this leaves no branch between the keys, which can then share their arithmetic.
    if (mask::has_columns(slice, first_query)) {
      TILEWISE_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        seen_by[turn] = mask::column<kQueryWords>(program, slice, first_key + key_at(turn), first_query);
      }
    }
    TILEWISE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (kKeyWords % Pieces != 0 && turn * Pieces + piece >= kKeyWords) break;
      TILEWISE_UNROLL
      for (int i = 0; i < kQueryWords; ++i) {
        if constexpr (ByKey) {
          set_word(key_at(turn), i, seen_by[turn].word[i]);
        } else {
          set_word(i * mask::kWordBits + lane_index(), turn * Pieces + piece, transpose_bits(seen_by[turn].word[i]));
        }
      }
    }
  }

  // Sets the hidden elements among a warp's rows to `replacement`.
  TILEWISE_INLINE void hide(Fragment<kColumns>& scores, int first_row, float replacement) const {
    // A lane owns two bits of each byte. It closes the gaps, four words into one, and tests the bits in rising order:
    // that compiles to one instruction (R2P) for most of a byte.
    const u32 own_bits = 0x03030303U << lane_column();
    TILEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_row(half);
      TILEWISE_UNROLL
      for (int first = 0; first < kWords; first += 4) {
        u32 visible = 0;
        TILEWISE_UNROLL
        for (int i = first; i < min(first + 4, kWords); ++i) visible |= rotate_left(word(row, i) & own_bits, i % 4 * 2);
        visible = rotate_left(visible, -lane_column());
        TILEWISE_UNROLL
        for (int bit = 0; bit < 32; ++bit) {
          const int column = (first + bit % 8 / 2) * mask::kWordBits + bit / 8 * 8 + bit % 2;
          if (column < kColumns && !(visible >> bit & 1)) scores.at(half, column) = replacement;
        }
      }
    }
  }

 private:
  // A row may end in half a word. Those halves follow all whole words, since the widest tiles leave no room to pad.
  TILEWISE_INLINE static bool is_whole(int index) { return kWords == kWholeWords || index < kWholeWords; }

  TILEWISE_INLINE u32 word(int row, int index) const {
    return is_whole(index) ? words_[row * kWholeWords + index]
                           : reinterpret_cast<const u16*>(words_ + kRows * kWholeWords)[row];
  }

  TILEWISE_INLINE void set_word(int row, int index, u32 bits) {
    if (is_whole(index)) {
      words_[row * kWholeWords + index] = bits;
    } else {
      reinterpret_cast<u16*>(words_ + kRows * kWholeWords)[row] = bits;
    }
  }

  u32 words_[kRows * kColumns / mask::kWordBits];
};

}  // namespace tilewise::cuda
