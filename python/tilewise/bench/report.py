"""Plain text output. Each line is flushed, so a run that is cut short keeps what it measured."""

import platform

import torch

from tilewise.bench.case import Case
from tilewise.cli.info import cpu_description, version

_CASE_WIDTHS = {"mask": 24, "batch": 5, "length": 10, "heads": 5, "dim": 7, "dtype": 5, "mode": 7}


class Table:
    """A row is a case, a mode, and then one cell for each of `headings`."""

    def __init__(self, *headings: str) -> None:
        self._widths = [*_CASE_WIDTHS.values(), *(max(len(heading), 8) for heading in headings)]
        self._print(*_CASE_WIDTHS, *headings)

    def row(self, case: Case, mode: str, *cells: str) -> None:
        heads = case.n_heads if case.kv_heads == case.n_heads else f"{case.n_heads}/{case.kv_heads}"
        length = case.seq_len if case.queries == case.seq_len else f"{case.queries}x{case.seq_len}"
        dim = case.d_head if case.value_dim == case.d_head else f"{case.d_head}/{case.value_dim}"
        self._print(name_of(case), *map(str, (case.batch, length, heads, dim)), case.dtype, mode, *cells)

    def _print(self, first: str, *rest: str) -> None:
        # A row that ends in a message has fewer cells than there are columns.
        cells = (cell.rjust(width) for cell, width in zip(rest, self._widths[1:], strict=False))
        print(" ".join((first.ljust(self._widths[0]), *cells)).rstrip(), flush=True)


def name_of(case: Case) -> str:
    flags = "exact" * case.exact, "packed" * case.packed, "blocks" * case.all_blocks, "det" * case.deterministic
    serving = case.page_size and f"pages_{case.page_size}", "eager" * case.eager
    types = case.kv_dtype and f"kv_{case.kv_dtype}", case.out_dtype and f"out_{case.out_dtype}"
    parts = case.step or case.mask, case.term, *types, *serving, *flags, case.cuda_kernels
    return "+".join(part for part in parts if part)


def figure(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 3}f}"


def reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {first_line}"


def print_machine(*, gpu: bool) -> None:
    hardware = [cpu_description()]
    versions = [f"tilewise {version('tilewise')}", f"PyTorch {torch.__version__}"]
    if gpu:
        hardware.insert(0, torch.cuda.get_device_name())
        versions += [f"cuDNN {torch.backends.cudnn.version()}", f"Triton {version('triton')}"]
    print("; ".join(hardware))
    print(*versions, f"Python {platform.python_version()}", sep=", ", flush=True)
