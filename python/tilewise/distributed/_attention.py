"""Attention on the shards of a partition: its arguments, and its place under autograd."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor

from tilewise import backends
from tilewise._arguments import require_bool, wrong_type
from tilewise._core import UnsupportedError
from tilewise._layout import BATCHED, Shape
from tilewise._operators import SINGLE_TENSORS, Inputs, as_call
from tilewise._precision import FLOAT8, require_precision
from tilewise._terms import Gate
from tilewise._tracing import outside_graphs
from tilewise.distributed._partition import Partition
from tilewise.distributed._passes import Passes
from tilewise.distributed._peers import describe
from tilewise.functional import _require_inputs

_CALL = "distributed.attention"
_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "gate: alpha", "gate: delta")
_REFUSED = {
    ("mask",): "the partition holds the mask; for another, pass partition.with_mask(mask)",
    ("cu_seqlens_q", "cu_seqlens_k"): "to pack sequences, put tw.documents in the partition's mask",
    ("q_offset", "k_offset"): "the partition says where each token is",
    ("kv_lengths", "page_table", "kv_indices"): "a cache is not sharded",
    ("descale", "out_scale"): "float8 is not sharded",
    ("tile_counts",): "tiles are not counted across ranks",
}


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, partition: Partition, *, return_lse: Literal[False] = ..., **arguments: Any
) -> Tensor: ...


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, partition: Partition, *, return_lse: Literal[True], **arguments: Any
) -> tuple[Tensor, Tensor]: ...


@outside_graphs
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    partition: Partition,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    gate: Gate | None = None,
    skip_threshold: float | None = None,
    dropout: float = 0,
    dropout_seed: int | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str = "auto",
    **refused: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's rows of `tw.attention` over the whole sequence, under the partition's mask.

    Every rank of the partition's group must call it alike, and later run its backward pass. If one is given something
    invalid, or they differ in anything but the values in their tensors, all raise. The keywords are those of
    `tw.attention`; the gradients of the bias and the sinks are this rank's share of their sums.

    Args:
        q: [B, S_rank, H, D], where S_rank is the length of this rank's shard.
        k: [B, S_rank, Hkv, D].
        v: [B, S_rank, Hkv, Dv].
        partition: says which tokens those are.
        bias: [B|1, H|Hkv|1, S_rank|1, S|1]: this rank's queries, and the keys of the whole sequence in their order.
        gate: alpha and delta are shards, like q and k.

    Returns:
        out [B, S_rank, H, Dv], or (out, lse) with lse [B, H, S_rank].
    """
    if not isinstance(partition, Partition):
        raise wrong_type("partition", partition, "a tw.distributed.Partition")
    with partition._peers.agreeing(_CALL) as facts:
        _refuse(refused)
        require_bool("return_lse", return_lse)
        terms = bias, softcap, alibi_slopes, sinks, gate, skip_threshold, dropout, dropout_seed
        precision = require_precision(None, out_dtype, None)
        inputs = _require_inputs(q, k, v, None, BATCHED, scale, terms, precision, deterministic, backend)
        tensors = inputs[:3] + inputs.terms.differentiable
        pairs = zip(_DIFFERENTIABLE, tensors, strict=True)
        needs = [name for name, x in pairs if x is not None and x.requires_grad and torch.is_grad_enabled()]
        _check(inputs, partition, needs_backward=bool(needs))
        facts.update(_facts(inputs, partition), return_lse=return_lse, dropout_seed=describe(dropout_seed))
        facts["what needs a gradient"] = needs
    out, lse = _Attention.apply(inputs, partition, *tensors)  # type: ignore[no-untyped-call]
    return (out, lse) if return_lse else out


def _refuse(arguments: dict[str, object]) -> None:
    for name, value in arguments.items():
        reason = next((reason for names, reason in _REFUSED.items() if name in names), None)
        if reason is None:
            raise TypeError(f"{_CALL} got an unexpected keyword argument {name!r}")
        if value is not None:
            raise UnsupportedError(f"{_CALL} takes no {name}: {reason}")


