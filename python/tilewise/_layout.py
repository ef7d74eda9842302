"""The sizes of a call, and how its sequences lie in the tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise._arguments import require_position, require_tensor
from tilewise._views import stored, stored_on_cpu

EXTENT_INTS = 6


class Shape(NamedTuple):
    """Packed, the batch is 1 and the lengths are totals. With a cache, `keys` is the room for one sequence."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    pages: int = 0  # with a cache, the first two axes of k
    page_size: int = 0

    @staticmethod
    def of(q: Tensor, k: Tensor, layout: Layout | None = None) -> Shape:
        """The layout matters only if it has a cache."""
        batch, queries, heads, _ = q.shape
        entries, rows, kv_heads, _ = k.shape
        if layout is None or not layout.is_cached:
            return Shape(batch, heads, kv_heads, queries, rows)
        capacity = rows if layout.page_table is None else rows * layout.page_table.shape[1]
        return Shape(batch, heads, kv_heads, queries, capacity, entries, rows)


class Span(NamedTuple):
    """The tokens of one packed or cached sequence or, if `sequence` is None, of every batch entry."""

    sequence: int | None
    queries: slice
    keys: slice

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    def entries(self, tensor: Tensor) -> Tensor:
        """A view of the batch entries that hold it."""
        return tensor if self.sequence is None or len(tensor) == 1 else tensor[self.sequence, None]


class Layout(NamedTuple):
    """In a form that can cross a PyTorch operator."""

    cu_seqlens: Sequence[Tensor] = ()  # empty, or for q and for k; over a cache, for q alone
    offsets: Sequence[int] = ()  # empty, or for q and for k
    kv_lengths: Tensor | None = None
    page_table: Tensor | None = None
    kv_indices: Tensor | None = None

    @property
    def is_cached(self) -> bool:
        return self.kv_lengths is not None or self.page_table is not None or len(self.cu_seqlens) == 1

    @property
    def has_tensors(self) -> bool:
        return bool(self.cu_seqlens) or self.is_cached or self.kv_indices is not None

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Layout:
        cache = [None if tensor is None else copy(tensor) for tensor in self[2:]]
        return Layout([copy(tensor) for tensor in self.cu_seqlens], self.offsets, *cache)

    def stored(self) -> Layout:
        for tensor in (*self.cu_seqlens, *self[2:]):
            if tensor is not None and tensor.is_neg():
                return self.copied(stored)
        return self

    def on_cpu(self) -> Layout:
        return self.copied(stored_on_cpu)

    def sequences(self, shape: Shape) -> int:
        return self.cu_seqlens[0].numel() - 1 if self.cu_seqlens else shape.batch

    def extent(self, shape: Shape) -> tuple[int, ...]:
        """The core's Extent as ints, with -1 for what is absent."""
        sequences = self.sequences(shape) if self.cu_seqlens else -1
        lengths = self.kv_lengths.numel() if self.kv_lengths is not None else 0 if self.is_cached else -1
        return shape.queries, shape.keys, sequences, *(self.offsets or (-1, -1)), lengths

    def spans(self, shape: Shape) -> list[Span]:
        """Those that have any scores. Reading packed or cached lengths waits for their GPU."""
        queries, keys = slice(0, shape.queries), slice(0, shape.keys)
        spans = [Span(None, queries, keys)]
        if self.cu_seqlens or self.is_cached:
            count = self.sequences(shape)
            of_q = _slices(self.cu_seqlens[0], shape.queries) if self.cu_seqlens else [queries] * count
            if self.kv_lengths is not None:
                of_k = [slice(0, max(0, min(length, shape.keys))) for length in self.kv_lengths.tolist()]
            else:
                of_k = _slices(self.cu_seqlens[1], shape.keys) if len(self.cu_seqlens) == 2 else [keys] * count
            spans = [Span(sequence, *pair) for sequence, pair in enumerate(zip(of_q, of_k, strict=True))]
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


def require_layout(
    cu_seqlens_q: object,
    cu_seqlens_k: object,
    q_offset: object,
    k_offset: object,
    kv_lengths: object = None,
    page_table: object = None,
    kv_indices: object = None,
) -> Layout:
    lengths = None if kv_lengths is None else require_tensor("kv_lengths", kv_lengths)
    table = None if page_table is None else require_page_table(page_table)
    indices = None if kv_indices is None else require_tensor("kv_indices", kv_indices)
    is_cached = lengths is not None or table is not None
    cu_seqlens: tuple[Tensor, ...] = ()
    offsets: tuple[int, ...] = ()
    if q_offset is not None or k_offset is not None:
        offsets = (
            0 if q_offset is None else require_position("q_offset", q_offset),
            0 if k_offset is None else require_position("k_offset", k_offset),
        )
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        cu_seqlens = _require_packing(cu_seqlens_q, cu_seqlens_k, is_cached)
    if offsets and (cu_seqlens or is_cached):
        other = "cu_seqlens_q" if cu_seqlens else "kv_lengths or page_table"
        kind = "packed sequences" if cu_seqlens else "a cache"
        raise ValueError(f"q_offset or k_offset is given with {other}; expected a slice or {kind}, not both")
    return Layout(cu_seqlens, offsets, lengths, table, indices)


def require_page_table(value: object) -> Tensor:
    table = require_tensor("page_table", value)
    if table.dim() != 2:
        raise ValueError(f"page_table has shape {list(table.shape)}; expected [B, max_pages]")
    return table


def _require_packing(of_q: object, of_k: object, is_cached: bool) -> tuple[Tensor, ...]:
    if is_cached:
        if of_k is not None:
            raise ValueError(
                "cu_seqlens_k is given with kv_lengths or page_table; expected cu_seqlens_q alone over a cache"
            )
        return (require_tensor("cu_seqlens_q", of_q),)
    if of_q is None:
        raise ValueError("cu_seqlens_q is None; expected both cu_seqlens_q and cu_seqlens_k, or neither")
    if of_k is None:
        raise ValueError(
            "cu_seqlens_k is None; expected both cu_seqlens_q and cu_seqlens_k, or neither, "
            "or cu_seqlens_q with kv_lengths for a cache"
        )
    return require_tensor("cu_seqlens_q", of_q), require_tensor("cu_seqlens_k", of_k)


def require_tokens(name: str, value: object, layout: Layout) -> Tensor:
    """q, k or v as the core takes it: packed tensors gain a batch dim of 1. A cache is never packed."""
    tensor = require_tensor(name, value)
    if len(layout.cu_seqlens) > (name != "q"):
        if tensor.dim() == 3:
            return tensor.unsqueeze(0)
        expected = "[total tokens, heads, head dim] for packed sequences"
    elif tensor.dim() == 4:
        return tensor
    elif not layout.is_cached:
        expected = "[batch, length, heads, head dim], or cu_seqlens_q and cu_seqlens_k for packed sequences"
    elif name == "q":
        expected = "[batch, length, heads, head dim], or cu_seqlens_q for packed queries"
    else:
        rows = "batch, capacity" if layout.page_table is None else "pages, page size"
        expected = f"[{rows}, heads, head dim] for a cache"
    raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")
