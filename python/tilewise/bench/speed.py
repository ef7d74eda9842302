"""Checks each contestant, then times them side by side. A contestant is a case and a provider."""

from collections.abc import Callable, Sequence
from functools import cache

from tilewise.bench.case import Case, Inputs
from tilewise.bench.job import Job
from tilewise.bench.passes import Passes, Results, mode_cost
from tilewise.bench.providers import OWN_PROVIDERS, PROVIDERS, TilewiseCall
from tilewise.bench.reference import Reference
from tilewise.bench.report import Table, figure, reason
from tilewise.bench.terms import THRESHOLD_NAMES
from tilewise.bench.timing import median_milliseconds
from tilewise.bench.visibility import count_work


def measure_speed(job: Job) -> bool:
    print("TFLOP/s counts visible elements, and ns/tile the 128 x 128 tiles that hold one. Planning is included.")
    print("Time, and rate per tile, are relative to the first tilewise row of those that took turns.")
    table = Table("provider", "ms", "TFLOP/s", "ns/tile", "time", "tile rate", "")
    verdicts = [_compare(cases, job, table) for cases in job.groups()]
    return all(verdicts)


def _compare(cases: Sequence[Case], job: Job, table: Table) -> bool:
    inputs = {case: Inputs.random(case) for case in cases}
    references = {case: Reference(inputs[case]) for case in cases}
    work = {case: count_work(inputs[case]) for case in cases}
    contestants = [(case, name) for case in cases for name in job.providers(case)]
    baseline = cases[0], next((name for name in OWN_PROVIDERS if name in job.providers(cases[0])), "tilewise")

    @cache
    def bind(case: Case, name: str) -> Passes:
        return PROVIDERS[name](case, inputs[case])

    passed = True
    for mode in job.modes:
        calls: dict[tuple[Case, str], Callable[[], Results]] = {}
        for case, name in contestants:
            try:
                call = bind(case, name).prepare(mode)
                references[case].check(call())
                calls[case, name] = call
            except Exception as error:  # a peer may fail in any way, and the others still deserve their turn
                passed &= name not in OWN_PROVIDERS
                table.row(case, mode, name, f"{'FAILED' if name in OWN_PROVIDERS else 'skipped'}: {reason(error)}")
        times = median_milliseconds(calls, cases[0].device)
        for (case, name), ms in times.items():
            cells = [figure(mode_cost(mode, case) * work[case].flops / ms / 1e9), figure(ms * 1e6 / work[case].tiles)]
            if baseline in times and (case, name) != baseline:
                ratio = ms / times[baseline]
                cells += [f"{ratio:.3f}x", f"{work[case].tiles / work[cases[0]].tiles / ratio:.1%}"]
            if name != "tilewise" and case != cases[0] and (case, "tilewise") in times:
                cells.append(f"({ms / times[case, 'tilewise']:.3f}x tilewise's time)")
            if mode == "fwd" and case.term in THRESHOLD_NAMES and not case.exact:
                cells.append(f"({TilewiseCall(case, inputs[case]).skipped_share():.1%} skipped)")
            table.row(case, mode, name, f"{ms:.3f}", *cells)
    return passed
