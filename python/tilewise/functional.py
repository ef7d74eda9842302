"""The attention function, and its backward pass for use without autograd."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor

from tilewise._arguments import require_bool, require_like, require_number, wrong_type
from tilewise._autocast import terms_under_autocast, tokens_under_autocast
from tilewise._autograd import attend, differentiate
from tilewise._call import dtype_of_sums
from tilewise._layout import Layout, Shape, require_layout, require_tokens
from tilewise._mask import Deferred, MaskLike, require_mask
from tilewise._operators import Inputs, present
from tilewise._precision import Descale, Factor, Precision, require_precision
from tilewise._shortcut import attend_directly
from tilewise._terms import Gate, require_terms
from tilewise._tracing import is_tracing
from tilewise.backends import takes_indices
from tilewise.tile_counts import TileCounts


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: MaskLike | None = ...,
    bias: Tensor | None = ...,
    scale: float | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    gate: Gate | None = ...,
    skip_threshold: float | None = ...,
    dropout: float = ...,
    dropout_seed: int | Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ...,
    cu_seqlens_k: Tensor | None = ...,
    kv_lengths: Tensor | None = ...,
    page_table: Tensor | None = ...,
    kv_indices: Tensor | None = ...,
    q_offset: int | None = ...,
    k_offset: int | None = ...,
    descale: Descale = ...,
    out_dtype: torch.dtype | None = ...,
    out_scale: Factor = ...,
    tile_counts: TileCounts | None = ...,
    return_lse: Literal[False] = ...,
    deterministic: bool = ...,
    backend: str = ...,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: MaskLike | None = ...,
    bias: Tensor | None = ...,
    scale: float | None = ...,
    softcap: float | None = ...,
    alibi_slopes: Tensor | None = ...,
    sinks: Tensor | None = ...,
    gate: Gate | None = ...,
    skip_threshold: float | None = ...,
    dropout: float = ...,
    dropout_seed: int | Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ...,
    cu_seqlens_k: Tensor | None = ...,
    kv_lengths: Tensor | None = ...,
    page_table: Tensor | None = ...,
    kv_indices: Tensor | None = ...,
    q_offset: int | None = ...,
    k_offset: int | None = ...,
    descale: Descale = ...,
    out_dtype: torch.dtype | None = ...,
    out_scale: Factor = ...,
    tile_counts: TileCounts | None = ...,
    return_lse: Literal[True],
    deterministic: bool = ...,
    backend: str = ...,
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: MaskLike | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    gate: Gate | None = None,
    skip_threshold: float | None = None,
    dropout: float = 0,
    dropout_seed: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_indices: Tensor | None = None,
    q_offset: int | None = None,
    k_offset: int | None = None,
    descale: Descale = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Factor = None,
    tile_counts: TileCounts | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q k^T) v over the keys that `mask` leaves visible. A row with none gives zeros.

    With every term, and d = i + Sk - Sq - j, the logits are

        s = scale * (q_i . k_j + g(alpha_i * delta_j))
        s = softcap * tanh(s / softcap) + bias_ij - alibi_slope * |d|

    A term's tensors are float32 or of q's dtype; beside float8 q, also bfloat16 or float16. Gradients flow to the bias,
    the sinks and the gate.

    Sums are float32, and the output is rounded once. A call with float8 has no backward pass.

        q, k, v                             out_dtype, the default first
        float32                             float32
        bfloat16 or float16                 the same, float32
        float8_e4m3fn or float8_e5m2        bfloat16, float16, float32, the same float8
        q of 16 bits; k, v of one float8    q's, float32

    Args:
        q: [B, Sq, H, D].
        k: [B, Sk, Hkv, D], where Hkv divides H.
        v: [B, Sk, Hkv, Dv].
        mask: a mask, a plan, a bool tensor [B|1, H|Hkv|1, Sq|1, Sk|1] or a FlexAttention BlockMask. None leaves every
            key visible. A plan brings its own cu_seqlens, kv_lengths or offsets.
        bias: [B|1, H|Hkv|1, Sq|1, Sk|1], never expanded; -inf hides an element. Packed, [1, H|Hkv|1, total|1, total|1].
        scale: any finite number; D ** -0.5 by default.
        softcap: a positive number.
        alibi_slopes: [H], or [B, H] with a row for each sequence.
        sinks: [H], one more logit in each row's sum, which has no value.
        gate: a `Gate`.
        skip_threshold: lets both passes drop an element whose weight is below skip_threshold / n, where n is the
            number of keys at d >= 0 under a causal mask, and Sk otherwise.
        dropout: the probability of dropping a weight after the softmax. The rest are scaled by 1 / (1 - dropout).
        dropout_seed: an int, or an int64 tensor of one element on q's device. By default that device's generator draws
            one. With the sequence, the head and the two positions, it decides which weights are dropped.
        cu_seqlens_q, cu_seqlens_k: integers [B + 1], where each packed sequence starts and the last one ends. All
            tensors then lack the batch dim: q is [total, H, D] and lse [H, total]. Later rows get zeros.
        kv_lengths: integers [B], each sequence's Sk in a cache, new tokens included. Later slots may hold anything, and
            the key axis of a mask or bias need only reach the longest. q alone may be packed, with cu_seqlens_q.
        page_table: integers [B, max_pages]. k and v are then [pages, page_size, Hkv, D]. A page that no query sees may
            be numbered -1. Pages, and packed queries over a cache, have no backward pass.
        kv_indices: integers [B|1, Hkv|1, Sq|1, n], the distinct positions of the only keys that a query may see. One
            outside [0, Sk) means none.
        q_offset, k_offset: where q and k start in the longer sequence that they are slices of; one alone leaves the
            other 0. Masks keep that sequence's size and positions, and d = i - j.
        descale: (q, k, v), for a call with float8: a real value is the stored one times this. Each is None for 1, a
            finite number, or float32 [B|1, Hkv|1] with a row for each sequence.
        out_dtype: from the table above.
        out_scale: like an entry of `descale`, for float8 output, which is out / out_scale and saturates.
        tile_counts: a `TileCounts`, to which the forward pass adds what the two thresholds skipped.
        return_lse: also return the natural log of each row's sum, float32 [B, H, Sq]. Gradients flow through it.
        deterministic: gradients have the same bits in every run, and a sequence's output does not depend on its batch.
            `torch.use_deterministic_algorithms` also sets it.
        backend: "auto", or one of `available_backends()`, which then serves the call or raises UnsupportedError.

    Returns:
        out [B, Sq, H, Dv], or (out, lse).
    """
    if (
        not is_tracing()
        and (gate is None and tile_counts is None and dropout_seed is None)
        and (cu_seqlens_k is None and q_offset is None and k_offset is None)
        and (type(dropout) in (int, float) and not dropout)
    ):
        cache = cu_seqlens_q, kv_lengths, page_table, kv_indices
        tensors, numbers = (bias, alibi_slopes, sinks), (scale, softcap, skip_threshold)
        is_default = descale is None and out_dtype is None and out_scale is None
        precision = None if is_default else (descale, out_dtype, out_scale)
        result = attend_directly(q, k, v, mask, cache, tensors, numbers, precision, return_lse, deterministic, backend)
        if result is not None:
            return result

    _require_results(return_lse, tile_counts)
    layout = require_layout(cu_seqlens_q, cu_seqlens_k, q_offset, k_offset, kv_lengths, page_table, kv_indices)
    terms = bias, softcap, alibi_slopes, sinks, gate, skip_threshold, dropout, dropout_seed
    checked = require_precision(descale, out_dtype, out_scale)
    inputs = _require_inputs(q, k, v, mask, layout, scale, terms, checked, deterministic, backend)
    out, lse = attend(inputs, tile_counts)
    if inputs.layout.cu_seqlens:
        return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)
    return (out, lse) if return_lse else out


