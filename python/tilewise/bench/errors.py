"""How far the output lies from float64 attention, for each combination of types. It prints a Markdown table."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

import tilewise as tw
from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.job import Job
from tilewise.bench.precision import Precision
from tilewise.bench.providers import TilewiseCall
from tilewise.bench.reference import judge, tolerance_of
from tilewise.bench.report import reason

_OUTLIER_SHARE, _OUTLIER_DEVIATION = 0.001, 10


def measure_errors(job: Job) -> bool:
    print("Each cell is the RMS and the largest error against float64 attention: on the inputs as they were drawn in")
    print("float32 (total), and as they are stored (kernel). Inputs are N(0, 1); outliers add N(0, 100) to 0.1%.\n")
    _print_row("q", "k, v", "out", "normal, total", "normal, kernel", "outliers, total", "outliers, kernel")
    print("|---" * 7 + "|")
    passed = True
    for case in job.cases:
        types = case.dtype, case.kv_dtype or case.dtype, case.out_dtype or "default"
        try:
            _print_row(*types, *_cells(case, outliers=False), *_cells(case, outliers=True))
        except Exception as error:  # the other combinations still deserve their turn
            passed = False
            _print_row(*types, f"FAILED: {reason(error)}")
    _exact.cache_clear()
    return passed


def _cells(case: Case, outliers: bool) -> list[str]:
    inputs = _stored(case, outliers)
    with using_kernels(case.cuda_kernels):
        stored_out = _attend(case, inputs, case.device)
    out = inputs.precision.real("out", stored_out, torch.float64)
    of_drawn, of_stored = _exact(_as_drawn(case), outliers), _exact(replace(case, out_dtype=None), outliers)
    judge("out", out, (out - of_stored).norm() / of_stored.norm(), tolerance_of(inputs.q, stored_out))
    return [
        f"{error.square().mean().sqrt():.1e} / {error.abs().max():.1e}" for error in (out - of_drawn, out - of_stored)
    ]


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


@cache
def _exact(case: Case, outliers: bool) -> Tensor:
    inputs = _stored(case, outliers)
    q, k, v = (inputs.precision.real(name, x, torch.float64) for name, x in zip("qkv", inputs[:3], strict=True))
    return _attend(case, inputs._replace(q=q, k=k, v=v, precision=Precision()), "reference")


def _attend(case: Case, inputs: Inputs, backend: str) -> Tensor:
    call = TilewiseCall(case, inputs)
    arguments: dict[str, Any] = call.arguments(inputs.term.tensors) | {"backend": backend}
    out: Tensor = tw.attention(*map(call.laid_out, inputs[:3]), **arguments)
    return out


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
