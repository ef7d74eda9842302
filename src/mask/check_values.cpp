#include "mask/check_values.h"

#include <algorithm>
#include <span>

#include "core/text.h"
#include "mask/plan.h"

namespace tilewise::mask {
namespace {

constexpr i64 kNoLimit = -1;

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
    if (value >= low && (limit == kNoLimit || value <= limit)) return;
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

std::vector<int> read_cu_seqlens(std::string_view name, const Tensor& tensor, int tokens) {
  std::vector<int> origins;
  for_each_element(tensor, [&](const auto& at, i64 value) {
    const Interval allowed = origins.empty() ? Interval{0, 0} : Interval{origins.back(), tokens};
    if (value < allowed.begin || value > allowed.end) {
      throw ValueError(concat(name, "[", at[3], "] is ", value,
                              "; expected values that start at 0 and rise to at most ", "the number of tokens, ",
                              tokens));
    }
    origins.push_back(static_cast<int>(value));
  });
  return origins;
}

class ValueCheck {
 public:
  ValueCheck(const Shape& shape, const Layout& layout) : shape_(shape), layout_(layout) {
    if (const Tensor* origins = layout.cu_seqlens_q()) {
      query_origins_ = read_cu_seqlens("cu_seqlens_q", *origins, shape.queries);
    }
    if (layout.packing) key_origins_ = read_cu_seqlens("cu_seqlens_k", layout.packing->cu_seqlens_k, shape.keys);
    if (layout.cache && layout.cache->lengths) {
      const bool is_cut = shape.keys < layout.capacity(shape);
      check_range("kv_lengths", *layout.cache->lengths, 0,
                  is_cut ? "the key axis of the mask or the bias, " : "the cache's capacity, ",
                  [&](const auto&) { return shape.keys; });
    }
  }

  void operator()(const Mask::Window& /*window*/) const {}
  void operator()(const Mask::Dense& /*dense*/) const {}
  void operator()(Mask::Operator /*op*/) const {}
  void operator()(const Mask::HeadWindows& windows) const { check_not_negative("head_windows: sizes", windows.sizes); }

  void operator()(const Mask::Prefix& prefix) const {
    if (const auto* lengths = std::get_if<Tensor>(&prefix.length)) check_not_negative("prefix: n", *lengths);
  }

  void operator()(const Mask::Documents& documents) const {
    if (documents.key_ids) return;
    require_of_sequences("documents: ids", "no more queries than keys, or key_ids",
                         [](i64 queries, i64 keys) { return queries <= keys; });
  }

  void operator()(const Mask::ColumnRanges& ranges) const {
    if (layout_.cache) return;
    check_range("column_ranges: x", ranges.bounds, 0, "Sq = ", [&](const auto& at) -> i64 {
      if (!layout_.packing) return layout_.offsets ? kNoLimit : shape_.queries;
      const auto next = std::upper_bound(key_origins_.begin(), key_origins_.end(), at[2]) - key_origins_.begin();
      return next == std::ssize(key_origins_) ? kNoLimit : query_origins_[next] - query_origins_[next - 1];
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
    require_of_sequences("tree: keep", concat("it to fit the shape ", shape_of(tree.keep)),
                         [&](i64 queries, i64) { return queries <= min(tree.keep.shape[1], tree.keep.shape[2]); });
  }

 private:
  void check_table(std::string_view name, const Tensor& table, i64 block_queries, i64 block_keys) const {
    require_of_sequences(name, concat("it to fit the shape ", shape_of(table)), [&](i64 queries, i64 keys) {
      return (queries - 1) / block_queries < table.shape[2] && (keys - 1) / block_keys < table.shape[3];
    });
  }

  // For each packed sequence that has scores. Without packing, the shapes have already told.
  template <class Holds>
  void require_of_sequences(std::string_view name, std::string_view expected, Holds holds) const {
    for (std::size_t next = 1; next < key_origins_.size(); ++next) {
      const int queries = query_origins_[next] - query_origins_[next - 1];
      const int keys = key_origins_[next] - key_origins_[next - 1];
      if (queries == 0 || keys == 0 || holds(queries, keys)) continue;
      throw ValueError(concat(name, " does not serve sequence ", next - 1, ", of ", queries, " queries and ", keys,
                              " keys; expected ", expected));
    }
  }

  const Shape& shape_;
  const Layout& layout_;
  std::vector<int> query_origins_, key_origins_;
};

}  // namespace

void check_values(const Mask& mask, const Shape& shape, const Layout& layout) {
  const ValueCheck check(shape, layout);
  // `plan` has checked the values that it stored.
  if (const auto& analysis = mask.analysis(); analysis && analysis->tiles[0] != TileShape{}) return;
  for (const Mask::Term& term : mask.terms()) std::visit(check, term);
}

}  // namespace tilewise::mask
