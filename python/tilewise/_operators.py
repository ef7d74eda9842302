"""The two passes as functions of what can cross a PyTorch operator, and as operators for the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise import backends
from tilewise._call import Call, Gradients, Outputs, Saved
from tilewise._gather import gathering
from tilewise._layout import Layout
from tilewise._mask import Mask
from tilewise._terms import NO_TERMS, Terms


class Inputs(NamedTuple):
    """What both passes take. The operators end with the same parameters, flattened."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens: list[Tensor]
    tensors: list[Tensor]
    program: str
    ints: list[int]
    offsets: list[int]
    scale: float | None
    deterministic: bool
    backend: str
    terms: Terms = NO_TERMS

    def flattened(self) -> tuple[Any, ...]:
        return *self[:-1], *self.terms

    @staticmethod
    def unflattened(flat: Sequence[Any]) -> Inputs:
        return Inputs._make((*flat[:FIRST_TERM], Terms(*flat[FIRST_TERM:])))


FIRST_TERM = Inputs._fields.index("terms")
_FLAT_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor[] cu_seqlens, Tensor[] tensors, str program, SymInt[] ints, "
    "SymInt[] offsets, float? scale, bool deterministic, str backend, "
    "Tensor? bias, Tensor? sinks, Tensor? alpha, Tensor? delta, Tensor? alibi_slopes, Tensor? dropout_seed, "
    "float? softcap, str gate_activation, float? gate_threshold, float? skip_threshold, float dropout"
)


def _stored(tensor: Tensor) -> Tensor:
    """The core reads memory, where a view such as `z.conj().imag` has the opposite sign."""
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _call(inputs: Inputs) -> Call:
    q, k, v, cu_seqlens, tensors, program, ints, offsets, scale, deterministic, _, terms = inputs
    mask = Mask(program, tuple(tensors), tuple(ints)) if program else None
    if terms is not NO_TERMS:
        terms = Terms._make((*[x if x is None else _stored(x) for x in terms.tensors], *terms.settings))
    return Call(_stored(q), _stored(k), _stored(v), mask, Layout(cu_seqlens, offsets), scale, deterministic, terms)


def forward(counts_tiles: bool, inputs: Inputs) -> Outputs:
    call = _call(inputs)
    chosen = gathering(backends.choose(inputs.backend, call), call)
    outputs = Outputs.empty(call.q, call.v, counts_tiles)
    chosen.forward(call, outputs)
    return outputs


def backward(
    d_out: Tensor, d_lse: Tensor | None, saved: Sequence[Tensor], wanted: Sequence[bool], inputs: Inputs
) -> Gradients:
    """`wanted` tells, for each of `Terms.differentiable`, whether to find its gradient."""
    call = _call(inputs)
    d_lse = None if d_lse is None else _stored(d_lse)
    gradients = Gradients.empty(call.q, call.k, call.v, call.terms, wanted)
    chosen = gathering(backends.choose(inputs.backend, call), call)
    chosen.backward(call, Saved(*map(_stored, saved)), _stored(d_out), d_lse, gradients)
    return gradients


def present(results: Sequence[Tensor | None]) -> list[Tensor]:
    """Not every tracer lets an operator return None."""
    return [result for result in results if result is not None]


@torch.library.custom_op(
    "tilewise::attention", mutates_args=(), schema=f"(bool counts_tiles, {_FLAT_INPUTS}) -> Tensor[]"
)
def forward_op(counts_tiles: bool, *flat: Any) -> list[Tensor]:
    return present(forward(counts_tiles, Inputs.unflattened(flat)))


@forward_op.register_fake
def _forward_shapes(counts_tiles: bool, q: Tensor, k: Tensor, v: Tensor, *_: object) -> list[Tensor]:
    return present(Outputs.empty(q, v, counts_tiles))


@torch.library.custom_op(
    "tilewise::attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor? d_lse, Tensor[] saved, bool[] wanted, {_FLAT_INPUTS}) -> Tensor[]",
)
def backward_op(
    d_out: Tensor, d_lse: Tensor | None, saved: list[Tensor], wanted: list[bool], *flat: Any
) -> list[Tensor]:
    return present(backward(d_out, d_lse, saved, wanted, Inputs.unflattened(flat)))


@backward_op.register_fake
def _backward_shapes(
    d_out: Tensor, d_lse: Tensor | None, saved: list[Tensor], wanted: list[bool], *flat: Any
) -> list[Tensor]:
    inputs = Inputs.unflattened(flat)
    return present(Gradients.empty(inputs.q, inputs.k, inputs.v, inputs.terms, wanted))
