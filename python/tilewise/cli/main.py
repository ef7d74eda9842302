"""`python -m tilewise`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from tilewise._arguments import require_device
from tilewise._core import UnsupportedError
from tilewise.cli import cache, info, warming
from tilewise.cli.problems import add_problem_flags, problems_in


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_args(argv)
    try:
        flags.run(flags)
    except (ValueError, TypeError, UnsupportedError, ImportError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    return 0


def _info(_: argparse.Namespace) -> None:
    print(info.report(), cache.summary(), sep="\n")


def _tune(flags: argparse.Namespace) -> None:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    device = best if flags.device is None else require_device("--device", flags.device)
    if device.type not in ("cpu", best.type):
        raise ValueError(f"--device is {device}, but PyTorch finds no such device; expected {best.type}")
    warming.tune(list(problems_in(flags)), device, flags.backend)


def _precompile(flags: argparse.Namespace) -> None:
    warming.precompile(list(problems_in(flags)), flags.arch, deterministic=flags.deterministic)


def _clear(flags: argparse.Namespace) -> None:
    cache.clear_cache(kernels=flags.only != "tuned", tuned=flags.only != "kernels")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tilewise")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the devices, the back ends and the cache").set_defaults(run=_info)

    tune = commands.add_parser("tune", help="find and store the fastest configurations for some calls")
    tune.add_argument("--device", help="default: the GPU, if there is one")
    tune.add_argument("--backend", default="auto", help="as in tw.attention; default: auto")
    add_problem_flags(tune)
    tune.set_defaults(run=_tune)

    precompile = commands.add_parser("precompile", help="compile the GPU kernels of some calls, without a GPU")
    precompile.add_argument("--arch", nargs="+", required=True, help="such as sm_80 for an A100, or sm_90 for an H100")
    precompile.add_argument("--deterministic", action="store_true", help="for calls with deterministic=True")
    add_problem_flags(precompile)
    precompile.set_defaults(run=_precompile)

    actions = commands.add_parser("cache", help="list or clear the cache").add_subparsers(
        required=True, metavar="ACTION"
    )
    actions.add_parser("list", help="show what it holds").set_defaults(run=lambda _: cache.list_cache())
    clear = actions.add_parser("clear", help="remove the compiled kernels and the tuned configurations")
    clear.add_argument("--only", choices=("kernels", "tuned"))
    clear.set_defaults(run=_clear)
    return parser
