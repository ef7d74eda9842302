"""Which rank holds which tokens, and what the ranks must exchange under a mask."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewise._arguments import require_count, require_device, require_int, require_tensor, wrong_type
from tilewise._call import dtype_of_sums
from tilewise._layout import Layout, Shape
from tilewise._mask import Mask, MaskLike
from tilewise._tracing import outside_graphs
from tilewise.distributed._dealing import Shard, contiguous, deal
from tilewise.distributed._masks import analyse, for_slices, require_whole
from tilewise.distributed._peers import Peers, describe
from tilewise.distributed._schedule import positions_of, schedule
from tilewise.distributed._survey import Survey, chunks_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Partition:
    """Deals the tokens of a sequence to the ranks of a group: as many to each, and as much of the mask's work.

    Every rank makes it with the same arguments, once for each batch, and all layers share it. It is a snapshot of the
    mask, and making it waits for the GPU.

    Args:
        mask: any mask over the whole sequence, or None. A query and a key at the same position are the same token.
        length: of the whole sequence.
        batch, heads, kv_heads: B, H and Hkv, where the mask differs by them. `kv_heads` is `heads` by default.
        shard_lengths: in place of dealing, rank r holds the next shard_lengths[r] tokens, whatever their work.
        group: the default process group if None.
        device: that of q, k and v. By default the mask's, else the group's GPU if it has NCCL, else the CPU.

    Attributes:
        length: of the whole sequence.
        ranges: for each rank, the ranges of positions that make up its shard, in rising order.
        positions: this rank's, as int64 on the device.
        work: for each rank, the tiles of 128 x 128 that it visits in the batch entries and heads that differ in mask.
    """

    @outside_graphs
    def __init__(
        self,
        mask: MaskLike | None,
        length: int,
        *,
        batch: int = 1,
        heads: int = 1,
        kv_heads: int | None = None,
        shard_lengths: Sequence[int] | None = None,
        group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._peers = Peers(group)
        with self._peers.agreeing("Partition") as facts:
            whole = require_whole(mask)
            self.length = require_count("length", length)
            self._shape = _require_shape(self.length, batch, heads, kv_heads)
            lengths = None if shard_lengths is None else _require_lengths(shard_lengths, self.length, self._peers.count)
            if device is None:
                device = whole.tensors[0].device if whole.tensors else self._peers.gpu or "cpu"
            self._device = torch.empty(0, device=require_device("device", device)).device  # with its index
            facts.update(length=self.length, batch=batch, heads=heads, kv_heads=self._shape.kv_heads)
            facts["shard_lengths"] = None if lengths is None else f"a list with the hash {_hash(lengths)}"

            snapshot, survey = self._analyse(whole, facts)
            shards = deal(survey.work(), self.length, self._peers.count) if lengths is None else contiguous(lengths)
            self.ranges: tuple[Shard, ...] = tuple(shards)
            self.positions = positions_of(shards[self._peers.rank]).to(self._device)
            self._plan(snapshot, survey, facts)
        self._peers.connect()

    @outside_graphs
    def with_mask(self, mask: MaskLike | None) -> Partition:
        """The same shards under another mask, for the layers that have one of their own. Every rank must call it."""
        other = copy.copy(self)
        with self._peers.agreeing("Partition.with_mask") as facts:
            other._plan(*other._analyse(require_whole(mask), facts), facts)
        return other

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a tensor that has the whole sequence along `dim`, on any device. Nothing is sent."""
        _require_tokens("shard", x, dim, self.length, "the whole sequence")
        return _take(x, dim, self.ranges[self._peers.rank])

    @outside_graphs
    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence in its own order, from each rank's shard. Every rank must call it.

        A shard's gradient is the sum of what the ranks' losses give it.
        """
        with self._peers.agreeing("Partition.unshard") as facts:
            dim = _require_tokens("unshard", x, dim, len(self.positions), "this rank's shard")
            facts.update(partition=self._name, dim=dim, x=describe(x, dim))
            facts["the need of a gradient"] = x.requires_grad and torch.is_grad_enabled()
        whole: Tensor = _Unshard.apply(x, dim, self)  # type: ignore[no-untyped-call]
        return whole

    def __repr__(self) -> str:
        return f"Partition(length={self.length}, rank {self._peers.rank} has {list(self.ranges[self._peers.rank])})"

    def _analyse(self, mask: Mask, facts: dict[str, object]) -> tuple[Mask, Survey]:
        for tensor in mask.tensors:
            if tensor.device != self._device:
                raise ValueError(f"mask is on {tensor.device}; expected it on the partition's device, {self._device}")
        snapshot = for_slices(mask._copied(torch.clone), self._shape, self._device)
        survey, digest = analyse(snapshot, self._shape, self._device)
        facts["mask"] = self._mask_name = f"{mask.program!r} with the hash {digest}"
        return snapshot, survey

    def _plan(self, snapshot: Mask, survey: Survey, facts: dict[str, object]) -> None:
        def mask_of(queries: range, keys: range) -> Mask:
            shape = self._shape._replace(queries=len(queries), keys=len(keys))
            return snapshot._evaluated(shape, Layout(offsets=(queries.start, keys.start)), self._device)

        self._stages = schedule(survey, self.ranges, self._peers.rank, mask_of, self._device)
        work = survey.work()
        self.work = tuple(sum(int(work[c.start : c.stop].sum()) for c in map(chunks_of, own)) for own in self.ranges)
        facts["partition"] = self._name = f"one with the hash {_hash((self._mask_name, self.ranges))}"


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, partition: Partition) -> Tensor:
        peers = partition._peers
        ctx.dim, ctx.partition, ctx.number = dim, partition, peers.agreements
        shards = [x.new_empty(_resized(x, dim, sum(map(len, shard)))) for shard in partition.ranges]
        _exchange(peers, [x.resolve_conj().resolve_neg()] * peers.count, shards)
        whole = x.new_empty(_resized(x, dim, partition.length))
        for shard, tokens in zip(partition.ranges, shards, strict=True):
            for run, part in zip(shard, tokens.split([len(run) for run in shard], dim) if shard else (), strict=True):
                whole.narrow(dim, run.start, len(run)).copy_(part)
        return whole

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_whole: Tensor) -> tuple[Tensor, None, None]:
        peers = ctx.partition._peers
        with peers.agreeing("the backward pass of Partition.unshard") as facts:
            facts["the number of the forward call"] = ctx.number
        shares = [_take(d_whole, ctx.dim, shard) for shard in ctx.partition.ranges]
        terms = d_whole.new_empty(peers.count, *shares[peers.rank].shape)
        _exchange(peers, shares, terms.unbind())
        sums = torch.promote_types(terms.dtype, dtype_of_sums(terms.dtype))
        return terms.sum(0, dtype=sums).to(terms.dtype), None, None


def _exchange(peers: Peers, to_each: Sequence[Tensor], from_each: Sequence[Tensor]) -> None:
    others = [rank for rank in range(peers.count) if rank != peers.rank]
    transfer = peers.post(*([(rank, [side[rank]]) for rank in others] for side in (to_each, from_each)))
    from_each[peers.rank].copy_(to_each[peers.rank])
    transfer.wait()


def _take(x: Tensor, dim: int, shard: Shard) -> Tensor:
    return torch.cat([x.narrow(dim, run.start, len(run)) for run in shard or [range(0)]], dim)


def _resized(x: Tensor, dim: int, tokens: int) -> list[int]:
    return [*x.shape[:dim], tokens, *x.shape[dim + 1 :]]


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _require_shape(length: int, batch: object, heads: object, kv_heads: object) -> Shape:
    heads = require_count("heads", heads, least=1)
    kv_heads = heads if kv_heads is None else require_count("kv_heads", kv_heads, least=1)
    if heads % kv_heads:
        raise ValueError(f"kv_heads is {kv_heads}; expected a divisor of heads, which is {heads}")
    return Shape(require_count("batch", batch, least=1), heads, kv_heads, length, length)


def _require_lengths(value: object, length: int, ranks: int) -> list[int]:
    if not isinstance(value, list | tuple):
        raise wrong_type("shard_lengths", value, "a list of ints or None")
    lengths = [require_count(f"shard_lengths[{rank}]", count) for rank, count in enumerate(value)]
    if len(lengths) != ranks or sum(lengths) != length:
        raise ValueError(f"shard_lengths is {lengths}; expected {ranks} lengths whose sum is {length}")
    return lengths


def _require_tokens(method: str, x: object, dim: object, tokens: int, meaning: str) -> int:
    """Returns `dim`, counted from the front."""
    shape, axis = require_tensor(f"{method}: x", x).shape, require_int(f"{method}: dim", dim)
    if not -len(shape) <= axis < len(shape) or shape[axis] != tokens:
        raise ValueError(f"{method}: x has shape {list(shape)}; expected {meaning}, {tokens} tokens, along dim {axis}")
    return axis % len(shape)