def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    d_lse: Tensor | None = None,
    mask: MaskLike | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    gate: Gate | None = None,
    skip_threshold: float | None = None,
    dropout: float = 0,
    dropout_seed: int | Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_indices: Tensor | None = None,
    q_offset: int | None = None,
    k_offset: int | None = None,
    descale: Descale = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Factor = None,
    deterministic: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, ...]:
    """The gradients (dq, dk, dv) of `attention`, without autograd. The other arguments are those of that call.

    Those of the bias, the sinks, alpha and delta follow in this order, for the terms that are given. Dropout needs the
    `dropout_seed` that the forward call was given.

    `out` and `lse` may be merged over more keys than k holds, as in ring attention: dk and dv are then those of these
    keys, and dq is their share of the sum. `d_out` is like out, and `d_lse`, if any, like lse. With
    `out_dtype=torch.float32`, out and d_out are float32, and the gradients keep the dtypes of their tensors.

    Weights are rebuilt from lse, so one float32 leaves them a relative error of about |lse| * 1e-7. Where |lse| is in
    the millions, a row's gradients stay finite but mean nothing, and fade to zero. Autograd has no such limit: it
    keeps lse in two parts.
    """
    layout = require_layout(cu_seqlens_q, cu_seqlens_k, q_offset, k_offset, kv_lengths, page_table, kv_indices)
    terms = bias, softcap, alibi_slopes, sinks, gate, skip_threshold, dropout, dropout_seed
    checked = require_precision(descale, out_dtype, out_scale)
    inputs = _require_inputs(q, k, v, mask, layout, scale, terms, checked, deterministic, backend)
    if dropout and dropout_seed is None:
        raise ValueError("dropout_seed is None; expected the seed that was also passed to the forward call")
    *batch, queries, heads, _ = q.shape
    dtype = checked.dtype_of_out(inputs.q)

    def like_out(name: str, value: object) -> Tensor:
        tensor = require_like(name, value, (*batch, queries, heads, v.shape[-1]), dtype, q.device)
        return tensor if batch else tensor.unsqueeze(0)

    def like_lse(name: str, value: object) -> Tensor:
        tensor = require_like(name, value, (*batch, heads, queries), dtype_of_sums(q.dtype), q.device)
        return tensor if batch else tensor.unsqueeze(0)

    d_lse = None if d_lse is None else like_lse("d_lse", d_lse)
    gradients = differentiate(like_out("d_out", d_out), d_lse, like_out("out", out), like_lse("lse", lse), inputs)
    given = present([q, k, v, bias, sinks, *(() if gate is None else (gate.alpha, gate.delta))])
    pairs = zip(gradients, given, strict=True)
    return tuple([gradient if gradient.dim() == x.dim() else gradient.squeeze(0) for gradient, x in pairs])


