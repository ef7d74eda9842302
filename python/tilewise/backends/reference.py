"""The `reference` back end: the formulas in plain PyTorch, on any device and in float64 too, a piece at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._pieces import Piece
from tilewise._precision import FLOAT8, rounded
from tilewise.backends._scores import Scores, add_heads, pivot_factor
from tilewise.backends._spans import add_sink_gradients, start_outputs, summing, whole_spans, without_autocast

# The elements of a piece, which takes several tensors of that size. A GPU needs more, to hide its launches.
_PIECE_ON_CPU, _PIECE = 1 << 22, 1 << 25


def _most_elements(call: Call) -> int:
    return _PIECE_ON_CPU if call.q.is_cpu else 1 << 62 if call.q.is_meta else _PIECE


def _pieces(call: Call) -> Iterator[Piece]:
    """Where a sequence's rows are cut depends on nothing else in the batch."""
    most, (_, _, all_heads, dim) = _most_elements(call), call.q.shape
    for whole in whole_spans(call):
        _, _, queries, keys = whole.sizes
        rows = max(min(most // keys, queries), 1)
        # Each head has its own copy of k and v.
        heads = max(most // (keys * (rows + dim + call.v.shape[3])), 1)
        group = all_heads // call.k.shape[2]
        aligned = heads - heads % group or max(part for part in range(1, heads + 1) if group % part == 0)
        yield from whole.cut(max(heads // all_heads, 1), aligned, rows)


def _weights(exponents: Tensor, remainder: Tensor) -> Tensor:
    return (exponents - remainder).exp().masked_fill(remainder == -math.inf, 0)


def _forward(call: Call, piece: Piece, outputs: Outputs) -> None:
    scores = Scores(call, piece)
    pivot = scores.values.masked_fill(scores.hidden, -math.inf).amax(-1)
    pivot = pivot.masked_fill(pivot == -math.inf, 0)
    exponents, pivot_logit = scores.exponents(pivot), pivot * pivot_factor(call)
    remainder = exponents.logsumexp(-1)
    lse = pivot_logit + remainder
    if call.terms.sinks is not None:
        sinks = call.terms.sinks[piece.heads, None].to(lse.dtype)
        lse, remainder = lse.logaddexp(sinks), remainder.logaddexp(sinks - pivot_logit)
    out = (_weights(exponents, remainder[..., None]) * scores.dropout_factors()) @ scores.of_keys(call.v)
    out = out * scores.factor(call.precision.v_descale) / scores.factor(call.precision.out_scale)
    piece.of_queries(outputs.out).copy_(rounded(out, outputs.out.dtype))
    piece.of_rows(outputs.lse).copy_(lse)
    piece.of_rows(outputs.normalizers).copy_(torch.stack([pivot, remainder], dim=-1))


def _backward(
    call: Call, piece: Piece, normalizers: Tensor, out: Tensor | None, d_out: Tensor, row_sums: Tensor, sums: Gradients
) -> None:
    """`row_sums` arrive as -d_lse, and gain d_out . out."""
    scores = Scores(call, piece)
    d_out, factors = scores.of_queries(d_out), scores.dropout_factors()
    row_sums = piece.of_rows(row_sums)
    pivot, remainder = piece.of_rows(normalizers).unbind(-1)
    weights = _weights(scores.exponents(pivot), remainder[..., None])
    d_weights = d_out @ scores.of_keys(call.v).mT * factors
    row_sums += (weights * d_weights if out is None else d_out * scores.of_queries(out)).sum(-1)
    add_heads((weights * factors).mT @ d_out, into=piece.of_keys(sums.dv))
    scores.differentiate(weights * (d_weights - row_sums[..., None]), sums)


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
        return f"plain PyTorch, in pieces of whole rows and about {_most_elements(call):,} scores"

    def forward(self, call: Call, outputs: Outputs) -> None:
        start_outputs(call, outputs)
        with without_autocast(call.q.device):
            for piece in _pieces(call):
                _forward(call, piece, outputs)

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        _, lse, normalizers, _ = saved.completed()
        # `out` has been rounded, so it is read only where it may know of keys that this call lacks.
        out = saved.out if saved.normalizers is None else None
        row_sums = torch.zeros_like(lse) if d_lse is None else -d_lse
        with without_autocast(call.q.device), summing(into) as sums:
            for piece in _pieces(call):
                _backward(call, piece, normalizers, out, d_out, row_sums, sums)
            add_sink_gradients(call, lse, row_sums, sums)
