"""Speed-ups: of one row over a peer, and of a whole suite."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewise.bench.providers import OWN_PROVIDERS
from tilewise.bench.results import Row


def speedup(row: Row, peer: str, rows: Sequence[Row]) -> float | None:
    """Over the peer's time for the same problem, if both were timed."""
    for case in (row.case, row.case.problem):
        for other in rows:
            if (other.case, other.mode, other.provider) == (case, row.mode, peer) and _timed(row) and _timed(other):
                return other.figures["ms"] / row.figures["ms"]
    return None


def speedups(rows: Sequence[Row], provider: str, peer: str, mode: str) -> list[tuple[Row, float]]:
    own = (row for row in rows if (row.provider, row.mode) == (provider, mode))
    return [(row, ratio) for row in own if (ratio := speedup(row, peer, rows)) is not None]


def peers(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row.provider for row in rows if _timed(row) and row.provider not in OWN_PROVIDERS))


def with_ratios(rows: Sequence[Row], baseline: str | None) -> Iterator[Row]:
    """Of rows that took turns. The default baseline is the first peer that was timed, and its row shows 1."""
    baseline = baseline or next(iter(peers(rows)), None)
    own = (row for row in rows if row.provider in OWN_PROVIDERS and row.case == rows[0].case)
    first = next(filter(_timed, own), None)
    for row in rows:
        ratios = {}
        if baseline and (ratio := speedup(row, baseline, rows)) is not None:
            ratios["speedup"] = ratio
        if first and row is not first and _timed(row):
            ratios["relative_time"] = row.figures["ms"] / first.figures["ms"]
            if "ns_per_tile" in row.figures:
                ratios["relative_tile_rate"] = first.figures["ns_per_tile"] / row.figures["ns_per_tile"]
        yield replace(row, figures=row.figures | ratios)


def summary(rows: Sequence[Row]) -> Iterator[str]:
    own = (row for row in rows if row.provider in OWN_PROVIDERS)
    for (provider, kind, mode), count in Counter((row.provider, row.case.kind, row.mode) for row in own).items():
        for peer in peers(rows):
            if cells := [cell for cell in speedups(rows, provider, peer, mode) if cell[0].case.kind == kind]:
                mean = statistics.geometric_mean(ratio for _, ratio in cells)
                worst, least = min(cells, key=lambda cell: cell[1])
                yield (
                    f"{provider} over {peer}, {kind}, {mode}: geometric mean {mean:.3f}x in {len(cells)} of {count} "
                    f"cases; worst {least:.3f}x ({worst.case.label})"
                )


def _timed(row: Row) -> bool:
    return "ms" in row.figures
