"""The sizes of a call, and how its sequences lie in the tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise._arguments import require_position, require_tensor

EXTENT_INTS = 5


class Shape(NamedTuple):
    """Packed, the batch is 1 and the lengths are totals."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int

    @staticmethod
    def of(q: Tensor, k: Tensor) -> Shape:
        batch, queries, heads, _ = q.shape
        _, keys, kv_heads, _ = k.shape
        return Shape(batch, heads, kv_heads, queries, keys)


class Span(NamedTuple):
    """The tokens of one packed sequence or, if `sequence` is None, of every batch entry."""

    sequence: int | None
    queries: slice
    keys: slice

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


class Layout(NamedTuple):
    """Each field is empty or a pair, for q and for k. In that form it can cross a PyTorch operator."""

    cu_seqlens: Sequence[Tensor] = ()
    offsets: Sequence[int] = ()

    def on_cpu(self) -> Layout:
        return Layout([tensor.cpu() for tensor in self.cu_seqlens], self.offsets)

    def sequences(self, shape: Shape) -> int:
        return self.cu_seqlens[0].numel() - 1 if self.cu_seqlens else shape.batch

    def extent(self, shape: Shape) -> tuple[int, ...]:
        """The core's Extent as ints, with -1 for what is absent."""
        sequences = self.sequences(shape) if self.cu_seqlens else -1
        return shape.queries, shape.keys, sequences, *(self.offsets or (-1, -1))

    def spans(self, shape: Shape) -> list[Span]:
        """Those that have any scores. Reading packed lengths waits for their GPU."""
        if self.cu_seqlens:
            pairs = zip(
                _slices(self.cu_seqlens[0], shape.queries), _slices(self.cu_seqlens[1], shape.keys), strict=True
            )
            spans = [Span(sequence, *pair) for sequence, pair in enumerate(pairs)]
        else:
            spans = [Span(None, slice(0, shape.queries), slice(0, shape.keys))]
        return [span for span in spans if shape.batch and shape.heads and all(span.lengths)]

    def unpadded_queries(self, shape: Shape) -> int:
        """How many rows belong to a sequence. Reading packed lengths waits for their GPU."""
        if not self.cu_seqlens:
            return shape.queries
        return max((tokens.stop for tokens in _slices(self.cu_seqlens[0], shape.queries)), default=0)


BATCHED = Layout()


def _slices(cu_seqlens: Tensor, tokens: int) -> list[slice]:
    # Lengths on a GPU arrive unchecked, and are clamped as the kernels do it.
    origins = itertools.accumulate((min(end, tokens) for end in cu_seqlens.tolist()[1:]), max, initial=0)
    return [slice(*pair) for pair in itertools.pairwise(origins)]


def origins(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Where the kernels take the sequences to start, whatever cu_seqlens hold: int64, and without a wait."""
    clamped = cu_seqlens.long().clamp(0, tokens)
    clamped[:1].zero_()
    return clamped.cummax(0).values


class KeyPlaces(NamedTuple):
    """Each is one int for all keys or, packed, a tensor with a value for each."""

    sequence: Tensor | None
    rows: Tensor | int  # the queries of its sequence
    shift: Tensor | int  # key j is at d = 0 in row j + shift


def place_keys(shape: Shape, layout: Layout, device: torch.device) -> KeyPlaces:
    if not layout.cu_seqlens:
        shift = layout.offsets[1] - layout.offsets[0] if layout.offsets else shape.queries - shape.keys
        return KeyPlaces(None, shape.queries, shift)
    # The keys after the last sequence form one more, without queries.
    key_ends = origins(layout.cu_seqlens[1], shape.keys)[1:]
    sequence = torch.searchsorted(key_ends, torch.arange(shape.keys, device=device), right=True)
    rows = pad(origins(layout.cu_seqlens[0], shape.queries).diff(), (0, 1))[sequence]
    return KeyPlaces(sequence, rows, rows - pad(key_ends, (0, 1))[sequence])


def require_layout(cu_seqlens_q: object, cu_seqlens_k: object, q_offset: object, k_offset: object) -> Layout:
    if cu_seqlens_q is None and cu_seqlens_k is None and q_offset is None and k_offset is None:
        return BATCHED
    cu_seqlens: tuple[Tensor, ...] = ()
    offsets: tuple[int, ...] = ()
    if q_offset is not None or k_offset is not None:
        offsets = (
            0 if q_offset is None else require_position("q_offset", q_offset),
            0 if k_offset is None else require_position("k_offset", k_offset),
        )
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        if cu_seqlens_q is None or cu_seqlens_k is None:
            missing = "cu_seqlens_q" if cu_seqlens_q is None else "cu_seqlens_k"
            raise ValueError(f"{missing} is None; expected both cu_seqlens_q and cu_seqlens_k, or neither")
        cu_seqlens = require_tensor("cu_seqlens_q", cu_seqlens_q), require_tensor("cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens and offsets:
        raise ValueError(
            "q_offset or k_offset is given with cu_seqlens_q; expected a slice or packed sequences, not both"
        )
    return Layout(cu_seqlens, offsets)


def require_tokens(name: str, value: object, layout: Layout) -> Tensor:
    """q, k or v as the core takes it: packed tensors gain a batch dim of 1."""
    tensor = require_tensor(name, value)
    if layout.cu_seqlens:
        if tensor.dim() == 3:
            return tensor.unsqueeze(0)
        expected = "[total tokens, heads, head dim] for packed sequences"
    else:
        if tensor.dim() == 4:
            return tensor
        expected = "[batch, length, heads, head dim], or cu_seqlens_q and cu_seqlens_k for packed sequences"
    raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")
