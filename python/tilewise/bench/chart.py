"""A suite as a bar chart."""

import textwrap
from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewise.bench.results import Results, Row
from tilewise.bench.table import COLUMNS

_INCHES_PER_BAR = 0.17


def chart(results: Results, column: str) -> Figure | None:
    """A panel for each mode, and in it a bar for each case and provider. None if no row has that figure."""
    rows = [row for row in results.rows if column in row.figures]
    if not rows:
        return None
    modes, providers = (list(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("mode", "provider"))
    labels = _labels(rows)
    lines = list(dict.fromkeys(labels))
    height = 2 + _INCHES_PER_BAR * len(lines) * (len(providers) + 0.7)
    figure = Figure((5 + 4 * len(modes), height), layout="constrained")
    panels: Sequence[Axes] = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    thickness = 1 / (len(providers) + 0.7)
    bars = {}
    for panel, mode in zip(panels, modes, strict=True):
        for place, provider in enumerate(providers):
            offset = (place - (len(providers) - 1) / 2) * thickness
            values = {
                lines.index(label) + offset: row.figures[column]
                for row, label in zip(rows, labels, strict=True)
                if (row.mode, row.provider) == (mode, provider)
            }
            if values:
                bars[provider] = panel.barh(list(values), list(values.values()), thickness, color=_colour(place))
                panel.bar_label(bars[provider], list(map(COLUMNS[column].format, values.values())), padding=2, size=7)
        panel.set(title=mode, xlabel=COLUMNS[column].heading)
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(lines)), lines, size=8)
    panels[0].set_ylim(len(lines) - 0.5, -0.5)
    figure.legend([each[0] for each in bars.values()], list(bars), loc="outside right center", frameon=False)
    figure.suptitle(textwrap.fill(f"{results.suite}: {results.summary}", 90))
    figure.supxlabel(f"{results.hardware}\n{textwrap.fill(results.software, 140)}", size=8)
    return figure


def _labels(rows: Sequence[Row]) -> list[str]:
    """Those of the cases, with the rows' notes if a provider has several rows for one."""
    repeats = len({(row.case.label, row.mode, row.provider) for row in rows}) < len(rows)
    return [f"{row.case.label} ({row.note})" if repeats else row.case.label for row in rows]


def _colour(place: int) -> tuple[float, ...]:
    """The strong shades first."""
    return tuple(colormaps["tab20"](2 * place % 20 + place // 10))
