#pragma once

#include "cpu/key_list.h"

namespace tilewise::cpu {

// The tiles that some of the rows see, in the order in which they visit them: those of the plan, or all tiles of the
// indices. A tile's rank is its place in that order.
class Visits {
  struct PlacedWord {
    int first_tile;
    mask::TileWord tiles;
  };

 public:
  static constexpr Interval kAll{0, kMaxLength};

  // The sooner a row meets its large weights, the more it can skip. Models give them to the first keys and the latest,
  // so `likely_first` takes the first tile and then goes back from the last.
  enum class Order : u8 { rising, likely_first };

  Visits(const mask::Plan& plan, const Rows& rows, Order order);

  int count() const;

  // Goes through the tiles of some ranks.
  class Walk {
   public:
    Walk(const Visits& visits, Interval ranks);

    bool done() const { return word_.tiles.visited == 0; }
    void advance();

    // These tell of the tile at hand. Its turn rises along a walk, and is the same in all walks of one order.
    KeyList keys() const { return visits_->keys_of(tile()); }
    bool partial() const { return visits_->may_hide_ && (word_.tiles.partial >> bit() & 1) != 0; }
    int turn() const { return visits_->order_ == Order::rising || tile() == 0 ? tile() : kMaxLength - tile(); }

   private:
    int bit() const;
    int tile() const { return word_.first_tile + bit(); }
    void find_tile();

    const Visits* visits_;
    Interval ranks_;
    int rank_ = 0, step_ = 0;
    PlacedWord word_{};  // its tiles from rank_ on
  };

 private:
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
