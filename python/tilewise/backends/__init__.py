"""The back ends, and the choice between them."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._core import UnsupportedError, setting
from tilewise._trials import autotuning
from tilewise.backends.flex import FlexBackend
from tilewise.backends.native import NativeBackend
from tilewise.backends.reference import ReferenceBackend
from tilewise.backends.triton import TritonBackend


class Passes(Protocol):
    """Every back end writes the same `Outputs`, normalizers included, so any backward pass may follow any forward one.

    A pass whose kernels turn out not to compile raises UnsupportedError, and "auto" goes on to the next back end.
    """

    def forward(self, call: Call, outputs: Outputs) -> None: ...

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None: ...


class Backend(Passes, Protocol):
    def absence(self) -> str | None:
        """Why it is unusable on this machine, or None. This is cheap, and imports no compiler."""

    def refusal(self, call: Call) -> str | None:
        """Why it does not serve the call, or None if it does."""

    def describe(self, call: Call, backward: bool) -> str:
        """The tiles of one pass of a call that it serves."""


# Best first.
_BACKENDS: dict[str, Backend] = {
    "cuda": NativeBackend("cuda"),
    "cpu": NativeBackend("cpu"),
    "triton": TritonBackend(),
    "flex": FlexBackend(),
    "reference": ReferenceBackend(),
}
# These compile for GPUs. What stands in for their kernels on the CPU is slower than the reference.
_PORTABLE = ("triton", "flex")
_warned: set[str] = set()


def available_backends() -> list[str]:
    """The back ends usable on this machine, best first."""
    return [name for name, absence in absences().items() if absence is None]


def absences() -> dict[str, str | None]:
    """Every back end, best first, and why it is unusable on this machine."""
    return {name: backend.absence() for name, backend in _BACKENDS.items()}


def refusals(name: str, call: Call) -> dict[str, str | None]:
    """Every back end, best first, and why it cannot take a call that asks for `name`. The first that can, does."""
    asked = _asked_for(name)
    if asked == "auto":
        return {other: _passed_over(other, call) for other in _BACKENDS}
    source = f"{'the call' if asked == name else 'TILEWISE_BACKEND'} asks for {asked}"
    return {other: _refusal(asked, call) if other == asked else source for other in _BACKENDS}


def named(name: str) -> Backend:
    return _BACKENDS[name]


def choose(name: str, call: Call) -> Passes:
    """The back end called `name` if it serves the call; for "auto", the best one that does."""
    if (asked := _asked_for(name)) != "auto":
        return autotuning(_serving(asked, call, is_from_environment=asked != name))
    native = _BACKENDS[_native(call)]
    if native.refusal(call) is None:
        return autotuning(native)
    _serving("reference", call)  # what it refuses, they all do
    return _Fallback(call)


def takes_indices(name: str, q: Tensor) -> bool:
    """Whether `kv_indices` would leave a call on its back end. Unlike `choose`, the compiler can trace this."""
    if name == "auto":
        name = os.environ.get("TILEWISE_BACKEND") or "auto"
    if name == "auto":
        return q.is_cpu or (q.is_cuda and q.dtype != torch.float32 and torch.version.hip is None)
    return name not in _PORTABLE


def _asked_for(name: str) -> str:
    source = "backend"
    if name == "auto":
        source, name = "TILEWISE_BACKEND", setting("TILEWISE_BACKEND") or "auto"
    if name != "auto" and name not in _BACKENDS:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(map(repr, ['auto', *_BACKENDS]))}")
    return name


def _native(call: Call) -> str:
    return "cuda" if call.q.is_cuda else "cpu"


def _refusal(name: str, call: Call) -> str | None:
    backend = _BACKENDS[name]
    # The others answer for the call's own device, so a call on the CPU never starts a GPU's driver.
    return (backend.absence() if name in _PORTABLE else None) or backend.refusal(call)


def _passed_over(name: str, call: Call) -> str | None:
    if name in _PORTABLE and call.q.is_cpu:
        return "on the CPU it runs only when asked for by name"
    return _refusal(name, call)


def _serving(name: str, call: Call, is_from_environment: bool = False) -> Backend:
    if reason := _refusal(name, call):
        if call.needs_backward and reason == call.problem.backward_refusal():
            raise UnsupportedError(f"a gradient is needed, but {reason}; for inference, use torch.no_grad()")
        source = "; TILEWISE_BACKEND asks for it" if is_from_environment else ""
        raise UnsupportedError(f"the {name} back end does not serve this call: {reason}{source}")
    return _BACKENDS[name]


class _Fallback:
    """Runs a call that the device's own back end refuses, or the gather's rewrite of it, on the best other one."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def forward(self, call: Call, outputs: Outputs) -> None:
        self._run(lambda backend: backend.forward(call, outputs))

    def backward(self, call: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        self._run(lambda backend: backend.backward(call, saved, d_out, d_lse, into))

    def _run(self, one_pass: Callable[[Passes], None]) -> None:
        reasons: list[str] = []
        for name in self._contenders():
            reason = _refusal(name, self._call) or _failure(one_pass, autotuning(_BACKENDS[name]))
            if reason is None:
                return _warn_once(name, reasons)
            reasons.append(f"Not {name}: {reason}.")
        _warn_once("reference", reasons)
        return one_pass(_BACKENDS["reference"])

    def _contenders(self) -> Iterator[str]:
        yield _native(self._call)
        if not self._call.q.is_cpu:
            yield from (name for name in _BACKENDS if name in _PORTABLE)


def _failure(one_pass: Callable[[Passes], None], backend: Passes) -> str | None:
    try:
        one_pass(backend)
    except UnsupportedError as error:
        return str(error)
    return None


def _warn_once(taken: str, reasons: list[str]) -> None:
    speed = ", which is slow" if taken == "reference" else ""
    message = f"tilewise: using the {taken} back end{speed}. {' '.join(reasons)}"
    cause = re.sub(r"\b\d+\b", "", message)  # other sizes are no new cause
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
