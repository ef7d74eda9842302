"""Calls with float8 or an output type of their own, and the errors that their arithmetic allows.

The oracle is float64 attention on the stored values, so quantizing costs nothing here. A result must meet two bounds:
each element the worst that the roundings can add up to, and each batch entry the far smaller RMS of independent ones.
"""

import math
import os
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from support.caches import NO_TERMS, Cache, moved
from support.families import VARIABLE
from support.targets import Inputs
from support.term_oracle import TANH_ERROR, Formulas, kept_by_dropout
from support.terms import usual_dim

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
E4M3, E5M2 = FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
# Of the stored values. They then use much of their type's range, and a descale that is left out shows.
_DEVIATIONS = {E4M3: 24, E5M2: 3000}


def name_of(dtype):
    return str(dtype).removeprefix("torch.").removeprefix("float8_")


class Types(NamedTuple):
    q: torch.dtype
    kv: torch.dtype
    out: torch.dtype

    def __str__(self):
        return "-".join(map(name_of, self))


WIDE_OUTPUT = [Types(half, half, FP32) for half in (BF16, FP16)]
ALL_FLOAT8 = [Types(x, x, out) for x in FLOAT8 for out in (BF16, FP16, FP32, x)]
FLOAT8_CACHE = [Types(half, x, out) for x in FLOAT8 for half in (BF16, FP16) for out in (half, FP32)]
TABLE = [*(Types(x, x, x) for x in (FP32, BF16, FP16)), *WIDE_OUTPUT, *ALL_FLOAT8, *FLOAT8_CACHE]
# Most tests keep to these, which then share their GPU kernels. The wide output hides no error.
USUAL = [Types(E4M3, E4M3, FP32), Types(BF16, E4M3, FP32)]

each_float8 = pytest.mark.parametrize("dtype", FLOAT8, ids=name_of)


def each_of(types):
    return pytest.mark.parametrize("types", types, ids=str)


def saturated(x, dtype):
    """PyTorch's conversion, which by itself gives NaN or infinity for what is too large."""
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def every_value(dtype):
    bits = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


def rounding_boundaries(dtype):
    """Float32: each midpoint of two neighbours from 0 up, the floats on either side of it, and a few that saturate."""
    values = every_value(dtype)[:128].float()
    values = values[values.isfinite()]
    ties = (values[1:] + values[:-1]) / 2
    too_large = values[-1] * torch.tensor([1, 1.01, 1.04, 1.08, 2, 1e20])
    return torch.cat([ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), too_large])


def assert_same_values(got, expected):
    torch.testing.assert_close(got.cpu().float(), expected.cpu().float(), rtol=0, atol=0, equal_nan=True)
    assert got.dtype == expected.dtype


class Stored(NamedTuple):
    """The tensors of a call as one batch, and what it is told about their types."""

    q: Tensor
    k: Tensor
    v: Tensor
    descale: tuple | None
    out_dtype: torch.dtype
    out_scale: Tensor | float | None

    @staticmethod
    def random(types: Types, masks, dim, value_dim=None, seed=0) -> "Stored":
        """Real values are about N(0, 1). Each sequence and key head has its own factors."""
        size, generator = masks.size, torch.Generator(masks.device).manual_seed(seed)

        def normal(dtype, *shape):
            x = torch.randn(size.batch, *shape, generator=generator, device=masks.device)
            return (x * _DEVIATIONS.get(dtype, 1)).to(dtype)

        def factor(dtype):
            if dtype not in FLOAT8:
                return None
            x = torch.rand(masks.per_sequence.batch, size.kv_heads, generator=generator, device=masks.device)
            return (x + 0.5) / _DEVIATIONS[dtype]

        q, k = normal(types.q, size.queries, size.heads, dim), normal(types.kv, size.keys, size.kv_heads, dim)
        v = normal(types.kv, size.keys, size.kv_heads, value_dim or dim)
        descale = (factor(types.q), factor(types.kv), factor(types.kv)) if types.kv in FLOAT8 else None
        return Stored(q, k, v, descale, types.out, factor(types.out))

    def arguments(self, device):
        descale = self.descale and tuple(moved(x, device) for x in self.descale)
        return {"descale": descale, "out_dtype": self.out_dtype, "out_scale": moved(self.out_scale, device)}


class Roundings(NamedTuple):
    """Relative errors of a kernel's steps."""

    products: float  # of a logit, against the sum of its terms' magnitudes
    weights: float
    sums: float  # of the weighted values

    @staticmethod
    def of(target, q_dtype) -> "Roundings":
        if target.device == "cpu":
            return Roundings(2**-22, 0, 2**-19)
        is_hopper = torch.cuda.get_device_capability() == (9, 0) and os.environ[VARIABLE] in ("auto", "sm90")
        if is_hopper and q_dtype in FLOAT8:  # these tensor cores add with 14 bits, and take the weights as e4m3
            return Roundings(2**-10, 2**-4, 2**-9)
        # Tensor cores truncate their float32 sums.
        return Roundings(2**-16, 2**-11 if q_dtype == FP16 else 2**-8, 2**-16)


