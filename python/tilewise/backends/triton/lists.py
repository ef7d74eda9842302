"""The tiles that a call's passes visit, as the arrays of src/mask/tile_lists.h. This needs no Triton."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tilewise import _core
from tilewise._call import Call
from tilewise._layout import Layout, Shape
from tilewise._mask import Mask
from tilewise._trials import is_capturing
from tilewise.backends import native

# Lists that might be larger are counted first, which waits for the GPU.
_MOST_BYTES_UNCOUNTED = 256 << 20
_WORD_BITS = 32

Tile = tuple[int, int]  # queries and keys


class TileLists(NamedTuple):
    strips: Tensor  # int64 [batches, entries, strips, members]
    tiles: Tensor  # int32, with one to spare, since kernels read a step ahead
    bitmaps: Tensor  # int32 [partial tiles, words, owned tokens]


# By a plan's storage.
_kept = WeakIdKeyDictionary()


def words_of(tokens: int) -> int:
    return -(-tokens // _WORD_BITS)


def stand_in(like: Tensor) -> TileLists:
    """With the types of real ones, for compiling."""
    ints = like.new_empty(1, dtype=torch.int32)
    return TileLists(like.new_empty(1, 1, 1, 1, dtype=torch.int64), ints, ints)


def keep_lists(storage: Tensor) -> None:
    """For a new plan, whose lists are then made once. That of a CUDA graph changes with each replay."""
    if not is_capturing(storage):
        _kept[storage] = {}


def tile_lists(call: Call, tiles: Sequence[Tile]) -> list[TileLists]:
    """For strips of queries and, given a second tile, for strips of keys."""
    mask, q = call.mask, call.q
    kept: dict[Hashable, list[TileLists]] | None = None
    if mask is not None and mask.program.endswith(" plan"):
        kept = _kept.get(mask.tensors[-1])
    if kept is None or is_capturing(q):
        return _made(call, tiles)
    # Another stream might read them before they are written.
    key = call.shape, *tiles, None if q.is_cpu else torch.accelerator.current_stream(q.device)
    if key not in kept:
        kept[key] = _made(call, tiles)
    return kept[key]


def _made(call: Call, tiles: Sequence[Tile]) -> list[TileLists]:
    mask, q = call.mask, call.q
    if native.has_kernels(q):
        return _listed(None if mask is None else mask._unplanned(), call.shape, call.layout, tiles, q)
    if is_capturing(q):
        raise _core.UnsupportedError(f"the CPU lists the tiles for {q.device}, which a graph cannot capture")
    host = torch.empty(0, device="cpu")
    on_host = _listed(None if mask is None else mask._on_cpu(), call.shape, call.layout.on_cpu(), tiles, host)
    return [TileLists(*[array.to(q.device) for array in lists]) for lists in on_host]


def _listed(mask: Mask | None, shape: Shape, layout: Layout, tiles: Sequence[Tile], like: Tensor) -> list[TileLists]:
    lister = _core.TileLister(mask, shape, layout, tiles, like, *native.resources(like))
    totals = like.new_zeros(len(tiles), 2, dtype=torch.int64)
    found = []
    for plan, tile in enumerate(tiles):
        strips = like.new_empty(lister.strips_shape(plan), dtype=torch.int64)
        lister.count(plan, strips, totals[plan])
        owned, visited = tile if plan == 0 else tile[::-1]
        words = words_of(visited)
        visits, partial = lister.most(plan)
        is_large = 4 * (visits + partial * words * owned) > _MOST_BYTES_UNCOUNTED
        if like.is_cpu or (is_large and not is_capturing(like)):
            visits, partial = totals[plan].tolist()
        arrays = like.new_empty(visits + 1, dtype=torch.int32), like.new_empty(partial, words, owned, dtype=torch.int32)
        lister.fill(plan, strips, *arrays)
        found.append(TileLists(strips, *arrays))
    return found
