"""The two passes under autograd: a Function in eager mode, and the costlier operators under the compiler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise._operators import SINGLE_TENSORS, Inputs, backward, backward_op, forward, forward_op, present
from tilewise._precision import DEFAULT_PRECISION
from tilewise._terms import NO_TERMS
from tilewise._tracing import is_tracing
from tilewise.tile_counts import TileCounts

_DIFFERENTIABLE_TERMS = len(NO_TERMS.differentiable)
_saves_normalizers = ContextVar("saves_normalizers", default=True)


@contextmanager
def saving_only_lse() -> Iterator[None]:
    """Eager calls then keep one float a row for the backward pass, not three, and have `attention_backward`'s limit."""
    if is_tracing():
        yield
        return
    token = _saves_normalizers.set(False)
    try:
        yield
    finally:
        _saves_normalizers.reset(token)


def _differentiable(inputs: Inputs) -> tuple[Tensor | None, ...]:
    return inputs[:3] + inputs.terms.differentiable


def _save(ctx: Any, flat: Sequence[Any], outputs: Sequence[Any], with_normalizers: bool = True) -> None:
    cu_seqlens, tensors, *ctx.settings = flat[SINGLE_TENSORS:]
    ctx.cu_seqlens_count = len(cu_seqlens)
    # Saving every tensor makes autograd object if one changes before the backward pass.
    normalizers = outputs[2] if with_normalizers else None
    ctx.save_for_backward(*outputs[:2], normalizers, *flat[:SINGLE_TENSORS], *cu_seqlens, *tensors)
    ctx.mark_non_differentiable(outputs[2])
    ctx.set_materialize_grads(False)


def _restore(ctx: Any, d_out: Tensor | None) -> tuple[Tensor, list[Tensor], Inputs]:
    """d_out, what the forward pass wrote, and its inputs."""
    out, lse, normalizers, *rest = ctx.saved_tensors
    end = SINGLE_TENSORS + ctx.cu_seqlens_count
    inputs = Inputs.unflattened((*rest[:SINGLE_TENSORS], rest[SINGLE_TENSORS:end], rest[end:], *ctx.settings))
    return torch.zeros_like(out) if d_out is None else d_out, present([out, lse, normalizers]), inputs


class _Attention(torch.autograd.Function):
    """Autograd does not look inside `inputs`, so their differentiable tensors follow once more."""

    @staticmethod
    def forward(ctx: Any, counts_tiles: bool, inputs: Inputs, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs = forward(counts_tiles, True, inputs)
        _save(ctx, inputs.flattened(), outputs, _saves_normalizers.get())
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, saved, inputs = _restore(ctx, d_outputs[0])
        arguments = d_out, d_outputs[1], saved, ctx.needs_input_grad[-_DIFFERENTIABLE_TERMS:], inputs
        if not torch.is_grad_enabled() and forward_ad._current_level < 0:
            return None, None, *backward(*arguments)
        sources = d_out, d_outputs[1], *_differentiable(inputs)
        return None, None, *_FirstDerivative.apply(arguments, *sources)  # type: ignore[no-untyped-call]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise NotImplementedError("tilewise.attention has no forward-mode derivative")


class _FirstDerivative(torch.autograd.Function):
    """The backward pass as a node of its own, so that differentiating it is an error and not a silent zero."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> None:
        raise NotImplementedError("tilewise.attention has no second derivative")


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save(ctx, inputs[2:], output)


def _no_gradient(argument: object) -> list[None] | None:
    # PyTorch wants a list back for each list that it flattened: those of tensors, which an empty one also is.
    if isinstance(argument, list) and all(isinstance(element, Tensor) for element in argument):
        return [None] * len(argument)
    return None


def _forward_op_gradients(ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    d_out, saved, inputs = _restore(ctx, d_outputs[0])
    flat = inputs.flattened()
    of_terms = slice(3, 3 + _DIFFERENTIABLE_TERMS)
    wanted = list(ctx.needs_input_grad[2:][of_terms])
    found = backward_op(d_out, d_outputs[1], saved, wanted, *flat)
    gradients: list[Any] = [*found[:3], *map(_no_gradient, flat[3:])]
    gradients[of_terms] = [found.pop(3) if is_wanted else None for is_wanted in wanted]
    return None, None, *gradients


forward_op.register_autograd(_forward_op_gradients, setup_context=_save_for_op)


def may_need_derivatives(inputs: Inputs) -> bool:
    if forward_ad._current_level >= 0:  # a tensor with a tangent need not require a gradient
        return True
    if not torch.is_grad_enabled():
        return False
    if inputs.q.requires_grad or inputs.k.requires_grad or inputs.v.requires_grad:
        return True
    if inputs.precision is not DEFAULT_PRECISION and any(
        isinstance(factor, Tensor) and factor.requires_grad for factor in inputs.precision.factors
    ):
        return True  # so that it is refused, and not lost
    return inputs.terms is not NO_TERMS and any(term.requires_grad for term in present(inputs.terms.differentiable))


def attend(inputs: Inputs, tile_counts: TileCounts | None = None) -> tuple[Tensor, Tensor]:
    """Returns out and lse, through the cheapest route that autograd and the compiler allow."""
    counts_tiles = tile_counts is not None
    needs_derivatives = may_need_derivatives(inputs)
    if is_tracing():
        outputs = forward_op(counts_tiles, needs_derivatives, *inputs.flattened())
    elif needs_derivatives:
        outputs = _Attention.apply(counts_tiles, inputs, *_differentiable(inputs))  # type: ignore[no-untyped-call]
    else:
        outputs = forward(counts_tiles, False, inputs)
    if tile_counts is not None:
        tile_counts._add(outputs[3])
    return outputs[0], outputs[1]


def differentiate(d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, inputs: Inputs) -> list[Tensor]:
    """Returns dq, dk, dv and the gradient of each differentiable term that is there, unseen by autograd."""
    wanted = [term is not None for term in inputs.terms.differentiable]
    with torch.no_grad():
        if is_tracing():
            return list(backward_op(d_out, d_lse, [out, lse], wanted, *inputs.flattened()))
        return present(backward(d_out, d_lse, [out, lse], wanted, inputs))