class Expected:
    """Float64 results in the units of the stored output, and the sizes from which their errors follow."""

    def __init__(self, stored: Stored, masks, known, terms=NO_TERMS, scale=None):
        formulas = Formulas(masks, known.visible, None, scale, torch.float64)
        q, k, v = (x.double() for x in stored[:3])
        terms, self._stored = formulas.widened(terms), stored

        def by_row(factor):
            """[B|1, Sq|1, H, 1]"""
            table = torch.as_tensor(1 if factor is None else factor, dtype=torch.float64, device=q.device)
            table = table.expand(masks.per_sequence.batch, masks.size.kv_heads)
            return formulas.by_query_head(table, 1)[masks.b, masks.h].transpose(1, 2)

        def mean(weights, values):
            return torch.einsum("bhgij,bjhd->bihgd", formulas.in_groups(weights, 1), values).flatten(2, 3)

        of_q, of_k, of_v = map(by_row, stored.descale or (None,) * 3)
        q, gain = q * of_q * of_k, of_v / by_row(stored.out_scale)
        logits = formulas.scores(q, k, terms)
        self.lse = logits.logsumexp(3)
        if terms.sinks is not None:
            self.lse = self.lse.logaddexp(terms.sinks[:, None].masked_fill(masks.is_padding[..., 0], -math.inf))
        weights = (logits - self.lse[..., None]).exp().nan_to_num(0)
        if terms.dropout:
            weights = weights * kept_by_dropout(masks, terms.dropout, terms.dropout_seed) / (1 - terms.dropout)

        self.out = mean(weights, v) * gain
        # What errors of 100% in the weights do at worst, and in RMS, if they reach both the values and the row's sum.
        self._worst = mean(weights, v.abs()) * gain.abs() + self.out.abs()
        squares = weights.square()
        self._spread = (mean(squares, v.square()) * gain**2 + self.out**2 * squares.sum(3).mT[..., None]).sqrt()
        self._capped = float(formulas.largest_capped)
        products = formulas.scores(q.abs(), k.abs(), NO_TERMS).abs().nan_to_num(posinf=0).max()
        self._logit_size = max(float(products + logits.abs().nan_to_num(posinf=0).max()), 1)

    def check(self, target, out, lse):
        out, lse = out.to(self.out.device), lse.to(self.out.device)
        assert (out.dtype, out.shape) == (self._stored.out_dtype, self.out.shape)
        assert (lse.dtype, lse.shape) == (FP32, self.lse.shape)
        roundings, limits = Roundings.of(target, self._stored.q.dtype), torch.finfo(out.dtype)
        of_logits = roundings.products * self._logit_size + (target.device == "cuda") * TANH_ERROR * self._capped
        of_weights = of_logits + roundings.weights + roundings.sums

        blind = self.lse == -math.inf
        assert (lse == -math.inf).equal(blind), "lse must be -inf in just the rows that see no key"
        assert not out.float()[blind.mT].any(), "out must be 0 in rows that see no key"
        lse_error = (lse - self.lse).masked_fill(blind, 0).abs().max()
        assert lse_error <= of_logits + roundings.sums, "lse"

        exact = self.out.clamp(-limits.max, limits.max)
        errors = (out.double() - exact).abs()
        last_rounding = exact.abs().clamp(min=limits.smallest_normal) * limits.eps / 2
        allowed = of_weights * self._worst * (1 + limits.eps) + last_rounding
        wrong = (~(errors <= allowed)).nonzero()
        assert not len(wrong), (
            f"out is up to {(errors / allowed).max():.3g} times as far off as allowed in {len(wrong)} of {out.numel()} "
            f"elements ({int(errors.isnan().sum())} NaN), from {wrong[0].tolist()} to {wrong[-1].tolist()}"
        )
        # A rounding's RMS is at most 0.58 of its bound, which leaves room for chance.
        noise = (of_weights * self._spread + roundings.sums * exact.abs()).hypot(last_rounding)
        ratios = errors.flatten(1).norm(dim=1) / noise.flatten(1).norm(dim=1)
        assert (ratios <= 1).all(), f"by batch entry, out's RMS error is {ratios.tolist()} times what is allowed"


def attend(target, stored: Stored, masks, known, terms=NO_TERMS, scale=None):
    """(out, lse) as one batch, for any `Masks`."""
    device = target.device
    target = target.given(**stored.arguments(device))
    if isinstance(masks, Cache):
        return masks.attend(target.given(scale=scale), Inputs(*stored[:3], None, None), known, terms)[:2]
    target = target.given(**{name: x.to(device) if torch.is_tensor(x) else x for name, x in known.layout.items()})
    tensors = (x.to(device) for x in stored[:3])
    return target.given(**terms.to(device).arguments).attend(*tensors, moved(known.mask, device), scale)


def check(target, inputs: Types | Stored, masks, known, terms=NO_TERMS, scale=None):
    stored = inputs if isinstance(inputs, Stored) else Stored.random(inputs, masks, usual_dim(target))
    Expected(stored, masks, known, terms, scale).check(target, *attend(target, stored, masks, known, terms, scale))
