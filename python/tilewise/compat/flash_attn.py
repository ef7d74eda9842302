"""The functions of flash-attn 2.8, with those of its `bert_padding` and `apply_rotary_emb`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise import masks
from tilewise._arguments import require_int, wrong_type
from tilewise._mask import Mask
from tilewise.caches import append_kv
from tilewise.compat._conventions import (
    attend,
    attend_with_probs,
    flag,
    packed_layout,
    require_dims,
    require_per_sequence,
)
from tilewise.compat._padding import (
    index_first_axis,
    index_put_first_axis,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from tilewise.compat._rotary import angles_at, apply_rotary_emb, require_tables, rotated

__all__ = [
    "apply_rotary_emb",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]
# Of the interface. Programs read it to learn which arguments there are.
__version__ = "2.8.3"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q [B, Sq, H, D] and k, v [B, Sk, Hkv, D] give out [B, Sq, H, D]. The last query lines up with the last key.

    Args:
        window_size: how many keys a query sees to its left and to its right; -1 is all. `causal` makes the right 0.
        softcap: 0 is off.
        return_attn_probs: return (out, lse, None). lse is float32 [B, H, Sq], and +inf in a row that sees no key.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, *options, {})


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for kv [B, Sk, 2, Hkv, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unstacked("kv", kv, "B", "Sk", "2", "Hkv", "D")
    return _attend(q, k, v, *options, {})


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv [B, S, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unstacked("qkv", qkv, "B", "S", "3", "H", "D")
    return _attend(q, k, v, *options, {})


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for packed q, k and v [total, heads, D]. lse is [H, total], and the longest lengths are hints.

    With `block_table` [B, max_pages], k and v are [pages, page_size, Hkv, D], and there is no backward pass.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, *options, packed_layout(cu_seqlens_q, cu_seqlens_k, block_table))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for kv [total, 2, Hkv, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unstacked("kv", kv, "total", "2", "Hkv", "D")
    return _attend(q, k, v, *options, packed_layout(cu_seqlens_q, cu_seqlens_k, None))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv [total, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unstacked("qkv", qkv, "total", "3", "H", "D")
    return _attend(q, k, v, *options, packed_layout(cu_seqlens, cu_seqlens, None))


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, then attends to those. Autograd records nothing.

    Args:
        k_cache, v_cache: [entries, capacity, Hkv, D] or, with `block_table`, [pages, page_size, Hkv, D].
        k, v: [B, n, Hkv, D], written from slot `cache_seqlens` on.
        rotary_cos, rotary_sin: [at least capacity, R / 2]. New keys turn by the angles of their slots. Queries turn by
            those from `cache_seqlens` on if there is a mask, and otherwise all by those at `cache_seqlens`.
        cache_seqlens: an int or integers [B], the slots in use before the call, left padding included.
        cache_batch_idx: integers [B], each sequence's entry in the caches.
        cache_leftpad: integers [B], each sequence's first slot.
        num_splits: a hint.
        return_softmax_lse: return (out, lse), with lse as in `flash_attn_func`.
    """
    batch = require_dims("q", q, "B", "Sq", "H", "D").shape[0]
    require_dims("k_cache", k_cache, "entries or pages", "slots", "Hkv", "D")
    require_dims("v_cache", v_cache, "entries or pages", "slots", "Hkv", "D")
    table = _page_table(block_table, cache_batch_idx)
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    mask, return_lse = _band(causal, window_size), flag("return_softmax_lse", return_softmax_lse)
    indices = None if cache_leftpad is None else _slots_after(cache_leftpad, batch, capacity)
    has_rotary = rotary_cos is not None or rotary_sin is not None

    if k is None and v is None:
        if has_rotary:
            raise ValueError("rotary_cos and rotary_sin are given without k and v; expected new keys to turn")
        lengths = None if cache_seqlens is None else _lengths(cache_seqlens, q, capacity)
    else:
        k, v = require_dims("k", k, "B", "n", "Hkv", "D"), require_dims("v", v, "B", "n", "Hkv", "D")
        if k.shape[0] != batch:
            raise ValueError(f"k has shape {list(k.shape)}; expected a batch of {batch}, as q")
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is None; expected the slots at which to append k and v")
        lengths = _lengths(cache_seqlens, q, capacity - k.shape[1])
        if has_rotary:
            tables = require_tables("rotary_", rotary_cos, rotary_sin, capacity, q.shape[-1])
            q, k = _turned(q, k, lengths, tables, flag("rotary_interleaved", rotary_interleaved), mask is not None)
        append_kv(k_cache, v_cache, k, v, lengths, table)
        lengths = lengths + k.shape[1]

    terms = {"mask": mask, "scale": softmax_scale, "alibi_slopes": alibi_slopes}
    layout = {"kv_lengths": lengths, "page_table": table, "kv_indices": indices}
    out, lse = attend(q, k_cache, v_cache, softcap, False, return_lse, **terms, **layout)
    return (out, lse) if return_lse else out


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    layout: dict[str, Tensor],
) -> Any:
    mask = _band(causal, window_size)
    terms = {"mask": mask, "scale": softmax_scale, "alibi_slopes": alibi_slopes, "dropout": dropout_p}
    return attend_with_probs(q, k, v, softcap, deterministic, return_attn_probs, **terms, **layout)


