// Checks the shapes, dtypes and devices of a mask and a layout against the call that uses them.
#include "mask/check.h"

#include "core/checks.h"
#include "core/text.h"
#include "mask/check_values.h"
#include "mask/plan.h"

namespace tilewise {
namespace {

void check_flags(std::string_view name, const Tensor& tensor, bool takes_integers, std::initializer_list<Axis> axes,
                 Device device) {
  if (tensor.dtype != DType::boolean && !(takes_integers && is_integer(tensor.dtype))) {
    throw TypeError(concat(name, " has dtype ", tensor.dtype, "; expected bool", takes_integers ? " or integers" : ""));
  }
  check_shape(name, tensor, axes);
  check_device(name, tensor, device);
}

void check_combination(const Layout& layout) {
  if (layout.cache && layout.packing) {
    throw ValueError("cu_seqlens_k is given with kv_lengths or page_table; expected only cu_seqlens_q over a cache");
  }
  if (layout.offsets && (layout.cache || layout.indices)) {
    throw ValueError(concat("q_offset and k_offset are given with ",
                            layout.cache ? "kv_lengths or page_table" : "kv_indices", "; expected one or the other"));
  }
  if (layout.packing && layout.offsets) {
    throw ValueError(
        "q_offset and k_offset are given with cu_seqlens_q; expected a slice or packed sequences, not both");
  }
}

bool has_queries(const Tensor& tensor) { return tensor.shape[2] != 1; }

void check_layout(const Layout& layout, const Shape& shape, Device device) {
  check_combination(layout);
  if (const auto& offsets = layout.offsets) {
    const auto check_offset = [](std::string_view name, i64 offset, int length) {
      if (offset >= 0 && offset <= kMaxLength - length) return;
      throw ValueError(concat(name, " is ", offset, "; expected from 0 to ", kMaxLength - length));
    };
    check_offset("q_offset", offsets->query, shape.queries);
    check_offset("k_offset", offsets->key, shape.keys);
  }
  if (const Tensor* origins = layout.cu_seqlens_q()) {
    if (shape.batch != 1) throw ValueError(concat("q has batch ", shape.batch, "; expected 1 for packed sequences"));
    check_integers("cu_seqlens_q", *origins, {{"B+1", {}, 1}}, device);
  }
  if (const auto& packing = layout.packing) {
    check_integers("cu_seqlens_k", packing->cu_seqlens_k, {{"B+1", {packing->sequences() + 1}}}, device);
  }
  if (layout.cache) mask::check_cache(*layout.cache, layout.sequences(shape), shape, device, "k");
  if (const auto& indices = layout.indices) {
    const bool are_packed = layout.cu_seqlens_q() != nullptr && has_queries(*indices);
    const Axis batch = are_packed ? Axis{"1", {1}} : Axis{"B|1", {layout.sequences(shape), 1}};
    check_integers("kv_indices", *indices,
                   {batch, {"Hkv|1", {shape.kv_heads, 1}}, {"Sq|1", {shape.queries, 1}}, {"n", {}, 0}}, device);
  }
}

// How many keys a term has entries for. A tensor of the wrong rank sets no limit, and is reported later.
struct KeysCovered {
  static i64 along(const Tensor& tensor, int rank, int axis, i64 keys_per_entry = 1) {
    if (tensor.rank != rank || keys_per_entry < 1) return kMaxLength;
    return clamp<i64>(tensor.shape[axis], 0, kMaxLength) * min<i64>(keys_per_entry, kMaxLength);
  }

  i64 operator()(const Mask::Documents& documents) const {
    return along(documents.key_ids ? *documents.key_ids : documents.ids, 2, 1);
  }
  i64 operator()(const Mask::ColumnRanges& ranges) const { return along(ranges.bounds, 4, 2); }
  i64 operator()(const Mask::Blocks& blocks) const { return along(blocks.keep, 4, 3, blocks.keys); }
  i64 operator()(const Mask::BitTiles& tiles) const { return along(tiles.codes, 4, 3, mask::BitTiles::kSize); }
  i64 operator()(const Mask::Dense& dense) const {
    return dense.keep.shape[3] == 1 ? kMaxLength : along(dense.keep, 4, 3);
  }
  i64 operator()(const auto& /*without_key_axis*/) const { return kMaxLength; }
};

class TermCheck {
 public:
  TermCheck(const Shape& shape, const Layout& layout, Device device)
      : shape_(shape),
        layout_(layout),
        device_(device),
        sequences_(layout.sequences(shape)),
        queries_(layout.offsets.value_or(Offsets{}).query + shape.queries),
        keys_(layout.offsets.value_or(Offsets{}).key + shape.keys) {}

