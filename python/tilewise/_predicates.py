"""What each word of a mask's program means, as a FlexAttention `mask_mod`. The core's leaves must agree with it.

A predicate is made for one piece of the score matrix, and its b, h, i and j count from that piece's corner.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewise import _bit_tiles
from tilewise._arguments import UNBOUNDED
from tilewise._layout import EXTENT_INTS
from tilewise._pieces import Piece

if TYPE_CHECKING:
    from tilewise._mask import Mask, MaskMod

TOP_K_INTS = 3


class Operands:
    """How a function of (b, h, i, j) holds its numbers and tensors, so that it compiles once for all their values."""

    def __init__(self, piece: Piece, device: torch.device) -> None:
        self.piece, self.device = piece, device

    def number(self, value: float) -> Tensor | float:
        return torch.full((), value, dtype=torch.int64 if isinstance(value, int) else torch.float32, device=self.device)

    def lookup(self, x: Tensor) -> MaskMod:
        """Reads [entries|1, heads|heads of k|1, *|1, *|1] at any indices."""
        varies = [size > 1 for size in x.shape]
        heads = self.piece.sizes[1]
        group = self.number(heads // x.shape[1]) if 1 < x.shape[1] < heads else None
        # One axis stays, since FlexAttention finds the gradient only of a tensor that is indexed.
        values = x.squeeze() if any(varies) else x.view(1)

        def read(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            at = b, h if group is None else h // group, i, j
            # An offset into a large tensor would overflow FlexAttention's int32.
            return values[tuple([at[axis].long() for axis in range(4) if varies[axis]] or [j * 0])]

        return read

    def table(self, x: Tensor) -> MaskMod:
        """Reads a view of the piece, [entries|1, heads|heads of k|1, rows|1, keys|1], at the function's own indices."""
        return self.lookup(x)


class _AtOnce(Operands):
    """For a function that is called once, with `Piece.indices`. A table then is its own result."""

    def number(self, value: float) -> Tensor | float:
        return value

    def table(self, x: Tensor) -> MaskMod:
        return lambda b, h, i, j: self.piece.per_query_head(x)


