"""Checks each contestant's step over a cache, then times them side by side."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilewise.bench.case import Case
from tilewise.bench.environment import using_kernels
from tilewise.bench.job import Job
from tilewise.bench.precision import dtype_to_draw
from tilewise.bench.reference import StepReference
from tilewise.bench.report import Table, figure, reason
from tilewise.bench.servers import Server, formulations
from tilewise.bench.steps import Step
from tilewise.bench.timing import Replay, median_host_milliseconds, median_milliseconds

# Memory sets the pace here, and it needs no time to settle under load as the cores' clocks do.
_TURN_MILLISECONDS = 15


class _Work(NamedTuple):
    bytes: float
    flops: float


class _Contestant(NamedTuple):
    case: Case
    provider: str
    formulation: str


def measure_serving(job: Job) -> bool:
    print("GB/s counts the keys and values that are needed. A call includes all its kernels, and on a GPU is replayed")
    print("from a CUDA graph; an eager row is the host's time alone. A peer's row is its fastest formulation.")
    print("Time and GB/s are relative to the first tilewise row of those that took turns.")
    table = Table("provider", "us", "GB/s", "TFLOP/s", "time", "rate", "")
    passed = True
    for cases in job.groups():
        try:
            with using_kernels(cases[0].cuda_kernels):
                passed &= _compare(cases, job, table)
        except Exception as error:  # such as too little memory, which the other groups may not lack
            passed = False
            table.row(cases[0], "fwd", "all", f"FAILED: {reason(error)}")
        torch.cuda.empty_cache()
    return passed


def _compare(cases: Sequence[Case], job: Job, table: Table) -> bool:
    calls: dict[_Contestant, Replay] = {}
    work: dict[Case, _Work] = {}
    passed = True
    for case in cases:
        step = Step.random(case)
        reference, work[case] = StepReference(step), _count_work(case, step)
        for name in job.providers(case):
            ways, failures = formulations(name, case, step), []
            for formulation, bind in ways.items():
                try:
                    calls[_Contestant(case, name, formulation)] = _checked(bind(), case, reference)
                except Exception as error:  # a peer may fail in any way, and the others still deserve their turn
                    failures.append(reason(error))
            if len(failures) == len(ways):
                passed &= name != "tilewise"
                table.row(case, "fwd", name, f"{'FAILED' if name == 'tilewise' else 'skipped'}: {failures[0]}")

    if cases[0].eager:
        for (case, name, _), ms in _fastest(calls, median_host_milliseconds(calls, cases[0].device)).items():
            table.row(case, "fwd", name, f"{ms * 1e3:.1f}")
        return passed
    times = _fastest(calls, median_milliseconds(calls, cases[0].device, _TURN_MILLISECONDS))
    baseline = _Contestant(cases[0], "tilewise", "")
    for contestant, ms in times.items():
        case, name, formulation = contestant
        cells = [f"{ms * 1e3:.1f}", figure(work[case].bytes / ms / 1e6), figure(work[case].flops / ms / 1e9)]
        if baseline in times and contestant != baseline:
            ratio = ms / times[baseline]
            cells += [f"{ratio:.3f}x", f"{work[case].bytes / work[cases[0]].bytes / ratio:.1%}"]
            if case.has_float8 and not cases[0].has_float8:
                cells.append(f"({1 / ratio:.2f}x as fast)")
        table.row(case, "fwd", name, *cells, *([f"({formulation})"] if formulation else []))
    return passed


def _checked(server: Server, case: Case, reference: StepReference) -> Replay:
    replay = Replay(server.calls, graphed=case.device == "cuda" and not case.eager)
    reference.check(server.output(replay()))
    return replay


def _fastest(calls: dict[_Contestant, Replay], times: dict[_Contestant, float]) -> dict[_Contestant, float]:
    """The time of one call, in the best formulation of each case and provider."""
    each = {contestant: ms / calls[contestant].count for contestant, ms in times.items()}
    best = (min(ways, key=each.__getitem__) for _, ways in itertools.groupby(each, key=lambda way: way[:2]))
    return {contestant: each[contestant] for contestant in best}


def _count_work(case: Case, step: Step) -> _Work:
    element, dims = step.k.element_size(), case.d_head + case.value_dim
    if case.step == "append":  # each new token is read, and then written
        return _Work(sum(step.queries) * case.kv_heads * dims * (dtype_to_draw(case.dtype).itemsize + element), 0)
    keys = scores = 0.0
    for sequence, (queries, length) in enumerate(zip(step.queries, step.lengths, strict=True)):
        if step.feature.keep is None:
            keys, scores = keys + length, scores + queries * (length - (queries - 1) / 2)
        else:
            visible = step.visible(sequence, torch.arange(queries, device=case.device))
            keys, scores = keys + int(visible.any(1).sum()) / len(visible), scores + int(visible.sum()) / len(visible)
    own_values = 0 if case.step == "mla" else case.value_dim * step.feature.share_of_values
    return _Work(keys * case.kv_heads * (case.d_head + own_values) * element, 2 * scores * case.n_heads * dims)
