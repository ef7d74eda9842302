// append_kv: check, describe the writes, and hand them to the back end.
#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "backend.h"
#include "cache/transfer.h"
#include "core/checks.h"
#include "core/text.h"
#include "mask/check.h"
#include "mask/check_values.h"
#include "precision/check.h"
#include "tilewise/cache.h"

namespace tilewise {
namespace {

void check_room(std::string_view name, const Tensor& room) {
  if (!is_float(room.dtype)) {
    throw TypeError(concat(name, " has dtype ", room.dtype,
                           "; expected float32, bfloat16, float16, float64, float8_e4m3fn or float8_e5m2"));
  }
  if (room.elements() == 0) return;
  const auto step = [&](int axis) { return std::abs(room.strides[axis]); };
  std::array axes{0, 1, 2, 3};
  std::ranges::sort(axes, {}, step);
  i64 spanned = 1;  // by the axes of smaller strides
  for (const int axis : axes) {
    if (room.shape[axis] > 1 && step(axis) < spanned) {
      throw ValueError(concat(name, step(axis) == 0 ? " is expanded" : " folds into itself", " along axis ", axis,
                              "; expected memory for each element"));
    }
    spanned += (room.shape[axis] - 1) * step(axis);
  }
}

Shape check_tensors(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v, bool paged) {
  const auto any = [](std::string_view name) { return Axis{name, {}, 0}; };
  const auto like = [](std::string_view name, const Tensor& tensor, int axis) {
    return Axis{name, {tensor.shape[axis]}};
  };
  const std::string_view pages = paged ? "pages" : "B";
  const std::string_view slots = paged ? "page_size" : "Sk";
  const Axis heads = like("Hkv", k_cache, 2);
  check_shape("k_cache", k_cache, {any(pages), any(slots), any("Hkv"), any("D")});
  check_shape("v_cache", v_cache, {like(pages, k_cache, 0), like(slots, k_cache, 1), heads, any("Dv")});
  check_shape("k", k, {any("B"), any("n"), heads, like("D", k_cache, 3)});
  check_shape("v", v, {like("B", k, 0), like("n", k, 1), heads, like("Dv", v_cache, 3)});
  check_room("k_cache", k_cache);
  check_room("v_cache", v_cache);
  check_device("v_cache", v_cache, k_cache.device, "k_cache");
  check_device("k", k, k_cache.device, "k_cache");
  check_device("v", v, k_cache.device, "k_cache");
  return {.batch = static_cast<int>(k.shape[0]),
          .queries = static_cast<int>(k.shape[1]),
          .pages = static_cast<int>(k_cache.shape[0]),
          .page_size = static_cast<int>(k_cache.shape[1])};
}

// `name` is k or v.
void check_conversion(std::string_view name, const Tensor& tokens, const Tensor& room,
                      const std::optional<Factor>& descale, int sequences) {
  if (!is_float8(room.dtype)) check_dtype(name, tokens, room.dtype);
  if (tokens.dtype == room.dtype) {
    if (!descale) return;
    throw ValueError(concat("descale is given, but ", name, " has its cache's dtype, ", room.dtype,
                            "; expected it only where wider floats go into a float8 cache"));
  }
  if (tokens.dtype != DType::float32 && !is_16_bit_float(tokens.dtype)) {
    throw TypeError(concat(name, " has dtype ", tokens.dtype, "; expected float32, bfloat16, float16 or ", room.dtype));
  }
  if (!descale) {
    throw ValueError(concat("descale is absent; expected one, since ", name, " has dtype ", tokens.dtype,
                            " and its cache ", room.dtype));
  }
  precision::check_factor(name == "k" ? "descale: k" : "descale: v", *descale, FactorUse::divides,
                          {sequences, static_cast<int>(room.shape[2]), room.device, "k_cache"});
}

// All but the transfers.
cache::Writes lay_out_writes(const Cache& cache, const Shape& shape, Device device) {
  if (!cache.lengths) throw ValueError("kv_lengths is absent; expected the lengths before the new tokens");
  const auto& origins = cache.cu_seqlens_q;
  if (origins) {
    if (shape.batch != 1) throw ValueError(concat("k has batch ", shape.batch, "; expected 1 for packed sequences"));
    check_integers("cu_seqlens", *origins, {{"B+1", {}, 1}}, device, "k_cache");
  }
  const int sequences = origins ? static_cast<int>(origins->shape[0]) - 1 : shape.batch;
  mask::check_cache(cache, sequences, shape, device, "k_cache");
  return {.batch = shape.batch,
          .tokens = shape.queries,
          .sequences = sequences,
          .cu_seqlens = origins ? mask::integers_of(*origins) : mask::Integers{},
          .lengths = mask::integers_of(*cache.lengths),
          .length_limits = {-1, kMaxLength},
          .capacity = cache.capacity(shape),
          .paged = cache.page_table.has_value(),
          .pages = mask::pages_of(cache, shape)};
}

struct SlotClaim {
  int page, slot, sequence, position;

