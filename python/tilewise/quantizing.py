"""Turns floats into float8 and a descale."""

import torch
from torch import Tensor

from tilewise._arguments import require_tensor, wrong_type
from tilewise._precision import FLOAT8, check_values, require_factor, rounded
from tilewise._tracing import is_tracing

_FLOAT32 = torch.finfo(torch.float32)


def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, descale: float | Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (x8, descale), where x8 is x / descale, rounded to nearest even. Nothing waits for a GPU.

    What is too large, infinity included, becomes the largest value of its sign. NaN stays NaN.

    Args:
        x: float32, bfloat16, float16 or float64, of any shape.
        dtype: torch.float8_e4m3fn or torch.float8_e5m2.
        descale: by default float32 [1, 1] that maps the largest finite magnitude in x to the largest of `dtype`, or 1
            if that is 0. Otherwise a number other than 0, or float32 [1, 1]. For x [B, S, H, D] it may also be
            [B|1, E], and for packed x [total, H, D], [1, E], where E divides H. It is returned as a tensor.
    """
    if require_tensor("quantize: x", x).dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise wrong_type("quantize: x", x, "float32, bfloat16, float16 or float64")
    if dtype not in FLOAT8:
        raise TypeError(f"quantize: dtype is {dtype!r}; expected torch.float8_e4m3fn or torch.float8_e5m2")
    descale = require_factor("quantize: descale", descale)
    if descale is None:
        descale = _fitting_descale(x.detach(), dtype)
    elif isinstance(descale, Tensor):
        _check_descale(descale, x)
    elif _FLOAT32.tiny <= abs(descale) <= _FLOAT32.max:
        # Filling, unlike copying from the host, neither waits nor breaks a capture.
        descale = torch.full((1, 1), descale, dtype=torch.float32, device=x.device)
    else:
        raise ValueError(f"quantize: descale is {descale}; expected a magnitude from 1.2e-38 to 3.4e38")
    # x stays attached, so that attention can refuse a gradient which would otherwise be lost without a word.
    return rounded(_divided(x, descale), dtype), descale


def _fitting_descale(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.numel() == 0:
        return x.new_ones(1, 1, dtype=torch.float32)
    largest = x.abs().nan_to_num_(0, 0).amax().view(1, 1)
    descale = (largest.float() / torch.finfo(dtype).max).clamp_(_FLOAT32.tiny, _FLOAT32.max)
    return descale.masked_fill_(largest == 0, 1)


def _check_descale(descale: Tensor, x: Tensor) -> None:
    if descale.dtype != torch.float32:
        raise wrong_type("quantize: descale", descale, "float32")
    batch, heads = x.shape[0] if x.dim() == 4 else 1, x.shape[-2] if x.dim() in (3, 4) else 1
    if descale.dim() != 2 or descale.shape[0] not in (1, batch) or not descale.shape[1] or heads % descale.shape[1]:
        raise ValueError(
            f"quantize: descale has shape {list(descale.shape)}; expected [{batch}|1, a divisor of {heads}] for x of "
            f"shape {list(x.shape)}"
        )
    if descale.device != x.device:
        raise ValueError(f"quantize: descale is on {descale.device}; expected it on x's device, {x.device}")
    if not is_tracing():
        check_values("quantize: descale", descale, divides=True)


def _divided(x: Tensor, descale: Tensor) -> Tensor:
    """In float32 or wider, which a divisor without dims would not bring about."""
    if descale.numel() == 1:
        return (x / descale.view(1)).view(x.shape)
    by_head = descale.repeat_interleave(x.shape[-2] // descale.shape[1], dim=1)[..., None]
    return x / (by_head[:, None] if x.dim() == 4 else by_head)
