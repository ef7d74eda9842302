"""Runs clang-tidy once on each of the project's C++ sources that the given CMake builds compile."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = [ROOT / name for name in ("examples", "src", "tests")]


def own_sources(unit: Path) -> set[Path]:
    """The project's sources in a translation unit, which is one source or a unity build's list of them."""
    names = re.findall(r'^#include "(.+)"$', unit.read_text(), re.MULTILINE) if unit.parent.name == "Unity" else [unit]
    sources = {Path(name).resolve() for name in names}
    return {source for source in sources if any(map(source.is_relative_to, FOLDERS))}


def own_commands(builds: list[Path]) -> dict[Path, dict[str, str]]:
    """Only those that add a source, since clang-tidy would repeat its work for each build and instruction set."""
    commands: dict[Path, dict[str, str]] = {}
    covered: set[Path] = set()
    for build in builds:
        for command in json.loads((build / "compile_commands.json").read_text()):
            unit = Path(command["file"]).resolve()
            if added := own_sources(unit) - covered:
                commands[unit] = command
                covered |= added
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("builds", nargs="+", type=Path)
    flags = parser.parse_args()
    commands = own_commands(flags.builds)
    sources = {source for folder in FOLDERS for source in folder.rglob("*.cpp")}
    if missed := sources.difference(*map(own_sources, commands)):
        parser.error(f"these builds do not compile {', '.join(sorted(map(str, missed)))}")

    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(flags.jobs) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def tidy(unit: Path) -> subprocess.CompletedProcess[str]:
            return subprocess.run(["clang-tidy", "--quiet", "-p", database, unit], capture_output=True, text=True)

        failures = [run for run in pool.map(tidy, commands) if run.returncode != 0]
    for run in failures:
        print(run.stdout, run.stderr, sep="", end="")
    print(f"clang-tidy: findings in {len(failures)} of {len(commands)} translation units")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
