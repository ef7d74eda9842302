"""The scores of one span in plain PyTorch, each term with its derivative."""

import math

import torch
from torch import Tensor

from tilewise import _predicates
from tilewise._call import Call, Gradients, dtype_of_sums
from tilewise._layout import Span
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


def sink_gradients(sinks: Tensor, lse: Tensor, row_sums: Tensor) -> Tensor:
    shares = (sinks[:, None].to(lse.dtype) - lse).exp()
    return -(shares * row_sums).masked_fill(lse == -math.inf, 0).sum((0, 2))


class Scores:
    """Its tensors are in the precision of sums, and broadcast to [B, H, Sq, Sk] of the span."""

    def __init__(self, call: Call, span: Span) -> None:
        self._call, self._span, self._terms = call, span, call.terms
        self._heads, self._dtype, device = call.q.shape[2], dtype_of_sums(call.q.dtype), call.q.device
        (queries, keys), (q_offset, k_offset) = span.lengths, call.layout.offsets or (0, 0)
        self._i = torch.arange(queries, device=device)[:, None] + q_offset
        self._j = torch.arange(keys, device=device) + k_offset
        self._cap_slope: Tensor | float = 1

        self.q, self.k = self.of_queries(call.q), self.of_keys(call.k)
        self.hidden = torch.zeros((), dtype=torch.bool, device=device)
        if call.mask is not None:
            self.hidden = ~_predicates.visible(call.mask, self._heads, span, call.layout.offsets, device)
        if call.layout.kv_indices is not None:
            self.hidden = self.hidden | ~self._listed(call.layout.kv_indices)
        products = self.q @ self.k.mT
        if call.precision.q_descale is not None or call.precision.k_descale is not None:
            products *= self.factor(call.precision.q_descale) * self.factor(call.precision.k_descale)
        self.values = (
            self._with_terms(products) if changes_scores(call) else products * math.copysign(1, call.problem.scale)
        )

    def of_queries(self, x: Tensor) -> Tensor:
        """The span's part of [B, Sq, H, D], as [B, H, queries, D]."""
        return self._by_head(self._span.entries(x)[:, self._span.queries].transpose(1, 2))

    def of_keys(self, x: Tensor) -> Tensor:
        table = self._call.layout.page_table
        rows = self._span.entries(x)[:, self._span.keys] if table is None else self._from_pages(x, table)
        return self._by_head(rows.transpose(1, 2))

    def to_keys(self, gradient: Tensor) -> Tensor:
        """The adjoint of `of_keys`."""
        return sum_heads(gradient, self._call.k.shape[2]).transpose(1, 2)

    def factor(self, given: Factor) -> Tensor | float:
        """The span's part of a descale or an out_scale."""
        if isinstance(given, Tensor):
            return self._by_head(self._span.entries(given))[..., None, None]
        return 1 if given is None else given

    def exponents(self, pivot: Tensor) -> Tensor:
        """Each logit less its row's pivot, and -inf where hidden."""
        return ((self.values - pivot[..., None]) * pivot_factor(self._call)).masked_fill(self.hidden, -math.inf)

    def dropout_factors(self) -> Tensor | float:
        probability, seed = self._terms.dropout, self._terms.dropout_seed
        if seed is None or not probability:
            return 1
        sequences = torch.arange(len(self.q), device=seed.device)[:, None, None, None] + (self._span.sequence or 0)
        heads = torch.arange(self._heads, device=seed.device)[:, None, None]
        return _dropout.kept(probability, seed, sequences, heads, self._i, self._j).to(self._dtype) / (1 - probability)

    def differentiate(self, d_logits: Tensor, into: Gradients) -> None:
        """Writes the span's gradients of q, k and the gate, and adds its share of the bias's."""
        queries, keys, own = self._span.queries, self._span.keys, self._span.entries
        if into.d_bias is not None:
            part = self._part_of_bias(into.d_bias)
            part += sum_heads(d_logits, part.shape[1]).sum_to_size(part.shape)
        d_products = d_logits * self._cap_slope * self._call.problem.scale
        own(into.dq)[:, queries] = (d_products @ self.k).transpose(1, 2)
        own(into.dk)[:, keys] = self.to_keys(d_products.mT @ self.q)
        if (gate := self._gate()) is not None:
            alpha, delta = gate
            is_identity = self._terms.gate_activation == "identity"
            d_gate = d_products if is_identity else d_products * torch.sigmoid(-alpha * delta.mT)
            if into.d_alpha is not None:
                own(into.d_alpha)[:, queries] = (d_gate @ delta)[..., 0].mT
            if into.d_delta is not None:
                own(into.d_delta)[:, keys] = self.to_keys(d_gate.mT @ alpha)[..., 0]

    def _from_pages(self, x: Tensor, table: Tensor) -> Tensor:
        """[pages, page_size, Hkv, D] as [1, keys, Hkv, D], with zeros for a key that has no page."""
        pages = self._span.entries(table)[:, self._j // x.shape[1]].long()
        exists = (pages >= 0) & (pages < len(x))
        rows = x.new_zeros(*pages.shape, *x.shape[2:], dtype=self._dtype)
        rows[exists] = x[pages[exists], (self._j % x.shape[1])[None][exists]].to(self._dtype)
        return rows

    def _listed(self, indices: Tensor) -> Tensor:
        keys = len(self._j)
        indices = self._span.entries(indices)[:, :, slice(None) if indices.shape[2] == 1 else self._span.queries].long()
        # What is out of range lands in a spare column.
        columns = indices.masked_fill((indices < 0) | (indices >= keys), keys)
        listed = columns.new_zeros(*indices.shape[:3], keys + 1, dtype=torch.bool).scatter_(3, columns, True)
        return listed[..., :keys].repeat_interleave(self._heads // indices.shape[1], dim=1)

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
            logits = logits + self._by_head(self._part_of_bias(terms.bias))
        if (slopes := terms.alibi_slopes) is not None:
            if slopes.dim() == 2 and self._span.sequence is not None:
                slopes = slopes[self._span.sequence]
            queries, keys = self._span.lengths
            distance = self._i - self._j + (0 if self._call.layout.offsets else keys - queries)
            logits = logits - slopes.to(self._dtype)[..., None, None] * distance.abs()
        return logits

    def _gate(self) -> tuple[Tensor, Tensor] | None:
        """Alpha and delta as q and k of head dim 1."""
        alpha, delta = self._terms.alpha, self._terms.delta
        if alpha is None or delta is None:
            return None
        return self.of_queries(alpha[..., None]), self.of_keys(delta[..., None])

    def _part_of_bias(self, x: Tensor) -> Tensor:
        rows = slice(None) if x.shape[2] == 1 else self._span.queries
        return self._span.entries(x)[:, :, rows, slice(None) if x.shape[3] == 1 else self._span.keys]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).repeat_interleave(self._heads // x.shape[1], dim=1)
