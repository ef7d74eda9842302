#pragma once

#include <bit>
#include <utility>

#include "cpu/key_list.h"

namespace tilewise::cpu {

// The tiles that some of the rows see, in the order in which they visit them: those of the plan, or all tiles of the
// indices. A tile's rank is its place in that order.
class Visits {
 public:
  static constexpr Interval kAll{0, kMaxLength};

  // The sooner a row meets its large weights, the more it can skip. Models give them to the first keys and the latest,
  // so `likely_first` takes the first tile and then goes back from the last.
  enum class Order : u8 { rising, likely_first };

  Visits(const mask::Plan& plan, const Rows& rows, Order order);

  int count() const;

  // Calls visit(keys, partial) for the tiles of these ranks.
  template <class Visit>
  void for_each(Interval ranks, Visit visit) const {
    int rank = 0;
    for (int step = 0; step < steps() && rank < ranks.end; ++step) {
      auto [first, tiles] = word_at(step);
      if (rank + bit_count(tiles.visited) <= ranks.begin) rank += bit_count(std::exchange(tiles.visited, 0));
      for (; tiles.visited != 0 && rank < ranks.end; ++rank) {
        const int bit = order_ == Order::rising ? std::countr_zero(tiles.visited) : bit_width(tiles.visited) - 1;
        tiles.visited ^= 1U << bit;
        if (rank >= ranks.begin) visit(keys_of(first + bit), may_hide_ && (tiles.partial >> bit & 1) != 0);
      }
    }
  }

 private:
  struct PlacedWord {
    int first_tile;
    mask::TileWord tiles;
  };

  int words() const { return ceil_div(tiles_, kWordBits); }
  int steps() const { return words() + (order_ == Order::likely_first && tiles_ > 0 ? 1 : 0); }
  mask::TileWord word(int index) const;
  mask::TileWord word_of_head(mask::Slice slice, int index) const;
  PlacedWord word_at(int step) const;
  KeyList keys_of(int tile) const;

  const mask::Plan& plan_;
  Rows rows_;
  Order order_;
  int tiles_;
  bool may_hide_ = false;  // if not, a short tile and a tile of indices need no bits
};

}  // namespace tilewise::cpu