  void operator()(const Mask::Window& /*window*/) const {}
  void operator()(Mask::Operator /*op*/) const {}

  void operator()(const Mask::Prefix& prefix) const {
    if (const auto* lengths = std::get_if<Tensor>(&prefix.length)) {
      check_integers("prefix: n", *lengths, {per_sequence()}, device_);
    }
  }

  void operator()(const Mask::HeadWindows& windows) const {
    check_integers("head_windows: sizes", windows.sizes, {{"Hkv", {shape_.kv_heads}}, {"4", {4}}}, device_);
  }

  void operator()(const Mask::Documents& documents) const {
    const auto check_ids = [&](std::string_view name, const Tensor& ids, const Axis& tokens, bool of_queries = false) {
      check_integers(name, ids, {batch_axis(shape_, layout_, of_queries), tokens}, device_);
    };
    if (documents.key_ids) {
      check_ids("documents: ids", documents.ids, global("Sq", queries_), true);
      check_ids("documents: key_ids", *documents.key_ids, of_keys(global("Sk", keys_)));
    } else if (layout_.offsets) {
      check_ids("documents: ids", documents.ids, global("S", max(queries_, keys_)));
    } else if (layout_.cu_seqlens_q() == nullptr && queries_ > keys_) {
      throw ValueError(concat("documents: ids of ", keys_, " keys cannot name ", queries_,
                              " queries; expected the queries' ids, and key_ids beside them"));
    } else {
      check_ids("documents: ids", documents.ids, of_keys(global("Sk", keys_)));
    }
  }

  void operator()(const Mask::ColumnRanges& ranges) const {
    const Axis bounds = ranges.causal ? Axis{"n (causal)", {1, 2}} : Axis{"n (not causal)", {2, 4}};
    check_integers("column_ranges: x", ranges.bounds,
                   {batch_axis(shape_, layout_, false), per_head(), of_keys(global("Sk", keys_)), bounds}, device_);
  }

  void operator()(const Mask::Blocks& blocks) const {
    if (blocks.queries < 1 || blocks.keys < 1) {
      throw ValueError(concat("blocks: size is (", blocks.queries, ", ", blocks.keys, "); expected positive sizes"));
    }
    const auto count = [](i64 length, i64 size) { return ceil_div(length, min<i64>(size, kMaxLength)); };
    check_flags("blocks: keep", blocks.keep, /*takes_integers=*/true,
                {per_sequence(), per_head(), longest(global("ceil(Sq/size)", count(queries_, blocks.queries))),
                 longest_keys(global("ceil(Sk/size)", count(keys_, blocks.keys)))},
                device_);
  }

  void operator()(const Mask::BitTiles& tiles) const {
    constexpr int kSize = mask::BitTiles::kSize;
    check_integers("bit_tiles: codes", tiles.codes,
                   {per_sequence(), per_head(), longest({"ceil(Sq/128)", {ceil_div(shape_.queries, kSize)}}),
                    longest_keys({"ceil(Sk/128)", {ceil_div(shape_.keys, kSize)}})},
                   device_);
    check_integers("bit_tiles: bitmaps", tiles.bitmaps,
                   {{"n", {}, 0}, {"128", {kSize}}, {"4", {kSize / mask::kWordBits}}}, device_);
    if (tiles.bitmaps.dtype != DType::int32 || !tiles.bitmaps.is_contiguous()) {
      throw TypeError(concat("bit_tiles: bitmaps has dtype ", tiles.bitmaps.dtype, "; expected int32, contiguous"));
    }
  }

  void operator()(const Mask::Dense& dense) const {
    check_flags("dense: keep", dense.keep, /*takes_integers=*/false,
                {batch_axis(shape_, layout_, has_queries(dense.keep)), per_head(), global("Sq|1", queries_).or_one(),
                 of_keys(global("Sk|1", keys_)).or_one()},
                device_);
  }

  void operator()(const Mask::Tree& tree) const {
    if (layout_.offsets) {
      throw ValueError("tree: it counts from the end of the keys, which a slice does not know; expected no q_offset");
    }
    const Axis side = longest({"Sq", {queries_}});
    check_flags("tree: keep", tree.keep, /*takes_integers=*/false, {per_sequence(), side, side}, device_);
  }

 private:
  Axis per_sequence() const { return {"B|1", {sequences_, 1}}; }
  Axis per_head() const { return {"H|Hkv|1", {shape_.heads, shape_.kv_heads, 1}}; }

  // A slice's masks keep the size of the whole sequence, which is not known here.
  Axis global(std::string_view name, i64 size) const {
    if (layout_.offsets) return {.name = name, .sizes = {}, .or_at_least = size};
    return {name, {size}};
  }