  auto operator<=>(const SlotClaim&) const = default;
};

void check_distinct(std::vector<SlotClaim> claims, const mask::Pages& pages) {
  std::ranges::sort(claims);
  const auto first =
      std::ranges::adjacent_find(claims, {}, [](SlotClaim claim) { return std::pair(claim.page, claim.slot); });
  if (first == claims.end()) return;
  const auto entry = [&](SlotClaim claim) {
    return concat("page_table[", claim.sequence, ", ", pages.size.into(claim.position), "]");
  };
  throw ValueError(concat(entry(first[0]), " and ", entry(first[1]), " are both ", first->page,
                          ", and both put a new token in its slot ", first->slot,
                          "; expected a shared page to be copied before two sequences append to it"));
}

void check_slots(const cache::Writes& writes, const Cache& cache) {
  if (cache.cu_seqlens_q) mask::check_origins("cu_seqlens", *cache.cu_seqlens_q, writes.tokens);
  const auto origin = [&](int sequence) { return writes.cu_seqlens.at(0, 0, 0, sequence); };
  std::vector<SlotClaim> claims;
  for (int sequence = 0; sequence < writes.sequences; ++sequence) {
    const i64 length = writes.lengths.at(0, 0, 0, sequence);
    const i64 tokens = cache.cu_seqlens_q ? origin(sequence + 1) - origin(sequence) : writes.tokens;
    if (length < 0 || length > writes.capacity - tokens) {
      throw ValueError(concat("kv_lengths[", sequence, "] is ", length, "; expected 0 or more, with room for ", tokens,
                              " new tokens within the cache's capacity, ", writes.capacity));
    }
    for (int position = static_cast<int>(length); position < length + tokens; ++position) {
      const mask::KeyRow row = writes.row_of({sequence, position});
      if (writes.paged) claims.push_back({row.page, row.slot, sequence, position});
      if (row.exists()) continue;
      const int index = writes.pages.size.into(position);
      throw ValueError(concat("page_table[", sequence, ", ", index, "] is ",
                              writes.pages.table.at(0, 0, sequence, index), "; expected a page from 0 to ",
                              writes.pages.count - 1, " for the new token at ", position));
    }
  }
  check_distinct(std::move(claims), writes.pages);
}

}  // namespace

void check_append(const Cache& cache, const Shape& shape) {
  check_slots(lay_out_writes(cache, shape, Device{}), cache);
}

void append_kv(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v, const Cache& cache,
               const Resources& resources, const std::optional<Factor>& k_descale,
               const std::optional<Factor>& v_descale) {
  const Device device = k_cache.device;
  cache::Writes writes =
      lay_out_writes(cache, check_tensors(k_cache, v_cache, k, v, cache.page_table.has_value()), device);
  check_conversion("k", k, k_cache, k_descale, writes.sequences);
  check_conversion("v", v, v_cache, v_descale, writes.sequences);
  check_resources(resources, 0);
  if (const auto reason = refusal(device)) throw UnsupportedError(*reason);
  if (device.kind == Device::Kind::cpu) check_slots(writes, cache);
  writes.transfers[0] = cache::transfer_of(&k, k_cache, k_descale);
  writes.transfers[1] = cache::transfer_of(&v, v_cache, v_descale);
  writes.transfer_count = 2;
  backend_of(device).write(writes, device, resources);
}

}  // namespace tilewise
