"""The score terms of a call: as the caller gives them, and as everything after holds them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise._arguments import require_int, require_number, require_tensor, wrong_type
from tilewise._layout import Layout
from tilewise._precision import FLOAT8
from tilewise._views import copy_unexpanded


class Gate(NamedTuple):
    """Adds g(alpha_i * delta_j) to q_i . k_j, before the scale. Gradients flow to alpha and delta.

    Attributes:
        alpha: [B, Sq, H]; packed, [total, H] or [1, total, H]. Float32 or of q's dtype.
        delta: [B, Sk, Hkv], likewise. With a cache it is laid out as k is, in pages too.
        activation: g, "logsigmoid" or "identity".
        threshold: in (0, 1]. An element may be dropped if its scale * g lies more than -log(threshold) below the
            largest among its row's visible keys. Both passes drop the same tiles, without loading them.
    """

    alpha: Tensor
    delta: Tensor
    activation: str = "logsigmoid"
    threshold: float | None = None


class Terms(NamedTuple):
    """Flat, so that they can cross a PyTorch operator. Packed, tensors with an entry per token have a batch of 1."""

    bias: Tensor | None = None
    sinks: Tensor | None = None
    alpha: Tensor | None = None
    delta: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None  # int64 [1]; given whenever `dropout` is not 0
    softcap: float | None = None
    gate_activation: str = "logsigmoid"
    gate_threshold: float | None = None
    skip_threshold: float | None = None
    dropout: float = 0  # as a float, dynamic shapes would make it a symbol, and trace everything twice

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """In the order in which their gradients follow dq, dk and dv."""
        return self[:4]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:6]

    @property
    def settings(self) -> tuple[float | str | None, ...]:
        """The fields after `tensors`."""
        return self[6:]


NO_TERMS = Terms()


def require_terms(
    q: Tensor,
    layout: Layout,
    bias: object,
    softcap: object,
    alibi_slopes: object,
    sinks: object,
    gate: object,
    skip_threshold: object,
    dropout: object,
    dropout_seed: object,
) -> Terms:
    """Draws a seed if dropout needs one."""
    probability = require_number("dropout", dropout)
    has_tensors = not (bias is None and alibi_slopes is None and sinks is None and gate is None)
    if not (has_tensors or probability) and softcap is None and skip_threshold is None and dropout_seed is None:
        return NO_TERMS
    terms = Terms(
        bias=None if bias is None else _require_bias(bias),
        sinks=None if sinks is None else require_tensor("sinks", sinks),
        alibi_slopes=None if alibi_slopes is None else _require_slopes(alibi_slopes),
        dropout_seed=_require_seed(dropout_seed, q.device) if probability or dropout_seed is not None else None,
        softcap=_number_or_none("softcap", softcap),
        skip_threshold=_number_or_none("skip_threshold", skip_threshold),
        dropout=probability,
    )
    if gate is not None:
        terms = _with_gate(terms, gate, layout)
    return Terms._make((*map(_widened, terms.tensors), *terms.settings)) if q.dtype in FLOAT8 else terms


def _widened(term: Tensor | None) -> Tensor | None:
    """Kernels read no term in float8. Bfloat16 holds every such value, and an expanded axis stays a view."""
    if term is None or term.dtype not in FLOAT8:
        return term
    return copy_unexpanded(term, lambda distinct: distinct.to(torch.bfloat16))


def _number_or_none(name: str, value: object) -> float | None:
    return None if value is None else require_number(name, value, "a number or None")


def _require_bias(value: object) -> Tensor:
    bias = require_tensor("bias", value)
    if bias.dtype == torch.bool:
        raise wrong_type("bias", bias, "float32 or q's dtype (to hide keys, pass it as `mask`)")
    return bias


def _require_slopes(value: object) -> Tensor:
    slopes = require_tensor("alibi_slopes", value)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires a gradient; expected constants: detach them, or learn them through `bias`"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(slopes).tangent is not None:
        raise NotImplementedError("tilewise.attention has no forward-mode derivative")
    return slopes


def _require_seed(value: object, device: torch.device) -> Tensor:
    if value is None:
        return torch.randint(1 << 62, (1,), device=device)
    if isinstance(value, Tensor):
        return require_tensor("dropout_seed", value).unsqueeze(0) if value.dim() == 0 else value
    seed = require_int("dropout_seed", value, "an int or an int64 tensor")
    if not -(1 << 63) <= seed < 1 << 64:
        raise ValueError(f"dropout_seed is {seed}; expected an int of 64 bits")
    # Filling, unlike copying from the host, neither waits nor breaks a capture.
    return torch.full((1,), seed - (1 << 64) if seed >= 1 << 63 else seed, dtype=torch.int64, device=device)


def _with_gate(terms: Terms, gate: object, layout: Layout) -> Terms:
    if not isinstance(gate, Gate):
        raise wrong_type("gate", gate, "a tw.Gate(alpha, delta)")
    if not isinstance(gate.activation, str):
        raise wrong_type("gate: activation", gate.activation, "'logsigmoid' or 'identity'")
    if gate.activation not in ("logsigmoid", "identity"):
        raise ValueError(f"gate: activation is {gate.activation!r}; expected 'logsigmoid' or 'identity'")

    def per_token(name: str, value: object, is_packed: bool) -> Tensor:
        tensor = require_tensor(name, value)
        return tensor.unsqueeze(0) if is_packed and tensor.dim() == 2 else tensor

    return terms._replace(
        alpha=per_token("gate: alpha", gate.alpha, len(layout.cu_seqlens) > 0),
        delta=per_token("gate: delta", gate.delta, len(layout.cu_seqlens) > 1),
        gate_activation=gate.activation,
        gate_threshold=_number_or_none("gate: threshold", gate.threshold),
    )
