"""Masks given as a FlexAttention `mask_mod` or `BlockMask`, and their evaluation into bit tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from tilewise import _bit_tiles, _core
from tilewise._arguments import wrong_type
from tilewise._bit_tiles import HIDDEN, SIZE, VISIBLE
from tilewise._layout import Layout, Shape
from tilewise._mask import Deferred, Mask, MaskMod
from tilewise._pins import SizePin

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# The code of a tile that has yet to be evaluated.
_UNKNOWN = -3
# Each int64 that the function computes per element takes 32 MiB on the CPU, and 128 MiB on a GPU.
_TILES_AT_ONCE_ON_CPU, _TILES_AT_ONCE = 256, 1024


class _Entry(NamedTuple):
    """One score matrix, by the positions that the function is given."""

    batch: int
    head: int
    queries: range
    keys: range


class FunctionMask(Deferred):
    def __init__(self, function: MaskMod, tensors: tuple[Tensor, ...] = ()) -> None:
        super().__init__("function", tensors)
        self.function = function

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Mask:
        return self

    def _evaluated(self, shape: Shape, layout: Layout, device: torch.device) -> Mask:
        mask: Mask = _evaluate(self, shape, layout, device)
        return mask

    def _check(self, whole: _Entry, layout: Layout, device: torch.device) -> None:
        """`whole` has the number of sequences and of heads, and the positions of the longest."""

    def _varies(self) -> tuple[bool, bool]:
        """Whether it differs by batch entry, and by head, for another reason than its function."""
        return False, False

    def _outline(self, entry: _Entry, device: torch.device) -> tuple[Tensor, MaskMod]:
        """The codes that are known beforehand, and the function that decides the other tiles."""
        tiles = _bit_tiles.count(len(entry.queries)), _bit_tiles.count(len(entry.keys))
        return torch.full(tiles, _UNKNOWN, dtype=torch.int32, device=device), _checked(self.function)


class FlexMask(FunctionMask):
    """Its tensors are the counts and indices of the partial blocks and then, if any, of the full ones."""

    def __init__(
        self, function: MaskMod, tensors: tuple[Tensor, ...], size: tuple[int, int], lengths: tuple[int, int]
    ) -> None:
        super().__init__(function, tensors)
        self.size, self.lengths = size, lengths

    @staticmethod
    def of(mask: BlockMask) -> FlexMask:
        lists = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
        tensors = tuple(tensor[(None,) * (4 - mask.kv_indices.dim())] for tensor in lists if tensor is not None)
        return FlexMask(mask.mask_mod, tensors, mask.BLOCK_SIZE, mask.seq_lengths)

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Mask:
        return FlexMask(self.function, tuple(copy(tensor) for tensor in self.tensors), self.size, self.lengths)

    def _check(self, whole: _Entry, layout: Layout, device: torch.device) -> None:
        needed = whole.queries.stop, whole.keys.stop
        may_be_longer = bool(layout.cu_seqlens or layout.offsets or layout.is_cached)
        if any(
            own < need or (own > need and not may_be_longer) for own, need in zip(self.lengths, needed, strict=True)
        ):
            raise ValueError(
                f"mask is a BlockMask for {self.lengths[0]} queries and {self.lengths[1]} keys; "
                f"expected {'at least ' * may_be_longer}{needed[0]} and {needed[1]}"
            )
        rows = -(-needed[0] // self.size[0])
        for counts in self.tensors[::2]:
            if (
                counts.dim() != 3
                or counts.shape[0] not in (1, whole.batch)
                or counts.shape[1] not in (1, whole.head)
                or counts.shape[2] < rows
            ):
                raise ValueError(
                    f"mask is a BlockMask whose kv_num_blocks has shape {list(counts.shape)}; "
                    f"expected [B|1, H|1, ceil(Sq/size)] = [{whole.batch}|1, {whole.head}|1, {rows}]"
                )
            if counts.device != device:
                raise ValueError(f"mask is a BlockMask on {counts.device}; expected it on q's device, {device}")

    def _varies(self) -> tuple[bool, bool]:
        return any(tensor.shape[0] > 1 for tensor in self.tensors), any(tensor.shape[1] > 1 for tensor in self.tensors)

    def _outline(self, entry: _Entry, device: torch.device) -> tuple[Tensor, MaskMod]:
        partial = self._table(entry, *self.tensors[:2])
        full = self._table(entry, *self.tensors[2:]) if self.tensors[2:] else torch.zeros_like(partial)
        function = _checked(self.function)

        def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            block = i // self.size[0], j // self.size[1]
            return full[block] | (partial[block] & function(b, h, i, j))

        unless_hidden = torch.where(self._tiles_touching(~full, entry), _UNKNOWN, VISIBLE)
        return torch.where(self._tiles_touching(partial | full, entry), unless_hidden, HIDDEN).int(), visible

    def _table(self, entry: _Entry, counts: Tensor, indices: Tensor) -> Tensor:
        """Which blocks are listed, as bools [rows, columns]."""
        counts, indices = (x[entry.batch % x.shape[0], entry.head % x.shape[1]] for x in (counts, indices))
        columns = -(-entry.keys.stop // self.size[1])
        is_listed = torch.arange(indices.shape[1], device=indices.device) < counts[:, None]
        # What is unlisted or out of reach lands in a spare column.
        targets = torch.where(is_listed & (indices >= 0), indices.long().clamp(max=columns), columns)
        return is_listed.new_zeros(len(indices), columns + 1).scatter_(1, targets, True)[:, :columns]

    def _tiles_touching(self, blocks: Tensor, entry: _Entry) -> Tensor:
        """Whether each tile overlaps any of these blocks."""
        for positions, size in zip((entry.queries, entry.keys), self.size, strict=True):
            first = torch.arange(positions.start, positions.stop, SIZE, device=blocks.device)
            last = (first + SIZE).clamp(max=positions.stop) - 1
            before = torch.nn.functional.pad(blocks.cumsum(0, dtype=torch.int32), (0, 0, 1, 0))
            blocks = (before[last // size + 1] > before[first // size]).T
        return blocks


class _ScalarMode(TransformGetItemToIndex):
    """Flex's way to index by scalars under vmap. It also keeps `b.new_ones(())` from seeming to depend on b."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.new_ones, Tensor.new_zeros):
            args = torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:]
        return super().__torch_function__(func, types, args, kwargs)


