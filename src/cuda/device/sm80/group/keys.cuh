// The keys of a grouped strip's visits: their positions, who sees them, and where they lie. Every warp works this out
// for itself, with a lane for each key.
#pragma once

#include "cuda/device/common/walk.cuh"
#include "cuda/device/sm80/tile.cuh"
#include "cuda/device/steps/tile_terms.cuh"

namespace tilewise::cuda {

constexpr int kKeysPerLane = kKeys / kWarp;

// A value for each key of a visit.
template <class T>
struct PerKey {
  T of_lane[kKeysPerLane];

  // Of key first + more, where `first` is a constant and both lie in one lane's share.
  TILEWISE_INLINE T at(int first, int more) const { return from_lane(of_lane[first / kWarp], first % kWarp + more); }
  TILEWISE_INLINE T at(Place place) const { return at(place.column, lane_column()); }
};

// What a block knows of its rows.
struct GroupView {
  const GroupParams& params;
  PlanView plan;
  RowTile tile;
  int first_row;  // this warp's

  TILEWISE_INLINE RowTile::Row row(int index) const { return tile.row(index, params.list.group); }
  TILEWISE_INLINE int key_head() const { return params.list.group.into(tile.slice.head); }

  TILEWISE_INLINE mask::Slice slice(int head) const {
    mask::Slice own = tile.slice;
    own.head = head;
    return own;
  }

  // The keys or, if there are any, the indices. The padding has no entry in those, whatever keys it has.
  TILEWISE_INLINE int candidates() const {
    if (plan.tiles.sequences.is_padding(tile.slice)) return 0;
    return Variant::kIndexed && tile.slice.keys > 0 ? params.indices.count : tile.slice.keys;
  }
};

struct VisitKeys {
  int first = kNowhere;  // among the candidates
  bool partial = false;
  PerKey<int> position{};      // 0 for one that does not exist
  PerKey<u32> seen_by{};       // a bit for each of this warp's rows, if the visit is partial
  PerKey<int> page{}, slot{};  // without a page if no row of the block sees it, which spares its loads

  TILEWISE_INLINE bool exists() const { return first != kNowhere; }

  // Returns whether any of the keys is seen.
  TILEWISE_INLINE bool resolve(const GroupView& view) {
    const mask::Slice slice = view.tile.slice;
    bool needed[kKeysPerLane];
    bool any_needed = false;
    TILEWISE_UNROLL
    for (int i = 0; i < kKeysPerLane; ++i) {
      const int own = first + i * kWarp + lane_index();
      const int key = Variant::kIndexed ? view.params.indices.at(slice, view.tile.first_query, own) : own;
      needed[i] = key != mask::Indices::kNone && key < slice.keys;
      position.of_lane[i] = needed[i] ? key : 0;
    }
    if (partial) ask_mask(view, needed);
    TILEWISE_UNROLL
    for (int i = 0; i < kKeysPerLane; ++i) {
      const mask::KeyRow row = needed[i] ? view.plan.tiles.sequences.row_of(slice, position.of_lane[i])
                                         : mask::KeyRow{mask::KeyRow::kNoPage, 0};
      page.of_lane[i] = row.page, slot.of_lane[i] = row.slot;
      any_needed |= needed[i];
    }
    return !partial || any_lane(any_needed);
  }

  template <int Width>
  TILEWISE_INLINE void load(Tile<kKeys, Width>& to, const Rows& from, int head) const {
    constexpr i64 kAbsent = -1;
    PerKey<i64> offset;
    TILEWISE_UNROLL
    for (int i = 0; i < kKeysPerLane; ++i) {
      const bool has_page = page.of_lane[i] != mask::KeyRow::kNoPage;
      offset.of_lane[i] = has_page ? from.offset(page.of_lane[i], slot.of_lane[i], head) : kAbsent;
    }
    to.gather(from, [&](int first_key, int more) { return offset.at(first_key, more); });
  }

  TILEWISE_INLINE void hide(Scores& scores) const {
    u32 seen = 0;
    TILEWISE_UNROLL
    for (int column = 0; column < kKeys; column += column % 2 == 0 ? 1 : 7) {
      seen = seen_by.at(column, lane_column()) >> lane_row(0);
      if (!(seen & 1)) scores.at(0, column) = -infinity();
      if (!(seen >> 8 & 1)) scores.at(1, column) = -infinity();
    }
  }

