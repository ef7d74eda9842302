"""Whether PyTorch is recording a graph."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack, _TorchDispatchModeKey
from torch.compiler import is_compiling

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def is_tracing() -> bool:
    """A tracer sees only operators: of a direct call to the core it would keep the allocations and drop the work."""
    if is_compiling() or _is_tracing():
        return True
    return _len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None
        for key in (_TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE)
    )


def outside_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, without importing the compiler."""

    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        untraced = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        return untraced(*args, **kwargs)

    return wrapper
