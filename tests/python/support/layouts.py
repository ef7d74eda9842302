"""`Masks` for packed sequences, and for slices of a longer one."""

import itertools
from typing import NamedTuple

import torch

from support.known_masks import Masks, along
from support.targets import Size


class Packing(NamedTuple):
    queries: list[int]  # the length of each sequence
    keys: list[int]
    padding: tuple[int, int] = (0, 0)  # queries and keys after the last sequence
    dtype: torch.dtype = torch.int32

    @property
    def cu_seqlens(self):
        return [[0, *itertools.accumulate(lengths)] for lengths in (self.queries, self.keys)]

    def tokens(self, sequence):
        """Its queries and its keys, as two slices."""
        return [slice(origins[sequence], origins[sequence + 1]) for origins in self.cu_seqlens]


class PackedMasks(Masks):
    """The sequences form one batch entry, whose `size` is that of the totals."""

    def __init__(self, packing: Packing, device, seed=0, heads=4, kv_heads=2):
        totals = sum(packing.queries) + packing.padding[0], sum(packing.keys) + packing.padding[1]
        super().__init__(Size(*totals, 1, heads, kv_heads), device, seed)
        self.per_sequence = Size(max(packing.queries), max(packing.keys), len(packing.queries), heads, kv_heads)
        cu_seqlens = (torch.tensor(origins, dtype=packing.dtype, device=device) for origins in packing.cu_seqlens)
        self.layout = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), cu_seqlens, strict=True))

        def describe(lengths, padding):
            """Of each token: its sequence, its position, and whether it is real. Padding poses as the first token."""
            real = [(sequence, position, 1) for sequence, length in enumerate(lengths) for position in range(length)]
            return torch.tensor(real + [(0, 0, 0)] * padding, device=device).unbind(1)

        of_query, i, real_query = describe(packing.queries, packing.padding[0])
        of_key, j, real_key = describe(packing.keys, packing.padding[1])
        queries, keys = (torch.tensor(lengths, device=device) for lengths in (packing.queries, packing.keys))
        own_key = i + (keys - queries)[of_query]

        self.b, self.i, self.j = along(2, of_query), along(2, i), along(3, j)
        self.d = along(2, own_key) - self.j
        self.is_padding = along(2, real_query == 0)
        self.same_sequence = (self.b == along(3, of_key)) & along(2, real_query == 1) & along(3, real_key == 1)
        self.own_columns = (self.layout["cu_seqlens_k"][of_query] + own_key).clamp(0, self.size.keys - 1)
        self.highest_bound = queries[of_key, None].cpu()


class SlicedMasks(Masks):
    """`size` is that of the slices, and the masks' tensors are those of a sequence of `length` tokens."""

    def __init__(self, size: Size, q_offset, k_offset, length, device, seed=0):
        super().__init__(size, device, seed)
        self.per_token = self.per_sequence = size._replace(queries=length, keys=length)
        self.layout = {"q_offset": q_offset, "k_offset": k_offset}
        self.i, self.j = self.i + q_offset, self.j + k_offset
        self.d = self.i - self.j
        self.rows = self.own_columns = self.i.flatten()
        self.columns = self.j.flatten()
        self.highest_bound = torch.tensor(length)
