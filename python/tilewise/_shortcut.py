"""Inference in one trip to the core, since a GPU may decode faster than the general route starts the call.

The shortcut reports nothing: it declines whatever is unusual or wrong, and the general route serves or explains that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise import _core
from tilewise._mask import Mask
from tilewise.backends.native import resources


def attend_directly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: object,
    layout: tuple[Tensor | None, ...],
    terms: tuple[Tensor | None, ...],
    numbers: tuple[float | None, ...],
    precision: tuple[Any, Any, Any] | None,
    return_lse: bool,
    deterministic: bool,
    backend: str,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """What `attention` returns, or None.

    Args:
        layout: cu_seqlens_q, kv_lengths, page_table and kv_indices.
        terms: bias, alibi_slopes and sinks.
        numbers: scale, softcap and skip_threshold.
        precision: descale, out_dtype and out_scale, or None if they all are.
    """
    if not (type(q) is type(k) is type(v) is Tensor and type(return_lse) is type(deterministic) is bool):
        return None
    if type(backend) is not str or forward_ad._current_level >= 0:
        return None
    tracks_gradients = torch.is_grad_enabled()
    if q.is_neg() or k.is_neg() or v.is_neg():
        return None
    if tracks_gradients and (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    others: tuple[Any, ...] = terms
    if precision is not None:
        descale, _, out_scale = precision
        if descale is not None and type(descale) not in (tuple, list):
            return None
        others = *terms, *(descale or ()), out_scale
    for x in others:
        # What is no tensor, the core takes as a number or declines.
        if (
            x is not None
            and type(x) is not float
            and isinstance(x, Tensor)
            and (x.is_neg() or (tracks_gradients and x.requires_grad))
        ):
            return None
    # Without a cache, a mask's tensors may call for the gather.
    if mask is not None and (type(mask) is not Mask or mask._pins or (mask.tensors and layout[1] is None)):
        return None
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    stream, threads = resources(q)
    return _core.attend(
        q, k, v, mask, layout, terms, numbers, precision, return_lse, deterministic, backend, stream, threads
    )
