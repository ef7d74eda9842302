#include "cpu/tile_mask.h"

#include <bit>

namespace tilewise::cpu {

TileMask::TileMask(const mask::Plan& plan, const Rows& rows, const KeyList& keys, bool partial)
    : queries_(rows.count()), keys_(keys.count), partial_(partial) {
  if (!partial) return;
  // That hides the lanes past the last key too.
  for (auto& words : words_) std::ranges::fill(words, 0);
  if (length_of(rows.queries) <= kFewQueries) {
    draw_few_queries(plan, rows, keys);
    return;
  }
  const auto own = mask::Bits<kWords>::of(rows.queries, rows.queries.begin);
  for (int key = 0; key < keys_; ++key) {
    const auto bits = own & mask::column<kWords>(plan.program, rows.slice, keys.position[key], rows.queries.begin);
    for (int word = 0; word < kWords; ++word) words_[word][key] = bits.word[word];
  }
}

// The queries lie within one word of the mask's. Heads that share the mask get copies of its bits, by a multiplication.
void TileMask::draw_few_queries(const mask::Plan& plan, const Rows& rows, const KeyList& keys) {
  using RowBits = unsigned __int128;
  static_assert(sizeof(RowBits) == kWords * sizeof(u32));
  const int shift = rows.queries.begin % kWordBits, first = rows.queries.begin - shift;
  const u32 wanted = mask::word_of(rows.queries, first);
  rows.for_each_entry(plan.tiles.heads_per_entry, [&](mask::Slice slice, Interval sharing) {
    RowBits copies = 0;
    for (int row = sharing.begin; row < sharing.end; row += length_of(rows.queries)) copies |= RowBits{1} << row;
    for (int key = 0; key < keys_; ++key) {
      const u32 own = (mask::column<1>(plan.program, slice, keys.position[key], first).word[0] & wanted) >> shift;
      const RowBits bits = own * copies;
      for (int word = 0; word < kWords; ++word) words_[word][key] |= static_cast<u32>(bits >> word * kWordBits);
    }
  });
}

void TileMask::drop_unseen(KeyList& keys) {
  if (!partial_) return;
  keys_ = 0;
  for (int key = 0; key < keys.count; ++key) {
    u32 seeing = 0;
    for (auto& words : words_) seeing |= words[keys_] = words[key];
    keys.position[keys_] = keys.position[key];
    keys_ += seeing == 0 ? 0 : 1;
  }
  keys.consecutive &= keys_ == keys.count;
  keys.count = keys_;
}

Interval TileMask::keys_seen_by(Interval queries) const {
  Interval keys{0, keys_};
  if (!partial_) return keys;
  const int word = queries.begin / kWordBits;
  const u32 panel = mask::word_of(queries, word * kWordBits);
  while (keys.begin < keys.end && (words_[word][keys.begin] & panel) == 0) ++keys.begin;
  while (keys.begin < keys.end && (words_[word][keys.end - 1] & panel) == 0) --keys.end;
  return keys;
}

Interval TileMask::queries_seeing(Interval keys) const {
  if (!partial_) return {0, queries_};
  Interval queries{0, 0};
  for (int word = 0; word < kWords; ++word) {
    u32 seeing = 0;
    for (int key = keys.begin; key < keys.end; ++key) seeing |= words_[word][key];
    if (seeing == 0) continue;
    if (queries.end == 0) queries.begin = word * kWordBits + std::countr_zero(seeing);
    queries.end = word * kWordBits + bit_width(seeing);
  }
  return queries;
}

void TileMask::hide_in_query_panel(const Kernels& kernels, const Matrix& scores, Interval keys,
                                   Interval queries) const {
  if (partial_) kernels.hide_by_row(scores, &words_[queries.begin / kWordBits][keys.begin], queries.begin % kWordBits);
}

void TileMask::hide_in_key_panel(const Kernels& kernels, const Matrix& scores, Interval queries, Interval keys) const {
  if (!partial_) return;
  for (int first = queries.begin; first < queries.end;) {
    const int word = first / kWordBits;
    const int end = min((word + 1) * kWordBits, queries.end);
    kernels.hide_by_column(scores.rows_in({first - queries.begin, end - queries.begin}), &words_[word][keys.begin],
                           first % kWordBits);
    first = end;
  }
}

}  // namespace tilewise::cpu
