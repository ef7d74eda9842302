"""Paddle's `flashmask_attention`, on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise import masks
from tilewise._arguments import require_count, require_number, require_tensor, wrong_type
from tilewise._mask import Mask
from tilewise._views import copy_unexpanded
from tilewise.compat._conventions import both, causal_if, flag, require_dims, scale_of
from tilewise.functional import attention

__all__ = ["flashmask_attention"]

_BLOCK = 128
_ODD_MIXER = 0x2545F4914F6CDD1D


def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Tensor | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | Sequence[int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Tensor | None = None,
) -> Any:
    """query [B, Sq, H, D] and key, value [B, Sk, Hkv, D] give out [B, Sq, H, D], under all the masks that are given.

    Args:
        startend_row_indices: the rows hidden from each key, as in `tw.column_ranges`.
        dropout: applies only if `training`.
        window_size: how many keys a query sees on each side, or (left, right). `causal` makes the right 0.
        fixed_seed_offset: int64 [2], which decide what dropout drops.
        rng_name: Paddle's named generators do not exist here, so with dropout it must be empty.
        name: a hint.
        block_mask: [B|1, H|Hkv|1, ceil(Sq / 128), ceil(Sk / 128)], nonzero for the blocks to keep.

    Returns:
        out, or a list of it, then lse [B, H, Sq] and the seed and offset, as far as they are asked for.
    """
    is_causal = flag("causal", causal)
    mask = None if window_size is None else _window(window_size, is_causal)
    if startend_row_indices is not None:
        mask = both(_ranges(startend_row_indices, query, is_causal), mask)
    elif mask is None:
        mask = causal_if("causal", is_causal)
    if block_mask is not None:
        mask = both(mask, masks.blocks(require_tensor("block_mask", block_mask), _BLOCK))

    probability = require_number("dropout", dropout) if flag("training", training) else 0
    if probability and rng_name and fixed_seed_offset is None:
        raise ValueError(f"rng_name is {rng_name!r}; expected '', with torch.manual_seed or fixed_seed_offset")
    seed_offset, seed = fixed_seed_offset, None
    if flag("return_seed_offset", return_seed_offset) or seed_offset is not None:
        device = require_tensor("query", query).device
        seed_offset = _seed_offset(seed_offset, bool(probability), device)
        if probability:
            seed = (seed_offset[:1] + seed_offset[1:] * _ODD_MIXER).to(device, non_blocking=device.type != "cpu")

    scale = scale_of(softmax_scale)
    out, lse = attention(
        query, key, value, mask=mask, scale=scale, dropout=probability, dropout_seed=seed, return_lse=True
    )
    results = [out, lse] if flag("return_softmax_lse", return_softmax_lse) else [out]
    if return_seed_offset:
        return [*results, seed_offset]
    return results if return_softmax_lse else out


def _ranges(indices: Tensor, query: Tensor, is_causal: bool) -> Mask:
    if require_tensor("startend_row_indices", indices).dtype not in (torch.int32, torch.int64):
        raise wrong_type("startend_row_indices", indices, "int32 or int64")
    # Paddle only compares rows with the bounds, so programs leave some outside the matrix.
    rows = require_dims("query", query, "B", "Sq", "H", "D").shape[1]
    return masks.column_ranges(copy_unexpanded(indices, lambda bounds: bounds.clamp(0, rows)), is_causal)


def _window(size: int | Sequence[int], is_causal: bool) -> Mask:
    sides = list(size) if isinstance(size, tuple | list) else [size, size]
    if len(sides) != 2 and not (is_causal and len(sides) == 1):
        raise ValueError(f"window_size is {size}; expected an int or (left, right)")
    left = require_count("window_size", sides[0])
    return masks.window(left, 0 if is_causal else require_count("window_size", sides[1]))


def _seed_offset(fixed: Tensor | None, has_dropout: bool, device: torch.device) -> Tensor:
    if fixed is None and has_dropout:
        return torch.randint(1 << 62, (2,), device=device)
    if fixed is None:
        return torch.zeros(2, dtype=torch.int64, device=device)
    if require_tensor("fixed_seed_offset", fixed).dtype != torch.int64:
        raise wrong_type("fixed_seed_offset", fixed, "int64")
    if fixed.shape != (2,):
        raise ValueError(f"fixed_seed_offset has shape {list(fixed.shape)}; expected [2], a seed and an offset")
    return fixed
