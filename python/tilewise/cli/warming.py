"""`tune` and `precompile`, which fill the cache."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from tilewise import _core, tuning
from tilewise.cli.cache import comparison, summary
from tilewise.cli.problems import Problem

# Each holds its problem's tensors.
_MOST_COMPILERS = 8


def tune(problems: Sequence[Problem], device: torch.device, backend: str) -> None:
    try:
        from rich.progress import Progress
    except ImportError as error:
        raise ImportError("the progress bar needs rich; install tilewise[bench], or call tw.tune") from error

    with Progress(transient=True) as progress:
        task = progress.add_task("tuning")
        for number, problem in enumerate(problems, 1):

            def report(pass_name: str, done: int, steps: int, number: int = number) -> None:
                progress.update(task, description=f"{number}/{len(problems)} {pass_name}", completed=done, total=steps)

            tensors, arguments = problem.call(device)
            lines = [str(problem)]
            for name, found in tuning.tune_reporting(report, *tensors, backend=backend, **arguments).items():
                choice = f"{found.config}{' (built in)' * found.is_built_in}, the best of {found.candidates + 1}"
                lines.append(f"  {name}: {choice}; {comparison(found.seconds, found.built_in_seconds)}")
                lines += [f"    not {config}: {why.splitlines()[0]}" for config, why in found.rejections.items()]
            progress.console.out("\n".join(lines), highlight=False)
    print(summary())


def precompile(problems: Sequence[Problem], architectures: Sequence[str], *, deterministic: bool) -> None:
    def compile_one(job: tuple[str, Problem]) -> str:
        tensors, arguments = job[1].call(torch.device("cpu"))
        tuning.precompile(job[0], *tensors, deterministic=deterministic, **arguments)
        return f"{job[0]} {job[1].mode}: {job[1]}"

    jobs = [(architecture, problem) for architecture in architectures for problem in problems]
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
        for line in pool.map(compile_one, jobs):
            print(line, flush=True)
    print(summary())
    if not _core.stored_kernels()[0]:
        raise OSError("no kernel could be stored; set TILEWISE_CACHE_DIR to a writable folder")
