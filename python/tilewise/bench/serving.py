"""Checks each contestant's step over a cache, then times them side by side."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from tilewise.bench.case import Case
from tilewise.bench.comparing import with_ratios
from tilewise.bench.environment import using_kernels
from tilewise.bench.job import Job, Measurement
from tilewise.bench.memory import peak_bytes
from tilewise.bench.precision import dtype_to_draw
from tilewise.bench.reference import StepReference
from tilewise.bench.results import Row
from tilewise.bench.servers import Formulation, formulations
from tilewise.bench.steps import Step
from tilewise.bench.timing import Replay, Timing, copies_to_outgrow_l2, device_times, host_times
from tilewise.bench.verdicts import not_timed

# Memory sets the pace here, and it needs no time to settle under load as the cores' clocks do.
_TURN_MS = 15


class _Work(NamedTuple):
    bytes: float
    flops: float


class _Contestant(NamedTuple):
    case: Case
    provider: str
    formulation: str


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    with using_kernels(cases[0].cuda_kernels):
        rows = _compare(cases, job)
    return with_ratios([rows[case, name] for case in cases for name in job.providers(case)], job.baseline)


def _compare(cases: Sequence[Case], job: Job) -> dict[tuple[Case, str], Row]:
    rows: dict[tuple[Case, str], Row] = {}
    calls: dict[_Contestant, Replay] = {}
    peaks: dict[_Contestant, int] = {}
    work: dict[Case, _Work] = {}
    for case in cases:
        step = Step.random(case)
        reference, work[case] = StepReference(step), _count_work(case, step)
        copies = 1 if case.eager else copies_to_outgrow_l2(step.k.nbytes + step.v.nbytes, case.device)
        steps = [step, *(step.copied() for _ in range(copies - 1))]
        for name in job.providers(case):
            for formulation, bind in formulations(name).items():
                contestant = _Contestant(case, name, formulation)
                try:
                    calls[contestant], peaks[contestant] = _checked(bind, case, steps, reference)
                except Exception as error:  # a peer may fail in any way, and the others still deserve their turn
                    rows.setdefault((case, name), not_timed(case, "decode", name, error))

    device, eager = cases[0].device, cases[0].eager
    times = host_times(calls, device) if eager else device_times(calls, device, job.turn_ms or _TURN_MS)
    for contestant, timing in _fastest(calls, times).items():
        case, name, formulation = contestant
        rates = {"gb_per_s": work[case].bytes / timing.ms / 1e6, "tflops": work[case].flops / timing.ms / 1e9}
        figures = timing._asdict() | ({} if eager else rates) | {"peak_mb": peaks[contestant] / 1e6}
        rows[case, name] = Row(case, "decode", name, figures, formulation)
    return rows


def _checked(bind: Formulation, case: Case, steps: Sequence[Step], reference: StepReference) -> tuple[Replay, int]:
    """The calls over each copy of the step, and the peak bytes of one."""
    servers = [bind(case, step) for step in steps]
    calls = [call for server in servers for call in server.calls]
    replay = Replay(calls, graphed=case.device == "cuda" and not case.eager)
    reference.check(servers[-1].output(replay()))
    return replay, peak_bytes(calls[0], case.device)[1]


def _fastest(calls: dict[_Contestant, Replay], times: dict[_Contestant, Timing]) -> dict[_Contestant, Timing]:
    """The time of one call, in the best formulation of each case and provider."""
    each = {contestant: x._replace(ms=x.ms / calls[contestant].count) for contestant, x in times.items()}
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


SERVING = Measurement(
    _rows,
    ("ms", "spread", "gb_per_s", "tflops", "peak_mb", "speedup", "relative_time"),
    "gb_per_s",
    "GB/s counts the keys and values that are needed. A call includes all its kernels, and on a GPU is replayed\n"
    "from a CUDA graph; an eager row is the host's time alone. A peer's row is its fastest formulation.\n"
    "Time is relative to the first tilewise row of those that took turns.",
    has_peers=True,
)
