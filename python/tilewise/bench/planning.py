"""How long `tw.plan` takes."""

from functools import partial

import tilewise as tw
from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.job import Job
from tilewise.bench.providers import TilewiseCall
from tilewise.bench.reference import Reference, WrongResultError
from tilewise.bench.report import Table, reason
from tilewise.bench.timing import median_milliseconds, median_wall_milliseconds


def measure_planning(job: Job) -> bool:
    print("Microseconds for one plan, which serves both passes: on the device, and by the clock with the host's share.")
    table = Table("device us", "wall us")
    passed = True
    for case in job.cases:
        try:
            with using_kernels(case.cuda_kernels):
                table.row(case, "plan", *(f"{ms * 1e3:.1f}" for ms in _milliseconds(case)))
        except (NotImplementedError, WrongResultError) as error:
            passed = False
            table.row(case, "plan", f"FAILED: {reason(error)}")
    return passed


def _milliseconds(case: Case) -> tuple[float, float]:
    inputs = Inputs.random(case)
    call = TilewiseCall(case, inputs)
    plan = partial(tw.plan, call.mask, call.laid_out(inputs.q), call.laid_out(inputs.k), **call.layout)
    call.mask = plan()
    Reference(inputs).check(call.passes().prepare("fwd_bwd")())
    return median_milliseconds({"plan": plan}, case.device)["plan"], median_wall_milliseconds(plan, case.device)
