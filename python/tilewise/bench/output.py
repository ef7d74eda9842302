"""The folder that --output names."""

import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tilewise.bench.results import Results

FORMATS = ("json", "csv", "png")


class Output:
    """Finds what is wrong with the folder or the formats before anything is timed."""

    def __init__(self, folder: Path | None, formats: Sequence[str] | None) -> None:
        if formats and not folder:
            raise ValueError("--formats is set without a folder; expected --output")
        self._folder, self._formats = folder or Path(), set(formats or FORMATS) if folder else set()
        if "png" in self._formats and find_spec("matplotlib") is None:
            print("there will be no charts, which need matplotlib; install tilewise[bench]", file=sys.stderr)
            self._formats.remove("png")
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()

    def update(self, results: Results) -> None:
        if "json" in self._formats:
            results.save(self._folder / f"{results.suite}.json")
        if "csv" in self._formats:
            results.save_csv(self._folder / f"{results.suite}.csv")

    def draw(self, results: Results, column: str) -> None:
        if "png" in self._formats:
            from tilewise.bench.chart import chart  # late, because matplotlib is optional

            if figure := chart(results, column):
                figure.savefig(self._folder / f"{results.suite}.png")
