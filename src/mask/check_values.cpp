#include "mask/check_values.h"

#include <algorithm>
#include <span>

#include "core/text.h"
#include "mask/check_keys.h"
#include "mask/on_host.h"

namespace tilewise::mask {
namespace {

constexpr i64 kNoLimit = -1;
constexpr i64 kUnread = -2;  // in place of a limit: the element may hold anything

// Calls check(index, value) for each element, where the index has four places and ends with the tensor's own.
template <class Check>
void for_each_element(const Tensor& tensor, Check check) {
  const Integers view = integers_of(tensor);
  std::array<int, Tensor::kMaxRank> end{1, 1, 1, 1};
  std::copy_n(tensor.shape.begin(), tensor.rank, end.end() - tensor.rank);
  for (std::array<int, Tensor::kMaxRank> at{}; at[0] < end[0]; ++at[0]) {
    for (at[1] = 0; at[1] < end[1]; ++at[1]) {
      for (at[2] = 0; at[2] < end[2]; ++at[2]) {
        for (at[3] = 0; at[3] < end[3]; ++at[3]) check(at, view.at(at[0], at[1], at[2], at[3]));
      }
    }
  }
}

// Every element must lie in [low, high(index)].
template <class High>
void check_range(std::string_view name, const Tensor& tensor, i64 low, std::string_view high_name, High high) {
  for_each_element(tensor, [&](const auto& at, i64 value) {
    const i64 limit = high(at);
    if (limit == kUnread || (value >= low && (limit == kNoLimit || value <= limit))) return;
    std::string index;
    for (const int place : std::span(at).last(tensor.rank)) index += concat(index.empty() ? "" : ", ", place);
    throw ValueError(
        concat(name, "[", index, "] is ", value, "; expected ",
               limit == kNoLimit ? concat(low, " or more") : concat("from ", low, " to ", high_name, limit)));
  });
}

void check_not_negative(std::string_view name, const Tensor& tensor) {
  check_range(name, tensor, 0, "", [](const auto&) { return kNoLimit; });
}

void check_layout_values(const Shape& shape, const Layout& layout) {
  if (const Tensor* origins = layout.cu_seqlens_q()) check_origins("cu_seqlens_q", *origins, shape.queries);
  if (layout.packing) check_origins("cu_seqlens_k", layout.packing->cu_seqlens_k, shape.keys);
  if (layout.cache && layout.cache->lengths) {
    const bool is_cut = shape.keys < layout.capacity(shape);
    check_range("kv_lengths", *layout.cache->lengths, 0,
                is_cut ? "the key axis of the mask or the bias, " : "the cache's capacity, ",
                [&](const auto&) { return shape.keys; });
  }
}

class ValueCheck {
 public:
  ValueCheck(const Shape& shape, const Layout& layout)
      : shape_(shape), layout_(layout), sequences_(shape, layout), count_(layout.sequences(shape)) {}

  void operator()(const Mask::Window& /*window*/) const {}
  void operator()(const Mask::Dense& /*dense*/) const {}
  void operator()(Mask::Operator /*op*/) const {}
  void operator()(const Mask::HeadWindows& windows) const { check_not_negative("head_windows: sizes", windows.sizes); }

  void operator()(const Mask::Prefix& prefix) const {
    if (const auto* lengths = std::get_if<Tensor>(&prefix.length)) check_not_negative("prefix: n", *lengths);
  }

  void operator()(const Mask::Documents& documents) const {
    if (documents.key_ids) return;
    require_of_sequences(
        "documents: ids", [] { return "no more queries than keys, or key_ids"; },
        [](i64 queries, i64 keys) { return queries <= keys; });
  }

