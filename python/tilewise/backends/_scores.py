"""The scores of one piece in plain PyTorch, each term with its derivative."""

import math

import torch
from torch import Tensor

from tilewise import _predicates
from tilewise._call import Call, Gradients, dtype_of_sums
from tilewise._pieces import Piece
from tilewise._precision import Factor
from tilewise.backends import _dropout


def pivot_factor(call: Call) -> float:
    """What makes logits of `Scores.values` and of pivots; see Outputs::normalizers in include/tilewise/attention.h."""
    return 1 if changes_scores(call) else abs(call.problem.scale)


def changes_scores(call: Call) -> bool:
    terms = call.terms
    return any(term is not None for term in (terms.bias, terms.softcap, terms.alibi_slopes, terms.alpha))


def sum_heads(x: Tensor, entries: int) -> Tensor:
    """[B, H, ...] as [B, entries, ...]."""
    return torch.unflatten(x, 1, (entries, x.shape[1] // entries)).sum(2)


def add_heads(x: Tensor, into: Tensor) -> None:
    """Adds [entries, heads, ...] to a tensor that may broadcast to it, and have heads of k."""
    into += sum_heads(x, into.shape[1]).sum_to_size(into.shape)


def sink_gradients(sinks: Tensor, lse: Tensor, row_sums: Tensor) -> Tensor:
    shares = (sinks[:, None].to(lse.dtype) - lse).exp()
    return -(shares * row_sums).masked_fill(lse == -math.inf, 0).sum((0, 2))


class Scores:
    """Its tensors are in the precision of sums, and broadcast to the piece's [entries, heads, rows, keys]."""

    def __init__(self, call: Call, piece: Piece) -> None:
        self._call, self._piece, self._terms = call, piece, call.terms
        self._dtype, self._device = dtype_of_sums(call.q.dtype), call.q.device
        self._cap_slope: Tensor | float = 1

        self.q, self.k = self.of_queries(call.q), self.of_keys(call.k)
        self.hidden = torch.zeros((), dtype=torch.bool, device=self._device)
        if call.mask is not None:
            self.hidden = ~_predicates.visible(call.mask, piece, self._device)
        if call.layout.kv_indices is not None:
            self.hidden = self.hidden | ~self._listed(call.layout.kv_indices)
        products = self.q @ self.k.mT
        if call.precision.q_descale is not None or call.precision.k_descale is not None:
            products *= self.factor(call.precision.q_descale) * self.factor(call.precision.k_descale)
        self.values = (
            self._with_terms(products) if changes_scores(call) else products * math.copysign(1, call.problem.scale)
        )

    def of_queries(self, x: Tensor) -> Tensor:
        """The piece's part of [B, Sq, H, D], as [entries, heads, rows, D]."""
        return self._by_head(self._piece.of_queries(x))

    def of_keys(self, x: Tensor) -> Tensor:
        table = self._call.layout.page_table
        return self._by_head(self._piece.of_keys(x) if table is None else self._from_pages(x, table))

    def factor(self, given: Factor) -> Tensor | float:
        """The piece's part of a descale or an out_scale."""
        if isinstance(given, Tensor):
            return self._by_head(self._piece.of(given))[..., None, None]
        return 1 if given is None else given

    def exponents(self, pivot: Tensor) -> Tensor:
        """Each logit less its row's pivot, and -inf where hidden."""
        return ((self.values - pivot[..., None]) * pivot_factor(self._call)).masked_fill(self.hidden, -math.inf)

    def dropout_factors(self) -> Tensor | float:
        probability, seed = self._terms.dropout, self._terms.dropout_seed
        if seed is None or not probability:
            return 1
        piece = self._piece
        corner = piece.entries.start + (piece.span.sequence or 0), piece.heads.start, *piece.origin
        positions = [index + first for index, first in zip(piece.indices(self._device), corner, strict=True)]
        return _dropout.kept(probability, seed, *positions).to(self._dtype) / (1 - probability)

    def differentiate(self, d_logits: Tensor, sums: Gradients) -> None:
        """Adds the piece's share of the gradients of q, k, the bias and the gate."""
        piece = self._piece
        if sums.d_bias is not None:
            add_heads(d_logits, into=piece.of_scores(sums.d_bias))
        d_products = d_logits * self._cap_slope * self._call.problem.scale
        piece.of_queries(sums.dq).add_(d_products @ self.k)
        add_heads(d_products.mT @ self.q, into=piece.of_keys(sums.dk))
        if (gate := self._gate()) is not None:
            alpha, delta = gate
            is_identity = self._terms.gate_activation == "identity"
            d_gate = d_products if is_identity else d_products * torch.sigmoid(-alpha * delta.mT)
            if sums.d_alpha is not None:
                piece.of_queries(sums.d_alpha).add_((d_gate @ delta)[..., 0])
            if sums.d_delta is not None:
                add_heads((d_gate.mT @ alpha)[..., 0], into=piece.of_keys(sums.d_delta))

    def _from_pages(self, x: Tensor, table: Tensor) -> Tensor:
        """[pages, page_size, Hkv, D] as [1, heads of k, keys, D], with zeros for a key that has no page."""
        j = torch.arange(self._piece.sizes[3], device=self._device)
        pages, slots = self._piece.of_entries(table)[0, j // x.shape[1]].long(), j % x.shape[1]
        exists = (pages >= 0) & (pages < len(x))
        x = self._piece.of_heads(x.transpose(1, 2))
        rows = x.new_zeros(len(j), x.shape[1], x.shape[3], dtype=self._dtype)
        rows[exists] = x[pages[exists], :, slots[exists]].to(self._dtype)
        return rows.transpose(0, 1)[None]

    def _listed(self, indices: Tensor) -> Tensor:
        piece, keys = self._piece, self._piece.sizes[3]
        indices = (piece.of(indices) if indices.shape[2] == 1 else piece.of_rows(indices)).long()
        # What is out of range lands in a spare column.
        columns = indices.masked_fill((indices < 0) | (indices >= keys), keys)
        listed = columns.new_zeros(*indices.shape[:3], keys + 1, dtype=torch.bool).scatter_(3, columns, True)
        return piece.per_query_head(listed[..., :keys])

    def _with_terms(self, products: Tensor) -> Tensor:
        terms, scale = self._terms, self._call.problem.scale
        if (gate := self._gate()) is not None:
            x = gate[0] * gate[1].mT
            products = products + (x if terms.gate_activation == "identity" else torch.nn.functional.logsigmoid(x))
        if terms.softcap is None:
            logits = products * scale
        else:
            capped = torch.tanh(products * (scale / terms.softcap))
            logits, self._cap_slope = capped * terms.softcap, 1 - capped.square()
        if terms.bias is not None:
            logits = logits + self._by_head(self._piece.of_scores(terms.bias))
        if terms.alibi_slopes is not None:
            _, _, i, j = self._piece.indices(self._device)
            slopes = self._by_head(self._piece.of(torch.atleast_2d(terms.alibi_slopes)))
            logits = logits - slopes[..., None, None] * (i + self._piece.distance - j).abs()
        return logits

    def _gate(self) -> tuple[Tensor, Tensor] | None:
        """Alpha and delta as q and k of head dim 1."""
        alpha, delta = self._terms.alpha, self._terms.delta
        if alpha is None or delta is None:
            return None
        return self.of_queries(alpha[..., None]), self.of_keys(delta[..., None])

    def _by_head(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).repeat_interleave(self._piece.sizes[1] // x.shape[1], dim=1)
