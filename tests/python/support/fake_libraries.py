"""Stand-ins for the benchmark's optional peers: their names, argument orders and conventions, in plain PyTorch."""

import math
from types import SimpleNamespace as Module

import torch


def attention(q, k, v, causal, left=-1):
    """[batch, length, heads, dim], aligned to the bottom right. A query sees `left` keys before its own."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = ((distance < 0) & causal) | ((distance > left) & (left >= 0))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(q.shape[3])
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(hidden, -math.inf).softmax(-1), v)


def flash_attn_func(q, k, v, *, causal=False, window_size=(-1, -1), deterministic=False):
    assert window_size[1] <= 0
    return attention(q, k, v, causal, window_size[0])


def fa3_func(q, k, v, *, q_descale=None, k_descale=None, v_descale=None, **options):
    if q.dtype != torch.float8_e4m3fn:
        return flash_attn_func(q, k, v, **options)
    descales = q_descale, k_descale, v_descale
    assert all(x.shape == (len(k), k.shape[2]) and x.dtype == torch.float32 for x in descales)
    return flash_attn_func(
        *(x.float() * y[0, 0] for x, y in zip((q, k, v), descales, strict=True)), **options
    ).bfloat16()


def over_cache(q, k, v, lengths, table, **options):
    assert lengths.dtype == torch.int32
    if table is not None:
        k, v = (x[table].flatten(1, 2) for x in (k, v))
    [length] = lengths.unique()
    return flash_attn_func(q, k[:, :length], v[:, :length], **options)


def fa2_kvcache(q, k, v, *, cache_seqlens, block_table=None, **options):
    return over_cache(q, k, v, cache_seqlens, block_table, **options)


def fa3_kvcache(q, k, v, *, cache_seqlens, page_table=None, **options):
    return over_cache(q, k, v, cache_seqlens, page_table, **options)


def fa4_varlen(q, k, v, *, seqused_k, page_table=None, num_splits=1, **options):
    assert num_splits == 1, "as on Hopper"
    return over_cache(q, k, v, seqused_k, page_table, **options), None


class TopLeft:
    left = -1


class BottomRight:
    left = -1

    def make_local_attention(self, window_size):
        self.left = window_size - 1
        return self


def memory_efficient_attention(q, k, v, attn_bias=None):
    assert q.shape[2:-1] == k.shape[2:-1] and (q.ndim == 4 or not q.requires_grad)
    if isinstance(attn_bias, TopLeft):
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    out = attention(*(x.flatten(2, -2) for x in (q, k, v)), bool(attn_bias), attn_bias.left if attn_bias else -1)
    return out.unflatten(2, q.shape[2:-1])


class Prefill:
    def __init__(self, workspace, kv_layout):
        assert (workspace.dtype, kv_layout) == (torch.uint8, "NHD")

    def plan(self, qo_indptr, kv_indptr, heads, kv_heads, dim, *, head_dim_vo, causal, window_left, q_data_type):
        self.lengths = qo_indptr.diff().tolist(), kv_indptr.diff().tolist(), kv_indptr.diff().tolist()
        self.expected = (heads, dim), (kv_heads, dim), (kv_heads, head_dim_vo), q_data_type
        self.mask = causal, window_left

    def run(self, q, k, v):
        assert (q.shape[1:], k.shape[1:], v.shape[1:], q.dtype) == self.expected
        batches = (torch.stack(x.split(lengths)) for x, lengths in zip((q, k, v), self.lengths, strict=True))
        return attention(*batches, *self.mask).flatten(0, 1)


class Decode:
    def __init__(self, workspace, kv_layout, *, use_tensor_cores):
        assert (workspace.dtype, kv_layout) == (torch.uint8, "NHD")

    def plan(self, indptr, indices, last_page_len, heads, kv_heads, dim, page_size, *, window_left, q_data_type):
        assert indptr.dtype == indices.dtype == last_page_len.dtype == torch.int32
        self.table = torch.stack(indices.split(indptr.diff().tolist()))
        self.lengths = (indptr.diff() - 1) * page_size + last_page_len
        self.expected, self.left = ((heads, dim), (page_size, kv_heads, dim), q_data_type), window_left

    def run(self, q, cache):
        assert (q.shape[1:], cache[0].shape[1:], q.dtype) == self.expected
        return over_cache(q[:, None], *cache, self.lengths, self.table, window_size=(self.left, 0))[:, 0]


MODULES = {
    "flash_attn": Module(flash_attn_func=flash_attn_func, flash_attn_with_kvcache=fa2_kvcache),
    "flash_attn_interface": Module(flash_attn_func=fa3_func, flash_attn_with_kvcache=fa3_kvcache),
    "flash_attn.cute": Module(
        flash_attn_func=lambda *qkv, **options: (flash_attn_func(*qkv, **options), None),
        flash_attn_varlen_func=fa4_varlen,
    ),
    "xformers.ops.fmha": Module(
        memory_efficient_attention=memory_efficient_attention,
        attn_bias=Module(LowerTriangularMask=TopLeft, LowerTriangularFromBottomRightMask=BottomRight),
    ),
    "mslk.attention.cutlass_blackwell_fmha": Module(cutlass_blackwell_fmha_func=flash_attn_func),
    "flashinfer": Module(BatchPrefillWithRaggedKVCacheWrapper=Prefill, BatchDecodeWithPagedKVCacheWrapper=Decode),
}
