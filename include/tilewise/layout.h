// The sizes of a call, and how its sequences lie in the tensors.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewise/tensor.h"

namespace tilewise {

// As the tensors have them: for packed sequences, the batch is 1 and the lengths are totals. With a cache, `keys` is
// the most that one sequence can have: its capacity, or with lengths the least of that and the key axes of the mask and
// the bias.
struct Shape {
  int batch = 0;
  int heads = 0;
  int kv_heads = 0;
  int queries = 0;
  int keys = 0;
  int head_dim = 0;
  int value_dim = 0;

  // With a cache, the first two axes of k. Without a page table, each sequence has one page.
  int pages = 0;
  int page_size = 0;

  // How many query heads share one head of k and v.
  int group() const { return kv_heads == 0 ? 0 : heads / kv_heads; }
};

// Sequence b is tokens [cu_seqlens[b], cu_seqlens[b + 1]) of tensors whose batch is 1. Positions and lengths in masks
// are those of each sequence. Tokens after the last sequence get zeros, and lse -inf.
struct Packing {
  Tensor cu_seqlens_q, cu_seqlens_k;  // integers [B + 1]

  int sequences() const { return static_cast<int>(cu_seqlens_q.shape[0]) - 1; }
};

// q and k are slices of one longer sequence, and start at these positions in it. Then i and j are positions in that
// sequence, d = i - j, and the masks' tensors have its size.
struct Offsets {
  std::int64_t query = 0, key = 0;

  bool operator==(const Offsets&) const = default;
};

// k and v have room for more keys than each sequence has so far. Slots past its length may hold anything. The key axis
// of a mask or a bias is the position in the sequence, and need only reach the longest one's end.
struct Cache {
  std::optional<Tensor> lengths;  // integers [B]: each sequence's Sk. Without them, all fill their room

  // Integers [B, max_pages]. k and v are then [pages, page_size, Hkv, D], and a gate's delta [pages, page_size, Hkv].
  // A page that no query sees may be numbered -1.
  std::optional<Tensor> page_table;

  // Integers [B + 1], if the queries are packed. A tensor with an entry per query is then one batch entry of all of
  // them, while one with only an entry per key has a batch entry per sequence.
  std::optional<Tensor> cu_seqlens_q;

  // How many keys one sequence has room for.
  int capacity(const Shape& shape) const;
};

// With none of the first three, each batch entry is one whole sequence. Those do not combine.
struct Layout {
  std::optional<Packing> packing;
  std::optional<Offsets> offsets;
  std::optional<Cache> cache;

  // Integers [B|1, Hkv|1, Sq|1, n]: a query sees only the keys at these positions, which must be distinct. One outside
  // [0, Sk) means none. Packed, [B|1, Hkv|1, 1, n] or [1, Hkv|1, total, n]. They do not combine with offsets.
  std::optional<Tensor> indices;

  // Null unless the queries are packed.
  const Tensor* cu_seqlens_q() const {
    if (packing) return &packing->cu_seqlens_q;
    return cache && cache->cu_seqlens_q ? &*cache->cu_seqlens_q : nullptr;
  }

  int sequences(const Shape& shape) const {
    const Tensor* origins = cu_seqlens_q();
    return origins == nullptr ? shape.batch : static_cast<int>(origins->shape[0]) - 1;
  }

  bool is_paged() const { return cache && cache->page_table; }
  bool has_lengths() const { return cache && cache->lengths; }
  int capacity(const Shape& shape) const { return cache ? cache->capacity(shape) : shape.keys; }
};

// What two calls must have in common to share a plan, beside the values of cu_seqlens and of a cache's lengths. They
// may differ in their page tables and indices.
struct Extent {
  std::int64_t queries = 0, keys = 0;     // with a cache, `keys` is the capacity
  std::optional<std::int64_t> sequences;  // if packed
  std::optional<Offsets> offsets;
  std::optional<std::int64_t> lengths;  // with a cache, how many it has: 0 or B

  static Extent of(const Shape& shape, const Layout& layout);
  bool operator==(const Extent&) const = default;
};

}  // namespace tilewise
