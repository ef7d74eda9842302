// How score terms read the caller's tensors. Read by NVRTC too.
#pragma once

#include "core/float_types.h"
#include "mask/geometry.h"
#include "mask/integers.h"
#include "mask/pages.h"

namespace tilewise::scores {

// A tensor, read in place as [batch, entry, query, key]; the axes are as for mask::Integers.
struct Floats {
  const void* data;
  i64 stride[4];
  mask::Divisor heads_per_entry;
  FloatType type;

  TILEWISE_INLINE i64 offset(int batch, int head, int query, int key) const {
    return batch * stride[0] + heads_per_entry.into(head) * stride[1] + query * stride[2] + key * stride[3];
  }

  TILEWISE_INLINE i64 offset(mask::Slice slice, int query, int key) const {
    return offset(slice.sequence, slice.head, slice.first_query + query, slice.first_key + key);
  }

  TILEWISE_INLINE float at(i64 index) const {
#ifdef __CUDACC_RTC__
    // Without a branch on the type, the loads of several values can be in flight together.
    const bool is_wide = type == FloatType::float32;
    const u16* const halves = static_cast<const u16*>(data) + (is_wide ? 2 * index : index);
    const u32 low = __ldg(halves);
    const u32 high = __ldg(halves + is_wide);
    return is_wide ? float_with_bits(high << 16 | low) : widen(low, type);
#else
    if (type == FloatType::float32) return static_cast<const float*>(data)[index];
    return widen(static_cast<const u16*>(data)[index], type);
#endif
  }

  TILEWISE_INLINE float at(mask::Slice slice, int query, int key) const { return at(offset(slice, query, key)); }

  // For a tensor that lies like k.
  TILEWISE_INLINE float at(mask::KeyRow row, int head) const {
    return row.exists() ? at(offset(row.page, head, 0, row.slot)) : 0;
  }
};

}  // namespace tilewise::scores
