"""The rows of a suite, as text."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.bench.job import Job
from tilewise.bench.results import Row


class Column(NamedTuple):
    heading: str
    format: Callable[[float], str]


def _figure(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 3}f}"


_RATIO, _SHARE, _ERROR, _MEGABYTES = "{:.3f}x".format, "{:.1%}".format, "{:.1e}".format, "{:.2f}".format

# By the names that the figures have in JSON and CSV.
COLUMNS = {
    "ms": Column("ms", lambda ms: f"{ms:.{4 if ms < 1 else 3}f}"),
    "spread": Column("spread", _SHARE),
    "tflops": Column("TFLOP/s", _figure),
    "gb_per_s": Column("GB/s", _figure),
    "peak_mb": Column("peak MB", _figure),
    "speedup": Column("speed-up", _RATIO),
    "relative_time": Column("time", _RATIO),
    "ns_per_tile": Column("ns/tile", _figure),
    "relative_tile_rate": Column("tile rate", _SHARE),
    "device_us": Column("device us", _figure),
    "wall_us": Column("wall us", _figure),
    "cold_s": Column("cold s", _figure),
    "warm_s": Column("warm s", _figure),
    "tuning_s": Column("tuning s", _figure),
    "candidates": Column("candidates", str),
    "built_in_ms": Column("built-in ms", "{:.4f}".format),
    "loss": Column("loss", "{:.4f}".format),
    "gradient_error": Column("gradient error", _ERROR),
    "working_mb": Column("working MB", _MEGABYTES),
    "lse_mb": Column("lse", _MEGABYTES),
    "row_stats_mb": Column("row stats", _MEGABYTES),
    "dq_sum_mb": Column("dQ sum", _MEGABYTES),
    "rest_mb": Column("rest", _MEGABYTES),
    "total_rms": Column("total RMS", _ERROR),
    "total_max": Column("total max", _ERROR),
    "kernel_rms": Column("kernel RMS", _ERROR),
    "kernel_max": Column("kernel max", _ERROR),
}

_VERDICTS = {"missing": "skipped", "skipped": "skipped", "wrong": "WRONG, not timed", "failed": "FAILED"}
_LEAST_FIGURE_WIDTH = 7


class Table:
    """Its widths follow from the job, so that each line can be printed as soon as it is measured."""

    def __init__(self, job: Job, columns: Sequence[str]) -> None:
        cases = [case for group in job.groups() for case in group]
        texts = {name: [case.cells[name] for case in cases] for name in cases[0].cells}
        texts |= {"mode": ["decode", *job.modes], "provider": [name for x in cases for name in job.providers(x)]}
        self._columns = columns
        self._widths = [max(map(len, [heading, *cells])) for heading, cells in texts.items()]
        self._widths += [max(len(COLUMNS[key].heading), _LEAST_FIGURE_WIDTH) for key in columns]
        self.heading = self._joined([*texts, *(COLUMNS[key].heading for key in columns)])

    def line(self, row: Row) -> str:
        cells = [*row.case.cells.values(), row.mode, row.provider]
        if row.status != "ok":
            return f"{self._joined(cells)} {_VERDICTS[row.status]}: {row.note}"
        cells += [COLUMNS[key].format(row.figures[key]) if key in row.figures else "-" for key in self._columns]
        return self._joined(cells) + (f" ({row.note})" if row.note else "")

    def _joined(self, cells: Sequence[str]) -> str:
        return " ".join([cells[0].ljust(self._widths[0]), *map(str.rjust, cells[1:], self._widths[1:])])
