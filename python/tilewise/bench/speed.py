"""Checks each contestant, then times them side by side. A contestant is a case and a provider."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from tilewise.bench.case import Case, Inputs
from tilewise.bench.comparing import with_ratios
from tilewise.bench.job import Job, Measurement
from tilewise.bench.memory import peak_bytes
from tilewise.bench.passes import Outputs, Passes, mode_bytes, mode_cost
from tilewise.bench.providers import PROVIDERS
from tilewise.bench.providers.own import TilewiseCall
from tilewise.bench.reference import Reference
from tilewise.bench.results import Row
from tilewise.bench.terms import THRESHOLD_NAMES
from tilewise.bench.timing import copies_to_outgrow_l2, device_times
from tilewise.bench.verdicts import not_timed
from tilewise.bench.visibility import count_work


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    device = cases[0].device
    inputs = {case: Inputs.random(case) for case in cases}
    references = {case: Reference(inputs[case]) for case in cases}
    copies = {case: copies_to_outgrow_l2(mode_bytes("fwd", inputs[case]), device) for case in cases}
    work = {case: count_work(inputs[case]) for case in cases}
    contestants = [(case, name) for case in cases for name in job.providers(case)]

    @cache
    def bind(case: Case, name: str) -> Passes:
        return PROVIDERS[name](case, inputs[case])

    for mode in job.modes:
        rows: dict[tuple[Case, str], Row] = {}
        calls: dict[tuple[Case, str], Callable[[], Outputs]] = {}
        peaks: dict[tuple[Case, str], int] = {}
        for case, name in contestants:
            try:
                call = bind(case, name).prepare(mode, copies[case])
                references[case].check(call())
                peaks[case, name], calls[case, name] = peak_bytes(call, device)[1], call
            except Exception as error:  # a peer may fail in any way, and the others still deserve their turn
                rows[case, name] = not_timed(case, mode, name, error)
        for (case, name), timing in device_times(calls, device, job.turn_ms).items():
            figures = timing._asdict() | {
                "tflops": mode_cost(mode, case) * work[case].flops / timing.ms / 1e9,
                "gb_per_s": mode_bytes(mode, inputs[case]) / timing.ms / 1e6,
                "peak_mb": peaks[case, name] / 1e6,
                "ns_per_tile": timing.ms * 1e6 / work[case].tiles,
            }
            skips = mode == "fwd" and name == "tilewise" and case.term in THRESHOLD_NAMES and not case.exact
            note = f"{TilewiseCall(case, inputs[case]).skipped_share():.1%} skipped" if skips else ""
            rows[case, name] = Row(case, mode, name, figures, note)
        yield from with_ratios([rows[contestant] for contestant in contestants], job.baseline)


SPEED = Measurement(
    _rows,
    ("ms", "spread", "tflops", "gb_per_s", "peak_mb", "speedup"),
    "tflops",
    "TFLOP/s counts visible elements, and GB/s the inputs and results. tilewise's time includes planning.",
    has_peers=True,
)

# For cases that are compared with each other.
VARIANTS = SPEED._replace(
    columns=("ms", "spread", "tflops", "speedup", "relative_time", "ns_per_tile", "relative_tile_rate"),
    legend="TFLOP/s counts visible elements, and ns/tile the 128 x 128 tiles that hold one. Planning is included.\n"
    "Time, and rate per tile, are relative to the first tilewise row of those that took turns.",
)
