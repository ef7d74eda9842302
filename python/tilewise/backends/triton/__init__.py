"""The `triton` back end: tiled kernels for any GPU that Triton supports. Triton is imported by the first call."""

import importlib.util

import torch
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._config import BUILT_IN, Config, Trial
from tilewise._core import TuningKey, setting
from tilewise._trials import description

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_HEAD = 256


class TritonBackend:
    """Thresholds drop nothing."""

    def __init__(self) -> None:
        self._is_installed: bool | None = None

    def absence(self) -> str | None:
        if self._is_installed is None:
            self._is_installed = importlib.util.find_spec("triton") is not None
        if not self._is_installed:
            return "Triton is not installed; install tilewise[triton]"
        if setting("TRITON_INTERPRET") == "1" or torch.cuda.is_available() or torch.xpu.is_available():
            return None
        return "PyTorch finds no GPU; with TRITON_INTERPRET=1 it runs on the CPU, slowly"

    def refusal(self, call: Call) -> str | None:
        if call.needs_backward and (reason := call.problem.backward_refusal()):
            return reason
        if call.k.dtype not in _DTYPES:
            return f"k and v have dtype {call.k.dtype}; the Triton kernels take float32, bfloat16 and float16"
        if (dim := max(call.q.shape[3], call.v.shape[3])) > _WIDEST_HEAD:
            return f"the head dim is {dim}; the Triton kernels take up to {_WIDEST_HEAD}"
        for name in ("page_table", "kv_indices"):
            if getattr(call.layout, name) is not None:
                return f"the Triton kernels take no {name}"
        if call.terms.dropout > 0:
            return "the Triton kernels have no dropout"
        from tilewise.backends.triton.machine import device_refusal

        if _is_beyond_the_interpreter(call):
            return "q has dtype torch.bfloat16, which Triton's interpreter cannot multiply"
        return device_refusal(call.q.device)

    def describe(self, call: Call, backward: bool) -> str:
        return description(self, call, backward)

    def tuning_key(self, call: Call, backward: bool) -> TuningKey:
        from tilewise.backends.triton.machine import machine_of

        return TuningKey(call.problem, backward, machine_of(call.q.device).name, "triton")

    def tuned(self, call: Call, backward: bool) -> Config | None:
        stored = None if call.deterministic else self.tuning_key(call, backward).find()
        return stored if stored is None or stored == BUILT_IN or stored in _configs(call, backward) else None

    def candidates(self, call: Call, backward: bool) -> list[Config]:
        return _configs(call, backward)[1:]

    def in_effect(self, call: Call, backward: bool, config: Config) -> Config:
        return _configs(call, backward)[0] if config == BUILT_IN else config

    def forward(self, call: Call, outputs: Outputs, trial: Trial | None = None) -> None:
        from tilewise.backends.triton import passes

        passes.forward(call, outputs, self._resolved(call, False, trial))

    def backward(
        self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients, trial: Trial | None = None
    ) -> None:
        from tilewise.backends.triton import passes

        passes.backward(call, saved, d_out, d_lse, into, self._resolved(call, True, trial))

    def _resolved(self, call: Call, backward: bool, trial: Trial | None) -> Trial:
        """Where every pass gets its Config."""
        trial = trial or Trial(self.tuned(call, backward) or BUILT_IN)
        return trial._replace(config=self.in_effect(call, backward, trial.config))


def _is_beyond_the_interpreter(call: Call) -> bool:
    from tilewise.backends.triton.machine import IS_INTERPRETED

    return IS_INTERPRETED and call.q.dtype == torch.bfloat16


def _configs(call: Call, backward: bool) -> list[Config]:
    from tilewise.backends.triton.config import configs

    return configs(call, backward)
