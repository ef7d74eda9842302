"""PyTorch's `scaled_dot_product_attention`."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewise import masks
from tilewise._arguments import require_bool, require_number, require_tensor, wrong_type
from tilewise._core import UnsupportedError
from tilewise._mask import Mask
from tilewise._views import copy_unexpanded, unexpanded
from tilewise.compat._conventions import both, scale_of
from tilewise.functional import attention

__all__ = ["scaled_dot_product_attention"]

Options: TypeAlias = dict[str, Any]  # the scale and dropout, as arguments of `attention`

# Several batch dims become one if broadcasting then enlarges the tensors by at most this factor.
_GROWTH = 2


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """query [..., H, L, E], key [..., H, S, E] and value [..., H, S, Ev] give [..., H, L, Ev]. The dims broadcast.

    Args:
        attn_mask: broadcasts to [..., H, L, S]. Bools are True where a key is visible, and floats are added to the
            scores. It may also be one of `torch.nn.attention.bias`.
        is_causal: the first query lines up with the first key.
        enable_gqa: key and value may have any divisor of query's heads.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise wrong_type(name, tensor, "a tensor")
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [..., length, head dim]")
    require_bool("enable_gqa", enable_gqa)
    band = masks.causal("top_left") if require_bool("is_causal", is_causal) else None
    if _is_causal_bias(attn_mask):
        band, attn_mask = both(band, _band_of(attn_mask, query, key)), None
    if require_number("dropout_p", dropout_p) == 1:
        band, dropout_p = masks.prefix(0), 0
    if attn_mask is not None:
        require_tensor("attn_mask", attn_mask)
    if not query.is_meta and torch.is_autocast_enabled(query.device.type):
        query, key, value, attn_mask = _autocast(query, key, value, attn_mask)
    options = {"scale": scale_of(scale), "dropout": dropout_p}

    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_jagged(query, key, value, attn_mask, band, enable_gqa, options)
    if query.dim() == key.dim() == value.dim() == 4 and query.shape[0] == key.shape[0] == value.shape[0]:
        # The usual case has a short route, since a GPU may decode faster than the other starts the call.
        q, k, v = _with_heads(query, key, value, enable_gqa)
        mask = None if attn_mask is None else _with_dims(_require_mask(attn_mask, q.shape[:2], q, k), 4, False)
        out = _attend(q, k, v, mask, band, options)
    else:
        out = _attend_broadcast(query, key, value, attn_mask, band, enable_gqa, options)
    # PyTorch's CPU kernels keep the query's layout. On a GPU that depends on the kernel, and the copy would show.
    return out.contiguous() if query.is_cpu and query.is_contiguous() else out


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, band: Mask | None, options: Options) -> Tensor:
    """All have four dims, and only the mask's may still broadcast."""
    if mask is not None and mask.dtype == torch.bool:
        band, mask = both(masks.dense(mask), band), None
    out: Tensor = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask=band, bias=mask, **options)
    return out.transpose(1, 2)


def _attend_broadcast(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    band: Mask | None,
    enable_gqa: bool,
    options: Options,
) -> Tensor:
    dims = max(query.dim(), key.dim(), value.dim())
    # A lone leading dim serves as the batch where it can, since the output is then contiguous.
    lacks_heads = dims == 3 and not enable_gqa
    q, k, v = (_with_dims(x, dims, lacks_heads) for x in (query, key, value))
    q, k, v = _with_heads(q, k, v, enable_gqa)
    batch = _broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    if batch is None:
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ValueError(f"query, key and value have shapes {shapes}; expected leading dims that broadcast")
    leading = batch if lacks_heads else (*batch, q.shape[-3])[len(batch) + 3 - dims :]
    mask = [] if attn_mask is None else [_with_dims(_require_mask(attn_mask, leading, q, k), dims, lacks_heads)]
    out = _attend_batches([q, k, v, *mask], batch, band, options)
    return out.view(*leading, *out.shape[-2:])


def _attend_batches(tensors: Sequence[Tensor], batch: Sequence[int], band: Mask | None, options: Options) -> Tensor:
    """`tensors` are q, k, v and perhaps a mask. Each has three dims after those that broadcast to `batch`."""
    if len(batch) == 1:
        q, k, v = (x.expand(*batch, -1, -1, -1) for x in tensors[:3])
        return _attend(q, k, v, tensors[3] if len(tensors) == 4 else None, band, options)
    entries = math.prod(batch)
    counts = [1 if math.prod(x.shape[:-3]) == 1 else entries for x in tensors]
    merged_size = sum([count * math.prod(x.shape[-3:]) for count, x in zip(counts, tensors, strict=True)])
    if merged_size <= _GROWTH * sum([x.numel() for x in tensors]):
        merged = [
            (x if count == 1 else x.expand(*batch, -1, -1, -1)).reshape(count, *x.shape[-3:])
            for count, x in zip(counts, tensors, strict=True)
        ]
        return torch.unflatten(_attend_batches(merged, (entries,), band, options), 0, batch)
    # A call for each index of the shortest dim needs no copies.
    axis = batch.index(min(batch))
    slices = [x.unbind(axis) if x.shape[axis] > 1 else (x.squeeze(axis),) * batch[axis] for x in tensors]
    rest = (*batch[:axis], *batch[axis + 1 :])
    return torch.stack([_attend_batches(part, rest, band, options) for part in zip(*slices, strict=True)], axis)


