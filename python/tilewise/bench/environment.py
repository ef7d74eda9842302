"""Sets environment variables, or PyTorch's settings, for a while."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils import deterministic

CUDA_KERNELS = ("auto", "sm90", "sm80", "sm86")


def using_kernels(name: str | None) -> AbstractContextManager[None]:
    return using("TILEWISE_CUDA_KERNELS", name)


@contextmanager
def using(variable: str, value: str | None) -> Iterator[None]:
    """None leaves the choice to the environment. That belongs to the process, so no other thread may be in a call."""
    before = os.environ.get(variable)
    if value is None or value == before:
        yield
        return
    os.environ[variable] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Without filling new tensors, which is an aid to debugging and would be timed."""
    settings: Any = deterministic
    before = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        settings.fill_uninitialized_memory = before[1]
