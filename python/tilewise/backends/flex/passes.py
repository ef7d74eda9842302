"""Both passes, in terms of FlexAttention's forward pass and of autograd through it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._pieces import Piece
from tilewise._terms import Terms
from tilewise.backends._spans import add_sink_gradients, start_outputs, summing, whole_spans, without_autocast
from tilewise.backends.flex import kernels
from tilewise.backends.flex.blocks import block_mask
from tilewise.backends.flex.scores import Tables, less_lse, score_mod

_MOST_ENTRIES = 65_535  # of a grid's second axis


def forward(call: Call, outputs: Outputs) -> None:
    start_outputs(call, outputs)
    with torch.no_grad(), without_autocast(call.q.device):
        kernels.run(call, backward=False, work=lambda attend: _forward(call, attend, outputs))
    outputs.normalizers[..., 1] = outputs.lse


def backward(call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
    """PyTorch's public interface takes no saved result, so this repeats the forward pass.

    That has a use: with lse taken from the logits beforehand, huge ones cost the weights no precision.
    """
    row_sums = (d_out.float() * saved.out.float()).sum(3).mT - (0 if d_lse is None else d_lse)

    def work(attend: kernels.Attend) -> None:
        with summing(into) as sums:
            for piece in _pieces(call):
                _backward(call, attend, piece, saved, d_out, row_sums, sums)
            add_sink_gradients(call, saved.lse, row_sums, sums)

    with without_autocast(call.q.device):
        kernels.run(call, backward=True, work=work)


def _pieces(call: Call) -> Iterator[Piece]:
    for whole in whole_spans(call):
        yield from whole.cut(entries=_MOST_ENTRIES)


def _tokens(piece: Piece, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [piece.of_queries(q), piece.of_keys(k), piece.of_keys(v)]


def _forward(call: Call, attend: kernels.Attend, outputs: Outputs) -> None:
    terms, device = call.terms, call.q.device
    for piece in _pieces(call):
        blocks = None if call.mask is None else block_mask(call.mask, piece, device, by_key_too=False)
        logit = score_mod(call, piece, Tables.of(piece, terms))
        q, k, v = (x.detach() for x in _tokens(piece, call.q, call.k, call.v))
        out, lse = attend(q, k, v, logit, blocks)
        if terms.sinks is not None:
            # A huge lse has lost the digits that decide the share, and a second pass finds them.
            sinks, pivots = terms.sinks[:, None].float(), lse.nan_to_num(neginf=0)
            _, remainders = attend(q, k, v, less_lse(logit, piece, pivots), blocks)
            out, lse = out * _share_beside(sinks - pivots, remainders)[..., None], lse.logaddexp(sinks)
        piece.of_queries(outputs.out).copy_(out)
        piece.of_rows(outputs.lse).copy_(lse)


def _share_beside(sinks: Tensor | float, lse: Tensor) -> Tensor:
    return torch.sigmoid(lse - sinks).masked_fill(lse == -math.inf, 0)


def _backward(
    call: Call, attend: kernels.Attend, piece: Piece, saved: Saved, d_out: Tensor, row_sums: Tensor, sums: Gradients
) -> None:
    of_terms = Tables.of(piece, Terms(*sums[3:]))
    # Leaving inference mode also brings autograd back inside an operator.
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = (_recordable(x).requires_grad_() for x in _tokens(piece, call.q, call.k, call.v))
        tables = Tables(*map(_term_leaf, Tables.of(piece, call.terms), of_terms))
        pivots = piece.of_rows(saved.lse).detach().nan_to_num(neginf=0)
        mask = None if call.mask is None else call.mask._unplanned()._copied(_recordable)
        blocks = None if mask is None else block_mask(mask, piece, q.device, by_key_too=True)
        out, lse = attend(q, k, v, less_lse(score_mod(call, piece, tables), piece, pivots), blocks)
        with torch.no_grad():
            share = _share_of_keys(call, saved, lse, pivots)
            own_d_out = (piece.of_queries(d_out) * share[..., None]).to(out.dtype)
            # FlexAttention subtracts own_d_out . out from each weight's gradient, where the whole row's sum belongs.
            own_d_lse = (own_d_out.float() * out).sum(3) - share * piece.of_rows(row_sums)
        leaves = [q, k, v, *(x for x in tables if x is not None and x.requires_grad)]
        found = torch.autograd.grad((out, lse), leaves, (own_d_out, own_d_lse))
    totals = [*_tokens(piece, sums.dq, sums.dk, sums.dv), *(x for x in of_terms if x is not None)]
    for total, gradient in zip(totals, found, strict=True):
        total.add_(gradient)


def _share_of_keys(call: Call, saved: Saved, lse: Tensor, pivots: Tensor) -> Tensor:
    """Of each row's weight, what the call's keys have. `lse` is theirs, less the pivots."""
    if saved.normalizers is None:  # the saved lse may know of other keys
        return lse.clamp(max=0).exp()
    return _share_beside(-math.inf if call.terms.sinks is None else call.terms.sinks[:, None] - pivots, lse)


def _recordable(x: Tensor) -> Tensor:
    return x.clone() if x.is_inference() else x.detach()


def _term_leaf(term: Tensor | None, total: Tensor | None) -> Tensor | None:
    """In float32 if it has a gradient, which several pieces may add to."""
    if term is None:
        return None
    return _recordable(term) if total is None else _recordable(term).float().requires_grad_()
