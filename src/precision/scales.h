// A call's Precision as kernels hold it. Read by NVRTC too.
#pragma once

#include "mask/integers.h"

namespace tilewise::precision {

// As Factor. The packed padding is no sequence, and must not be asked about.
struct Multiplier {
  const float* data;  // null for a number
  i64 sequence_stride, head_stride;
  float number;

  TILEWISE_INLINE float at(int sequence, int kv_head) const {
    return data == nullptr ? number : data[sequence * sequence_stride + kv_head * head_stride];
  }
};

struct Scales {
  Multiplier q, k, v, out;
  mask::Divisor group;

  // Turns q . k of the stored values into the real one, before any score term. It may have any sign, or be 0.
  TILEWISE_INLINE float of_products(int sequence, int head) const {
    return q.at(sequence, group.into(head)) * k.at(sequence, group.into(head));
  }

  // Turns a weighted mean of the stored values into what `out` holds.
  TILEWISE_INLINE float of_output(int sequence, int head) const {
    const float descale = v.at(sequence, group.into(head));
    const float scale = out.at(sequence, group.into(head));
#ifdef __CUDACC_RTC__
    return __fdividef(descale, scale);  // an exact division would be a call, from a loop with no register to spare
#else
    return descale / scale;
#endif
  }
};

}  // namespace tilewise::precision
