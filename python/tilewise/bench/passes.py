"""An attention function bound to its inputs, so that a call does nothing but the work to be timed."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from tilewise.bench.case import Case, Inputs
from tilewise.bench.terms import HEAD_AXES

# How many of each mode's matrix products have the head dim of q as one side, and how many that of v.
_PRODUCTS = {"fwd": (1, 1), "bwd": (3, 2), "fwd_bwd": (4, 3)}
# Each mode's floating-point operations, in units of the forward pass, when the two head dims are equal.
MODE_COSTS = {mode: sum(products) / 2 for mode, products in _PRODUCTS.items()}
# How often each mode has to move q, k, v and the output, or gradients of their sizes.
_SWEEPS = {"fwd": 1, "bwd": 2, "fwd_bwd": 3}

Attend = Callable[..., Tensor]  # takes q, k and v, and by name the tensors of the case's term
# Some of out, dq, dk and dv, each [batch, length, heads, head dim], and of the term's gradients, like d_bias.
Outputs = dict[str, Tensor]


def mode_cost(mode: str, case: Case) -> float:
    """Its floating-point operations, in units of the forward pass."""
    of_q, of_v = _PRODUCTS[mode]
    return (of_q * case.d_head + of_v * case.value_dim) / (case.d_head + case.value_dim)


def mode_bytes(mode: str, inputs: Inputs) -> int:
    """The least that it can read and write."""
    out = inputs.d_out.numel() * (inputs.precision.out_dtype or inputs.d_out.dtype).itemsize
    return _SWEEPS[mode] * (inputs.q.nbytes + inputs.k.nbytes + inputs.v.nbytes + out)


class Passes:
    """With `heads_first`, `attend` gets its own contiguous copies in the layout [batch, heads, length, head dim].

    Each pass runs inside a `context()`.
    """

    def __init__(
        self,
        attend: Attend,
        inputs: Inputs,
        *,
        heads_first: bool,
        has_backward: bool = True,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._attend = attend
        self._heads_first = heads_first
        self._context = context
        self._has_backward = has_backward = has_backward and inputs.precision.descale is None
        self._leaves = [self._swap(x).contiguous().detach().requires_grad_(has_backward) for x in inputs[:3]]
        self._d_out = self._swap(inputs.d_out)
        self._tensors = {
            name: _as_if_heads_first(x) if heads_first and HEAD_AXES[name] == 2 else x.detach()
            for name, x in inputs.term.tensors.items()
        }
        trained = self._tensors if inputs.term.trained and has_backward else {}
        self._trained = {f"d_{name}": x.requires_grad_() for name, x in trained.items()}

    def prepare(self, mode: str, copies: int = 1) -> Callable[[], Outputs]:
        """The call to time in this mode. Successive ones go round `copies` of q, k and v."""
        if mode != "fwd" and not self._has_backward:
            raise NotImplementedError("it has no backward pass for this case")
        others = ([x.detach().clone().requires_grad_(x.requires_grad) for x in self._leaves] for _ in range(copies - 1))
        calls = itertools.cycle([self._call(mode, leaves) for leaves in (self._leaves, *others)])
        return lambda: next(calls)()

    def _call(self, mode: str, leaves: list[Tensor]) -> Callable[[], Outputs]:
        if mode == "fwd":
            return lambda: {"out": self._swap(self._forward(leaves).detach())}
        out = self._forward(leaves)
        # A backward pass may copy a gradient whose strides differ from those of its output.
        d_out = torch.empty_like(out).copy_(self._d_out)
        if mode == "bwd":
            return lambda: self._backward(leaves, out, d_out)

        def both() -> Outputs:
            fresh = self._forward(leaves)
            return {"out": self._swap(fresh.detach()), **self._backward(leaves, fresh, d_out)}

        return both

    def _forward(self, leaves: list[Tensor]) -> Tensor:
        with self._context():
            return self._attend(*leaves, **self._tensors)

    def _backward(self, leaves: list[Tensor], out: Tensor, d_out: Tensor) -> Outputs:
        with self._context():
            gradients = torch.autograd.grad(out, [*leaves, *self._trained.values()], d_out, retain_graph=True)
        laid_out = *map(self._swap, gradients[:3]), *gradients[3:]
        return dict(zip(("dq", "dk", "dv", *self._trained), laid_out, strict=True))

    def _swap(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self._heads_first else x


def _as_if_heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2).detach()