def _band(causal: object, window_size: object) -> Mask | None:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise wrong_type("window_size", window_size, "(left, right), two ints with -1 for no limit")
    left = require_int("window_size[0]", window_size[0], "an int, or -1 for no limit")
    right = require_int("window_size[1]", window_size[1], "an int, or -1 for no limit")
    if flag("causal", causal):
        right = 0
    if left < 0 and right <= 0:
        return masks.causal() if right == 0 else None
    return masks.window(None if left < 0 else left, None if right < 0 else right)


def _unstacked(name: str, stacked: Tensor, *axes: str) -> tuple[Tensor, ...]:
    """The third of `axes` from the end is the number of tensors."""
    if require_dims(name, stacked, *axes).shape[-3] != int(axes[-3]):
        raise ValueError(f"{name} has shape {list(stacked.shape)}; expected [{', '.join(axes)}]")
    return stacked.unbind(-3)


def _page_table(block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    if cache_batch_idx is None:
        return None if block_table is None else require_dims("block_table", block_table, "B", "max_pages")
    if block_table is not None:
        raise ValueError(
            "cache_batch_idx is given with block_table; expected one, such as block_table[cache_batch_idx]"
        )
    # An entry of the cache is one large page, so choosing entries copies nothing.
    return require_dims("cache_batch_idx", cache_batch_idx, "B")[:, None]


def _slots_after(cache_leftpad: Tensor, batch: int, capacity: int) -> Tensor:
    """As `kv_indices`, and not as a mask: the padding may hold NaN, and only unlisted keys are never read."""
    first = require_per_sequence("cache_leftpad", cache_leftpad, batch).view(batch, 1, 1, 1)
    slots = torch.arange(capacity, dtype=torch.int32, device=first.device)
    return slots.masked_fill(slots < first, -1)


def _lengths(cache_seqlens: int | Tensor, q: Tensor, room: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        return require_per_sequence("cache_seqlens", cache_seqlens, q.shape[0])
    length = require_int("cache_seqlens", cache_seqlens, "an int or a tensor [B]")
    if not 0 <= length <= room:
        raise ValueError(f"cache_seqlens is {length}; expected 0 to {room}, the cache's capacity less the new keys")
    return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)


def _turned(
    q: Tensor, k: Tensor, first: Tensor, tables: tuple[Tensor, Tensor], interleaved: bool, queries_advance: bool
) -> tuple[Tensor, Tensor]:
    queries, keys = q.shape[1] if queries_advance else 1, k.shape[1]
    positions = first[:, None] + torch.arange(max(queries, keys), device=first.device)
    # Lengths on a GPU are unchecked, and a position outside the tables would be a fatal error there.
    cos, sin = angles_at(positions.clamp(0, len(tables[0]) - 1), *tables)
    return (
        rotated(q, cos[:, :queries], sin[:, :queries], interleaved),
        rotated(k, cos[:, :keys], sin[:, :keys], interleaved),
    )
