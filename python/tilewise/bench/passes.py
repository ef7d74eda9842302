"""An attention function bound to its inputs, so that a call does nothing but the work to be timed."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.terms import HEAD_AXES

# How many of each mode's matrix products have the head dim of q as one side, and how many that of v.
_PRODUCTS = {"fwd": (1, 1), "bwd": (3, 2), "fwd_bwd": (4, 3)}
# Each mode's floating-point operations, in units of the forward pass, when the two head dims are equal.
MODE_COSTS = {mode: sum(products) / 2 for mode, products in _PRODUCTS.items()}

Attend = Callable[..., Tensor]  # takes q, k and v, and by name the tensors of the case's term
# Some of out, dq, dk and dv, each [batch, length, heads, head dim], and of the term's gradients, like d_bias.
Outputs = dict[str, Tensor]


def mode_cost(mode: str, case: Case) -> float:
    """Its floating-point operations, in units of the forward pass."""
    of_q, of_v = _PRODUCTS[mode]
    return (of_q * case.d_head + of_v * case.value_dim) / (case.d_head + case.value_dim)


class Passes:
    """With `heads_first`, `attend` gets its own contiguous copies in the layout [batch, heads, length, head dim]."""

    def __init__(self, attend: Attend, inputs: Inputs, *, heads_first: bool, cuda_kernels: str | None = None) -> None:
        self._attend = attend
        self._heads_first = heads_first
        self._cuda_kernels = cuda_kernels
        self._leaves = [self._swap(x).contiguous().detach() for x in (inputs.q, inputs.k, inputs.v)]
        has_backward = inputs.precision.descale is None
        for leaf in self._leaves:
            leaf.requires_grad_(has_backward)
        self._d_out = self._swap(inputs.d_out)
        self._tensors = {
            name: _as_if_heads_first(x) if heads_first and HEAD_AXES[name] == 2 else x.detach()
            for name, x in inputs.term.tensors.items()
        }
        trained = self._tensors if inputs.term.trained and has_backward else {}
        self._trained = {f"d_{name}": x.requires_grad_() for name, x in trained.items()}

    def prepare(self, mode: str) -> Callable[[], Outputs]:
        """The call to time in this mode."""
        if mode == "fwd":
            return lambda: {"out": self._swap(self._forward().detach())}
        out = self._forward()
        # A backward pass may copy a gradient whose strides differ from those of its output.
        d_out = torch.empty_like(out).copy_(self._d_out)
        if mode == "bwd":
            return lambda: self._backward(out, d_out)

        def both() -> Outputs:
            fresh = self._forward()
            return {"out": self._swap(fresh.detach()), **self._backward(fresh, d_out)}

        return both

    def _forward(self) -> Tensor:
        with using_kernels(self._cuda_kernels):
            return self._attend(*self._leaves, **self._tensors)

    def _backward(self, out: Tensor, d_out: Tensor) -> Outputs:
        with using_kernels(self._cuda_kernels):
            gradients = torch.autograd.grad(out, [*self._leaves, *self._trained.values()], d_out, retain_graph=True)
        laid_out = *map(self._swap, gradients[:3]), *gradients[3:]
        return dict(zip(("dq", "dk", "dv", *self._trained), laid_out, strict=True))

    def _swap(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self._heads_first else x


def _as_if_heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2).detach()
