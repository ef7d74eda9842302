// How a key's position in its sequence leads to its row in k and v. Read by NVRTC too.
#pragma once

#include "mask/geometry.h"
#include "mask/integers.h"

namespace tilewise::mask {

// A key's indices along the first two axes of k, v and a gate's delta. Without a page table, a batch entry is a page.
struct KeyRow {
  static constexpr int kNoPage = -1;

  int page, slot;

  TILEWISE_INLINE bool exists() const { return page != kNoPage; }
};

struct Pages {
  Integers table;  // its data is null without one
  Divisor size;
  int count;

  // Whatever the table holds, a row that exists is inside the cache.
  TILEWISE_INLINE KeyRow row_of(int sequence, int key) const {
    const int index = size.into(key);
    const i64 page = table.at(0, 0, sequence, index);
    return {page >= 0 && page < count ? static_cast<int>(page) : KeyRow::kNoPage, key - index * size.value};
  }
};

// As Layout::indices.
struct Indices {
  static constexpr int kNone = -1;

  Integers positions;  // [sequence, entry, query, n]
  int count;           // n
  bool given, per_query;

  // The position of a query's key number `index`, which may be past the last.
  TILEWISE_INLINE int at(Slice slice, int query, int index) const {
    if (index >= count) return kNone;
    const i64 key = positions.at(slice.sequence, positions.entry_of(slice.head), slice.first_query + query, index);
    return key >= 0 && key < slice.keys ? static_cast<int>(key) : kNone;
  }
};

}  // namespace tilewise::mask
