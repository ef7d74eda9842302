"""How much memory tilewise needs beyond its inputs and outputs. All of it comes from PyTorch's allocator."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using
from tilewise.bench.job import Job, Measurement
from tilewise.bench.providers.own import tilewise
from tilewise.bench.reference import Reference
from tilewise.bench.results import Row

_COLUMNS = ("working_mb", "lse_mb", "row_stats_mb", "dq_sum_mb", "rest_mb")

Result = TypeVar("Result")


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    [case] = cases
    inputs = Inputs.random(case)
    reference, passes = Reference(inputs), tilewise(case, inputs)
    for mode in job.modes:
        # A backward pass also holds what its forward pass saved, so the two are measured together.
        results, peak = peak_bytes(passes.prepare("fwd" if mode == "fwd" else "fwd_bwd"), case.device)
        reference.check(results)
        extra = peak - sum(result.nbytes for result in results.values())
        sums = _per_row_bytes(case, backward=mode != "fwd")
        sizes = extra, *sums, extra - sum(sums)
        yield Row(case, mode, "tilewise", {key: size / 1e6 for key, size in zip(_COLUMNS, sizes, strict=True)})


def _per_row_bytes(case: Case, *, backward: bool) -> tuple[int, int, int]:
    """Of lse, of the row statistics (two floats forward, three more backward) and of the float32 sum of dQ."""
    one_float = 4 * case.batch * case.n_heads * case.queries
    if not backward:
        return one_float, 2 * one_float, 0
    return one_float, 5 * one_float, case.d_head * one_float


def peak_bytes(call: Callable[[], Result], device: str) -> tuple[Result, int]:
    """The call's results, and the most that it had allocated at one time."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        results = call()
        return results, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    # The CPU's allocator keeps no statistics, but reports to the profiler, which logs an error if it finds no GPU.
    with using("KINETO_LOG_LEVEL", "6"), torch.autograd.profiler.profile(profile_memory=True) as profile:
        results = call()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return results, max(itertools.accumulate(changes, initial=0))


MEMORY = Measurement(
    _rows,
    _COLUMNS,
    "working_mb",
    "Peak MB beyond inputs and outputs. The per-row sums follow from the shape; the rest is the difference.",
)
