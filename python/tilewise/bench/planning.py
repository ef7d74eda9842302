"""How long `tw.plan` takes."""

from collections.abc import Iterator, Sequence
from functools import partial

import tilewise as tw
from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.job import Job, Measurement
from tilewise.bench.providers.own import TilewiseCall
from tilewise.bench.reference import Reference
from tilewise.bench.results import Row
from tilewise.bench.timing import device_times, wall_times


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    [case] = cases
    with using_kernels(case.cuda_kernels):
        figures = _microseconds(case, job)
    yield Row(case, "plan", "tilewise", figures)


def _microseconds(case: Case, job: Job) -> dict[str, float]:
    inputs = Inputs.random(case)
    call = TilewiseCall(case, inputs)
    plan = partial(tw.plan, call.mask, call.laid_out(inputs.q), call.laid_out(inputs.k), **call.layout)
    call.mask = plan()
    Reference(inputs).check(call.passes().prepare("fwd_bwd")())
    clocks = {"device_us": device_times, "wall_us": wall_times}
    return {key: times({key: plan}, case.device, job.turn_ms)[key].ms * 1e3 for key, times in clocks.items()}


PLANNING = Measurement(
    _rows,
    ("device_us", "wall_us"),
    "device_us",
    "Microseconds for one plan, which serves both passes: on the device, and by the clock with the host's share.",
)
