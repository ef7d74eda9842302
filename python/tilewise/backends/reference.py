"""The `reference` back end: the formulas in plain PyTorch, on any device and in float64 too. It stores all scores."""

import contextlib
import math

import torch
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._layout import Span
from tilewise._precision import FLOAT8, rounded
from tilewise.backends._scores import Scores, pivot_factor, sink_gradients


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if not torch.amp.autocast_mode.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def _weights(exponents: Tensor, remainder: Tensor) -> Tensor:
    return (exponents - remainder).exp().masked_fill(remainder == -math.inf, 0)


def _forward(call: Call, span: Span, outputs: Outputs) -> None:
    scores = Scores(call, span)
    pivot = scores.values.masked_fill(scores.hidden, -math.inf).amax(-1)
    pivot = pivot.masked_fill(pivot == -math.inf, 0)
    exponents, pivot_logit = scores.exponents(pivot), pivot * pivot_factor(call)
    remainder = exponents.logsumexp(-1)
    lse = pivot_logit + remainder
    if call.terms.sinks is not None:
        sinks = call.terms.sinks[:, None].to(lse.dtype)
        lse, remainder = lse.logaddexp(sinks), remainder.logaddexp(sinks - pivot_logit)
    out = (_weights(exponents, remainder[..., None]) * scores.dropout_factors()) @ scores.of_keys(call.v)
    out = out * scores.factor(call.precision.v_descale) / scores.factor(call.precision.out_scale)
    span.entries(outputs.out)[:, span.queries] = rounded(out, outputs.out.dtype).transpose(1, 2)
    span.entries(outputs.lse)[:, :, span.queries] = lse
    span.entries(outputs.normalizers)[:, :, span.queries] = torch.stack([pivot, remainder], dim=-1)


def _backward(
    call: Call, span: Span, normalizers: Tensor, out: Tensor | None, d_out: Tensor, row_sums: Tensor, into: Gradients
) -> None:
    """`row_sums` arrive as -d_lse, and gain d_out . out."""
    scores = Scores(call, span)
    d_out, factors = scores.of_queries(d_out), scores.dropout_factors()
    row_sums = span.entries(row_sums)[:, :, span.queries]
    pivot, remainder = span.entries(normalizers)[:, :, span.queries].unbind(-1)
    weights = _weights(scores.exponents(pivot), remainder[..., None])
    d_weights = d_out @ scores.of_keys(call.v).mT * factors
    row_sums += (weights * d_weights if out is None else d_out * scores.of_queries(out)).sum(-1)
    span.entries(into.dv)[:, span.keys] = scores.to_keys((weights * factors).mT @ d_out)
    scores.differentiate(weights * (d_weights - row_sums[..., None]), into)


class ReferenceBackend:
    """It takes packed or cached sequences one at a time, so no NaN passes between them. Thresholds drop nothing."""

    def absence(self) -> str | None:
        return None

    def refusal(self, call: Call) -> str | None:
        is_forward_only = (
            call.layout.page_table is not None or len(call.layout.cu_seqlens) == 1 or call.k.dtype in FLOAT8
        )
        return call.problem.backward_refusal() if call.needs_backward and is_forward_only else None

    def describe(self, call: Call, backward: bool) -> str:
        return "plain PyTorch, without tiles"

    def forward(self, call: Call, outputs: Outputs) -> None:
        shape = call.shape
        # First as if no row saw a key.
        outputs.out.zero_()
        outputs.lse.fill_(-math.inf)
        if call.terms.sinks is not None:
            outputs.lse[:, :, : call.layout.unpadded_queries(shape)] = call.terms.sinks[:, None]
        outputs.normalizers[..., 0], outputs.normalizers[..., 1] = 0, outputs.lse
        if outputs.tile_counts is not None:
            outputs.tile_counts.zero_()
        with _without_autocast(call.q.device):
            for span in call.layout.spans(shape):
                _forward(call, span, outputs)

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        for gradient in into:
            if gradient is not None:
                gradient.zero_()
        _, lse, normalizers, _ = saved.completed()
        # `out` has been rounded, so it is read only where it may know of keys that this call lacks.
        out = saved.out if saved.normalizers is None else None
        row_sums = torch.zeros_like(lse) if d_lse is None else -d_lse
        # Several sequences may add to one element of a bias, which is still rounded once.
        d_bias = None if into.d_bias is None else into.d_bias.to(lse.dtype)
        with _without_autocast(call.q.device):
            for span in call.layout.spans(call.shape):
                _backward(call, span, normalizers, out, d_out, row_sums, into._replace(d_bias=d_bias))
        if into.d_bias is not None and d_bias is not None:
            into.d_bias.copy_(d_bias)
        if into.d_sinks is not None and call.terms.sinks is not None:
            into.d_sinks.copy_(sink_gradients(call.terms.sinks, lse, row_sums))
