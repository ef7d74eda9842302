"""What `tw.tune` costs and gains. The gain is timed anew, so the tuner does not mark its own work."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import tilewise as tw
from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using, using_kernels
from tilewise.bench.job import Job, Measurement
from tilewise.bench.providers.own import TilewiseCall
from tilewise.bench.reference import Reference, StepReference
from tilewise.bench.results import Row
from tilewise.bench.servers.own import step_calls
from tilewise.bench.steps import Step
from tilewise.bench.timing import Replay, device_times


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    [case] = cases
    with tempfile.TemporaryDirectory() as cache, using_kernels(case.cuda_kernels):
        yield from (_compare_step if case.step else _compare_passes)(case, job, _Comparison(case, cache, job))


class _Comparison:
    """Nothing is tuned in the folder "built_in"."""

    def __init__(self, case: Case, cache: str, job: Job) -> None:
        self._case, self._cache, self._job = case, cache, job

    def under(self, folder: str, call: Callable[[], Any]) -> Any:
        with using("TILEWISE_CACHE_DIR", f"{self._cache}/{folder}"):
            return call()

    def tune(self, *tensors: torch.Tensor, **arguments: Any) -> None:
        start = time.perf_counter()
        self._found = list(self.under("tuned", partial(tw.tune, *tensors, **arguments)).values())
        self._seconds = time.perf_counter() - start

    def time(self, mode: str, calls: dict[str, Callable[[], Any]], count: int = 1) -> Row:
        times, found = device_times(calls, self._case.device, self._job.turn_ms), self._found[mode != "fwd"]
        built_in, tuned = (times[name].ms / count for name in _FOLDERS)
        figures = {"tuning_s": self._seconds, "candidates": found.candidates}
        figures |= {"built_in_ms": built_in, "ms": tuned, "speedup": built_in / tuned}
        return Row(self._case, mode, "tilewise", figures, "built in" if found.is_built_in else str(found.config))


_FOLDERS = ("built_in", "tuned")


def _compare_passes(case: Case, job: Job, comparison: _Comparison) -> Iterator[Row]:
    inputs = Inputs.random(case)
    call, reference = TilewiseCall(case, inputs), Reference(inputs)
    tensors = (call.laid_out(x).detach().requires_grad_(list(job.modes) != ["fwd"]) for x in inputs[:3])
    comparison.tune(*tensors, **call.arguments(inputs.term.tensors))
    for mode in job.modes:
        one_pass = comparison.under("tuned", partial(call.passes().prepare, mode))
        calls: dict[str, Callable[[], Any]] = {name: partial(comparison.under, name, one_pass) for name in _FOLDERS}
        reference.check(calls["tuned"]())
        yield comparison.time(mode, calls)


def _compare_step(case: Case, _: Job, comparison: _Comparison) -> Iterator[Row]:
    step = Step.random(case)
    attends = step_calls(case, step)
    comparison.tune(*attends[0].args, **attends[0].keywords)
    replays = {
        name: Replay([partial(comparison.under, name, attend) for attend in attends], graphed=case.device == "cuda")
        for name in _FOLDERS
    }
    StepReference(step).check(replays["tuned"]().flatten(0, -3))
    yield comparison.time("fwd", dict(replays), replays["tuned"].count)


TUNING = Measurement(
    _rows,
    ("tuning_s", "candidates", "built_in_ms", "ms", "speedup"),
    "speedup",
    "Seconds to tune all passes with an empty cache. Then the built-in and the tuned configuration take turns.",
)
