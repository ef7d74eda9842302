"""The command line."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

import tilewise as tw
from tilewise.bench.case import Case
from tilewise.bench.environment import CUDA_KERNELS
from tilewise.bench.families import FAMILY_NAMES
from tilewise.bench.job import Job
from tilewise.bench.machine import hardware, versions
from tilewise.bench.passes import MODE_COSTS
from tilewise.bench.precision import DTYPES, FLOAT8_DTYPES
from tilewise.bench.precompile import precompile
from tilewise.bench.providers import PROVIDERS
from tilewise.bench.results import Results
from tilewise.bench.running import run
from tilewise.bench.serving import SERVING
from tilewise.bench.speed import SPEED
from tilewise.bench.steps import STEP_NAMES
from tilewise.bench.suites import DEFAULT_CASES, SUITES, Suite
from tilewise.bench.terms import TERM_NAMES
from tilewise.cli.flags import positive

_DESCRIPTION = """\
Checks attention kernels against float32 attention, then times them side by side.
A flag overrides that setting in each case of a suite, or with no suite in the device's default case.
The exit status is 1 if tilewise fails a case. A peer that fails is only skipped."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    suites = {name: SUITES[name] for name in flags.suite} or {"custom": _default_suite(flags.device, bool(flags.step))}
    for suite in suites.values():
        if flags.step and suite.measurement is not SERVING:
            parser.error("--step is set with a suite that has no cache; expected a decode suite, or none")
        if suite.measurement is SERVING and flags.mode not in (None, ["fwd"]):
            parser.error(f"--mode is {' '.join(flags.mode)} in a step; expected fwd")
    jobs = [
        Job(
            _with_flags(suite.cases, flags),
            flags.mode or suite.modes,
            flags.only or suite.only,
            suite.partner,
            turn_ms=flags.turn_ms or suite.turn_ms,
        )
        for suite in suites.values()
    ]

    cases = [case for job in jobs for group in job.groups() for case in group]
    gpu = any(case.device == "cuda" for case in cases)
    if gpu and not torch.cuda.is_available():
        parser.error("this needs a GPU, and PyTorch finds none; try --suite cpu or --device cpu")
    for case in cases:
        if conflict := case.conflict():
            parser.error(conflict)
    if any(case.has_float8 and list(job.modes) != ["fwd"] for job in jobs for case in job.cases):
        parser.error("float8 has no backward pass; expected --mode fwd")

    if flags.output:
        flags.output.mkdir(parents=True, exist_ok=True)
    machine, software = hardware(gpu=gpu), versions(gpu=gpu)
    print("; ".join(machine.values()), ", ".join(map(" ".join, software.items())), sep="\n", flush=True)
    precompile(jobs)
    passed = True
    for (name, suite), job in zip(suites.items(), jobs, strict=True):
        results = Results(name, suite.summary, machine, software)
        run(suite.measurement, job, results, flags.output)
        passed &= results.passed
    return 0 if passed else 1


def _default_suite(device: str | None, is_step: bool) -> Suite:
    device = device or ("cuda" if "cuda" in tw.available_backends() else "cpu")
    if is_step:
        return Suite(f"a step over a cache on {device}", SERVING, [DEFAULT_CASES[device]], modes=("fwd",))
    return Suite(f"attention on {device}", SPEED, [DEFAULT_CASES[device]])


def _with_flags(cases: Sequence[Case], flags: argparse.Namespace) -> list[Case]:
    given = {field.name: value for field in dataclasses.fields(Case) if (value := getattr(flags, field.name))}
    changed = (
        dataclasses.replace(case, **given | {"mask": mask, "term": term, "step": step})
        for case in cases
        for mask in flags.mask or [case.mask]
        for term in flags.term or [case.term]
        for step in flags.step or [case.step]
    )
    return list(dict.fromkeys(changed))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tilewise.bench",
        description=_DESCRIPTION,
        epilog="suites:\n" + "\n".join(f"  {name:17}{suite.summary}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--suite", nargs="+", action="extend", default=[], choices=SUITES, metavar="NAME", help="presets, below")
    add("--device", choices=DEFAULT_CASES, help="default: the best that tilewise has kernels for")
    add("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on the CPU")
    add("--kv-dtype", choices=FLOAT8_DTYPES, help="of k and v beside 16-bit queries; default: --dtype")
    add("--out-dtype", choices=DTYPES, help="default: --dtype, or bf16 if that is float8")
    add("--mask", nargs="+", choices=FAMILY_NAMES, metavar="NAME", help="any of %(choices)s")
    add("--term", nargs="+", choices=TERM_NAMES, metavar="NAME", help="a score term: any of %(choices)s")
    add("--step", nargs="+", choices=STEP_NAMES, metavar="NAME", help="a step over a cache: any of %(choices)s")
    add("--page-size", type=positive, metavar="N", help="of a step's cache; default: a contiguous one")
    add("--eager", action="store_true", help="time the host's share of a step")
    add("--exact", action="store_true", help="leave out the threshold of the term")
    add("--batch", type=positive, metavar="N")
    add("--seq-len", type=positive, metavar="N")
    add("--seq-len-q", type=positive, metavar="N", help="queries, in a step or under --mask full; default: 1 or all")
    add("--n-heads", type=positive, metavar="N")
    add("--n-heads-kv", type=positive, metavar="N", help="default: as many as --n-heads")
    add("--d-head", type=positive, metavar="N")
    add("--d-value", type=positive, metavar="N", help="the head dim of v; default: as large as --d-head")
    add("--packed", action="store_true", help="give tilewise the documents as packed sequences")
    add("--all-blocks", action="store_true", help="add an all-ones block mask to tilewise's mask")
    add("--deterministic", action="store_true", help="call tilewise with deterministic=True")
    add("--cuda-kernels", choices=CUDA_KERNELS, help="set TILEWISE_CUDA_KERNELS to this for tilewise's calls")
    add("--mode", nargs="+", choices=MODE_COSTS, help="default: the suite's, or fwd bwd")
    add("--only", nargs="+", choices=PROVIDERS, metavar="NAME", help="the providers to time: any of %(choices)s")
    add("--turn-ms", type=positive, metavar="N", help="the length of a contestant's turn; default: the suite's, or 50")
    add("--output", type=Path, metavar="DIR", help="write SUITE.json there")
    return parser
