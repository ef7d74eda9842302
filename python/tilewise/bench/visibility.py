"""What a family's predicate leaves visible, in pieces small enough for any length."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise.bench.case import Inputs
from tilewise.bench.families import BLOCK

# Bounds the memory of anything computed over a strip of rows.
_ELEMENTS_PER_STRIP = 1 << 25
_ROWS_PER_STRIP = 4096


class Work(NamedTuple):
    """Over all batch entries and heads. It comes from the predicate, so a kernel earns nothing by visiting more."""

    flops: int  # of the forward pass, on visible elements
    tiles: int  # of BLOCK x BLOCK, that hold a visible element


def strips(inputs: Inputs, head: int, entry: int = 0) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some queries' positions, those of the keys in their reach, and the bools [queries, keys]. Both start on a tile.

    For a family with a reach, the whole takes time in proportion to the length.
    """
    query_count, key_count, reach = inputs.q.shape[1], inputs.k.shape[1], inputs.family.reach
    position = torch.arange(max(query_count, key_count), device=inputs.q.device)
    b, h = position.new_tensor([[[entry]], [[head]]])
    width = key_count if reach is None else min(key_count, reach + _ROWS_PER_STRIP)
    rows = max(1, min(_ROWS_PER_STRIP, _ELEMENTS_PER_STRIP // width) // BLOCK) * BLOCK
    for first in range(0, query_count, rows):
        end = min(first + rows, query_count)
        queries = position[first:end]
        keys = position[:key_count] if reach is None else position[max(0, first - reach) // BLOCK * BLOCK : end]
        yield queries, keys, inputs.family.predicate(b, h, queries[:, None], keys[None, :])


def count_work(inputs: Inputs) -> Work:
    batch, _, heads, dim = inputs.q.shape
    alike = heads // inputs.k.shape[2] if inputs.family.per_head else heads
    elements = tiles = 0
    for head in range(0, heads, alike):
        for queries, keys, visible in strips(inputs, head):
            padded = pad(visible, (0, -len(keys) % BLOCK, 0, -len(queries) % BLOCK))
            elements += int(visible.count_nonzero())
            tiles += int(padded.reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK).any(1).any(2).sum())
    return Work(2 * (dim + inputs.v.shape[3]) * batch * alike * elements, batch * alike * tiles)
