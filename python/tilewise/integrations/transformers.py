"""Importing this lets a Hugging Face Transformers model take `attn_implementation="tilewise"`."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

import tilewise as tw
from tilewise._autocast import as_term, tokens_under_autocast
from tilewise._autograd import saving_only_lse
from tilewise.integrations._layer_mask import LayerMask, Packing, layer_mask
from tilewise.integrations._symbolic import both

__all__ = ["attention_forward", "layer_mask"]

# Keywords that would change the result. Models also pass on many that are meant for other layers.
_REFUSED = ("head_mask", "block_table")
# Sparse models choose keys by these. For implementations other than their own, some also put them into a mask tensor.
_REFUSED_WITHOUT_TENSOR = ("indices", "block_indices")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None,
    dropout: float = 0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """A function for Transformers' `AttentionInterface`: from [B, H, S, D] to [B, Sq, H, Dv], and no weights.

    `s_aux` is a sink for each head, and `sinks` [B, H, Sq, 1] one for each query.
    """
    _check_keywords(keywords, attention_mask)
    q, k, v = tokens_under_autocast(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    if q.shape[0] != k.shape[0]:  # learned queries are shared by the batch
        batch = max(q.shape[0], k.shape[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    batch, queries = q.shape[:2]

    packing, bias = _packing(keywords), position_bias
    if isinstance(attention_mask, LayerMask):
        arguments = attention_mask.arguments(q, k, packing)
    elif attention_mask is None:
        arguments = {"mask": _band(module, keywords)}
        if packing.cu_seqlens_q is not None and packing.cu_seqlens_k is not None:
            arguments.update(cu_seqlens_q=packing.cu_seqlens_q, cu_seqlens_k=packing.cu_seqlens_k)
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    else:
        mask = Packing(packing.cu_seqlens_q, packing.cu_seqlens_k, None).documents(q, k)
        if isinstance(attention_mask, Tensor) and attention_mask.is_floating_point():
            bias = attention_mask if bias is None else bias + attention_mask
        elif isinstance(attention_mask, Tensor):
            mask = both(mask, tw.dense(_with_four_dims(attention_mask)))
        else:  # a BlockMask
            mask = attention_mask if mask is None else mask & attention_mask
        arguments = {"mask": mask}

    arguments.update(scale=scaling, softcap=softcap, dropout=dropout or 0, deterministic=bool(deterministic))
    if s_aux is not None:
        arguments["sinks"] = as_term(s_aux.flatten(), q)
    if bias is not None:
        arguments["bias"] = as_term(_with_four_dims(bias.float() if bias.itemsize > max(q.itemsize, 4) else bias), q)

    # Keep one float a row, as the other fused kernels do, unless a bias may put a whole row near -1e38.
    with saving_only_lse() if bias is None else contextlib.nullcontext():
        out = tw.attention(q, k, v, **arguments) if sinks is None else _with_query_sinks(q, k, v, sinks, arguments)
    return out if out.dim() == 4 else out.unflatten(0, (batch, queries)), None


def _with_query_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, arguments: dict[str, Any]) -> Tensor:
    out, lse = tw.attention(q, k, v, return_lse=True, **arguments)
    share = torch.sigmoid(lse.transpose(-1, -2)[..., None] - sinks.transpose(1, 2).reshape(*out.shape[:-1], 1))
    return (out * share).to(out.dtype)


def _check_keywords(keywords: dict[str, Any], attention_mask: object) -> None:
    for name in _REFUSED if isinstance(attention_mask, Tensor) else _REFUSED + _REFUSED_WITHOUT_TENSOR:
        if keywords.get(name) is not None:
            raise tw.UnsupportedError(f'attn_implementation="tilewise" does not support {name}; use "eager"')
    if keywords.get("output_attentions"):
        message = 'attn_implementation="tilewise" returns no weights for output_attentions=True; use "eager"'
        warnings.warn(message, stacklevel=2)


def _packing(keywords: dict[str, Any]) -> Packing:
    of_q, of_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if (of_q is None) != (of_k is None):
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k is given; expected both, or neither")
    return Packing(of_q, of_k, keywords.get("position_ids"))


def _band(module: torch.nn.Module, keywords: dict[str, Any]) -> tw.Mask | None:
    """What a layer without a mask asks for. One size of window counts the query's own key; a pair does not."""
    is_causal, size = keywords.get("is_causal"), keywords.get("sliding_window")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if size is None:
        return tw.causal() if is_causal else None
    left, right = size if isinstance(size, tuple) else (size - 1, size - 1)
    return tw.window(left, 0 if is_causal else right)


def _with_four_dims(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())]


AttentionInterface.register("tilewise", attention_forward)
AttentionMaskInterface.register("tilewise", layer_mask)
