"""Runs a suite, and prints and saves each group's rows as they come, so that a run that is cut short keeps them."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec

import torch

from tilewise.bench.case import Case
from tilewise.bench.comparing import summary
from tilewise.bench.job import Job, Measurement
from tilewise.bench.output import Output
from tilewise.bench.results import Results, Row
from tilewise.bench.table import Table
from tilewise.bench.verdicts import not_timed


def run(measurement: Measurement, job: Job, results: Results, output: Output) -> None:
    """Adds the rows to `results`."""
    table = Table(job, measurement.columns)
    print(f"\n== {results.summary}\n{measurement.legend}\n{table.heading}", flush=True)
    start = time.perf_counter()
    for cases in _with_progress(job.groups(), results.suite):
        for row in _rows(measurement, job, cases):
            is_known = any((x.provider, x.status) == (row.provider, "missing") for x in results.rows)
            if not (row.status == "missing" and is_known):
                print(table.line(row), flush=True)
            results.rows.append(row)
        output.update(results)
    print(*summary(results.rows), f"({time.perf_counter() - start:.0f} s)", sep="\n", flush=True)
    output.draw(results, measurement.charted)


def _with_progress(groups: list[list[Case]], name: str) -> Iterable[list[Case]]:
    if not sys.stdout.isatty() or find_spec("rich") is None:
        return groups
    from rich.console import Console
    from rich.progress import track

    # A thread that redrew the bar would disturb the timing.
    return track(groups, name, console=Console(soft_wrap=True), auto_refresh=False, transient=True)


def _rows(measurement: Measurement, job: Job, cases: Sequence[Case]) -> Iterator[Row]:
    try:
        yield from measurement.rows(cases, job)
    except Exception as error:  # such as too little memory, which the other groups may not lack
        yield not_timed(cases[0], "all", "tilewise", error)
    torch.cuda.empty_cache()
