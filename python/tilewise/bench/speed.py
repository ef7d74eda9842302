"""Checks each contestant, then times them side by side. A contestant is a case and a provider."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from tilewise.bench.case import Case, Inputs
from tilewise.bench.comparing import with_ratios
from tilewise.bench.job import Job, Measurement
from tilewise.bench.passes import Outputs, Passes, mode_cost
from tilewise.bench.providers import OWN_PROVIDERS, PROVIDERS, TilewiseCall
from tilewise.bench.reference import Reference
from tilewise.bench.results import Row
from tilewise.bench.terms import THRESHOLD_NAMES
from tilewise.bench.timing import device_times
from tilewise.bench.verdicts import not_timed
from tilewise.bench.visibility import count_work


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    inputs = {case: Inputs.random(case) for case in cases}
    references = {case: Reference(inputs[case]) for case in cases}
    work = {case: count_work(inputs[case]) for case in cases}
    contestants = [(case, name) for case in cases for name in job.providers(case)]

    @cache
    def bind(case: Case, name: str) -> Passes:
        return PROVIDERS[name](case, inputs[case])

    for mode in job.modes:
        rows: dict[tuple[Case, str], Row] = {}
        calls: dict[tuple[Case, str], Callable[[], Outputs]] = {}
        for case, name in contestants:
            try:
                call = bind(case, name).prepare(mode)
                references[case].check(call())
                calls[case, name] = call
            except Exception as error:  # a peer may fail in any way, and the others still deserve their turn
                rows[case, name] = not_timed(case, mode, name, error)
        for (case, name), timing in device_times(calls, cases[0].device, job.turn_ms).items():
            figures = timing._asdict() | {
                "tflops": mode_cost(mode, case) * work[case].flops / timing.ms / 1e9,
                "ns_per_tile": timing.ms * 1e6 / work[case].tiles,
            }
            skips = mode == "fwd" and name in OWN_PROVIDERS and case.term in THRESHOLD_NAMES and not case.exact
            note = f"{TilewiseCall(case, inputs[case]).skipped_share():.1%} skipped" if skips else ""
            rows[case, name] = Row(case, mode, name, figures, note)
        yield from with_ratios([rows[contestant] for contestant in contestants], job.baseline)


SPEED = Measurement(
    _rows,
    ("ms", "spread", "tflops", "speedup", "relative_time", "ns_per_tile", "relative_tile_rate"),
    "TFLOP/s counts visible elements, and ns/tile the 128 x 128 tiles that hold one. Planning is included.\n"
    "Time, and rate per tile, are relative to the first tilewise row of those that took turns.",
)
