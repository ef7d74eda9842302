"""What a measurement is asked to do."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewise.bench.case import Case
from tilewise.bench.providers import default_providers
from tilewise.bench.results import Row

# The case that another is timed beside. One that is its own partner stands alone.
Partner = Callable[[Case], Case]

# The providers of every case, or a way to choose those of each.
Providers = Sequence[str] | Callable[[Case], Sequence[str]]


class Job(NamedTuple):
    cases: Sequence[Case]
    modes: Sequence[str]
    only: Providers | None  # None leaves the providers to each case
    partner: Partner
    baseline: str | None = None  # the provider that speed-ups are relative to
    turn_ms: float | None = None  # None leaves it to the measurement

    def providers(self, case: Case) -> Sequence[str]:
        only = self.only or default_providers
        names = only(case) if callable(only) else only
        return list(dict.fromkeys([*names, self.baseline] if self.baseline else names))

    def groups(self) -> list[list[Case]]:
        """Each partner, followed by the cases that have it."""
        groups: dict[Case, list[Case]] = {}
        for case in self.cases:
            groups.setdefault(self.partner(case), []).append(case)
        return [list(dict.fromkeys([partner, *cases])) for partner, cases in groups.items()]


class Measurement(NamedTuple):
    rows: Callable[[Sequence[Case], Job], Iterator[Row]]  # of one group of the job's cases
    columns: Sequence[str]
    charted: str  # the column that a chart shows
    legend: str
    has_peers: bool = False  # or it measures tilewise alone