  // Packed, it must fit the longest sequence, which only the values tell.
  Axis longest(const Axis& axis) const { return layout_.cu_seqlens_q() != nullptr ? Axis{axis.name, {}, 0} : axis; }
  Axis longest_keys(const Axis& axis) const { return layout_.packing ? longest(axis) : of_keys(axis); }

  // Over a cache, it may be longer.
  Axis of_keys(const Axis& axis) const { return layout_.cache ? Axis{axis.name, {}, *axis.sizes.begin()} : axis; }

  const Shape& shape_;
  const Layout& layout_;
  Device device_;
  i64 sequences_, queries_, keys_;
};

std::string describe(const Extent& extent) {
  std::string text = concat(extent.queries, " queries and ", extent.keys, " keys");
  if (extent.sequences) text += concat(" in ", *extent.sequences, " packed sequences");
  if (extent.offsets) text += concat(" at offsets ", extent.offsets->query, " and ", extent.offsets->key);
  if (extent.lengths)
    text += *extent.lengths == 0 ? " in a full cache" : concat(" with ", *extent.lengths, " kv_lengths");
  return text;
}

void check_leaf_count(const Mask& mask) {
  int leaves = 0;
  for (const Mask::Term& term : mask.terms()) {
    const auto* ranges = std::get_if<Mask::ColumnRanges>(&term);
    if (!std::holds_alternative<Mask::Operator>(term)) leaves += ranges != nullptr && ranges->causal ? 2 : 1;
  }
  if (leaves > mask::kMaxLeaves) {
    throw ValueError(concat("mask combines ", leaves, " masks; expected at most ", mask::kMaxLeaves,
                            " (causal column ranges count as two)"));
  }
}

}  // namespace

void mask::check_cache(const Cache& cache, int sequences, const Shape& shape, Device device, std::string_view k_name) {
  const Axis batch{"B", {sequences}};
  if (cache.lengths) check_integers("kv_lengths", *cache.lengths, {batch}, device, k_name);
  if (cache.page_table) {
    check_integers("page_table", *cache.page_table, {batch, {"max_pages", {}, 0}}, device, k_name);
    if (shape.page_size < 1) {
      throw ValueError(concat(k_name, " has pages of ", shape.page_size, " keys; expected 1 or more"));
    }
  } else if (shape.pages != sequences) {
    throw ValueError(concat(k_name, " has batch ", shape.pages, "; expected an entry for each of the ", sequences,
                            " sequences, or a page_table"));
  }
}

Shape mask::with_most_keys(Shape shape, const Mask& mask, const Layout& layout, std::int64_t limit) {
  if (!layout.cache) return shape;
  i64 keys = layout.capacity(shape);
  // Without lengths each sequence fills its room, and a shorter key axis is an error.
  if (layout.has_lengths()) {
    keys = clamp<i64>(limit, 0, keys);
    for (const Mask::Term& term : mask.terms()) keys = min(keys, std::visit(KeysCovered{}, term));
  }
  shape.keys = static_cast<int>(keys);
  return shape;
}

int Cache::capacity(const Shape& shape) const {
  const i64 pages = page_table ? clamp<i64>(page_table->shape[1], 0, kMaxLength) : 1;
  return static_cast<int>(min<i64>(pages * shape.page_size, kMaxLength));
}

Extent Extent::of(const Shape& shape, const Layout& layout) {
  Extent extent{.queries = shape.queries, .keys = layout.capacity(shape), .offsets = layout.offsets};
  if (layout.cu_seqlens_q() != nullptr) extent.sequences = layout.sequences(shape);
  if (const auto& cache = layout.cache) extent.lengths = cache->lengths ? cache->lengths->shape[0] : 0;
  return extent;
}

void check_mask(const Mask& mask, const Shape& shape, Device device, const Layout& layout) {
  check_layout(layout, shape, device);
  const auto& analysis = mask.analysis();
  if (analysis) {
    check_device("mask's plan", analysis->storage, device);
    if (const Extent extent = Extent::of(shape, layout); analysis->extent != extent) {
      throw ValueError(
          concat("mask was planned for ", describe(analysis->extent), "; expected this call's ", describe(extent)));
    }
  }
  const Shape fitted = mask::with_most_keys(shape, mask, layout, shape.keys);
  for (const Mask::Term& term : mask.terms()) std::visit(TermCheck(fitted, layout, device), term);
  check_leaf_count(mask);
  if (device.kind == Device::Kind::cpu) mask::check_values(mask, fitted, layout);
}

}  // namespace tilewise
