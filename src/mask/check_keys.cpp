#include "mask/check_keys.h"

#include <functional>
#include <vector>

#include "core/text.h"
#include "mask/on_host.h"

namespace tilewise::mask {
namespace {

// Calls visit(slice, query) for each list of indices that a sequence has, with the first head that it serves.
template <class Visit>
void for_each_list(const Indices& indices, Slice slice, int heads, Visit visit) {
  const int lists = indices.per_query ? slice.queries : min(slice.queries, 1);
  for (slice.head = 0; slice.head < heads; slice.head += indices.positions.heads_per_entry.value) {
    for (int query = 0; query < lists; ++query) visit(slice, query);
  }
}

class RepeatCheck {
 public:
  RepeatCheck(const Indices& indices, int keys) : indices_(indices), is_listed_(keys) {}

  void operator()(Slice slice, int query) {
    for (int index = 0; index < indices_.count; ++index) {
      const int key = indices_.at(slice, query, index);
      if (key == Indices::kNone) continue;
      if (is_listed_[key]) report(slice, query, index);
      is_listed_[key] = true;
    }
    for (int index = 0; index < indices_.count; ++index) {
      if (const int key = indices_.at(slice, query, index); key != Indices::kNone) is_listed_[key] = false;
    }
  }

 private:
  [[noreturn]] void report(Slice slice, int query, int index) const {
    const Integers& positions = indices_.positions;
    throw ValueError(concat("kv_indices[", positions.stride[0] == 0 ? 0 : slice.sequence, ", ",
                            positions.entry_of(slice.head), ", ", indices_.per_query ? slice.first_query + query : 0,
                            ", ", index, "] is ", indices_.at(slice, query, index),
                            ", like an earlier entry of its row; expected distinct positions"));
  }

  const Indices& indices_;
  std::vector<bool> is_listed_;
};

// Whether a sequence's pages all exist. It throws for a number that is neither a page's nor -1.
bool has_all_pages(const Pages& pages, Slice slice) {
  const int used = ceil_div(slice.keys, pages.size.value);
  return pages.table.with_elements([&](const auto* elements) {
    bool all_exist = true;
    for (int index = 0; index < used; ++index) {
      const i64 page =
          elements[pages.table.offset(0, 0, slice.sequence, index)];  // NOLINT(bugprone-signed-char-misuse)
      if (static_cast<u64>(page) < static_cast<u64>(pages.count)) continue;
      all_exist = false;
      if (page == KeyRow::kNoPage) continue;
      throw ValueError(concat("page_table[", slice.sequence, ", ", index, "] is ", page, "; expected a page from 0 to ",
                              pages.count - 1, ", or -1 if no query sees it"));
    }
    return all_exist;
  });
}

// Throws if a query sees a key that has no page.
class MissingPageCheck {
 public:
  MissingPageCheck(const Mask& mask, const Shape& shape, const Layout& layout)
      : plan_(mask, shape, layout, HostPlan::Tiles::unstored), heads_(shape.heads) {}

  void check_all_keys(Slice slice) const {
    for (int key = 0; key < slice.keys;) {
      const int begin = key;
      while (key < slice.keys && key - begin < kKeysAtOnce && is_missing(slice, key)) key += pages().size.value;
      if (key == begin) {
        key += pages().size.value;
        continue;
      }
      const Rect rect{{0, slice.queries}, {begin, min(key, slice.keys)}};
      if (!is_seen(slice, heads_, rect)) continue;
      for (int one = begin; one < rect.keys.end; ++one) require_hidden(slice, heads_, rect.queries, one);
    }
  }

  void check_list(const Indices& indices, Slice slice, int query) const {
    const Interval queries = indices.per_query ? Interval{query, query + 1} : Interval{0, slice.queries};
    for (int index = 0; index < indices.count; ++index) {
      const int key = indices.at(slice, query, index);
      if (key == Indices::kNone || !is_missing(slice, key)) continue;
      require_hidden(slice, indices.positions.heads_per_entry.value, queries, key);
    }
  }

 private:
  // A block mask answers for so many from its blocks, without a look at each key.
  static constexpr int kKeysAtOnce = 256;

  const Pages& pages() const { return plan_->tiles.sequences.pages; }
  bool is_missing(Slice slice, int key) const { return !pages().row_of(slice.sequence, key).exists(); }

  // By one of `heads` heads from the slice's own on.
  bool is_seen(Slice slice, int heads, Rect rect) const {
    for (const int end = slice.head + heads; slice.head < end; slice.head += plan_->tiles.heads_per_entry.value) {
      if (cover(plan_->program, slice, rect).some_visible && has_visible(slice, rect)) return true;
    }
    return false;
  }

  // Unlike `inspect`, this takes queries that start anywhere.
  bool has_visible(Slice slice, Rect rect) const {
    for (int first = rect.queries.begin / kWordBits * kWordBits; first < rect.queries.end; first += kWordBits) {
      for (int key = rect.keys.begin; key < rect.keys.end; ++key) {
        if ((column<1>(plan_->program, slice, key, first) & Bits<1>::of(rect.queries, first)).any()) return true;
      }
    }
    return false;
  }

  void require_hidden(Slice slice, int heads, Interval queries, int key) const {
    if (!is_seen(slice, heads, {queries, {key, key + 1}})) return;
    throw ValueError(concat("page_table[", slice.sequence, ", ", pages().size.into(key),
                            "] is -1, but a query sees its key ", key, "; expected a page from 0 to ",
                            pages().count - 1));
  }

  HostPlan plan_;
  int heads_;
};

}  // namespace

void check_keys(const Mask& mask, const Shape& shape, const Layout& layout) {
  if (!layout.is_paged() && !layout.indices) return;
  const HostSequences sequences(shape, layout);
  const Indices indices = layout.indices ? indices_of(*layout.indices, shape) : Indices{};
  RepeatCheck check_repeats(indices, indices.given ? shape.keys : 0);
  std::optional<MissingPageCheck> missing;  // it reads the whole mask, which most calls are spared
  for (int sequence = 0; sequence < layout.sequences(shape); ++sequence) {
    const Slice slice = sequences->slice(sequence, 0);
    if (indices.given) for_each_list(indices, slice, shape.heads, std::ref(check_repeats));
    if (!sequences->paged || has_all_pages(sequences->pages, slice) || slice.queries == 0) continue;
    if (!missing) missing.emplace(mask, shape, layout);
    if (indices.given) {
      for_each_list(indices, slice, shape.heads, [&](Slice of, int query) { missing->check_list(indices, of, query); });
    } else {
      missing->check_all_keys(slice);
    }
  }
}

}  // namespace tilewise::mask
