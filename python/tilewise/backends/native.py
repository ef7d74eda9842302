"""The `cuda` and `cpu` back ends: the core's kernels, on PyTorch's memory, stream and threads."""

import torch
from torch import Tensor

from tilewise import _core
from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._config import BUILT_IN, Config, Trial
from tilewise._trials import description


def resources(tensor: Tensor) -> tuple[int, int]:
    """The stream and the number of threads."""
    if tensor.is_cuda:
        # The public way builds a Stream object, which takes as long as launching a kernel.
        return torch._C._cuda_getCurrentRawStream(tensor.get_device()), 1
    return 0, torch.get_num_threads()


def plan(call: Call) -> tuple[Tensor, tuple[int, ...]]:
    """The analysis of the call's mask, and the tile shapes for which it holds."""
    return call.problem.plan(call.q, *resources(call.q))


def has_kernels(tensor: Tensor) -> bool:
    """For its device, whatever its dtype."""
    return tensor.is_cpu or (tensor.is_cuda and _core.cuda_refusal(tensor.get_device()) is None)


def evictions(k: int, ranking: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The `ends` and `ranks` of src/mask/evictions.h. A device without kernels waits for the CPU."""
    by_rank = ranking["by_rank"]
    ends, ranks = (by_rank.new_empty(by_rank.shape, dtype=torch.int32) for _ in range(2))
    if has_kernels(by_rank):
        arrays = {name: tensor.contiguous() for name, tensor in ranking.items()}
        _core.find_evictions(k, arrays | {"ends": ends, "ranks": ranks}, *resources(by_rank))
    elif not by_rank.is_meta:
        ends[:], ranks[:] = evictions(k, {name: tensor.cpu() for name, tensor in ranking.items()})
    return ends, ranks


def chunk_steps(steps: list[str], sizes: tuple[int, ...], arrays: dict[str, Tensor]) -> None:
    """Those of src/mask/chunks.h, on contiguous arrays."""
    _core.chunk_steps(steps, sizes, arrays, *resources(arrays["keys"]))


class NativeBackend:
    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def absence(self) -> str | None:
        if self._device_type == "cpu":
            return None
        reasons = [_core.cuda_refusal(index) for index in range(torch.cuda.device_count())]
        return None if None in reasons else next(iter(reasons), "PyTorch finds no CUDA device")

    def refusal(self, call: Call) -> str | None:
        if not (call.q.is_cuda if self._device_type == "cuda" else call.q.is_cpu):
            return f"the tensors are on {call.q.device}"
        return call.problem.refusal() or (call.problem.backward_refusal() if call.needs_backward else None)

    def describe(self, call: Call, backward: bool) -> str:
        return description(self, call, backward)

    def tuning_key(self, call: Call, backward: bool) -> _core.TuningKey:
        return _core.tuning_key(call.problem, backward)

    def tuned(self, call: Call, backward: bool) -> Config | None:
        return _core.tuned_config(call.problem, backward)

    def candidates(self, call: Call, backward: bool) -> list[Config]:
        return _core.candidates(call.problem, backward)

    def in_effect(self, call: Call, backward: bool, config: Config) -> Config:
        return _core.config_in_effect(call.problem, backward, config)

    def forward(self, call: Call, outputs: Outputs, trial: Trial | None = None) -> None:
        _run(call, outputs, None, trial)

    def backward(
        self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients, trial: Trial | None = None
    ) -> None:
        _run(call, saved.completed(), (d_out, None if d_lse is None else d_lse.contiguous(), *into), trial)


class Precompiler:
    """Compiles the passes for a GPU of this compute capability, in place of running them."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def forward(self, call: Call, outputs: Outputs) -> None:
        call.problem.compile(outputs, None, BUILT_IN, self._capability)

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        call.problem.compile(saved.completed(), (d_out, d_lse, *into), BUILT_IN, self._capability)


def _run(call: Call, outputs: Outputs, gradients: tuple[Tensor | None, ...] | None, trial: Trial | None) -> None:
    if trial is not None and trial.compiles_only:
        call.problem.compile(outputs, gradients, trial.config, None)
    else:
        call.problem.run(outputs, gradients, None if trial is None else trial.config, call.q, *resources(call.q))
