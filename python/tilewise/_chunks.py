"""The keys that each chunk of queries sees, in consecutive slots. src/mask/chunks.h has the steps, and what they mean.

PyTorch lends them its memory, its scan and its sort. Every shape is static, so nothing waits for a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.backends import native

_SPARE_PAIRS_PER_BAG = 32


class Budget(NamedTuple):
    """What the host knows without reading a tensor."""

    chunk: int  # the queries in each chunk, except the last of a sequence
    chunks: int  # at most, in all sequences
    slots: int  # at most, in all chunks
    least_slots: int  # of a chunk, unless its sequence has fewer keys


class Keys(NamedTuple):
    table: Tensor  # int32 [3, tokens, entries]: where the rows that see each key end and begin, and its rank
    ranks: int  # more than any


class Chunks:
    """Tokens count through all sequences. An entry is a head, or a group of heads that see the same keys.

    Attributes:
        cu_seqlens: where the queries of each chunk start, and where its slots do.
        token: [slots, entries], the key in each slot.
        ranges: [1, entries, slots, 2], column ranges within the chunk.
    """

    def __init__(self, keys: Keys, query_origins: Tensor, key_origins: Tensor, budget: Budget) -> None:
        (_, tokens, entries), sequences = keys.table.shape, len(query_origins) - 1
        pairs, lists = budget.slots * entries, budget.chunks * entries
        are_wide = (lists + 1) * (keys.ranks + budget.chunk) >= 1 << 31

        def new(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return keys.table.new_empty(shape, dtype=dtype)

        self.cu_seqlens = new(budget.chunks + 1), new(budget.chunks + 1)
        self.token = new(budget.slots, entries)
        self.ranges = new(1, entries, budget.slots, 2, dtype=torch.int32)
        self._first_pairs, self._slots_of_pairs = new(tokens * entries + 1), new(pairs)
        self._first_chunks = new(sequences + 1)
        arrays = {
            "keys": keys.table,
            "query_origins": query_origins,
            "key_origins": key_origins,
            "first_chunks": self._first_chunks,
            "first_pairs": self._first_pairs,
            "places": new(pairs, dtype=torch.int64 if are_wide else torch.int32),
            "first_in_lists": new(lists + 1),
            "first_queries": self.cu_seqlens[0],
            "first_slots": self.cu_seqlens[1],
            "tokens": self.token,
            "ranges": self.ranges,
            "slots_of_pairs": self._slots_of_pairs,
        }
        sizes = sequences, tokens, entries, keys.ranks, *budget

        native.chunk_steps(["cut_queries", "count_pairs"], sizes, arrays)
        self._first_pairs.cumsum_(0)
        native.chunk_steps(["place_pairs"], sizes, arrays)
        arrays["places"], arrays["order"] = arrays["places"].sort(stable=True)
        native.chunk_steps(["find_lists", "deal_slots", "fill_slots"], sizes, arrays)

    def sequences(self) -> Tensor:
        """[chunks]: the one that each belongs to. Spare chunks, which have no queries, count towards the last."""
        chunks = torch.arange(len(self.cu_seqlens[0]) - 1, device=self.token.device)
        return torch.searchsorted(self._first_chunks[1:-1], chunks, right=True)

    def bags(self) -> tuple[Tensor, Tensor, Tensor]:
        """The way back, for `embedding_bag`: the slots of each key, as indices into [slots, entries].

        Returns those, where each key's begin, and the beginnings of more bags. They share the spare pairs, which would
        otherwise all fall to one thread.
        """
        pairs = len(self._slots_of_pairs)
        spare_bags = torch.arange(0, pairs, _SPARE_PAIRS_PER_BAG, device=self.token.device).add_(self._first_pairs[-1])
        return self._slots_of_pairs, self._first_pairs[:-1], spare_bags.clamp_(max=pairs)
