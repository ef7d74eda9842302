#include "cpu/visits.h"

#include <bit>
#include <utility>

namespace tilewise::cpu {

Visits::Visits(const mask::Plan& plan, const Rows& rows, Order order)
    : plan_(plan), rows_(rows), order_(order), tiles_(plan.tiles.tiles_in(rows.slice)) {
  if (tiles_ == 0) return;
  if (plan.indices.given) tiles_ = ceil_div(plan.indices.count, kTile);
  // Leaves with a digest would take time in proportion to the keys.
  may_hide_ = plan.program.digest_tasks > 0;
  rows.for_each_entry(plan.tiles.heads_per_entry, [&](mask::Slice slice, Interval /*rows*/) {
    may_hide_ = may_hide_ || mask::cover(plan.program, slice, {rows.queries, {0, slice.keys}}).some_hidden;
  });
}

int Visits::count() const {
  int count = 0;
  for (int index = 0; index < words(); ++index) count += bit_count(word(index).visited);
  return count;
}

mask::TileWord Visits::word(int index) const {
  const u32 all = mask::word_of({0, tiles_}, index * kWordBits);
  if (plan_.indices.given || !may_hide_) return {all, all};
  u32 visited = 0, full = all;
  rows_.for_each_entry(plan_.tiles.heads_per_entry, [&](mask::Slice slice, Interval /*rows*/) {
    const mask::TileWord own = word_of_head(slice, index);
    visited |= own.visited;
    full &= own.visited & ~own.partial;
  });
  return {visited, visited & ~full};
}

// The count decides how few queries are split, so it must be as exact as a packed call's, whose plan is stored. That of
// a single leaf without tensors always is.
mask::TileWord Visits::word_of_head(mask::Slice slice, int index) const {
  const int strip = rows_.queries.begin / plan_.tiles.owned.size;
  mask::TileWord word = mask::tile_word(plan_, slice, strip, index);
  if (plan_.tiles.stored || plan_.program.leaves.size() == 1 || slice.queries > kFewQueries) return word;
  for (u32 doubtful = word.partial; doubtful != 0;) {
    const int bit = pop_lowest(doubtful);
    const mask::Rect tile = plan_.tiles.rect(slice, strip, index * kWordBits + bit);
    if (!mask::inspect(plan_.program, slice, tile).some_visible) word.visited ^= 1U << bit;
  }
  return word;
}

Visits::PlacedWord Visits::word_at(int step) const {
  if (order_ == Order::rising) return {step * kWordBits, word(step)};
  const int index = step == 0 ? 0 : words() - step;
  mask::TileWord tiles = word(index);
  if (index == 0) tiles.visited &= step == 0 ? 1U : ~1U;
  return {index * kWordBits, tiles};
}

KeyList Visits::keys_of(int tile) const {
  return plan_.indices.given ? KeyList(plan_.indices, rows_, tile)
                             : KeyList(plan_.tiles.visited.span(rows_.slice, tile));
}

Visits::Walk::Walk(const Visits& visits, Interval ranks) : visits_(&visits), ranks_(ranks) {
  find_tile();
  while (!done() && rank_ < ranks.begin) advance();
}

void Visits::Walk::advance() {
  word_.tiles.visited ^= 1U << bit();
  ++rank_;
  find_tile();
}

int Visits::Walk::bit() const {
  const u32 visited = word_.tiles.visited;
  return visits_->order_ == Order::rising ? std::countr_zero(visited) : bit_width(visited) - 1;
}

// Passes over the words that are empty, or lie wholly before the ranks.
void Visits::Walk::find_tile() {
  u32& visited = word_.tiles.visited;
  if (rank_ >= ranks_.end) {
    visited = 0;
    return;
  }
  while (visited == 0 && step_ < visits_->steps()) {
    word_ = visits_->word_at(step_++);
    if (rank_ + bit_count(visited) <= ranks_.begin) rank_ += bit_count(std::exchange(visited, 0));
  }
}

}  // namespace tilewise::cpu
