"""Compiles the providers' GPU kernels in parallel, since compiling takes far longer than timing."""

import dataclasses
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import torch

from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.job import Job
from tilewise.bench.providers import PROVIDERS
from tilewise.bench.providers.own import tilewise
from tilewise.bench.servers import formulations
from tilewise.bench.steps import Step
from tilewise.bench.verdicts import reason

# Longer cases use the same kernels, and would not all fit in memory at once.
_LONGEST = 65536
_MOST_CACHED_TOKENS = 1 << 17
# Each holds gigabytes of the GPU's memory, however many cores the host has.
_MOST_WORKERS = 16


def precompile(jobs: Sequence[Job]) -> None:
    """Returns once the workers have ended, so that none disturbs a timing."""
    # tilewise releases the GIL while it compiles. Triton and Inductor need processes, which are slow to start.
    work = _modes_by_case(jobs, "tilewise")
    # The threads share one environment, which may change only while none runs.
    for kernels in dict.fromkeys(case.cuda_kernels for case in work):
        share = {case: modes for case, modes in work.items() if case.cuda_kernels == kernels}
        with using_kernels(kernels):
            _compile("tilewise", _run_tilewise, ThreadPoolExecutor, share)
    processes = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
    # flex_tuned times its candidates as it compiles them, so it has to wait until it has the GPU to itself.
    for provider in ("triton", "tw_flex", "flex"):
        work = {case: modes for case, modes in _modes_by_case(jobs, provider).items() if not case.step}
        _compile(provider, partial(_run_in_process, provider), processes, work)


def _modes_by_case(jobs: Sequence[Job], provider: str) -> dict[Case, set[str]]:
    modes: dict[Case, set[str]] = {}
    for job in jobs:
        for case in (case for group in job.groups() for case in group):
            if case.device == "cuda" and provider in job.providers(case):
                modes.setdefault(case, set()).update(job.modes)
    return modes


def _compile(
    provider: str, run: Callable[[Case, set[str]], None], pool: Callable[[int], Executor], work: Mapping[Case, set[str]]
) -> None:
    workers = min(len(work), os.cpu_count() or 1, _MOST_WORKERS)
    if workers < 2:
        return
    start = time.perf_counter()
    with pool(workers) as executor:
        futures = {case: executor.submit(run, case, modes) for case, modes in work.items()}
        for case, future in futures.items():
            # This costs only time: the timed run compiles what is missing, and reports what cannot run.
            if isinstance(error := future.exception(), Exception):
                print(f"could not compile {provider} for {case.name} ahead: {reason(error)}", file=sys.stderr)
    torch.cuda.empty_cache()
    print(f"(compiled {provider} in {workers} workers, {time.perf_counter() - start:.0f} s)", flush=True)


def _run_tilewise(case: Case, modes: set[str]) -> None:
    if case.step:
        seq_len = min(case.seq_len, max(_MOST_CACHED_TOKENS // case.batch, case.queries))
        case = dataclasses.replace(case, seq_len=seq_len)
        for bind in formulations("tilewise").values():
            bind(case, Step.random(case)).calls[0]()
        return
    case = dataclasses.replace(case, seq_len=min(case.seq_len, _LONGEST), seq_len_q=min(case.queries, _LONGEST))
    passes = tilewise(case, Inputs.random(case))
    # Autograd would compile every backward pass on its one thread for the device.
    with torch.autograd.set_multithreading_enabled(False):
        passes.prepare("fwd" if modes == {"fwd"} else "bwd")()


def _run_in_process(provider: str, case: Case, modes: set[str]) -> None:
    torch.set_num_threads(1)
    passes = PROVIDERS[provider](case, Inputs.random(case))
    # Building a block mask leaves gigabytes in the allocator, which the other processes need.
    torch.cuda.empty_cache()
    for mode in modes:
        passes.prepare(mode)()
    torch.cuda.synchronize()
