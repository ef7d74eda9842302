"""What a measurement is asked to do."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.bench.case import Case
from tilewise.bench.providers import default_providers

# The case that another is timed beside. One that is its own baseline stands alone.
Baseline = Callable[[Case], Case]

# The providers of every case, or a way to choose those of each.
Providers = Sequence[str] | Callable[[Case], Sequence[str]]


class Job(NamedTuple):
    cases: Sequence[Case]
    modes: Sequence[str]
    only: Providers | None  # None leaves the providers to each case
    baseline: Baseline

    def providers(self, case: Case) -> Sequence[str]:
        only = self.only or default_providers
        return only(case) if callable(only) else only

    def groups(self) -> list[list[Case]]:
        """Each baseline, followed by the cases that have it."""
        groups: dict[Case, list[Case]] = {}
        for case in self.cases:
            groups.setdefault(self.baseline(case), []).append(case)
        return [list(dict.fromkeys([baseline, *cases])) for baseline, cases in groups.items()]


# Prints a table, and returns whether tilewise served every case correctly.
Measurement = Callable[[Job], bool]
