"""How long tilewise's first calls take, in a new process."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

import torch

from tilewise.bench.case import Case, Inputs
from tilewise.bench.job import Job, Measurement
from tilewise.bench.providers.own import tilewise
from tilewise.bench.reference import Reference
from tilewise.bench.results import Row
from tilewise.bench.timing import waiter


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    [case] = cases
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_in_new_process(case, job.modes, cache) for _ in range(2))
    for mode in job.modes:
        yield Row(case, mode, "tilewise", {"cold_s": cold[mode], "warm_s": warm[mode]})


def _in_new_process(case: Case, modes: Sequence[str], cache: str) -> dict[str, float]:
    output = subprocess.check_output(
        [sys.executable, "-m", __name__, json.dumps(dataclasses.asdict(case)), *modes],
        env=os.environ | {"TILEWISE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
        text=True,
    )
    seconds: dict[str, float] = json.loads(output.splitlines()[-1])
    return seconds


def _first_calls(case: Case, modes: Sequence[str]) -> dict[str, float]:
    wait = waiter(case.device)
    inputs = Inputs.random(case)
    # This also starts CUDA and autograd, which any training program has done already.
    reference = Reference(inputs)
    # Given a gradient to start from, PyTorch's first backward pass imports SymPy.
    leaf = torch.ones(1, requires_grad=True)
    torch.autograd.grad(leaf + 1, leaf, leaf.detach())
    passes = tilewise(case, inputs)
    seconds = {}
    for mode in modes:
        wait()
        start = time.perf_counter()
        # Preparing a backward pass runs a forward one, so it counts if no earlier mode has paid for it.
        results = passes.prepare(mode)()
        wait()
        seconds[mode] = time.perf_counter() - start
        reference.check(results)
    return seconds


STARTUP = Measurement(
    _rows,
    ("cold_s", "warm_s"),
    "cold_s",
    "Seconds for tilewise's first call in a new process, with PyTorch already running: with empty caches, and\n"
    "with what that process left in tilewise's.",
)

if __name__ == "__main__":
    print(json.dumps(_first_calls(Case(**json.loads(sys.argv[1])), sys.argv[2:])))
