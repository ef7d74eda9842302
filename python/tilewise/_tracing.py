"""Whether PyTorch is recording a graph."""

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack, _TorchDispatchModeKey
from torch.compiler import is_compiling


def is_tracing() -> bool:
    """A tracer sees only operators: of a direct call to the core it would keep the allocations and drop the work."""
    if is_compiling() or _is_tracing():
        return True
    return _len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None
        for key in (_TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE)
    )
