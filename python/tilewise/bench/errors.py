"""How far the output lies from float64 attention, for each combination of types."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import tilewise as tw
from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.job import Job, Measurement
from tilewise.bench.precision import Precision
from tilewise.bench.providers.own import TilewiseCall
from tilewise.bench.reference import judge, tolerance_of
from tilewise.bench.results import Row

_OUTLIER_SHARE, _OUTLIER_DEVIATION = 0.001, 10


def _rows(cases: Sequence[Case], _: Job) -> Iterator[Row]:
    [case] = cases
    yield Row(case, "fwd", "tilewise", _errors(case, outliers=False), "normal")
    yield Row(case, "fwd", "tilewise", _errors(case, outliers=True), "outliers")


def _errors(case: Case, outliers: bool) -> dict[str, float]:
    inputs = _stored(case, outliers)
    with using_kernels(case.cuda_kernels):
        stored_out = _attend(case, inputs, case.device)
    out = inputs.precision.real("out", stored_out, torch.float64)
    of_drawn, of_stored = _exact(_as_drawn(case), outliers), _exact(replace(case, out_dtype=None), outliers)
    judge("out", out, (out - of_stored).norm() / of_stored.norm(), tolerance_of(inputs.q, stored_out))
    figures: dict[str, float] = {}
    for name, error in (("total", out - of_drawn), ("kernel", out - of_stored)):
        figures |= {f"{name}_rms": float(error.square().mean().sqrt()), f"{name}_max": float(error.abs().max())}
    return figures


def _as_drawn(case: Case) -> Case:
    return replace(case, dtype="fp32", kv_dtype=None, out_dtype=None)


def _stored(case: Case, outliers: bool) -> Inputs:
    inputs = Inputs.random(_as_drawn(case))
    if outliers:
        rng = torch.Generator(case.device).manual_seed(1)
        for x in inputs[:3]:
            is_outlier = torch.empty_like(x).bernoulli_(_OUTLIER_SHARE, generator=rng)
            x += is_outlier * torch.empty_like(x).normal_(0, _OUTLIER_DEVIATION, generator=rng)
    return inputs.stored_for(case)


@lru_cache(maxsize=4)  # those of one case, which the next mostly shares
def _exact(case: Case, outliers: bool) -> Tensor:
    inputs = _stored(case, outliers)
    q, k, v = (inputs.precision.real(name, x, torch.float64) for name, x in zip("qkv", inputs[:3], strict=True))
    return _attend(case, inputs._replace(q=q, k=k, v=v, precision=Precision()), "reference")


def _attend(case: Case, inputs: Inputs, backend: str) -> Tensor:
    call = TilewiseCall(case, inputs)
    arguments: dict[str, Any] = call.arguments(inputs.term.tensors) | {"backend": backend}
    out: Tensor = tw.attention(*map(call.laid_out, inputs[:3]), **arguments)
    return out


ERRORS = Measurement(
    _rows,
    ("total_rms", "total_max", "kernel_rms", "kernel_max"),
    "total_rms",
    "The RMS and the largest error against float64 attention: on the inputs as they were drawn in float32 (total),\n"
    "and as they are stored (kernel). Inputs are N(0, 1); outliers add N(0, 100) to 0.1%.",
)
