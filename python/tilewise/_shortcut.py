"""Inference in one trip to the core, since a GPU may decode faster than the general route starts the call.

The shortcut reports nothing: it declines whatever is unusual or wrong, and the general route serves or explains that.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _get_deterministic_algorithms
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
    gradients = is_grad_enabled()
    if gradients and (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    # Without a cache, a mask's tensors may call for the gather.
    if mask is not None and (type(mask) is not Mask or mask._pins or (mask.tensors and layout[1] is None)):
        return None
    deterministic = deterministic or _get_deterministic_algorithms()
    stream, threads = resources(q)
    return _core.attend(
        q, k, v, mask, layout, terms, numbers, precision, gradients, return_lse, deterministic, backend, stream, threads
    )
