"""Inference without score terms in one trip to the core, since a GPU may decode faster than Python starts the call.

The shortcut reports nothing: it declines whatever is unusual or wrong, and the general route serves or explains that.
"""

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
    layout: tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None],
    scale: float | None,
    return_lse: bool,
    deterministic: bool,
    backend: str,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """What `attention` returns, or None. `layout` is cu_seqlens_q, kv_lengths, page_table and kv_indices."""
    if not (type(q) is type(k) is type(v) is Tensor and type(return_lse) is type(deterministic) is bool):
        return None
    if forward_ad._current_level >= 0 or (
        (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    ):
        return None
    # Without a cache, a mask's tensors may call for the gather.
    if mask is not None and (type(mask) is not Mask or mask._pins or (mask.tensors and layout[1] is None)):
        return None
    if (scale is not None and type(scale) is not float) or type(backend) is not str:
        return None
    if q.is_neg() or k.is_neg() or v.is_neg():
        return None
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    stream, threads = resources(q)
    return _core.attend(q, k, v, mask, layout, scale, return_lse, deterministic, backend, stream, threads)
