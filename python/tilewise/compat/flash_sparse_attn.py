"""The functions of flash-sparse-attn 2.0, with the arguments of 2.0.6. Each returns out, or (out, lse).

    window_sizes            `tw.head_windows`, which is causal
    is_local                without window_sizes, those of `tw.partition_windows` for the longest sequence
    softmax_threshold       `skip_threshold`: 1 by default, and 0 is off
    alpha, delta            a `tw.Gate`; they are shaped like query and key without the head dim
    gate_threshold          its threshold: 1 / Sk by default, and 0 is off
    is_quant                float8 tensors come with their scales, and others are quantized; out is bfloat16
    seqused_q, seqused_k    integers [B], how many of each sequence's tokens count
    gather_kv_indices       integers [B, n], the positions of the only keys to see; negative ones mean none
    out, lse                tensors to copy the results into

is_adapt_gate, is_split_kv, is_split_qo, pack_gqa, num_splits, is_autotune, tile_mn and skip_checks are hints.
"""

from typing import Any

import torch
from torch import Tensor

from tilewise.compat._sparse_call import SparseCall

__all__ = [
    "flash_dense_attn_func",
    "flash_dense_attn_varlen_func",
    "flash_dense_attn_varlen_with_kvcache_func",
    "flash_dense_attn_with_kvcache_func",
    "flash_gated_attn_func",
    "flash_gated_attn_varlen_func",
    "flash_gated_attn_varlen_with_kvcache_func",
    "flash_gated_attn_with_kvcache_func",
    "flash_sparse_attn_func",
    "flash_sparse_attn_varlen_func",
    "flash_sparse_attn_varlen_with_kvcache_func",
    "flash_sparse_attn_with_kvcache_func",
]
__version__ = "2.0.6"


def flash_dense_attn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    is_split_kv: bool = False,
    is_split_qo: bool = False,
    pack_gqa: bool = False,
    num_splits: int | None = None,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """query [B, Sq, H, D] and key, value [B, Sk, Hkv, D]; lse is [B, H, Sq]. Pages have no backward pass."""
    call = SparseCall.batched(query, key, value, is_causal, page_table, seqused_k)
    call.add_windows(window_sizes, is_local)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


def flash_dense_attn_varlen_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    is_split_kv: bool = False,
    is_split_qo: bool = False,
    pack_gqa: bool = False,
    num_splits: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """Packed query, key and value [total, heads, D]; lse is [H, total]. Rows past `seqused_q` get zeros."""
    call = SparseCall.packed(
        query, key, value, is_causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_k, seqused_q, seqused_k
    )
    call.add_windows(window_sizes, is_local)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


@torch.no_grad()
def flash_dense_attn_with_kvcache_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    num_splits: int | None = None,
    page_table: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """One query [B, H, D] for each sequence of a cache [B, Sk, Hkv, D]; lse is [B, H]. Autograd records nothing."""
    call = SparseCall.decoding(query, key, value, page_table, seqused_k, gather_kv_indices)
    call.add_windows(window_sizes, is_local)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


@torch.no_grad()
def flash_dense_attn_varlen_with_kvcache_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_dense_attn_with_kvcache_func` for packed key and value [total, Hkv, D]."""
    call = SparseCall.packed_decoding(query, key, value, cu_seqlens_k, max_seqlen_k, seqused_k, gather_kv_indices)
    call.add_windows(window_sizes, is_local)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


def flash_sparse_attn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    is_split_kv: bool = False,
    is_split_qo: bool = False,
    pack_gqa: bool = False,
    num_splits: int | None = None,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_dense_attn_func`, which may skip small weights."""
    call = SparseCall.batched(query, key, value, is_causal, page_table, seqused_k)
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


def flash_sparse_attn_varlen_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    is_split_kv: bool = False,
    is_split_qo: bool = False,
    pack_gqa: bool = False,
    num_splits: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_dense_attn_varlen_func`, which may skip small weights."""
    call = SparseCall.packed(
        query, key, value, is_causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_k, seqused_q, seqused_k
    )
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


@torch.no_grad()
def flash_sparse_attn_with_kvcache_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    num_splits: int | None = None,
    page_table: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_dense_attn_with_kvcache_func`, which may skip small weights."""
    call = SparseCall.decoding(query, key, value, page_table, seqused_k, gather_kv_indices)
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


@torch.no_grad()
def flash_sparse_attn_varlen_with_kvcache_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    is_local: bool = False,
    is_quant: bool = False,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_dense_attn_varlen_with_kvcache_func`, which may skip small weights."""
    call = SparseCall.packed_decoding(query, key, value, cu_seqlens_k, max_seqlen_k, seqused_k, gather_kv_indices)
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


def flash_gated_attn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    alpha: Tensor,
    delta: Tensor,
    is_causal: bool = False,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    gate_threshold: float | None = None,
    is_logsigmoid_gate: bool = True,
    is_adapt_gate: bool = True,
    is_local: bool = False,
    is_quant: bool = False,
    is_split_kv: bool = False,
    is_split_qo: bool = False,
    pack_gqa: bool = False,
    num_splits: int | None = None,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_sparse_attn_func` with a gate."""
    call = SparseCall.batched(query, key, value, is_causal, page_table, seqused_k)
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    call.add_gate(alpha, delta, is_logsigmoid_gate, gate_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


def flash_gated_attn_varlen_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    alpha: Tensor,
    delta: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    gate_threshold: float | None = None,
    is_logsigmoid_gate: bool = True,
    is_adapt_gate: bool = True,
    is_local: bool = False,
    is_quant: bool = False,
    is_split_kv: bool = False,
    is_split_qo: bool = False,
    pack_gqa: bool = False,
    num_splits: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_sparse_attn_varlen_func` with a gate."""
    call = SparseCall.packed(
        query, key, value, is_causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_k, seqused_q, seqused_k
    )
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    call.add_gate(alpha, delta, is_logsigmoid_gate, gate_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


@torch.no_grad()
def flash_gated_attn_with_kvcache_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    alpha: Tensor,
    delta: Tensor,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    gate_threshold: float | None = None,
    is_logsigmoid_gate: bool = True,
    is_local: bool = False,
    is_quant: bool = False,
    num_splits: int | None = None,
    page_table: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_sparse_attn_with_kvcache_func` with a gate."""
    call = SparseCall.decoding(query, key, value, page_table, seqused_k, gather_kv_indices)
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    call.add_gate(alpha, delta, is_logsigmoid_gate, gate_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)


@torch.no_grad()
def flash_gated_attn_varlen_with_kvcache_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    alpha: Tensor,
    delta: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window_sizes: Tensor | None = None,
    softmax_threshold: float | None = None,
    gate_threshold: float | None = None,
    is_logsigmoid_gate: bool = True,
    is_local: bool = False,
    is_quant: bool = False,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_autotune: bool = True,
    tile_mn: tuple[int, int] | None = None,
    skip_checks: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_sparse_attn_varlen_with_kvcache_func` with a gate."""
    call = SparseCall.packed_decoding(query, key, value, cu_seqlens_k, max_seqlen_k, seqused_k, gather_kv_indices)
    call.add_windows(window_sizes, is_local)
    call.add_threshold(softmax_threshold)
    call.add_gate(alpha, delta, is_logsigmoid_gate, gate_threshold)
    return call.run(softmax_scale, is_quant, (query_scale, key_scale, value_scale), out, lse, return_lse)