def _check(inputs: Inputs, partition: Partition, needs_backward: bool) -> None:
    """Finds, before anything is sent, what a kernel call would object to."""
    tokens, length, bias = len(partition.positions), partition.length, inputs.terms.bias
    for name, x in zip("qkv", inputs[:3], strict=True):
        if x.shape[1] != tokens:
            raise ValueError(f"{name} has shape {list(x.shape)}; expected this rank's shard, of {tokens} tokens")
        if x.dtype in FLOAT8:
            raise UnsupportedError(f"{name} has dtype {x.dtype}, and float8 is not sharded; expected 16 bits or more")
    if inputs.q.device != partition._device:
        raise ValueError(f"q is on {inputs.q.device}; expected it on the partition's device, {partition._device}")
    on_shard = inputs
    if bias is not None:
        if bias.dim() != 4 or bias.shape[2] not in (1, tokens) or bias.shape[3] not in (1, length):
            raise ValueError(
                f"bias has shape {list(bias.shape)}; expected [B|1, H|Hkv|1, {tokens}|1, {length}|1]: "
                "this rank's queries, and the keys of the whole sequence"
            )
        on_shard = inputs._replace(terms=inputs.terms._replace(bias=bias[..., : max(tokens, 1)]))
    backends.choose(inputs.backend, as_call(on_shard, needs_backward))

    # The mask fits all blocks or none.
    if (sample := _passes(inputs, partition).sample()) is not None:
        assert sample.mask is not None
        for pin in sample.mask._pins:
            pin.check(Shape.of(sample.q, sample.k))
        backends.choose(inputs.backend, as_call(sample, needs_backward))


def _passes(inputs: Inputs, partition: Partition) -> Passes:
    return Passes(inputs, partition._stages, partition._peers, partition.length)


def _facts(inputs: Inputs, partition: Partition) -> dict[str, object]:
    terms = inputs.terms
    sharded = {"q": inputs.q, "k": inputs.k, "v": inputs.v, "gate: alpha": terms.alpha, "gate: delta": terms.delta}
    facts: dict[str, object] = {"partition": partition._name, "the device": inputs.q.device.type}
    facts |= {name: describe(x, 1) for name, x in sharded.items()} | {"bias": describe(terms.bias, 2)}
    facts |= {"sinks": describe(terms.sinks), "alibi_slopes": describe(terms.alibi_slopes)}
    facts |= zip(terms._fields[len(terms.tensors) :], terms.settings, strict=True)
    deterministic = inputs.deterministic or torch.are_deterministic_algorithms_enabled()
    facts |= {"scale": inputs.scale, "deterministic": deterministic, "backend": inputs.backend}
    return facts | {"out_dtype": inputs.precision.dtype_of_out(inputs.q)}


class _Attention(torch.autograd.Function):
    """Autograd does not look inside `inputs`, so their differentiable tensors follow once more."""

    @staticmethod
    def forward(ctx: Any, inputs: Inputs, partition: Partition, *_: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = _passes(inputs, partition).forward()
        flat = inputs.flattened()
        ctx.save_for_backward(out, lse, *flat[:SINGLE_TENSORS])
        ctx.settings, ctx.partition, ctx.number = flat[SINGLE_TENSORS:], partition, partition._peers.agreements
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        partition = ctx.partition
        # Ranks that ran their layers' passes in different orders would silently read each other's wrong keys.
        with partition._peers.agreeing(f"the backward pass of {_CALL}") as facts:
            facts["the number of the forward call"] = ctx.number
            out, lse, *tensors = ctx.saved_tensors
            if torch.is_grad_enabled():
                raise NotImplementedError(f"{_CALL} has no second derivative; expected create_graph=False")
        inputs = Inputs.unflattened((*tensors, *ctx.settings))
        d_out = torch.zeros_like(out) if d_out is None else d_out
        needs = dict(zip(_DIFFERENTIABLE, ctx.needs_input_grad[2:], strict=True))
        sums = _passes(inputs, partition).backward(out, lse, d_out, d_lse, needs["bias"], needs["sinks"])
        pairs = zip(sums, inputs[:3] + inputs.terms.differentiable, strict=True)
        return None, None, *(None if total is None or x is None else total.to(x.dtype) for total, x in pairs)