def _checked(function: MaskMod) -> MaskMod:
    def checked(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        with _ScalarMode():
            result = function(b, h, i, j)
        if not isinstance(result, Tensor) or result.dtype != torch.bool:
            raise wrong_type("from_function: the result of f", result, "a bool tensor, True where the key is visible")
        if result.dim() != 0:
            raise ValueError(f"from_function: the result of f has shape {list(result.shape)}; expected a scalar")
        return result.to(i.device)

    return checked


def _depends_on_batch_and_head(function: MaskMod, entry: _Entry, device: torch.device) -> tuple[bool, bool]:
    """vmap expands a result along each argument that did not reach it."""
    b, h, i, j = (torch.full((2,), value, device=device) for value in (*entry[:2], entry.queries[0], entry.keys[0]))
    over_heads = torch.vmap(torch.vmap(_checked(function), (None, None, 0, 0)), (None, 0, None, None))
    strides = torch.vmap(over_heads, (0, None, None, None))(b, h, i, j).stride()
    return strides[0] != 0, strides[1] != 0


def _evaluate_entry(mask: FunctionMask, entry: _Entry, bitmaps: _bit_tiles.Bitmaps, device: torch.device) -> Tensor:
    """The codes [rows, columns]. b and h stay single scalars, so that `table[b][i]` copies one row and not many."""
    codes, function = mask._outline(entry, device)
    over_tile = torch.vmap(torch.vmap(function, (None, None, 0, None)), (None, None, None, 0))
    over_tiles = torch.vmap(over_tile, (None, None, 0, 0))
    b, h = (torch.full((), index, device=device) for index in entry[:2])
    within = torch.arange(SIZE, device=device)

    def positions(tiles: Tensor, tokens: range) -> Tensor:
        # Past the end the last position repeats, so the function stays in bounds and a full tile stays full.
        return (tiles[:, None] * SIZE + (within + tokens.start)).clamp(max=tokens[-1])

    unknown = (codes == _UNKNOWN).nonzero()
    step = _TILES_AT_ONCE_ON_CPU if device.type == "cpu" else _TILES_AT_ONCE
    for first in range(0, len(unknown), step):
        rows, columns = unknown[first : first + step].unbind(1)
        codes[rows, columns] = bitmaps.encode(
            over_tiles(b, h, positions(rows, entry.queries), positions(columns, entry.keys))
        )
    return codes


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="tilewise evaluates from_function and BlockMask outside the graph; with fullgraph=True, pass a tw.plan"
)
@torch.no_grad()
def _evaluate(mask: FunctionMask, shape: Shape, layout: Layout, device: torch.device) -> Mask:
    # Which pages and indices are valid depends on the mask, so the call itself checks those.
    table = None if layout.page_table is None else torch.zeros((), dtype=torch.int32).expand(layout.page_table.shape)
    layout = layout._replace(page_table=None, kv_indices=None).on_cpu()._replace(page_table=table)
    _core.HostMask(None, shape, layout).check()
    q_offset, k_offset = layout.offsets or (0, 0)

    def entry_of(batch: int, head: int, lengths: tuple[int, int]) -> _Entry:
        return _Entry(batch, head, range(q_offset, q_offset + lengths[0]), range(k_offset, k_offset + lengths[1]))

    # The lengths of each sequence that has scores.
    if layout.cu_seqlens or layout.is_cached:
        sequences = layout.sequences(shape)
        lengths = {span.sequence or 0: span.lengths for span in layout.spans(shape)}
        longest = max((q for q, _ in lengths.values()), default=0), max((k for _, k in lengths.values()), default=0)
    else:
        sequences, longest = shape.batch, (shape.queries, shape.keys)
        lengths = dict.fromkeys(range(sequences), longest) if layout.spans(shape) else {}
    mask._check(entry_of(sequences, shape.heads, longest), layout, device)

    by_batch, by_head = mask._varies()
    if lengths:
        first = next(iter(lengths))
        on_batch, on_head = _depends_on_batch_and_head(mask.function, entry_of(first, 0, longest), device)
        by_batch, by_head = by_batch or on_batch, by_head or on_head
        lengths = lengths if by_batch else {first: longest}

    entries = sequences if by_batch else 1, shape.heads if by_head else 1
    # Over a cache the key axis bounds every length, also that of a sequence without queries.
    room = longest[0] if layout.cu_seqlens else shape.queries, shape.keys if layout.is_cached else longest[1]
    codes = torch.full((*entries, *map(_bit_tiles.count, room)), HIDDEN, dtype=torch.int32, device=device)
    bitmaps = _bit_tiles.Bitmaps(device)
    for batch, head in itertools.product(lengths, range(entries[1])):
        found = _evaluate_entry(mask, entry_of(batch, head, lengths[batch]), bitmaps, device)
        codes[batch if by_batch else 0, head, : found.shape[0], : found.shape[1]] = found
    sizes = ("batch", shape.batch, by_batch), ("heads", shape.heads, by_head)
    pins = tuple(SizePin(field, size) for field, size, varies in sizes if varies or not lengths)
    return Mask("bit_tiles", (codes, bitmaps.joined()), layout.extent(shape), pins)
