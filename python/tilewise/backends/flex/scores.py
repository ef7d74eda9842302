"""The score terms as a score_mod."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._call import Call
from tilewise._pieces import Piece
from tilewise._predicates import Operands
from tilewise._terms import Terms

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# The kernels multiply by log2(e), which would turn a bias such as finfo.min into -inf, and its row into zeros.
_LOWEST_BIAS, _LIFT = -2.3e38, 1.2e38
# From here on only a row's largest logits have any weight, and lse is a few roundings away from them.
_HUGE, _ROUNDINGS = 2.0**30, 2.0**-21


class Tables(NamedTuple):
    """A piece's views of the terms, or of their gradients, each [entries|1, heads|heads of k|1, rows|1, keys|1]."""

    bias: Tensor | None
    alpha: Tensor | None
    delta: Tensor | None
    slopes: Tensor | None

    @staticmethod
    def of(piece: Piece, terms: Terms) -> "Tables":
        bias, alpha, delta, slopes = terms.bias, terms.alpha, terms.delta, terms.alibi_slopes
        return Tables(
            None if bias is None else piece.of_scores(bias),
            None if alpha is None else piece.of_queries(alpha)[..., None],
            None if delta is None else piece.of_keys(delta)[:, :, None],
            None if slopes is None else piece.of(torch.atleast_2d(slopes))[..., None, None],
        )


def score_mod(call: Call, piece: Piece, tables: Tables) -> ScoreMod:
    """From scale * q . k to the logit."""
    terms, operands = call.terms, Operands(piece, call.q.device)
    bias, alpha, delta, slope = (None if x is None else operands.table(x) for x in tables)
    scale = None if alpha is None else operands.number(call.problem.scale)
    cap = None if terms.softcap is None else operands.number(terms.softcap)
    distance = None if slope is None else operands.number(piece.distance)
    is_identity = terms.gate_activation == "identity"

    def logit(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = score.float()
        if alpha is not None and delta is not None and scale is not None:
            x = alpha(b, h, i, j).float() * delta(b, h, i, j).float()
            score = score + scale * (x if is_identity else -torch.nn.functional.softplus(-x))
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        if bias is not None:
            added = bias(b, h, i, j).float()
            score = score + torch.where(added < _LOWEST_BIAS, added + _LIFT, added)
        if slope is not None and distance is not None:
            score = score - slope(b, h, i, j).float() * (i + distance - j).abs()
        return score

    return logit


def less_lse(logit: ScoreMod, piece: Piece, lse: Tensor) -> ScoreMod:
    """The logit less its row's entry in `lse`, which is finite and [entries, heads, rows]."""
    pivot = Operands(piece, lse.device).table(lse[..., None])

    def exponent(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        of_row = pivot(b, h, i, j)
        score = logit(score, b, h, i, j) - of_row
        # Beside a logit such as -1e30, those roundings alone would overflow the kernels' exponential.
        slack = torch.where(of_row.abs() > _HUGE, of_row.abs() * _ROUNDINGS, 0)
        return score - torch.where(score.abs() <= slack, score, 0).detach()

    return exponent
