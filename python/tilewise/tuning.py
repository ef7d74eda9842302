"""Filling the cache ahead of a call: with its fastest configuration, or with its kernels."""

import re
from typing import Any

import torch
from torch import Tensor

from tilewise import _core, backends
from tilewise._arguments import wrong_type
from tilewise._autograd import may_need_derivatives
from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._core import UnsupportedError
from tilewise._gather import gathering
from tilewise._operators import as_call
from tilewise._trials import Report, Tunable, Tuned, Tuner, is_capturing
from tilewise.backends.native import Precompiler
from tilewise.functional import inputs_of


def tune(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> dict[str, Tuned]:
    """Times the candidate configurations for a call of `attention`, and stores the fastest for all calls of its kind.

    It waits for the device, and changes none of the tensors, their gradients or the random generators.

    Returns:
        What it found for "forward", or with few queries "decode", and if a gradient is needed for "backward".
    """
    return tune_reporting(lambda *_: None, q, k, v, **arguments)


def tune_reporting(report: Report, /, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> dict[str, Tuned]:
    call, asked_for = _call_of(q, k, v, arguments)
    if call.deterministic:
        raise ValueError("deterministic is set, and such calls ignore what is tuned; expected False")
    if not (q.numel() and k.numel()):
        raise ValueError(f"q and k have shapes {list(q.shape)} and {list(k.shape)}; expected something to time")
    if is_capturing(q):
        raise RuntimeError("tw.tune waits for the GPU, which a CUDA graph cannot capture; call it before the capture")
    backends.choose(asked_for, call)  # raises if none serves it
    name = next(name for name, reason in backends.refusals(asked_for, call).items() if reason is None)
    backend = backends.named(name)
    if not isinstance(backend, Tunable):
        raise UnsupportedError(f"the {name} back end runs this call, and has nothing to tune; tw.explain says why")
    tuner = Tuner(backend, at_misses_only=False, report=report)
    _run_passes(gathering(tuner, call), call)
    return tuner.found


def precompile(arch: str, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> None:
    """Compiles into the cache the kernels that a GPU such as "sm_90" would run for a call of `attention`.

    It needs no GPU. The tensors may be on the CPU, and only the shapes and types of q, k and v matter.
    """
    if not isinstance(arch, str):
        raise wrong_type("arch", arch, "a name, such as 'sm_90'")
    if not (named := re.fullmatch(r"sm_?([1-9][0-9]{1,2})a?", arch)):
        raise ValueError(f"arch is {arch!r}; expected 'sm_' and a compute capability, such as 'sm_80' or 'sm_90'")
    call, asked_for = _call_of(q, k, v, arguments)
    if asked_for not in ("auto", "cuda"):
        raise ValueError(f"backend is {asked_for!r}; expected 'auto' or 'cuda', whose kernels these are")
    compiler = Precompiler(int(named[1]))
    _run_passes(compiler, call)
    # The CPU gathers whatever a GPU does, and more.
    if (gatherer := gathering(compiler, call)) is not compiler:
        _run_passes(gatherer, call)
    _core.compile_helpers(int(named[1]))


def _call_of(q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> tuple[Call, str]:
    inputs = inputs_of(q, k, v, **arguments)
    return as_call(inputs, may_need_derivatives(inputs)), inputs.backend


@torch.no_grad()
def _run_passes(passes: backends.Passes, call: Call) -> None:
    outputs = Outputs.empty(call.q, call.v, call.precision, counts_tiles=False)
    passes.forward(call, outputs)
    if call.needs_backward:
        generator = torch.Generator(call.q.device).manual_seed(0)
        d_out = torch.empty_like(outputs.out).normal_(generator=generator)
        wanted = [term is not None and term.requires_grad for term in call.terms.differentiable]
        gradients = Gradients.empty(call.q, call.k, call.v, call.terms, wanted)
        passes.backward(call, Saved(*outputs[:3]), d_out, None, gradients)
