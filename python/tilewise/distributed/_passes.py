"""The two passes over a schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from tilewise import _operators
from tilewise._call import Gradients, dtype_of_sums
from tilewise._layout import Layout
from tilewise._operators import Inputs, present
from tilewise._precision import DEFAULT_PRECISION, Precision
from tilewise.backends._scores import sink_gradients
from tilewise.distributed._peers import Message, Peers
from tilewise.distributed._schedule import Block, Parcel, Source, Stage

Keys = Sequence[Tensor]  # k, v and a gate's delta if there is one, or their gradients: all [B, tokens, ...]

_NO_STAGE = Stage([], [])


class Passes:
    """Of one call on one rank. `inputs` are its shards, without a mask, of a sequence of `length` tokens."""

    def __init__(self, inputs: Inputs, stages: list[Stage], peers: Peers, length: int) -> None:
        self._inputs, self._stages, self._peers, self._length = inputs, stages, peers, length
        self._own = present([inputs.k, inputs.v, inputs.terms.delta])
        self._sums = dtype_of_sums(inputs.q.dtype)

    def sample(self) -> Inputs | None:
        """One of the kernel calls, without its keys' values."""
        block = next((block for stage in self._stages for source in stage.sources for block in source.blocks), None)
        if block is None:
            return None
        return self._of_block(block, [x[:, :1].expand(len(x), self._length, *x.shape[2:]) for x in self._own])

    def forward(self) -> tuple[Tensor, Tensor]:
        q, sinks = self._inputs.q, self._inputs.terms.sinks
        batch, queries, heads, _ = q.shape
        out = q.new_zeros(batch, queries, heads, self._inputs.v.shape[3], dtype=self._sums)
        lse = q.new_full((batch, heads, queries), -math.inf, dtype=self._sums)
        if sinks is not None:
            lse.copy_(sinks[:, None])
        wide = DEFAULT_PRECISION if self._sums == q.dtype else Precision(out_dtype=self._sums)

        def attend(block: Block, keys: Keys, _: Keys) -> None:
            part = _operators.forward(False, False, self._of_block(block, keys)._replace(precision=wide))
            _merge_into(out[:, block.rows], lse[:, :, block.rows], part.out, part.lse)

        self._circulate(attend, d_own=())
        return out.to(self._inputs.precision.dtype_of_out(q)), lse

    def backward(
        self, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, wants_bias: bool, wants_sinks: bool
    ) -> Gradients:
        """They are not yet rounded."""
        bias, sinks, alpha, _ = self._inputs.terms.differentiable
        dq, d_own = self._zeros(self._inputs.q), [self._zeros(x) for x in self._own]
        d_bias = self._zeros(bias) if bias is not None and wants_bias else None
        d_alpha, d_delta = (None, None) if alpha is None else (self._zeros(alpha), d_own[2])
        wanted = d_bias is not None, False, alpha is not None, alpha is not None

        def differentiate(block: Block, keys: Keys, d_keys: Keys) -> None:
            rows = block.rows
            saved, of_lse = [out[:, rows], lse[:, :, rows]], None if d_lse is None else d_lse[:, :, rows]
            found = _operators.backward(d_out[:, rows], of_lse, saved, wanted, self._of_block(block, keys))
            dq[:, rows].add_(found.dq)
            for total, part in zip(d_keys, present([found.dk, found.dv, found.d_delta]), strict=True):
                total[:, block.columns].add_(part)
            if d_bias is not None and found.d_bias is not None:
                _bias_of(block, d_bias).add_(found.d_bias)
            if d_alpha is not None and found.d_alpha is not None:
                d_alpha[:, rows].add_(found.d_alpha)

        self._circulate(differentiate, d_own)
        d_sinks = None
        if sinks is not None and wants_sinks:
            row_sums = (d_out.to(self._sums) * out).sum(3).mT
            d_sinks = sink_gradients(sinks, lse, row_sums if d_lse is None else row_sums - d_lse)
        return Gradients(dq, d_own[0], d_own[1], d_bias, d_sinks, d_alpha, d_delta)

    def _circulate(self, compute: Callable[[Block, Keys, Keys], None], d_own: Keys) -> None:
        """Calls compute(block, keys, their gradients) for each block. Forward, there are no gradients.

        Batch n is posted before stage n computes, and awaited after it. It brings the keys of stage n + 1, and takes
        the gradients of those of stage n - 1 home. The steps are functions so that their tensors die with them.
        """

        def read(source: Source, arrived: dict[int, Keys]) -> list[Message]:
            parcel, keys, d_keys = source.parcel, self._own, d_own
            if parcel is not None:
                keys = [_spread(x, parcel, source.spread) for x in arrived.pop(parcel.peer)]
                d_keys = [self._zeros(x) for x in keys] if d_own else ()
            for block in source.blocks:
                compute(block, keys, d_keys)
            if parcel is None:
                return []
            return _packed([parcel], d_keys) if source.spread else [(parcel.peer, d_keys)]

        def run(stages: Sequence[Stage], arrived: dict[int, Keys], leaving: list[Message]) -> list[Message]:
            previous, stage, following = stages
            arriving, returning = _room(following.incoming, self._own), _room(previous.outgoing, d_own)
            transfer = self._peers.post(_packed(following.outgoing, self._own) + leaving, arriving + returning)
            leaving = [message for source in stage.sources for message in read(source, arrived)]
            transfer.wait()
            arrived.update(arriving)
            for parcel, (_, parts) in zip(previous.outgoing, returning, strict=True):
                for total, part in zip(d_own, parts, strict=True):
                    total.index_add_(1, parcel.tokens, part)
            return leaving

        arrived: dict[int, Keys] = {}
        leaving: list[Message] = []
        padded = [_NO_STAGE, *self._stages, _NO_STAGE]
        for index in range(len(self._stages)):
            leaving = run(padded[index : index + 3], arrived, leaving)

    def _of_block(self, block: Block, keys: Keys) -> Inputs:
        k, v, *delta = (x[:, block.columns] for x in keys)
        q, terms = self._inputs.q[:, block.rows], self._inputs.terms
        if terms.bias is not None:
            terms = terms._replace(bias=_bias_of(block, terms.bias))
        if terms.alpha is not None:
            terms = terms._replace(alpha=terms.alpha[:, block.rows], delta=delta[0])
        if terms.sinks is not None:  # they are in the merged sum from its start
            terms = terms._replace(sinks=None)
        if terms.skip_threshold is not None:
            # Kernels divide it by as few keys as the slice ends at, where the promise is about the whole sequence.
            terms = terms._replace(skip_threshold=terms.skip_threshold * block.keys.stop / self._length)
        layout = Layout(offsets=(block.queries.start, block.keys.start))
        return self._inputs._replace(q=q, k=k, v=v, mask=block.mask, layout=layout, terms=terms)

    def _zeros(self, like: Tensor) -> Tensor:
        return like.new_zeros(like.shape, dtype=self._sums)


def _bias_of(block: Block, bias: Tensor) -> Tensor:
    rows = slice(None) if bias.shape[2] == 1 else block.rows
    return bias[:, :, rows] if bias.shape[3] == 1 else bias[:, :, rows, block.keys.start : block.keys.stop]


def _merge_into(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """`merge` in place and in one pass over `out`, which it can be since nothing differentiates it."""
    share = (part_lse - lse).sigmoid_().masked_fill_(part_lse == -math.inf, 0)
    out.lerp_(part, share.mT[..., None])
    lse.copy_(lse.logaddexp(part_lse))


def _packed(parcels: list[Parcel], keys: Keys) -> list[Message]:
    return [(parcel.peer, [x.index_select(1, parcel.tokens) for x in keys]) for parcel in parcels]


def _room(parcels: list[Parcel], like: Keys) -> list[Message]:
    return [(parcel.peer, [x.new_empty(len(x), len(parcel.tokens), *x.shape[2:]) for x in like]) for parcel in parcels]


def _spread(x: Tensor, parcel: Parcel, tokens: int | None) -> Tensor:
    return x if tokens is None else x.new_zeros(len(x), tokens, *x.shape[2:]).index_copy_(1, parcel.tokens, x)
