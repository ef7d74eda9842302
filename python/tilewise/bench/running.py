"""Runs a suite, and prints and saves each group's rows as they come, so that a run that is cut short keeps them."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from tilewise.bench import table
from tilewise.bench.case import Case
from tilewise.bench.comparing import summary
from tilewise.bench.job import Job, Measurement
from tilewise.bench.results import Results, Row
from tilewise.bench.verdicts import not_timed


def run(measurement: Measurement, job: Job, results: Results, folder: Path | None) -> None:
    """Adds the rows to `results`."""
    print(f"\n== {results.summary}\n{measurement.legend}\n{table.heading(measurement.columns)}", flush=True)
    start = time.perf_counter()
    for cases in job.groups():
        for row in _rows(measurement, job, cases):
            is_known = any((x.provider, x.status) == (row.provider, "missing") for x in results.rows)
            if not (row.status == "missing" and is_known):
                print(table.line(row, measurement.columns), flush=True)
            results.rows.append(row)
        if folder:
            results.save(folder / f"{results.suite}.json")
    print(*summary(results.rows), f"({time.perf_counter() - start:.0f} s)", sep="\n", flush=True)


def _rows(measurement: Measurement, job: Job, cases: Sequence[Case]) -> Iterator[Row]:
    try:
        yield from measurement.rows(cases, job)
    except Exception as error:  # such as too little memory, which the other groups may not lack
        yield not_timed(cases[0], "all", "tilewise", error)
    torch.cuda.empty_cache()
