"""What passes between the front end and a back end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise import _core
from tilewise._arguments import checks_gpu_indices
from tilewise._layout import Layout, Shape
from tilewise._mask import Mask
from tilewise._precision import DEFAULT_PRECISION, Precision, check_values, stored_factors
from tilewise._terms import NO_TERMS, Terms
from tilewise._views import stored


class Call:
    """The arguments of one call, checked by the core. Holding them keeps the core's views valid."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask | None,
        layout: Layout,
        scale: float | None = None,
        deterministic: bool = False,
        terms: Terms = NO_TERMS,
        precision: Precision = DEFAULT_PRECISION,
        needs_backward: bool = False,
    ) -> None:
        q, k, v, layout = stored(q), stored(k), stored(v), layout.stored()
        if mask is not None and mask.tensors:
            mask = mask._stored()
        if terms is not NO_TERMS:
            terms = Terms._make((*[x if x is None else stored(x) for x in terms.tensors], *terms.settings))
        if precision is not DEFAULT_PRECISION:
            precision = precision.with_factors(stored_factors(precision.factors))
        self.q, self.k, self.v, self.mask, self.layout, self.terms = q, k, v, mask, layout, terms
        self.precision, self.needs_backward = precision, needs_backward
        self.deterministic = deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        unusual = None if terms is NO_TERMS else terms, None if precision is DEFAULT_PRECISION else precision
        self.problem = _core.Problem(q, k, v, mask, layout, scale, deterministic, *unusual)
        if q.is_cuda and checks_gpu_indices() and (layout.has_tensors or (mask is not None and mask.tensors)):
            _core.HostMask(None if mask is None else mask._on_cpu(), self.shape, layout.on_cpu()).check()
        if precision is not DEFAULT_PRECISION and q.is_cuda:
            for owner, descale in zip("qkv", precision.factors, strict=False):
                check_values(f"descale: {owner}", descale, divides=False)
            check_values("out_scale", precision.out_scale, divides=True)

    @property
    def shape(self) -> Shape:
        """With a cache, its keys are the least of the capacity and the key axes of the mask and the bias."""
        return Shape.of(self.q, self.k, self.layout)._replace(keys=self.problem.keys)


def dtype_of_sums(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Outputs(NamedTuple):
    out: Tensor
    lse: Tensor
    normalizers: Tensor  # what the backward pass needs of each row; see include/tilewise/attention.h
    tile_counts: Tensor | None = None

    @staticmethod
    def empty(q: Tensor, v: Tensor, precision: Precision, counts_tiles: bool) -> Outputs:
        batch, queries, heads, _ = q.shape
        sums = dtype_of_sums(q.dtype)
        # PyTorch parses separate sizes a microsecond faster than a tuple.
        return Outputs(
            q.new_empty(batch, queries, heads, v.shape[3], dtype=precision.dtype_of_out(q)),
            q.new_empty(batch, heads, queries, dtype=sums),
            q.new_empty(batch, heads, queries, 2, dtype=sums),
            q.new_empty(4, dtype=torch.int64) if counts_tiles else None,
        )


class Saved(NamedTuple):
    """What the backward pass knows of the forward one. Without normalizers, out and lse may cover more keys."""

    out: Tensor
    lse: Tensor
    normalizers: Tensor | None = None

    def completed(self) -> Outputs:
        if self.normalizers is not None:
            return Outputs(self.out, self.lse, self.normalizers)
        lse, limits = self.lse.contiguous(), torch.finfo(self.lse.dtype)
        # A huge lse may have been rounded to far below the row's largest logit, whose weight would then overflow.
        size = lse.abs().masked_fill_(lse == -math.inf, 0)
        remainder = lse + (size * (8 * limits.eps) - 4).relu_()
        # Where the logits themselves may overflow, the largest pivot gives every weight 0.
        overflows = size > limits.max / 2
        pivot = overflows.to(lse.dtype) * limits.max
        return Outputs(self.out, lse, torch.stack([pivot, remainder.masked_fill_(overflows, 0)], dim=-1))


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    d_bias: Tensor | None = None
    d_sinks: Tensor | None = None
    d_alpha: Tensor | None = None
    d_delta: Tensor | None = None

    @staticmethod
    def empty(q: Tensor, k: Tensor, v: Tensor, terms: Terms, wanted: Sequence[bool]) -> Gradients:
        pairs = zip(terms.differentiable, wanted, strict=True)
        of_terms = [term.new_empty(term.shape) if is_wanted and term is not None else None for term, is_wanted in pairs]
        return Gradients(q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), *of_terms)
