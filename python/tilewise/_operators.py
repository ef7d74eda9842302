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
from tilewise._precision import DEFAULT_PRECISION, Precision, by_kind, from_kinds
from tilewise._terms import NO_TERMS, Terms
from tilewise._views import stored


class Inputs(NamedTuple):
    """What both passes take. The operators end with the same parameters, flattened."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask | None
    layout: Layout
    scale: float | None
    deterministic: bool
    backend: str
    terms: Terms
    precision: Precision

    def flattened(self) -> tuple[Any, ...]:
        """Single tensors come first, then lists of them, then settings."""
        q, k, v, mask, layout, scale, deterministic, backend, terms, precision = self
        tensors, program, ints = ([], "", []) if mask is None else (list(mask.tensors), mask.program, list(mask.ints))
        factors, numbers = _NO_FACTORS if precision is DEFAULT_PRECISION else by_kind(precision.factors)
        singles = q, k, v, *terms.tensors, *layout[2:], *factors
        settings = program, ints, list(layout.offsets), scale, deterministic, backend, precision.out_dtype
        return *singles, list(layout.cu_seqlens), tensors, *settings, *numbers, *terms.settings

    @staticmethod
    def unflattened(flat: Sequence[Any]) -> Inputs:
        q, k, v, *of_terms, kv_lengths, page_table, kv_indices = flat[: SINGLE_TENSORS - _FACTORS]
        factors, rest = flat[SINGLE_TENSORS - _FACTORS : SINGLE_TENSORS], flat[SINGLE_TENSORS:]
        cu_seqlens, tensors, program, ints, offsets, scale, deterministic, backend, out_dtype, *settings = rest
        numbers, settings = settings[:_FACTORS], settings[_FACTORS:]
        mask = Mask(program, tuple(tensors), tuple(ints)) if program else None
        layout = Layout(cu_seqlens, offsets, kv_lengths, page_table, kv_indices)
        terms = Terms(*of_terms, *settings)
        if all(tensor is None for tensor in of_terms) and terms.settings == NO_TERMS.settings:
            terms = NO_TERMS
        precision = DEFAULT_PRECISION
        if out_dtype is not None or any(factor is not None for factor in (*factors, *numbers)):
            precision = Precision._make((*from_kinds(factors, numbers), out_dtype))
        return Inputs(q, k, v, mask, layout, scale, deterministic, backend, terms, precision)


SINGLE_TENSORS = 16
_FACTORS = len(DEFAULT_PRECISION.factors)
_NO_FACTORS = by_kind(DEFAULT_PRECISION.factors)
_FLAT_INPUTS = (
    "Tensor q, Tensor k, Tensor v, "
    "Tensor? bias, Tensor? sinks, Tensor? alpha, Tensor? delta, Tensor? alibi_slopes, Tensor? dropout_seed, "
    "Tensor? kv_lengths, Tensor? page_table, Tensor? kv_indices, "
    "Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, Tensor? out_scale, "
    "Tensor[] cu_seqlens, Tensor[] tensors, "
    "str program, SymInt[] ints, SymInt[] offsets, float? scale, bool deterministic, str backend, "
    "ScalarType? out_dtype, float? q_number, float? k_number, float? v_number, float? out_number, "
    "float? softcap, str gate_activation, float? gate_threshold, float? skip_threshold, float dropout"
)


def as_call(inputs: Inputs, needs_backward: bool) -> Call:
    q, k, v, mask, layout, scale, deterministic, _, terms, precision = inputs
    return Call(q, k, v, mask, layout, scale, deterministic, terms, precision, needs_backward)


def forward(counts_tiles: bool, needs_backward: bool, inputs: Inputs) -> Outputs:
    call = as_call(inputs, needs_backward)
    chosen = gathering(backends.choose(inputs.backend, call), call)
    outputs = Outputs.empty(call.q, call.v, call.precision, counts_tiles)
    chosen.forward(call, outputs)
    return outputs


def backward(
    d_out: Tensor, d_lse: Tensor | None, saved: Sequence[Tensor], wanted: Sequence[bool], inputs: Inputs
) -> Gradients:
    """`wanted` tells, for each of `Terms.differentiable`, whether to find its gradient."""
    call = as_call(inputs, needs_backward=True)
    d_lse = None if d_lse is None else stored(d_lse)
    gradients = Gradients.empty(call.q, call.k, call.v, call.terms, wanted)
    chosen = gathering(backends.choose(inputs.backend, call), call)
    chosen.backward(call, Saved(*map(stored, saved)), stored(d_out), d_lse, gradients)
    return gradients


def present(results: Sequence[Tensor | None]) -> list[Tensor]:
    """Not every tracer lets an operator return None."""
    return [result for result in results if result is not None]


@torch.library.custom_op(
    "tilewise::attention",
    mutates_args=(),
    schema=f"(bool counts_tiles, bool needs_backward, {_FLAT_INPUTS}) -> Tensor[]",
)
def forward_op(counts_tiles: bool, needs_backward: bool, *flat: Any) -> list[Tensor]:
    return present(forward(counts_tiles, needs_backward, Inputs.unflattened(flat)))


@forward_op.register_fake
def _forward_shapes(counts_tiles: bool, needs_backward: bool, *flat: Any) -> list[Tensor]:
    inputs = Inputs.unflattened(flat)
    return present(Outputs.empty(inputs.q, inputs.v, inputs.precision, counts_tiles))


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
