"""What each word of a mask's program means, in plain PyTorch. The core's leaves must agree with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewise import _bit_tiles
from tilewise._arguments import UNBOUNDED
from tilewise._layout import EXTENT_INTS, Span

if TYPE_CHECKING:
    from tilewise._mask import Mask

TOP_K_INTS = 3


class _Predicates:
    """One method per kind of leaf. Each takes its operands and returns bools that broadcast to [B, H, Sq, Sk]."""

    def __init__(self, mask: Mask, heads: int, span: Span, offsets: Sequence[int], device: torch.device) -> None:
        self.tensors, self.ints = iter(mask.tensors), iter(mask.ints)
        self.heads, self.span = heads, span
        self.queries, self.keys = span.lengths
        q_offset, k_offset = offsets or (0, 0)
        self.i = torch.arange(self.queries, device=device)[:, None] + q_offset
        self.j = torch.arange(self.keys, device=device) + k_offset
        self.diagonal = self.i if offsets else self.i + self.keys - self.queries  # the key at d = 0
        # Where the span lies in a tensor that has an entry per token.
        self.query_tokens = slice(span.queries.start + q_offset, span.queries.stop + q_offset)
        self.key_tokens = slice(span.keys.start + k_offset, span.keys.stop + k_offset)
        self.first_key = span.keys.start

    def causal(self) -> Tensor:
        return self.j <= self.diagonal

    def causal_top_left(self) -> Tensor:
        return self.j <= self.i

    def window(self) -> Tensor:
        left, right = next(self.ints), next(self.ints)
        return (self.diagonal - left <= self.j) & (self.j <= self.diagonal + right)

    def prefix(self) -> Tensor:
        return self.j < next(self.ints)

    def prefix_per_batch(self) -> Tensor:
        return self.j < self._next_entries()[:, None, None, None]

    def documents(self) -> Tensor:
        ids = self._next_entries()
        return ids[:, None, self.first_key + self.diagonal] == ids[:, None, None, self.key_tokens]

    def documents_with_keys(self) -> Tensor:
        ids, key_ids = self._next_entries(), self._next_entries()
        return ids[:, None, self.query_tokens, None] == key_ids[:, None, None, self.key_tokens]

    def column_ranges(self) -> Tensor:
        return self._within_ranges(bool(next(self.ints)))

    def top_k_ranges(self) -> Tensor:
        for _ in range(TOP_K_INTS + EXTENT_INTS):
            next(self.ints)
        visible = self._within_ranges(causal=False)
        next(self.tensors)  # the ranks
        return visible

    def _within_ranges(self, causal: bool) -> Tensor:
        x = self._per_query_head(self._next_entries()[:, :, None, self.key_tokens]).unbind(-1)
        if causal:
            hidden = (self.i >= x[0]) if len(x) == 1 else (self.i >= x[0]) & (self.i < x[1])
            return self.causal() & ~hidden
        if len(x) == 2:
            return (self.i < x[0]) & (self.i >= x[1])
        return ((self.i < x[0]) | (self.i >= x[1])) & ((self.i < x[2]) | (self.i >= x[3]))

    def blocks(self) -> Tensor:
        keep = self._per_query_head(self._next_entries()) != 0
        return keep[:, :, self.i // next(self.ints), self.j // next(self.ints)]

    def head_windows(self) -> Tensor:
        sizes = next(self.tensors).long().clamp(max=UNBOUNDED)
        sink, width, gap, near = self._per_query_head(sizes[None, :, None, None]).unbind(-1)
        d = self.diagonal - self.j
        return (d >= 0) & ((self.j < sink) | (d < near) | ((near + gap <= d) & (d < near + gap + width)))

    def dense(self) -> Tensor:
        keep = self._next_entries()
        rows = slice(None) if keep.shape[2] == 1 else self.query_tokens
        columns = slice(None) if keep.shape[3] == 1 else self.key_tokens
        return self._per_query_head(keep[:, :, rows, columns])

    def tree(self) -> Tensor:
        keep, column = self._next_entries(), self.j - (self.keys - self.queries)
        return (column < 0) | keep[:, None, self.i, column.clamp(min=0)]

    def bit_tiles(self) -> Tensor:
        for _ in range(EXTENT_INTS):
            next(self.ints)
        codes, bitmaps = self._next_entries(), next(self.tensors)
        return _bit_tiles.unpack(codes, bitmaps, self.queries, self.keys)

    def _next_entries(self) -> Tensor:
        return self.span.entries(next(self.tensors))

    def _per_query_head(self, tensor: Tensor) -> Tensor:
        entries = tensor.shape[1]
        return tensor if entries in (1, self.heads) else tensor.repeat_interleave(self.heads // entries, dim=1)


def visible(mask: Mask, heads: int, span: Span, offsets: Sequence[int], device: torch.device) -> Tensor:
    """Bools that broadcast to [B, H, *span.lengths], for a mask that the core has checked."""
    predicates = _Predicates(mask, heads, span, offsets, device)
    stack: list[Tensor] = []
    for word in mask._unplanned().program.split():
        if word == "&":
            stack.append(stack.pop() & stack.pop())
        elif word == "|":
            stack.append(stack.pop() | stack.pop())
        elif word == "~":
            stack.append(~stack.pop())
        else:
            stack.append(getattr(predicates, word)())
    return stack.pop()
