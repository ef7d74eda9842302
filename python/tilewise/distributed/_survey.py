"""Which tiles a mask's plan visits, in a form whose size is linear in the length for bands and documents."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise import _core
from tilewise._layout import BATCHED, Shape
from tilewise._mask import Mask

CHUNK = 128  # tokens: a side of the tiles of a plan on the host


def chunks_of(tokens: range) -> range:
    return range(tokens.start // CHUNK, -(-tokens.stop // CHUNK))


def tokens_of(chunks: range, within: range) -> range:
    return range(max(chunks.start * CHUNK, within.start), min(chunks.stop * CHUNK, within.stop))


class Survey:
    """Of an evaluated mask on the CPU. It counts the tiles of each batch entry and head in which the mask differs."""

    def __init__(self, mask: Mask, shape: Shape) -> None:
        self.length, self.chunks = shape.keys, len(chunks_of(range(shape.keys)))
        found = _core.HostMask(mask, shape, BATCHED).runs()
        runs = torch.frombuffer(found, dtype=torch.int32) if found else torch.empty(0, dtype=torch.int32, device="cpu")
        first_query, _, first_key, keys = runs.view(-1, 4).unbind(1)
        # In run n, chunk rows[n] of the queries sees the chunks of keys from begins[n] up to ends[n].
        self._rows, order = (first_query // CHUNK).sort()
        self._begins, self._ends = (first_key // CHUNK)[order], (first_key + keys + CHUNK - 1)[order] // CHUNK

    def work(self) -> Tensor:
        """How many tiles each chunk of queries visits."""
        return self._zeros(self.chunks).index_add_(0, self._rows, (self._ends - self._begins).long())

    def visits_by(self, queries: Sequence[range]) -> Tensor:
        """How many tiles these queries visit in each chunk of keys."""
        changes = self._zeros(self.chunks + 1)
        for _, begins, ends in map(self._runs_of, queries):
            changes += begins.bincount(minlength=len(changes)) - ends.bincount(minlength=len(changes))
        return changes.cumsum(0)[:-1]

    def trimmed(self, queries: range, keys: range) -> tuple[range, range] | None:
        """The smallest rectangle around the visited tiles of this one, if it has any."""
        rows, begins, ends = self._runs_of(queries)
        inside = (begins < chunks_of(keys).stop) & (ends > chunks_of(keys).start)
        if not inside.any():
            return None
        rows = rows[inside]
        return (
            tokens_of(range(int(rows[0]), int(rows[-1]) + 1), queries),
            tokens_of(range(int(begins[inside].min()), int(ends[inside].max())), keys),
        )

    def _runs_of(self, queries: range) -> tuple[Tensor, Tensor, Tensor]:
        chunks = chunks_of(queries)
        own = slice(*torch.searchsorted(self._rows, self._rows.new_tensor([chunks.start, chunks.stop])).tolist())
        return self._rows[own], self._begins[own], self._ends[own]

    def _zeros(self, count: int) -> Tensor:
        return self._rows.new_zeros(count, dtype=torch.int64)
