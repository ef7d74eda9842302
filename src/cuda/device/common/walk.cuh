// A warp's walk along the tiles that the plan gives a strip. All lanes follow the same path, and have the same state.
#pragma once

#include "cuda/device/common/strip.cuh"

namespace tilewise::cuda {

struct alignas(16) Step {
  int tile;            // -1 after the last
  int head;            // of the queries. Backward, a strip is walked once for each head of its group
  int previous_strip;  // for an ordered backward pass: the one that adds to this tile of dQ just before, or -1
  int partial;

  TILEWISE_INLINE bool exists() const { return tile >= 0; }
  TILEWISE_INLINE int first_token() const {
    return exists() ? tile * (Variant::kBackward ? kQueryTiling : kKeyTiling).size : kNowhere;
  }
};

class alignas(16) StripWalk {
 public:
  StripWalk() = default;

  TILEWISE_INLINE StripWalk(const WorkList& work, WorkList::Item item, mask::PlacedTile strip)
      : StripWalk(strip, item.part, item.parts, Variant::kBackward ? work.group : 1) {
    if (!Variant::kHopper || !Variant::kBackward || !work.splits_heads) return;
    const auto heads_before = [&](u32 part) { return static_cast<int>(part * work.group / item.parts); };
    const u32 own = item.part % item.parts;
    slice_.head += heads_before(own);
    heads_left_ = heads_before(own + 1) - heads_before(own);
    parts_ = 1;
  }

  // It starts past the end of the head before the first.
  TILEWISE_INLINE StripWalk(mask::PlacedTile strip, int part, u32 parts, int heads = 1)
      : word_{},
        first_tile_(kNowhere),
        busy_words_(0),
        dealt_(0),
        heads_left_(heads),
        slice_(strip.slice),
        strip_(strip.tile),
        part_(part),
        parts_(parts) {
    --slice_.head;
  }

  TILEWISE_INLINE Step next(const PlanView& plan) {
    TILEWISE_ROLLED
    while (word_.visited == 0) {
      if (busy_words_ != 0) {
        take_word(plan);
      } else if (!take_span(plan)) {
        return {-1, slice_.head, -1, 0};
      }
    }
    const int bit = pop_lowest(word_.visited);
    const int tile = first_tile_ + bit;
    return {tile, slice_.head, Variant::kOrdered ? next_visitor(plan, tile) : -1,
            static_cast<int>(word_.partial >> bit & 1)};
  }

  TILEWISE_INLINE mask::Slice slice(const mask::TileMap& tiles, int head) const {
    return with_constants(tiles, slice_, head);
  }
  TILEWISE_INLINE int strip() const { return strip_; }
  TILEWISE_INLINE int part() const { return part_; }

 private:
  // The lanes look at 32 words at once, so gaps cost little.
  static constexpr int kSpan = kWarp * mask::kWordBits;
  static constexpr int kLargestPlanTile = 128;  // of a grouped pass

  TILEWISE_INLINE mask::Slice slice(const PlanView& plan) const { return slice(plan.tiles, slice_.head); }
  TILEWISE_INLINE int span_start() const { return first_tile_ & -kSpan; }

  // Returns whether there is another.
  TILEWISE_INLINE bool take_span(const PlanView& plan) {
    const int tiles = plan.tiles.tiles_in(slice(plan));
    first_tile_ = span_start() + kSpan;
    if (first_tile_ >= tiles) {
      if (heads_left_ == 0) return false;
      --heads_left_;
      ++slice_.head;
      first_tile_ = 0;
    }
    const int own = first_tile_ + lane_index() * mask::kWordBits;
    busy_words_ =
        lanes_where(own < tiles && (plan.tiles.stored ? stored_word(plan, strip_, own).visited != 0
                                                      : cover(plan, strip_, own, mask::kWordBits).some_visible));
    return true;
  }

  TILEWISE_INLINE void take_word(const PlanView& plan) {
    first_tile_ = span_start() + pop_lowest(busy_words_) * mask::kWordBits;
    word_ = plan.tiles.stored ? stored_word(plan, strip_, first_tile_) : classify(plan);
    if (part_ == WorkList::kWhole) return;

    // The parts of a split strip take its visited tiles in turn, which balances them under any mask.
    // Fixed splits go by position instead, since another batch may have a plan of other tiles.
    const u32 place = Variant::kFixedSplits ? (first_tile_ + lane_index()) * kKeyTiling.size / kLargestPlanTile
                                            : dealt_ + bit_count(word_.visited & ~bits_from(lane_index()));
    dealt_ += bit_count(word_.visited);
    word_.visited &= lanes_where((place + part_) % parts_ == 0);
  }

  TILEWISE_INLINE mask::TileWord classify(const PlanView& plan) const {
    const int tile = first_tile_ + lane_index();
    const mask::Cover found = tile < plan.tiles.tiles_in(slice(plan)) ? cover(plan, strip_, tile) : mask::Cover{};
    return {lanes_where(found.some_visible),
            lanes_where(plan.tiles.is_partial(plan.tiles.rect(slice(plan), strip_, tile), found))};
  }

  TILEWISE_INLINE mask::TileWord stored_word(const PlanView& plan, int strip, u32 tile) const {
    const auto word_of = [&](int head) {
      return plan.tiles.words_of(slice(plan.tiles, head), strip)[tile / mask::kWordBits];
    };
    mask::TileWord all = word_of(slice_.head);
    if constexpr (Variant::kGrouped) {
      const int alike = plan.tiles.heads_per_entry.value;
      for (int head = alike; head < plan.heads; head += alike) {
        const mask::TileWord more = word_of(slice_.head + head);
        all = {all.visited | more.visited, all.partial | more.partial | (all.visited ^ more.visited)};
      }
    }
    return all;
  }

  TILEWISE_INLINE mask::Cover cover(const PlanView& plan, int strip, int tile, int count = 1) const {
    return mask::cover(plan.program, slice(plan), plan.tiles.rect(slice(plan), strip, tile, count));
  }

  // The nearest strip after this one that visits the tile too, or -1.
  TILEWISE_INLINE int next_visitor(const PlanView& plan, int tile) const {
    const mask::TileMap& tiles = plan.tiles;
    const mask::Slice slice = this->slice(plan);
    const int strips = ceil_div(tiles.owned.length(slice), tiles.owned.size);
    const auto visits = [&](int other) -> bool {
      if (!tiles.stored) return cover(plan, other, tile).some_visible;
      return stored_word(plan, other, tile).visited >> tile % mask::kWordBits & 1;
    };
    // Rules out the strips from `first` on, so that the search for none does not take the length of the sequence.
    const auto none_from = [&](int first) {
      if (tiles.stored) return tiles.last_strip(slice, tile) < first;
      const mask::Rect rest{tiles.visited.span(slice, tile), tiles.owned.span(slice, first, strips - first)};
      return !mask::cover(plan.program, slice, rest).some_visible;
    };
    TILEWISE_ROLLED
    for (int first = strip_ + 1; first < strips; first += kWarp) {
      if (first > strip_ + 1 && none_from(first)) break;
      const int own = first + lane_index();
      if (u32 visitors = lanes_where(own < strips && visits(own))) return first + pop_lowest(visitors);
    }
    return -1;
  }

  mask::TileWord word_;  // its tiles that are still to come
  int first_tile_;       // of `word_`
  u32 busy_words_;       // those of the span that are still to come
  u32 dealt_;
  int heads_left_;
  mask::Slice slice_;
  int strip_, part_;
  u32 parts_;
};

}  // namespace tilewise::cuda