 private:
  // The mask answers for one head and 32 queries at a time.
  TILEWISE_INLINE void ask_mask(const GroupView& view, bool (&needed)[kKeysPerLane]) {
    const RowTile& tile = view.tile;
    const int group = view.params.list.group.value;
    const int alike = min(group, view.plan.tiles.heads_per_entry.value);
    const mask::Interval queries{tile.first_query, view.row(kQueries).query + 1};
    const mask::Interval own{view.row(view.first_row).query, view.row(view.first_row + kWarpRows - 1).query + 1};
    u32 seen_at_all[kKeysPerLane] = {};
    seen_by = {};
    TILEWISE_ROLLED
    for (int first_query = queries.begin & -mask::kWordBits; first_query < queries.end;
         first_query += mask::kWordBits) {
      TILEWISE_ROLLED
      for (int head = 0; head < group; head += alike) {
        u32 words[kKeysPerLane];
        TILEWISE_UNROLL
        for (int i = 0; i < kKeysPerLane; ++i) {
          const mask::Bits<1> column =
              mask::column<1>(view.plan.program, view.slice(tile.slice.head + head), position.of_lane[i], first_query);
          words[i] = needed[i] ? column.word[0] & mask::word_of(queries, first_query) : 0;
          seen_at_all[i] |= words[i];
        }
        TILEWISE_ROLLED
        for (int query = max(own.begin, first_query); query < min(own.end, first_query + mask::kWordBits); ++query) {
          const int row = (query - tile.first_query) * group + head - tile.first_head;
          const u32 rows = mask::word_of({row, row + alike}, view.first_row);
          TILEWISE_UNROLL
          for (int i = 0; i < kKeysPerLane; ++i) seen_by.of_lane[i] |= words[i] >> (query - first_query) & 1 ? rows : 0;
        }
      }
    }
    TILEWISE_UNROLL
    for (int i = 0; i < kKeysPerLane; ++i) needed[i] = seen_at_all[i] != 0;
  }
};

// The visits of one part of a strip. A tile of the plan may take several.
class VisitWalk {
  // A threshold needs large weights to compare with, and models give those to the first keys and the latest. So every
  // part looks at both, whoever they are dealt to.
  static constexpr int kScouts = 2;
  static constexpr int kLeastScoutedKeys = 8 * kKeys;

 public:
  TILEWISE_INLINE VisitWalk(const GroupView& view, int part)
      : walk_({view.tile.slice, view.tile.first_query / kQueryTiling.size, true}, part, view.tile.parts),
        next_key_(Variant::kIndexed ? part * kKeys : 0),
        scouts_left_(kTerms.skips && view.candidates() >= kLeastScoutedKeys ? kScouts : 0) {}

  TILEWISE_INLINE VisitKeys next(const GroupView& view, bool& scouts) {
    VisitKeys keys;
    do {
      scouts = kTerms.skips && scouts_left_ > 0;
      if (scouts) {
        keys = {.first = --scouts_left_ == 0 ? (view.candidates() - 1) & -kKeys : 0, .partial = true};
      } else if (!advance(view, keys)) {
        return {};
      }
    } while (!keys.resolve(view));
    return keys;
  }

 private:
  TILEWISE_INLINE bool advance(const GroupView& view, VisitKeys& keys) {
    if constexpr (Variant::kIndexed) {
      keys = {.first = next_key_, .partial = true};
      next_key_ += view.tile.parts * kKeys;
      return keys.first < view.candidates();
    }
    if (next_key_ % kKeyTiling.size == 0 || next_key_ >= view.candidates()) {
      const Step step = walk_.next(view.plan);
      if (!step.exists()) return false;
      next_key_ = step.first_token();
      partial_ = step.partial;
    }
    keys = {.first = next_key_, .partial = partial_};
    next_key_ += kKeys;
    return true;
  }

  StripWalk walk_;
  int next_key_;
  int scouts_left_;
  bool partial_ = false;
};

}  // namespace tilewise::cuda
