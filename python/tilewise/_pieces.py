"""Parts of a score matrix that are small enough to hold, and what they need of a call's tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._layout import Shape, Span


class Piece(NamedTuple):
    """Some batch entries, heads and rows of a span, with all its keys."""

    span: Span
    offsets: Sequence[int]  # the layout's
    all_heads: int
    entries: slice  # among the span's
    heads: slice  # whole groups of those that share a head of k, or a part of one
    rows: slice  # among the span's

    @staticmethod
    def whole(span: Span, shape: Shape, offsets: Sequence[int]) -> Piece:
        entries = shape.batch if span.sequence is None else 1
        return Piece(span, offsets, shape.heads, slice(0, entries), slice(0, shape.heads), slice(0, span.lengths[0]))

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        entries, heads, rows = (part.stop - part.start for part in (self.entries, self.heads, self.rows))
        return entries, heads, rows, self.span.lengths[1]

    @property
    def queries(self) -> slice:
        """Its rows among q's tokens."""
        return slice(self.span.queries.start + self.rows.start, self.span.queries.start + self.rows.stop)

    @property
    def origin(self) -> tuple[int, int]:
        """The positions i and j of its first element."""
        q_offset, k_offset = self.offsets or (0, 0)
        return q_offset + self.rows.start, k_offset

    @property
    def distance(self) -> int:
        """The d of its first element."""
        (i, j), (queries, keys) = self.origin, self.span.lengths
        return i - j + (0 if self.offsets else keys - queries)

    def indices(self, device: torch.device) -> list[Tensor]:
        """b, h, i and j, each from 0 and along its own axis of four."""
        axes = enumerate(self.sizes)
        return [torch.arange(n, device=device).view([n if a == axis else 1 for a in range(4)]) for axis, n in axes]

    def cut(self, entries: int | None = None, heads: int | None = None, rows: int | None = None) -> Iterator[Piece]:
        """Into pieces of at most these sizes."""
        axes = map(_cut, (self.entries, self.heads, self.rows), (entries, heads, rows))
        return (Piece(self.span, self.offsets, self.all_heads, *parts) for parts in itertools.product(*axes))

    def of_entries(self, x: Tensor) -> Tensor:
        """A view of [B|1, ...]."""
        x = self.span.entries(x)
        return x if len(x) == 1 else x[self.entries]

    def of_heads(self, x: Tensor) -> Tensor:
        """A view of a tensor whose second axis is H|Hkv|1."""
        group = self.all_heads // x.shape[1]
        return x[:, self.heads.start // group : -(-self.heads.stop // group)]

    def of(self, x: Tensor) -> Tensor:
        """A view of [B|1, H|Hkv|1, ...]."""
        return self.of_heads(self.of_entries(x))

    def of_queries(self, x: Tensor) -> Tensor:
        """A view of [B, Sq, H, ...], as [entries, heads, rows, ...]."""
        return self.of_rows(x.transpose(1, 2))

    def of_keys(self, x: Tensor) -> Tensor:
        """A view of [B, Sk, Hkv, ...], as [entries, heads of k, keys, ...]."""
        return self.of(x.transpose(1, 2))[:, :, self.span.keys]

    def of_rows(self, x: Tensor) -> Tensor:
        """A view of [B, H, Sq, ...]."""
        return self.of(x)[:, :, self.queries]

    def of_scores(self, x: Tensor, offsets: Sequence[int] = ()) -> Tensor:
        """A view of [B|1, H|Hkv|1, Sq|1, Sk|1], in which the call's own tokens start at `offsets`."""
        parts = zip((self.queries, self.span.keys), offsets or (0, 0), x.shape[2:], strict=False)
        rows, keys = (slice(None) if n == 1 else slice(s.start + first, s.stop + first) for s, first, n in parts)
        return self.of(x)[:, :, rows, keys]

    def per_query_head(self, x: Tensor) -> Tensor:
        """One of those views, with its heads of k repeated. A single one is left to broadcast."""
        entries, heads = x.shape[1], self.sizes[1]
        return x if entries in (1, heads) else x.repeat_interleave(heads // entries, dim=1)


def _cut(whole: slice, most: int | None) -> list[slice]:
    if most is None:
        return [whole]
    return [slice(first, min(first + most, whole.stop)) for first in range(whole.start, whole.stop, most)]
