"""The back ends, and the choice between them."""

import warnings
from typing import Protocol

from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._core import UnsupportedError, setting
from tilewise.backends.native import NativeBackend
from tilewise.backends.reference import ReferenceBackend


class Backend(Protocol):
    def is_available(self) -> bool: ...

    def refusal(self, call: Call) -> str | None:
        """Why it does not serve the call, or None if it does."""

    def forward(self, call: Call, outputs: Outputs) -> None: ...

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None: ...


# Best first.
_BACKENDS: dict[str, Backend] = {
    "cuda": NativeBackend("cuda"),
    "cpu": NativeBackend("cpu"),
    "reference": ReferenceBackend(),
}
_warned: set[str] = set()


def available_backends() -> list[str]:
    """The back ends usable on this machine, best first."""
    return [name for name, backend in _BACKENDS.items() if backend.is_available()]


def choose(name: str, call: Call) -> Backend:
    """The back end called `name` if it serves the call; for "auto", the best one that does."""
    source = "backend"
    if name == "auto":
        source, name = "TILEWISE_BACKEND", setting("TILEWISE_BACKEND") or "auto"
    if name == "auto":
        return _best(call)
    if name not in _BACKENDS:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(map(repr, ['auto', *_BACKENDS]))}")
    return _serving(name, call)


def _serving(name: str, call: Call) -> Backend:
    if reason := _BACKENDS[name].refusal(call):
        if call.needs_backward and reason == call.problem.backward_refusal():
            raise UnsupportedError(f"a gradient is needed, but {reason}; for inference, use torch.no_grad()")
        raise UnsupportedError(f"the {name} back end does not serve this call: {reason}")
    return _BACKENDS[name]


def _best(call: Call) -> Backend:
    native = _BACKENDS["cuda" if call.q.is_cuda else "cpu"]
    reason = native.refusal(call)
    if reason is None:
        return native
    reference = _serving("reference", call)
    if reason not in _warned:
        _warned.add(reason)
        message = f"tilewise: using the reference back end, which is slow and stores all scores, because {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reference