  void operator()(const Mask::ColumnRanges& ranges) const {
    // Bounds that several sequences in a cache share must suit one of them.
    Slice widest{};
    for (int sequence = 0; layout_.cache && sequence < count_; ++sequence) {
      const Slice slice = sequences_->slice(sequence, 0);
      widest = {.queries = max(widest.queries, slice.queries), .keys = max(widest.keys, slice.keys)};
    }
    check_range("column_ranges: x", ranges.bounds, 0, "Sq = ", [&](const auto& at) -> i64 {
      if (layout_.cache) {
        const Slice slice = ranges.bounds.shape[0] == 1 ? widest : sequences_->slice(at[0], 0);
        return at[2] < slice.keys && slice.queries > 0 ? slice.queries : kUnread;
      }
      if (!layout_.packing) return layout_.offsets ? kNoLimit : shape_.queries;
      const std::span origins(sequences_->origins, count_ + 1);
      const auto next = std::ranges::upper_bound(origins, at[2], {}, &Sequences::Origin::key);
      return next == origins.end() ? kNoLimit : next->query - (next - 1)->query;
    });
  }

  void operator()(const Mask::Blocks& blocks) const {
    check_table("blocks: keep", blocks.keep, blocks.queries, blocks.keys);
  }

  void operator()(const Mask::BitTiles& tiles) const {
    check_table("bit_tiles: codes", tiles.codes, BitTiles::kSize, BitTiles::kSize);
    for_each_element(tiles.codes, [&](const auto&, i64 code) {
      if (code >= BitTiles::kVisible && code < tiles.bitmaps.shape[0]) return;
      throw ValueError(concat("bit_tiles: codes holds ", code, "; expected -1, -2 or the index of a bitmap"));
    });
  }

  void operator()(const Mask::Tree& tree) const {
    require_of_sequences(
        "tree: keep", [&] { return concat("it to fit the shape ", shape_of(tree.keep)); },
        [&](i64 queries, i64) { return queries <= min(tree.keep.shape[1], tree.keep.shape[2]); });
  }

 private:
  void check_table(std::string_view name, const Tensor& table, i64 block_queries, i64 block_keys) const {
    require_of_sequences(
        name, [&] { return concat("it to fit the shape ", shape_of(table)); },
        [&](i64 queries, i64 keys) {
          return (queries - 1) / block_queries < table.shape[2] && (keys - 1) / block_keys < table.shape[3];
        });
  }

  // For each sequence that has scores. Where all have the lengths of the tensors, the shapes have already told.
  template <class Expected, class Holds>
  void require_of_sequences(std::string_view name, Expected expected, Holds holds) const {
    if (!sequences_->packed && !layout_.has_lengths()) return;
    for (int sequence = 0; sequence < count_; ++sequence) {
      const Slice slice = sequences_->slice(sequence, 0);
      if (slice.queries == 0 || slice.keys == 0 || holds(slice.queries, slice.keys)) continue;
      throw ValueError(concat(name, " does not serve sequence ", sequence, ", of ", slice.queries, " queries and ",
                              slice.keys, " keys; expected ", expected()));
    }
  }

  const Shape& shape_;
  const Layout& layout_;
  HostSequences sequences_;
  int count_;
};

}  // namespace

void check_origins(std::string_view name, const Tensor& origins, int tokens) {
  i64 previous = 0;
  for_each_element(origins, [&](const auto& at, i64 value) {
    if (value < previous || value > (at[3] == 0 ? 0 : tokens)) {
      throw ValueError(concat(name, "[", at[3], "] is ", value,
                              "; expected values that start at 0 and rise to at most the number of tokens, ", tokens));
    }
    previous = value;
  });
}

void check_values(const Mask& mask, const Shape& shape, const Layout& layout) {
  // `plan` has checked the values that it stored.
  const auto& analysis = mask.analysis();
  const bool is_stored = analysis && analysis->tiles[0] != TileShape{};
  if (!is_stored || layout.cache || layout.indices) check_layout_values(shape, layout);
  if (!is_stored) {
    const ValueCheck check(shape, layout);
    for (const Mask::Term& term : mask.terms()) std::visit(check, term);
  }
  check_keys(mask, shape, layout);
}

}  // namespace tilewise::mask