def inputs_of(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Inputs:
    """What `attention` makes of these arguments, except that dropout draws no seed."""
    bound = inspect.signature(attention).bind(q, k, v, **arguments)
    bound.apply_defaults()
    given = bound.arguments
    if given["dropout_seed"] is None and require_number("dropout", given["dropout"]):
        given["dropout_seed"] = 0

    def taken_by(check: Callable[..., object]) -> list[Any]:
        """A check's parameters are named as the keywords are."""
        return [given[name] for name in inspect.signature(check).parameters if name in given]

    _require_results(*taken_by(_require_results))
    given["layout"] = require_layout(*taken_by(require_layout))
    given["terms"] = tuple(taken_by(require_terms)[2:])
    given["precision"] = require_precision(*taken_by(require_precision))
    return _require_inputs(*taken_by(_require_inputs))


def _require_results(return_lse: object, tile_counts: object) -> None:
    require_bool("return_lse", return_lse)
    if tile_counts is not None and not isinstance(tile_counts, TileCounts):
        raise wrong_type("tile_counts", tile_counts, "a tw.TileCounts() or None")


def _require_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: MaskLike | None,
    layout: Layout,
    scale: float | None,
    terms: tuple[object, ...],
    precision: Precision,
    deterministic: bool,
    backend: str,
) -> Inputs:
    """`terms` are the arguments of `require_terms`."""
    scale = None if scale is None else require_number("scale", scale, "a number or None")
    if not isinstance(backend, str):
        raise wrong_type("backend", backend, "a name, such as 'auto'")
    require_bool("deterministic", deterministic)
    if mask is not None:
        mask = require_mask("mask", mask)
        layout = mask._layout_for(layout)
    q, k, v = require_tokens("q", q, layout), require_tokens("k", k, layout), require_tokens("v", v, layout)
    q, k, v = tokens_under_autocast(q, k, v, backend)
    if isinstance(mask, Deferred) and layout.is_cached and layout.kv_indices is None and takes_indices(backend, q):
        # The order of a list, and whether there is one, depend on the batch, and so would the last bits.
        is_free = not (deterministic or torch.are_deterministic_algorithms_enabled())
        if is_free and (listed := mask._as_indices(Shape.of(q, k, layout), layout, q.device)) is not None:
            layout, mask = Layout(*layout[:4], listed[0]), listed[1]
    if mask is not None and (mask._pins or isinstance(mask, Deferred)):
        mask = mask._evaluated(Shape.of(q, k, layout), layout, q.device)
    checked = terms_under_autocast(q, require_terms(q, layout, *terms))
    return Inputs(q, k, v, mask, layout, scale, deterministic, backend, checked, precision)
