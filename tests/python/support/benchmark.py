"""Runs the benchmark's command line, quickly."""

import pytest

from tilewise.bench import cli, timing
from tilewise.bench.timing import Timing

SMALL = "--device cpu --batch 2 --seq-len 200 --n-heads 4 --n-heads-kv 2 --d-head 32"


@pytest.fixture
def bench(monkeypatch):
    """A function from flags to the exit status and the rows. Each contestant is timed for one call."""
    monkeypatch.setattr(timing, "_ROUNDS", 1)

    def run_with(flags):
        rows, run = [], cli.run

        def recorded(measurement, job, results, *rest):
            run(measurement, job._replace(turn_ms=1e-9), results, *rest)
            rows.extend(results.rows)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cli, "run", recorded)
            return cli.main(flags.split()), rows

    return run_with


def fake_times(monkeypatch, module, *milliseconds):
    """Those of the contestants of each turn, in order."""
    timings = [Timing(ms, 0.0) for ms in milliseconds]
    monkeypatch.setattr(module, "device_times", lambda calls, *_: dict(zip(calls, timings, strict=True)))


def all_timed(rows):
    return all(row.status == "ok" and min(row.figures.values()) >= 0 for row in rows)


def is_wrong(row, culprit):
    return row.status == "failed" and row.note.startswith(f"WrongResultError: {culprit} ") and not row.figures
