// The rows of the score matrices that the forward pass works on together.
#pragma once

#include "cpu/tiles.h"
#include "mask/plan.h"

namespace tilewise::cpu {

// Up to this many queries are too few to fill a tile, or to keep all threads busy.
constexpr int kFewQueries = kWordBits;

// The same queries of consecutive heads of one group, head after head: at most kTile in all.
struct Rows {
  mask::Slice slice;  // of the first head
  int heads;
  Interval queries;

  int count() const { return heads * length_of(queries); }
  int query(int row) const { return queries.begin + row % length_of(queries); }
  mask::Slice slice_of_row(int row) const { return slice_of_head(row / length_of(queries)); }

  mask::Slice slice_of_head(int head) const {
    mask::Slice own = slice;
    own.head += head;
    return own;
  }

  // Calls visit(slice, rows) for each head.
  template <class Visit>
  void for_each_head(Visit visit) const {
    for (int head = 0; head < heads; ++head) {
      visit(slice_of_head(head), Interval{head * length_of(queries), (head + 1) * length_of(queries)});
    }
  }

  // The same for each run of heads that share an entry of some tensor, with the slice of the first.
  template <class Visit>
  void for_each_entry(mask::Divisor heads_per_entry, Visit visit) const {
    for (int head = 0; head < heads;) {
      const int end = min((heads_per_entry.into(slice.head + head) + 1) * heads_per_entry.value - slice.head, heads);
      visit(slice_of_head(head), Interval{head * length_of(queries), end * length_of(queries)});
      head = end;
    }
  }
};

// How a sequence is cut into Rows. Nothing else in the batch has a say, since the cut decides how results round.
class RowCut {
 public:
  RowCut(const Problem& problem, mask::Slice slice) : group_(max(problem.shape().group(), 1)) {
    const auto& indices = problem.layout().indices;
    const auto& dropout = problem.terms().dropout;
    queries_ = indices && indices->shape[2] > 1 ? 1 : clamp(slice.queries, 1, kTile);
    // Dropout gives a key other noise in each head.
    if (queries_ <= kFewQueries && !(dropout && dropout->probability > 0)) {
      heads_ = ceil_div(group_, ceil_div(group_, kTile / queries_));
    }
  }

  // Whether the rows would leave so many lanes empty that head dims lie along them instead.
  bool is_narrow(const Kernels& kernels) const { return heads_ * queries_ <= kernels.narrow_rows; }

  // A plan has a strip for each head. Calls visit(rows) for this one's share of those of its group.
  template <class Visit>
  void for_each_share(const mask::PlacedTile& strip, mask::Tiling tiling, Visit visit) const {
    const Interval queries = tiling.span(strip.slice, strip.tile);
    const int member = strip.slice.head % group_, across = ceil_div(group_, heads_);
    for (i64 index = member; index < i64{across} * ceil_div(length_of(queries), queries_); index += group_) {
      const int head = static_cast<int>(index % across) * heads_;
      const int query = queries.begin + static_cast<int>(index / across) * queries_;
      Rows rows{strip.slice, min(heads_, group_ - head), {query, min(query + queries_, queries.end)}};
      rows.slice.head += head - member;
      visit(rows);
    }
  }

 private:
  int group_, queries_, heads_ = 1;
};

}  // namespace tilewise::cpu
