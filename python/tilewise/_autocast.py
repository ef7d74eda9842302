"""Under `torch.autocast`, tensors take its dtype wherever no kernel serves them as they are.

That leaves alone q, k and v of one 16-bit dtype, and of float32 on the CPU, whose kernels compute in float32 anyway.
The shortcut serves only such calls, and so need not ask about autocast.
"""

import torch
from torch import Tensor

from tilewise._terms import NO_TERMS, Terms
from tilewise._views import copy_unexpanded

_HALVES = (torch.bfloat16, torch.float16)
_ELIGIBLE = (torch.float32, *_HALVES)


def _is_enabled(q: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda") if q.is_cuda else q.is_cpu and torch.is_autocast_enabled("cpu")


def tokens_under_autocast(q: Tensor, k: Tensor, v: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor, Tensor]:
    if q.dtype == k.dtype == v.dtype and (q.dtype != torch.float32 or not q.is_cuda or backend == "reference"):
        return q, k, v
    is_over_float8 = q.dtype in _HALVES and k.dtype not in _ELIGIBLE
    if is_over_float8 or not _is_enabled(q):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = (_cast(x, dtype) if x.dtype in _ELIGIBLE else x for x in (q, k, v))
    return q, k, v


def terms_under_autocast(q: Tensor, terms: Terms) -> Terms:
    """A term in another 16-bit dtype than q's becomes float32, which loses nothing."""
    if terms is NO_TERMS or q.dtype not in _ELIGIBLE or not _is_enabled(q):
        return terms
    return Terms._make((*[None if x is None else as_term(x, q) for x in terms.tensors], *terms.settings))


def as_term(tensor: Tensor, q: Tensor) -> Tensor:
    return _cast(tensor, torch.float32) if tensor.dtype in _HALVES and tensor.dtype != q.dtype else tensor


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype or tensor.requires_grad:  # each element of an expanded leaf has a gradient of its own
        return tensor.to(dtype)
    return copy_unexpanded(tensor, lambda distinct: distinct.to(dtype))