class _Predicates:
    """One method per kind of leaf. Each takes its operands and returns its predicate."""

    def __init__(self, mask: Mask, operands: Operands) -> None:
        self._tensors, self._ints = iter(mask.tensors), iter(mask.ints)
        self._piece, self._device = operands.piece, operands.device
        self._number, self._table, self._lookup = operands.number, operands.table, operands.lookup
        self._first_i, self._first_j = self._piece.origin

    def causal(self) -> MaskMod:
        return self._up_to(self._piece.distance)

    def causal_top_left(self) -> MaskMod:
        return self._up_to(self._first_i - self._first_j)

    def window(self) -> MaskMod:
        left, right = next(self._ints), next(self._ints)
        first, last = self._number(self._piece.distance - left), self._number(self._piece.distance + right)
        return lambda b, h, i, j: (i + first <= j) & (j <= i + last)

    def prefix(self) -> MaskMod:
        end = self._number(next(self._ints) - self._first_j)
        return lambda b, h, i, j: j < end

    def prefix_per_batch(self) -> MaskMod:
        length, first = (
            self._table(self._piece.of(next(self._tensors)[:, None, None, None])),
            self._number(self._first_j),
        )
        return lambda b, h, i, j: j + first < length(b, h, i, j)

    def documents(self) -> MaskMod:
        ids, piece = next(self._tensors), self._piece
        first = piece.span.keys.start + self._first_j + piece.distance  # the first row's key at d = 0
        of_queries = piece.of_entries(ids)[:, torch.arange(first, first + piece.sizes[2], device=self._device)]
        return _equal(self._table(of_queries[:, None, :, None]), self._per_token(ids[:, None, None]))

    def documents_with_keys(self) -> MaskMod:
        ids, key_ids = next(self._tensors), next(self._tensors)
        return _equal(self._per_token(ids[:, None, :, None]), self._per_token(key_ids[:, None, None]))

    def column_ranges(self) -> MaskMod:
        return self._within_ranges(bool(next(self._ints)))

    def top_k_ranges(self) -> MaskMod:
        self._skip_ints(TOP_K_INTS + EXTENT_INTS)
        visible = self._within_ranges(causal=False)
        next(self._tensors)  # the ranks
        return visible

    def blocks(self) -> MaskMod:
        keep, sizes = next(self._tensors), (next(self._ints), next(self._ints))
        ends = self._first_i + self._piece.sizes[2], self._first_j + self._piece.sizes[3]
        _require_room("blocks: keep", keep, [-(-end // size) for end, size in zip(ends, sizes, strict=True)])
        kept = self._lookup(self._piece.of(keep))
        first_i, first_j, rows, columns = map(self._number, (self._first_i, self._first_j, *sizes))
        return lambda b, h, i, j: kept(b, h, (i + first_i) // rows, (j + first_j) // columns).bool()

    def head_windows(self) -> MaskMod:
        sink, width, gap, near = next(self._tensors).long().clamp(max=UNBOUNDED).unbind(1)
        bounds = sink - self._first_j, near, near + gap, near + gap + width
        tables = [self._table(self._piece.of(bound[None, :, None, None])) for bound in bounds]
        distance = self._number(self._piece.distance)

        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            sink, near, far_begin, far_end = [table(b, h, i, j) for table in tables]
            d = i + distance - j
            return (d >= 0) & ((j < sink) | (d < near) | ((far_begin <= d) & (d < far_end)))

        return visible

    def dense(self) -> MaskMod:
        return self._per_token(next(self._tensors))

    def tree(self) -> MaskMod:
        keep, (queries, keys) = next(self._tensors), self._piece.span.lengths
        _require_room("tree: keep", keep, [queries, queries])
        kept, earlier = self._lookup(self._piece.of(keep[:, None, self._piece.rows])), self._number(keys - queries)
        return lambda b, h, i, j: (j < earlier) | kept(b, h, i, (j - earlier).clamp(min=0))

    def bit_tiles(self) -> MaskMod:
        self._skip_ints(EXTENT_INTS)
        codes, bitmaps = self._lookup(self._piece.of(next(self._tensors))), next(self._tensors)
        first = self._number(self._piece.rows.start)

        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            row = i + first
            return _bit_tiles.is_visible(codes(b, h, row // _bit_tiles.SIZE, j // _bit_tiles.SIZE), bitmaps, row, j)

        return visible

    def _up_to(self, diagonal: int) -> MaskMod:
        last = self._number(diagonal)
        return lambda b, h, i, j: j <= i + last

    def _within_ranges(self, causal: bool) -> MaskMod:
        bounds = [self._per_token(x) for x in next(self._tensors)[:, :, None].unbind(-1)]
        first = self._number(self._first_i)

        def outside(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            row, x = i + first, [bound(b, h, i, j) for bound in bounds]
            if causal:
                return row < x[0] if len(x) == 1 else (row < x[0]) | (row >= x[1])
            if len(x) == 2:
                return (row < x[0]) & (row >= x[1])
            return ((row < x[0]) | (row >= x[1])) & ((row < x[2]) | (row >= x[3]))

        return _both(self.causal(), outside) if causal else outside

    def _per_token(self, x: Tensor) -> MaskMod:
        return self._table(self._piece.of_scores(x, self._piece.offsets))

    def _skip_ints(self, count: int) -> None:
        for _ in range(count):
            next(self._ints)


def _require_room(name: str, table: Tensor, needed: list[int]) -> None:
    """The core cannot check this against lengths on a GPU."""
    if any(size < need for size, need in zip(table.shape[-2:], needed, strict=True)):
        raise ValueError(f"{name} has shape {list(table.shape)}; expected at least {needed} on its last two axes")


def _equal(left: MaskMod, right: MaskMod) -> MaskMod:
    return lambda b, h, i, j: left(b, h, i, j) == right(b, h, i, j)


def _both(left: MaskMod, right: MaskMod) -> MaskMod:
    return lambda b, h, i, j: left(b, h, i, j) & right(b, h, i, j)


def _either(left: MaskMod, right: MaskMod) -> MaskMod:
    return lambda b, h, i, j: left(b, h, i, j) | right(b, h, i, j)


def _inverse(operand: MaskMod) -> MaskMod:
    return lambda b, h, i, j: ~operand(b, h, i, j)


def predicate(mask: Mask, operands: Operands) -> MaskMod:
    """For a mask that the core has checked."""
    leaves = _Predicates(mask, operands)
    stack: list[MaskMod] = []
    for word in mask._unplanned().program.split():
        if word == "&":
            stack.append(_both(stack.pop(), stack.pop()))
        elif word == "|":
            stack.append(_either(stack.pop(), stack.pop()))
        elif word == "~":
            stack.append(_inverse(stack.pop()))
        else:
            stack.append(getattr(leaves, word)())
    return stack.pop()


def visible(mask: Mask, piece: Piece, device: torch.device) -> Tensor:
    """Bools [entries|1, heads|1, rows|1, keys|1]."""
    return predicate(mask, _AtOnce(piece, device))(*piece.indices(device))
