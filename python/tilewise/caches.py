"""Writing new keys and values to a cache."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise import _core
from tilewise._arguments import checks_gpu_indices, require_tensor
from tilewise._layout import Layout, require_page_table
from tilewise._precision import Descale, Factor, by_kind, check_values, from_kinds, require_descale, rounded
from tilewise._tracing import is_tracing
from tilewise._views import stored
from tilewise.backends.native import resources


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    descale: Descale = None,
) -> None:
    """Writes each sequence's new tokens in place, from slot `kv_lengths[b]` on. The lengths are left unchanged.

    A token that has no slot, or the same as another, is an error on the CPU and under TILEWISE_CHECK=1. Otherwise a GPU
    leaves out the first kind, and mixes the elements of the second.

    k and v may be views of the caches: the tokens are those that they held before the call.

    Args:
        k_cache: [B, capacity, Hkv, D] or, with a page table, [pages, page_size, Hkv, D].
        v_cache: likewise, with Dv. It may be a view of k_cache if v is the same view of k.
        k: [B, n, Hkv, D] or, with `cu_seqlens`, [total, Hkv, D].
        v: likewise, with Dv.
        kv_lengths: integers [B], the tokens that each sequence had before these.
        page_table: integers [B, max_pages].
        cu_seqlens: integers [B + 1], where each sequence's new tokens start and the last one's end.
        descale: (k, v), which float8 caches need for tokens of float32, bfloat16 or float16. They store x / descale,
            rounded to nearest even and saturated. Each is a number other than 0, or float32 [B|1, Hkv|1].
    """
    for name, tensor in (("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        _require_constant(name, require_tensor(name, tensor))
    require_tensor("kv_lengths", kv_lengths)
    if page_table is not None:
        require_page_table(page_table)
    if cu_seqlens is not None:
        require_tensor("cu_seqlens", cu_seqlens)
        k, v = _as_one_entry("k", k), _as_one_entry("v", v)
    descales = (None, None) if descale is None else _require_descales(descale)
    if is_tracing():
        tensors, numbers = by_kind(descales)
        _append_op(k_cache, v_cache, k, v, kv_lengths, page_table, cu_seqlens, *tensors, *numbers)
    else:
        _append(k_cache, v_cache, k, v, kv_lengths, page_table, cu_seqlens, *descales)
        # Autograd then objects if it has saved either for a backward pass.
        torch.autograd.graph.increment_version((k_cache, v_cache))


def _require_descales(descale: object) -> list[Factor]:
    descales = require_descale(descale, "kv")
    for owner, factor in zip("kv", descales, strict=True):
        if isinstance(factor, Tensor):
            _require_constant(f"descale: {owner}", factor)
    return descales


def _require_constant(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, and append_kv has no backward pass; expected torch.no_grad(), or it detached"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError("tilewise.append_kv has no forward-mode derivative")


def _as_one_entry(name: str, tokens: Tensor) -> Tensor:
    if tokens.dim() != 3:
        raise ValueError(f"{name} has shape {list(tokens.shape)}; expected [total tokens, Hkv, D] with cu_seqlens")
    return tokens.unsqueeze(0)


def _append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor | None,
    cu_seqlens: Tensor | None,
    k_descale: Factor,
    v_descale: Factor,
) -> None:
    layout = Layout(() if cu_seqlens is None else (cu_seqlens,), (), kv_lengths, page_table)
    if k_cache.is_cuda and checks_gpu_indices():
        _core.check_append(k_cache, stored(k), layout.on_cpu())
        check_values("descale: k", k_descale, divides=True)
        check_values("descale: v", v_descale, divides=True)
    try:
        _core.append_kv(k_cache, v_cache, k, v, layout, k_descale, v_descale, *resources(k_cache))
        return
    except (_core.ViewError, _core.UnsupportedError):
        pass

    # No write can reach a copy, and none is negated.
    k, v, layout = k.clone(), v.clone(), layout.copied(torch.clone)
    k_descale, v_descale = (x.clone() if isinstance(x, Tensor) else x for x in (k_descale, v_descale))
    try:
        _core.append_kv(k_cache, v_cache, k, v, layout, k_descale, v_descale, *resources(k_cache))
    except _core.UnsupportedError:  # the device has no kernels, but the shapes have been checked
        if not k_cache.is_meta:
            _append_by_indexing(k_cache, v_cache, k, v, layout.on_cpu(), k_descale, v_descale)


def _append_by_indexing(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, layout: Layout, k_descale: Factor, v_descale: Factor
) -> None:
    """The layout is on the CPU."""
    _core.check_append(k_cache, k, layout)
    assert layout.kv_lengths is not None
    page_size, table = k_cache.shape[1], layout.page_table
    ends = layout.cu_seqlens[0].tolist() if layout.cu_seqlens else None
    for sequence, length in enumerate(layout.kv_lengths.tolist()):
        tokens = (sequence, slice(None)) if ends is None else (0, slice(ends[sequence], ends[sequence + 1]))
        positions = torch.arange(len(k[tokens])) + length
        rows = (
            (sequence, positions)
            if table is None
            else (table[sequence, positions // page_size].long(), positions % page_size)
        )
        for cache, new, descale in ((k_cache, k[tokens], k_descale), (v_cache, v[tokens], v_descale)):
            divisor = descale[sequence % len(descale), :, None] if isinstance(descale, Tensor) else descale
            cache[rows] = new if divisor is None else rounded(new.float() / divisor, cache.dtype)


@torch.library.custom_op(
    "tilewise::append_kv",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor kv_lengths, Tensor? page_table, "
    "Tensor? cu_seqlens, Tensor? k_descale, Tensor? v_descale, float? k_number, float? v_number) -> ()",
)
def _append_op(*flat: Any) -> None:
    arguments: list[Any] = [*flat[:-4], *from_kinds(flat[-4:-2], flat[-2:])]
    _append(*arguments)
