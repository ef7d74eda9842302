"""What the libraries' arguments and results have in common, in tilewise's terms."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewise import masks
from tilewise._arguments import require_number, require_tensor, wrong_type
from tilewise._mask import Mask
from tilewise.functional import attention


def flag(name: str, value: object) -> bool:
    """These libraries also take 0, 1 and None. Anything else is most likely an argument in the wrong place."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Tensor) or value not in (None, 0, 1):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def scale_of(value: Any) -> Any:
    """These libraries read a constant tensor of one element as a number, which waits if it is on a GPU."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad else value


def require_dims(name: str, value: object, *axes: str) -> Tensor:
    """For a tensor whose shape is read before `attention` can check it."""
    tensor = require_tensor(name, value)
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{', '.join(axes)}]")
    return tensor


def require_per_sequence(name: str, value: object, sequences: int) -> Tensor:
    """For integers that are computed with, where a wrong shape could broadcast unnoticed."""
    tensor = require_tensor(name, value)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise wrong_type(name, tensor, "int32 or int64")
    if tensor.shape != (sequences,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{sequences}], an entry for each sequence")
    return tensor


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """The keys that both leave visible, where None hides nothing."""
    return second if first is None else first if second is None else first & second


def causal_if(name: str, value: object) -> Mask | None:
    return masks.causal() if flag(name, value) else None


def packed_layout(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Tensor | None) -> dict[str, Tensor]:
    """Arguments of `attention`. Over pages, cu_seqlens_k only tells the lengths."""
    starts_q = require_dims("cu_seqlens_q", cu_seqlens_q, "B + 1")
    starts_k = require_dims("cu_seqlens_k", cu_seqlens_k, "B + 1")
    if block_table is None:
        return {"cu_seqlens_q": starts_q, "cu_seqlens_k": starts_k}
    return {"cu_seqlens_q": starts_q, "kv_lengths": starts_k.diff(), "page_table": block_table}


def attend(
    q: Tensor, k: Tensor, v: Tensor, softcap: float | None, deterministic: object, return_lse: bool, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    """(out, lse or None), where a softcap of 0 or less is off and a row without keys has an lse of +inf."""
    is_off = softcap is None or require_number("softcap", softcap) <= 0
    arguments["softcap"], arguments["scale"] = None if is_off else softcap, scale_of(arguments["scale"])
    arguments["deterministic"] = flag("deterministic", deterministic)
    if not return_lse:
        return attention(q, k, v, **arguments), None
    out, lse = attention(q, k, v, return_lse=True, **arguments)
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def attend_with_probs(
    q: Tensor, k: Tensor, v: Tensor, softcap: float | None, deterministic: object, probs: object, **arguments: Any
) -> Any:
    """out or, if `probs`, (out, lse, None): the weights, which would come third, are never stored."""
    out, lse = attend(q, k, v, softcap, deterministic, flag("return_attn_probs", probs), **arguments)
    return out if lse is None else (out, lse, None)
