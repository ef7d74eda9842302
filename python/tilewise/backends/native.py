"""The `cuda` and `cpu` back ends: the core's kernels, on PyTorch's memory, stream and threads."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewise import _core
from tilewise._call import Call, Gradients, Outputs, Saved


def _resources(q: Tensor) -> tuple[Callable[[int], Tensor], int, int]:
    def allocate(size: int) -> Tensor:
        return q.new_empty(size, dtype=torch.uint8)

    # The public way builds a Stream object, which takes as long as launching a kernel.
    stream = torch._C._cuda_getCurrentRawStream(q.get_device()) if q.is_cuda else 0
    return allocate, stream, torch.get_num_threads()


def plan(call: Call) -> tuple[Tensor, tuple[int, ...]]:
    """The analysis of the call's mask, and the tile shapes for which it holds."""
    return call.problem.plan(*_resources(call.q))


def evictions(by_rank: Tensor, runs: tuple[Tensor, Tensor] | None, k: int) -> Tensor:
    """[2, B, E, S]: where each key drops out of the k best of its run so far, or 0 if it never gets in; and its rank.

    A device without kernels waits for the CPU.
    """
    found = by_rank.new_empty((2, *by_rank.shape), dtype=torch.int32)
    if by_rank.is_cpu or (by_rank.is_cuda and _core.cuda_refusal(by_rank.get_device()) is None):
        begins, ends = (None, None) if runs is None else (runs[0].contiguous(), runs[1].contiguous())
        _core.find_evictions(by_rank.contiguous(), begins, ends, k, found, *_resources(by_rank))
    elif not by_rank.is_meta:
        found.copy_(evictions(by_rank.cpu(), runs and (runs[0].cpu(), runs[1].cpu()), k))
    return found


class NativeBackend:
    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def is_available(self) -> bool:
        if self._device_type == "cpu":
            return True
        return any(_core.cuda_refusal(index) is None for index in range(torch.cuda.device_count()))

    def refusal(self, call: Call) -> str | None:
        if not (call.q.is_cuda if self._device_type == "cuda" else call.q.is_cpu):
            return f"the tensors are on {call.q.device}"
        return call.problem.refusal()

    def forward(self, call: Call, outputs: Outputs) -> None:
        call.problem.forward(outputs, *_resources(call.q))

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        d_lse = None if d_lse is None else d_lse.contiguous()
        call.problem.backward(saved.completed(), (d_out, d_lse, *into), *_resources(call.q))
