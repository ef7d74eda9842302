"""Draws one chart of speed-ups from the JSON files of `python -m tilewise.bench --output`. It needs no GPU."""

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tilewise.bench.comparing import peers, speedup
from tilewise.bench.providers import OWN_PROVIDERS
from tilewise.bench.results import Results, Row

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "images" / "headline.png"

_PASSES = {"fwd": "forward", "decode": "forward", "bwd": "backward", "fwd_bwd": "both passes"}
_COLOURS = {"forward": "#1f4e79", "backward": "#6fa8d6", "both passes": "#4f9d69"}
_LOSS = "#c0392b"
_PEERS = {
    "cudnn": "cuDNN",
    "flash": "FlashAttention-2",
    "fa2": "FlashAttention-2",
    "fa3": "FlashAttention-3",
    "fa4": "FlashAttention-4",
    "flex": "FlexAttention",
    "flex_tuned": "tuned FlexAttention",
    "efficient": "PyTorch",
    "sdpa": "PyTorch",
}
_FINE_TICKS = (0.25, 0.5, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3)
_THICKNESS = 0.36


class Line(NamedTuple):
    """Like cases, whose speed-ups are averaged."""

    hardware: str
    work: str
    peers: list[str]
    speedups: dict[str, list[float]]  # by pass


def lines_of(results: Results) -> list[Line]:
    """Each case counts against the fastest peer that was timed in it."""
    if not results.passed:
        raise ValueError(f"tilewise failed a case of the suite {results.suite}, which the chart would hide")
    hardware = results.machine["gpu" if results.rows[0].case.device == "cuda" else "cpu"]
    lines: dict[str, Line] = {}
    for row in (row for row in results.rows if row.provider in OWN_PROVIDERS):
        ratios = {peer: ratio for peer in peers(results.rows) if (ratio := speedup(row, peer, results.rows))}
        if ratios:
            work = _work(row, results)
            line = lines.setdefault(work, Line(hardware, work, [], {}))
            line.peers.extend(name for peer in ratios if (name := _PEERS.get(peer, peer)) not in line.peers)
            line.speedups.setdefault(_PASSES[row.mode], []).append(min(ratios.values()))
    if not lines:
        raise ValueError(f"the suite {results.suite} has no case that both tilewise and a peer were timed in")
    return list(lines.values())


def _work(row: Row, results: Results) -> str:
    case = row.case
    if results.suite == "model":
        parts = ["A model's training step"]
    elif case.step:
        parts = ["Decoding", f"pages of {case.page_size}" if case.page_size else "contiguous cache"]
    elif case.term:
        parts = ["Score terms"]
    elif case.is_dense:
        parts = ["Full and causal", f"head dim {case.d_head}" * (case.device == "cuda")]
    else:
        masks = {other.case.name for other in results.rows if not other.case.is_dense}
        parts = [f"{len(masks)} other masks" if len(masks) > 1 else case.name.replace("_", " ").capitalize() + " mask"]
    parts += [f"{case.cuda_kernels} kernels" * bool(case.cuda_kernels), row.provider * (row.provider != "tilewise")]
    return ", ".join(filter(None, [*parts, case.dtype]))


def chart(lines: Sequence[Line]) -> Figure:
    machines = {line.hardware: [other for other in lines if other.hardware == line.hardware] for line in lines}
    figure = Figure((9, 1.1 + 0.55 * len(machines) + 0.42 * len(lines)), dpi=120, layout="constrained")
    heights = [len(its) for its in machines.values()]
    panels = figure.subplots(len(machines), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (hardware, its) in zip(panels, machines.items(), strict=True):
        _set_scale(panel, its)
        _draw(panel, its)
        panel.set_title(hardware, loc="left", size=10, weight="bold")

    panels[-1].set_xlabel("A bar is the geometric mean, and its line runs from the worst case to the best.", size=9)
    figure.suptitle("tilewise's speed, as a multiple of its peer's", weight="bold")
    passes = [name for name in _COLOURS if any(name in line.speedups for line in lines)]
    handles = [Patch(color=_COLOURS[name], label=name) for name in passes]
    figure.legend(handles=handles, loc="outside lower right", ncols=len(handles), frameon=False)
    return figure


def _set_scale(panel: Axes, lines: Sequence[Line]) -> None:
    """It is logarithmic and bars start at 1, so a loss points left, and is as long as the opposite gain."""
    ratios = [1, *(ratio for line in lines for each in line.speedups.values() for ratio in each)]
    least, most = min(ratios), max(ratios)
    margin = (most / least) ** 0.1 * 1.01  # for the figures beside the bars
    left, right = least / math.sqrt(margin), most * margin
    ticks = _FINE_TICKS if right / left < 4 else [2.0**power for power in range(-10, 11)]
    panel.set_xscale("log")
    panel.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], size=9)
    panel.set_xticks([], minor=True)
    panel.set_xlim(left, right)


def _draw(panel: Axes, lines: Sequence[Line]) -> None:
    for place, line in enumerate(lines):
        for order, (name, ratios) in enumerate(line.speedups.items()):
            y = place + (order - (len(line.speedups) - 1) / 2) * _THICKNESS
            mean, worst, best = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            panel.barh(y, mean - 1, _THICKNESS * 0.92, left=1, color=_COLOURS[name])
            panel.plot([worst, best], [y, y], color="#222222", marker="|", markersize=4, linewidth=0.8)
            if worst < 1:
                panel.plot([worst, min(best, 1)], [y, y], color=_LOSS, marker="|", markersize=4, markevery=[0])
            style: dict[str, Any] = {"va": "center", "size": 9, "color": _LOSS if mean < 1 else "black"}
            panel.annotate(f"{mean:.2f}x", (max(best, 1), y), (4, 0), textcoords="offset points", **style)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_yticks(range(len(lines)), [f"{line.work}\nover {' and '.join(line.peers)}" for line in lines], size=9)
    panel.set_ylim(len(lines) - 0.5, -0.5)
    panel.tick_params(left=False)
    panel.grid(axis="x", color="#e2e6eb")
    panel.set_axisbelow(True)
    panel.spines[["top", "right", "left"]].set_visible(False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="SUITE.json", help="in the chart's order")
    parser.add_argument(
        "--output", type=Path, default=PICTURE, metavar="FILE", help="default: docs/images/headline.png"
    )
    flags = parser.parse_args(argv)
    try:
        lines = [line for path in flags.results for line in lines_of(Results.load(path))]
        chart(lines).savefig(flags.output, metadata={"Software": None} if flags.output.suffix == ".png" else None)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for line in lines:
        for name, ratios in line.speedups.items():
            figures = f"{statistics.geometric_mean(ratios):.3f}x, from {min(ratios):.3f} to {max(ratios):.3f}"
            print(f"{line.work}, {name}, over {' and '.join(line.peers)}: {figures} in {len(ratios)} cases")


if __name__ == "__main__":
    main()
