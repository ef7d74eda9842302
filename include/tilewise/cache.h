// Writing to a cache of keys and values. Layout::cache, in layout.h, is how attention reads one.
#pragma once

#include "tilewise/attention.h"

namespace tilewise {

// Writes k [B, n, Hkv, D] and v [B, n, Hkv, Dv] into each sequence's slots from its length on, and leaves the lengths
// unchanged. With cache.cu_seqlens_q, k and v are one batch entry of packed tokens. It needs no workspace. A token
// that has no slot is an error on the CPU; a GPU, which cannot report one, leaves that token out. Two tokens with
// one slot are an error too; a GPU stores each element from either.
//
// Tokens move in no order, so nothing that the call reads may lie in a slot that it writes. That is not checked: to
// move tokens within a cache, pass copies of them.
//
// k and v have their caches' dtypes, which may be any of floats, and are copied. A float8 cache also takes float32,
// bfloat16 or float16, and then needs its descale: it stores x / descale, rounded to nearest even and saturated.
//
// v_cache may be a view of k_cache, and v and its descale must then agree with k and its own where they overlap.
void append_kv(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v, const Cache& cache,
               const Resources& resources, const std::optional<Factor>& k_descale = {},
               const std::optional<Factor>& v_descale = {});

// The part of append_kv's checks that reads values, for a cache whose tensors are on the CPU; copy a GPU's there first.
// Of `shape` it reads batch and queries, the first two axes of k, and pages and page_size, those of k_cache.
void check_append(const Cache& cache, const Shape& shape);

}  // namespace tilewise