def _attend_jagged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    band: Mask | None,
    enable_gqa: bool,
    options: Options,
) -> Tensor:
    """Nested tensors [B, H, jagged, D] are packed sequences."""
    if attn_mask is not None:
        raise UnsupportedError("attn_mask is given with nested tensors; expected at most is_causal")
    nested: list[Any] = [query, key, value]
    for name, x in zip(("query", "key", "value"), nested, strict=True):
        if x.layout is not torch.jagged or x.dim() != 4 or x._ragged_idx != 2 or x.lengths() is not None:
            raise UnsupportedError(
                f"{name} is not [B, H, jagged, D] of layout torch.jagged and without holes; expected all three so, or "
                "none nested"
            )
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value have different offsets; expected the same tensor of them")
    q, k, v = (x.transpose(0, 1) for x in _with_heads(query.values(), key.values(), value.values(), enable_gqa))
    offsets = nested[0].offsets()
    out = attention(q, k, v, mask=band, cu_seqlens_q=offsets, cu_seqlens_k=nested[1].offsets(), **options)
    extremes = {"min_seqlen": nested[0]._maybe_min_seqlen, "max_seqlen": nested[0]._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(out, offsets, **extremes).transpose(1, 2)


def _with_dims(x: Tensor, dims: int, lacks_heads: bool) -> Tensor:
    """With an axis for the heads, and at least one for the batch."""
    if lacks_heads:
        return x[(None,) * (3 - x.dim())].unsqueeze(1)
    missing = max(dims, 4) - x.dim()
    return x[(None,) * missing] if missing else x


def _with_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """So that q has all the heads, and k and v the same divisor of them."""
    of_q, of_k, of_v = q.shape[-3], k.shape[-3], v.shape[-3]
    if of_q == of_k == of_v:
        return q, k, v
    if enable_gqa:
        if 0 in (of_k, of_v) or of_q % of_k or of_q % of_v:
            raise ValueError(f"key has {of_k} heads and value {of_v}; expected divisors of query's {of_q}")
        heads, shared = of_q, of_k if of_k == of_v else math.lcm(of_k, of_v)
    elif (common := _broadcast((of_q,), (of_k,), (of_v,))) is not None:
        heads, shared = common[0], of_k if of_k == of_v else common[0]
    else:
        raise ValueError(
            f"query, key and value have {of_q}, {of_k} and {of_v} heads; expected the same or 1, or enable_gqa=True"
        )
    return _repeated(q, heads), _repeated(k, shared), _repeated(v, shared)


def _repeated(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    if x.shape[-3] == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """For shapes of one length; None if they do not broadcast."""
    result = []
    for sizes in zip(*shapes, strict=True):
        larger = [size for size in sizes if size != 1]
        if any(size != larger[0] for size in larger):
            return None
        result.append(larger[0] if larger else 1)
    return tuple(result)


def _require_mask(mask: Tensor, leading: Sequence[int], q: Tensor, k: Tensor) -> Tensor:
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise wrong_type("attn_mask", mask, f"bool, float32 or query's dtype, {q.dtype}")
    scores = [*leading, q.shape[-2], k.shape[-2]]
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"attn_mask has shape {list(mask.shape)}; expected one that broadcasts to {scores}")
    # An expanded leaf is owed a gradient for each of its elements.
    return mask if mask.requires_grad else unexpanded(mask)


def _autocast(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Autocast leaves float64 alone. A float32 mask stays too, since the kernels read it as it is."""
    dtype = torch.get_autocast_dtype(query.device.type)

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, dtype):
        attn_mask = cast(attn_mask) if attn_mask.requires_grad else copy_unexpanded(attn_mask, cast)
    return cast(query), cast(key), cast(value), attn_mask


def _is_causal_bias(attn_mask: object) -> bool:
    # Whoever has one has imported its module.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(attn_mask, module.CausalBias)


def _band_of(bias: Any, query: Tensor, key: Tensor) -> Mask:
    lengths = [query.shape[-2], key.shape[-2]]
    if [bias.seq_len_q, bias.seq_len_kv] != lengths:
        raise ValueError(f"attn_mask is a causal bias of size {[bias.seq_len_q, bias.seq_len_kv]}; expected {lengths}")
    return masks.causal("top_left" if bias.variant.name == "UPPER_LEFT" else "bottom_right")
