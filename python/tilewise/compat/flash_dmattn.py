"""The functions of flash-dmattn 1.2, with the arguments of 1.2.2, and `create_mask` from its `utils.mask`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from tilewise import masks
from tilewise._arguments import require_count, require_tensor
from tilewise._core import UnsupportedError
from tilewise._mask import Mask, require_mask
from tilewise._views import copy_unexpanded
from tilewise.backends import available_backends
from tilewise.compat._conventions import attend_with_probs, both, causal_if, flag, packed_layout, require_dims, scale_of
from tilewise.functional import attention

__all__ = [
    "CUDA_AVAILABLE",
    "FLEX_AVAILABLE",
    "TRITON_AVAILABLE",
    "create_mask",
    "flash_dmattn_func",
    "flash_dmattn_func_auto",
    "flash_dmattn_varlen_func",
    "flex_dmattn_func",
    "get_available_backends",
    "triton_dmattn_func",
]
__version__ = "1.2.2"

CUDA_AVAILABLE: bool
TRITON_AVAILABLE: bool
FLEX_AVAILABLE: bool

_BACKENDS = {"CUDA_AVAILABLE": "cuda", "TRITON_AVAILABLE": "triton", "FLEX_AVAILABLE": "flex"}


def __getattr__(name: str) -> bool:
    """Finding out starts the GPU's driver, so it waits until a program asks."""
    if name not in _BACKENDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _BACKENDS[name] in available_backends()


def get_available_backends() -> list[str]:
    """Those of "cuda", "triton" and "flex" that are usable here."""
    return [name for name in available_backends() if name in _BACKENDS.values()]


def flash_dmattn_func_auto(backend: str | None = None) -> Callable[..., Any]:
    """`flash_dmattn_func`, bound to one of `tw.available_backends()`. None leaves the choice to each call."""
    if backend is None or backend == "auto":
        return flash_dmattn_func
    # The compiler cannot trace the search, and each call refuses a missing back end as well.
    if not is_compiling() and backend not in (usable := available_backends()):
        error = UnsupportedError if backend in _BACKENDS.values() else ValueError
        raise error(f"backend is {backend!r}; expected None, or one that is usable here: {', '.join(usable)}")
    return partial(_attend, backend)


def flash_dmattn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
) -> Any:
    """query [B, Sq, H, D] and key, value [B, Sk, Hkv, D] give out [B, Sq, H, D].

    Args:
        attn_mask: bool [B|1, H|Hkv|1, Sq|1, Sk|1], True where a key is visible. Columns past Sk are padding.
        attn_bias: shaped likewise, and added after the softcap.
        is_causal: the last query lines up with the last key.
        return_attn_probs: return (out, lse, None). lse is float32 [B, H, Sq], and +inf in a row that sees no key.
    """
    options = softmax_scale, is_causal, softcap, deterministic, return_attn_probs
    return _attend("auto", query, key, value, attn_mask, attn_bias, *options)


def flash_dmattn_varlen_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """For packed query, key and value [total, heads, D]. lse is [H, total], and the longest lengths are hints.

    With `block_table` [B, max_pages], key and value are [pages, page_size, Hkv, D], and there is no backward pass.
    """
    terms = {"mask": causal_if("is_causal", is_causal), "scale": softmax_scale}
    layout = packed_layout(cu_seqlens_q, cu_seqlens_k, block_table)
    return attend_with_probs(query, key, value, softcap, deterministic, return_attn_probs, **terms, **layout)


def triton_dmattn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    is_causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """As `flash_dmattn_func`, on the best back end, but `is_causal` lines up the first query with the first key.

    A mask of numbers keeps what is above 0.
    """
    if isinstance(attn_mask, Tensor) and attn_mask.dtype != torch.bool:
        attn_mask = copy_unexpanded(attn_mask, lambda numbers: numbers > 0)
    mask, bias = _per_element(key, attn_mask, attn_bias)
    mask = both(mask, masks.causal("top_left") if flag("is_causal", is_causal) else None)
    return attention(query, key, value, mask=mask, bias=bias, scale=scale_of(softmax_scale))


def flex_dmattn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    is_causal: bool | None = None,
    softmax_scale: float | None = None,
) -> Tensor:
    """`triton_dmattn_func`, but causal by default."""
    return triton_dmattn_func(query, key, value, attn_mask, attn_bias, is_causal is None or is_causal, softmax_scale)


def create_mask(
    attention_bias: Tensor,
    attention_mask: Tensor | None,
    batch_size: int,
    query_len: int,
    key_len: int,
    window_size: int,
    min_dtype: float,
    block_size: int | None = None,
) -> Tensor:
    """Bools that keep the `window_size` largest of each row of the bias. `tw.top_k` needs no such tensor.

    Args:
        attention_bias: [B|1, H|Hkv|1, Sq|1, Sk]. An element that equals `min_dtype` is never kept.
        attention_mask: the candidates, as bools that broadcast with the bias, or [B, Sk], or [B, Sq] for the last keys.
        block_size: each block of so many keys is then kept whole if most of it was, and otherwise dropped.
    """
    scores = require_dims("attention_bias", attention_bias, "B|1", "H|Hkv|1", "Sq|1", "Sk").detach()
    if attention_mask is not None:
        if require_tensor("attention_mask", attention_mask).dim() == 2:
            attention_mask = _padding_as_mask(attention_mask, batch_size, query_len, key_len)
        scores = scores.masked_fill(attention_mask == 0, min_dtype)
    best, places = scores.topk(min(require_count("window_size", window_size), scores.shape[-1]), sorted=False)
    keep = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, places, best != min_dtype)
    return keep if block_size is None else _by_majority(keep, require_count("block_size", block_size, least=1))


def _attend(
    backend: str,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
) -> Any:
    mask, bias = _per_element(key, attn_mask, attn_bias)
    terms = {"mask": both(mask, causal_if("is_causal", is_causal)), "bias": bias, "scale": softmax_scale}
    return attend_with_probs(query, key, value, softcap, deterministic, return_attn_probs, backend=backend, **terms)


def _per_element(key: Tensor, keep: Tensor | None, bias: Tensor | None) -> tuple[Mask | None, Tensor | None]:
    keys = require_dims("key", key, "B", "Sk", "Hkv", "D").shape[1]

    def unpadded(name: str, value: Tensor) -> Tensor:
        tensor = require_dims(name, value, "B|1", "H|Hkv|1", "Sq|1", "Sk|1")
        return tensor[..., :keys] if tensor.shape[-1] > keys else tensor

    mask = None if keep is None else require_mask("attn_mask", unpadded("attn_mask", keep))
    return mask, None if bias is None else unpadded("attn_bias", bias)


def _padding_as_mask(padding: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    if padding.shape not in ((batch, keys), (batch, min(queries, keys))):
        expected = f"[{batch}, {keys}], [{batch}, {queries}] or 4 dims"
        raise ValueError(f"attention_mask has shape {list(padding.shape)}; expected {expected}")
    return pad(padding, (keys - padding.shape[1], 0), value=1)[:, None, None]


def _by_majority(keep: Tensor, size: int) -> Tensor:
    keys = keep.shape[-1]
    votes = pad(keep.to(torch.int8) * 2 - 1, (0, -keys % size))
    return (torch.unflatten(votes, -1, (-1, size)).sum(-1) > 0).repeat_interleave(size, -1)[..., :keys]
