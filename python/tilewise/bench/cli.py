"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tilewise.bench.environment import CUDA_KERNELS
from tilewise.bench.families import FAMILY_NAMES
from tilewise.bench.machine import hardware, versions
from tilewise.bench.output import FORMATS, Output
from tilewise.bench.passes import MODE_COSTS
from tilewise.bench.precision import DTYPES, FLOAT8_DTYPES
from tilewise.bench.precompile import precompile
from tilewise.bench.providers import PROVIDERS
from tilewise.bench.request import requested
from tilewise.bench.results import Results
from tilewise.bench.running import run
from tilewise.bench.steps import STEP_NAMES
from tilewise.bench.suites import DEFAULT_CASES, SUITES
from tilewise.bench.terms import TERM_NAMES
from tilewise.cli.flags import positive

_DESCRIPTION = """\
Checks attention kernels against float32 attention, then times them side by side.
A flag overrides that setting in each case of a suite, or with no suite in the device's default case.
The exit status is 1 if tilewise fails a case. A peer that fails is only skipped."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    try:
        suites = requested(flags)
        output = Output(flags.output, flags.formats)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    jobs = [job for _, job in suites.values()]
    gpu = any(case.device == "cuda" for job in jobs for case in job.cases)
    if gpu and not torch.cuda.is_available():
        parser.error("this needs a GPU, and PyTorch finds none; try --suite cpu or --device cpu")
    runs = [Results(name, suite.summary, hardware(gpu=gpu), versions(gpu=gpu)) for name, (suite, _) in suites.items()]
    print(runs[0].hardware, runs[0].software, sep="\n", flush=True)
    precompile(jobs)
    for (suite, job), results in zip(suites.values(), runs, strict=True):
        run(suite.measurement, job, results, output)
    return 0 if all(results.passed for results in runs) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tilewise.bench",
        description=_DESCRIPTION,
        epilog="suites:\n" + "\n".join(f"  {name:17}{suite.summary}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    count: dict[str, Any] = {"type": positive, "metavar": "N"}
    names: dict[str, Any] = {"nargs": "+", "metavar": "NAME"}

    add = parser.add_argument_group("what to run").add_argument
    add("--suite", **names, action="extend", default=[], choices=SUITES, help="presets, below")
    add("--mode", nargs="+", choices=(*MODE_COSTS, "decode"), help="default: the suite's, or fwd bwd")
    add("--only", **names, choices=(*PROVIDERS, "all"), help="the providers to time: any of %(choices)s")
    add("--baseline", choices=PROVIDERS, metavar="NAME", help="what speed-ups are over; default: the first peer")
    add("--turn-ms", **count, help="the length of a contestant's turn; default: 15 to 50, by the suite")
    add("--output", type=Path, metavar="DIR", help="write the results of each suite there")
    add("--formats", nargs="+", choices=FORMATS, help="of those files; default: all")

    add = parser.add_argument_group("sizes and types").add_argument
    add("--device", choices=DEFAULT_CASES, help="default: the best that tilewise has kernels for")
    add("--batch", **count)
    add("--seq-len", **count, help="of both queries and keys, unless one of the next two is set")
    add("--seq-len-q", **count, help="queries; default: --seq-len, or 1 in a step")
    add("--seq-len-kv", **count, help="keys; default: --seq-len")
    add("--n-heads", **count)
    add("--n-heads-kv", **count, help="default: as many as --n-heads")
    add("--d-head", **count)
    add("--d-value", **count, help="the head dim of v; default: as large as --d-head")
    add("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on the CPU")
    add("--kv-dtype", choices=FLOAT8_DTYPES, help="of k and v beside 16-bit queries; default: --dtype")
    add("--out-dtype", choices=DTYPES, help="default: --dtype, or bf16 if that is float8")

    group = parser.add_argument_group("masks and terms")
    add = group.add_mutually_exclusive_group().add_argument
    add("--mask", **names, choices=FAMILY_NAMES, help="any of %(choices)s; default: causal")
    add("--causal", dest="mask", action="store_const", const=["causal"], help="the same as --mask causal")
    add("--no-causal", dest="mask", action="store_const", const=["full"], help="the same as --mask full")
    add = group.add_argument
    add("--window-size", **count, help="how many keys a query sees under the causal mask, its own included")
    add("--term", **names, choices=TERM_NAMES, help="a score term: any of %(choices)s")
    add("--exact", action="store_true", help="leave out the threshold of the term")

    add = parser.add_argument_group("steps over a cache").add_argument
    add("--step", **names, choices=STEP_NAMES, help="any of %(choices)s; --mode decode alone is plain")
    add("--page-size", **count, help="of a step's cache; default: a contiguous one")
    add("--eager", action="store_true", help="time the host's share of a step")

    add = parser.add_argument_group("how to call").add_argument
    add("--deterministic", action="store_true", help="ask every provider for reproducible gradients")
    add("--packed", action="store_true", help="give tilewise the documents as packed sequences")
    add("--all-blocks", action="store_true", help="add an all-ones block mask to tilewise's mask")
    add("--cuda-kernels", choices=CUDA_KERNELS, help="set TILEWISE_CUDA_KERNELS to this for tilewise's calls")
    return parser
