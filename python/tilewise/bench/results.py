"""What a run found, and the JSON and CSV files that hold it."""

import csv
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tilewise.bench.case import Case

# Raised when a field is removed or changes its meaning. New fields may appear in any version.
FORMAT_VERSION = 1

Status = Literal["ok", "missing", "skipped", "wrong", "failed"]


@dataclass(frozen=True)
class Row:
    case: Case
    mode: str
    provider: str
    figures: dict[str, float] = field(default_factory=dict)  # by the keys of `table.COLUMNS`
    note: str = ""  # the reason, unless the status is ok
    status: Status = "ok"


@dataclass(frozen=True)
class Results:
    suite: str
    summary: str
    machine: dict[str, str]
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(row.status != "failed" for row in self.rows)

    @property
    def hardware(self) -> str:
        return "; ".join(self.machine.values())

    @property
    def software(self) -> str:
        return ", ".join(map(" ".join, self.versions.items()))

    def save_csv(self, path: Path) -> None:
        """Each line names the machine too, so that the lines of several runs can be joined."""
        figures = dict.fromkeys(key for row in self.rows for key in row.figures)
        lines = [
            {"suite": self.suite, **dataclasses.asdict(row.case), "mode": row.mode, "provider": row.provider}
            | {"status": row.status, **figures, **row.figures, "note": row.note}
            | {"hardware": self.hardware, "versions": self.software}
            for row in self.rows
        ]
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(lines[0]))
            writer.writeheader()
            writer.writerows(lines)

    def save(self, path: Path) -> None:
        # A run that is killed while writing keeps the file that it had.
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1) + "\n")
        draft.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text())
            if (version := saved.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version}; expected {FORMAT_VERSION}")
            rows = [Row(**row | {"case": Case(**row["case"])}) for row in saved.pop("rows")]
            return Results(**saved, rows=rows)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} holds no results of this benchmark ({type(error).__name__}: {error})") from error
