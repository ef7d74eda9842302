"""What stands between a call and its back end while it is tuned. The search itself is the core's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from tilewise import _core
from tilewise._arguments import is_switched_on
from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._config import BUILT_IN, Config, Trial
from tilewise._timing import seconds_per_call

if TYPE_CHECKING:
    from tilewise.backends import Passes

Report = Callable[[str, int, int], None]  # the pass, and how many of how many steps are done
_Results = Sequence[Tensor | None]


@runtime_checkable
class Tunable(Protocol):
    """A back end whose passes have configurations."""

    def tuning_key(self, call: Call, backward: bool) -> _core.TuningKey: ...

    def tuned(self, call: Call, backward: bool) -> Config | None:
        """The stored configuration, unless it cannot run or the call is deterministic."""

    def candidates(self, call: Call, backward: bool) -> list[Config]:
        """Beside the built-in one, the likeliest first."""

    def in_effect(self, call: Call, backward: bool, config: Config) -> Config:
        """With the built-in choices filled in."""

    def forward(self, call: Call, outputs: Outputs, trial: Trial | None = None) -> None: ...

    def backward(
        self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients, trial: Trial | None = None
    ) -> None: ...


class Tuned(NamedTuple):
    """What `tune` found for one pass.

    Attributes:
        config: what runs from now on.
        is_built_in: whether nothing clearly beat the built-in configuration.
        seconds: of one pass on the device, with `config`.
        built_in_seconds: the same with the built-in configuration.
        candidates: how many others were timed.
        rejections: why each of the rest was not.
    """

    config: Config
    is_built_in: bool
    seconds: float
    built_in_seconds: float
    candidates: int
    rejections: dict[Config, str]


class _Trials:
    """See Trials in src/tuning/tuner.h. Every run writes to `results`, which hold nothing yet."""

    def __init__(
        self, call: Call, results: _Results, run: Callable[[Trial], None], report: Callable[[int, int], None]
    ) -> None:
        self._call, self._run, self.report = call, run, report
        self._results = [x for x in results if x is not None and x.is_floating_point() and x.numel()]
        self._expected: list[Tensor] | None = None

    def compile(self, config: Config) -> None:
        self._run(Trial(config, compiles_only=True))

    def seconds(self, config: Config, runs: int) -> float:
        return seconds_per_call(lambda: self._run(Trial(config)), runs, self._call.q.device)

    def agrees(self, config: Config) -> bool:
        if self._expected is None:
            self._expected = [x.clone() for x in self._fresh_results(BUILT_IN)]
        pairs = zip(self._fresh_results(config), self._expected, strict=True)
        return all(_is_close(found, expected, self._call.q.dtype) for found, expected in pairs)

    def _fresh_results(self, config: Config) -> list[Tensor]:
        for result in self._results:
            result.fill_(math.nan)  # so that what a configuration fails to write shows
        self._run(Trial(config))
        return self._results


def _is_close(found: Tensor, expected: Tensor, inputs: torch.dtype) -> bool:
    """Within a few roundings, of the inputs' type or of their own, both overall and in the worst element."""
    rounding = max(torch.finfo(inputs).eps, torch.finfo(expected.dtype).eps, 1e-5)
    found, expected = found.float(), expected.float()
    is_finite = expected.isfinite()
    if not (is_finite | (found == expected) | (found.isnan() & expected.isnan())).all():
        return False
    error, expected = (found - expected).where(is_finite, 0), expected.where(is_finite, 0)
    norm = torch.linalg.vector_norm
    return bool(norm(error) <= rounding * norm(expected)) and bool(
        norm(error, math.inf) <= 4 * rounding * norm(expected, math.inf)
    )


class Tuner:
    """Tunes each pass on the call's own inputs and outputs, and then runs it."""

    def __init__(self, backend: Tunable, *, at_misses_only: bool, report: Report = lambda *_: None) -> None:
        self._backend, self._at_misses_only, self._report = backend, at_misses_only, report
        self.found: dict[str, Tuned] = {}

    def forward(self, call: Call, outputs: Outputs) -> None:
        # A row's pivot depends on the tiles, so the normalizers are not compared.
        self._tune(call, False, outputs[:2], lambda trial: self._backend.forward(call, outputs, trial))
        self._backend.forward(call, outputs)

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        self._tune(call, True, into, lambda trial: self._backend.backward(call, saved, d_out, d_lse, into, trial))
        self._backend.backward(call, saved, d_out, d_lse, into)

    def _tune(self, call: Call, backward: bool, results: _Results, run: Callable[[Trial], None]) -> None:
        if self._at_misses_only and not self._is_miss(call, backward):
            return
        key = self._backend.tuning_key(call, backward)
        trials = _Trials(call, results, run, lambda done, steps: self._report(key.pass_name, done, steps))
        entry, rejections = _core.tune(key, self._backend.candidates(call, backward), trials)
        config = self._backend.in_effect(call, backward, entry.config)
        times = entry.seconds, entry.built_in_seconds
        self.found[key.pass_name] = Tuned(config, entry.config == BUILT_IN, *times, entry.candidates, rejections)

    def _is_miss(self, call: Call, backward: bool) -> bool:
        """One that can be tuned now. An empty call says nothing of the others of its key."""
        if call.deterministic or not (call.q.numel() and call.k.numel()) or is_capturing(call.q):
            return False
        return self._backend.tuned(call, backward) is None


def description(backend: Tunable, call: Call, backward: bool) -> str:
    """For `explain`."""
    tuned = backend.tuned(call, backward)
    kernels, config = backend.tuning_key(call, backward).kernels, backend.in_effect(call, backward, tuned or BUILT_IN)
    return f"{kernels}, {config} ({'built in' if tuned is None else 'tuned'})"


def is_capturing(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return torch.cuda.is_current_stream_capturing()


def autotuning(backend: Passes) -> Passes:
    """`backend`, behind the tuner if TILEWISE_AUTOTUNE asks for that."""
    if is_switched_on("TILEWISE_AUTOTUNE") and isinstance(backend, Tunable):
        return Tuner(backend, at_misses_only=True)
    return backend
