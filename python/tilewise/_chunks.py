"""Cuts the queries into chunks, and lists the keys that each chunk sees in consecutive slots.

The chunks are packed sequences, and so are their slots. A chunk has as many slots as the head that needs most; in the
other heads, filler takes the rest. Every shape is static, so nothing waits for a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_SPARE_PAIRS_PER_BAG = 32


class Budget(NamedTuple):
    """What the host knows without reading a tensor."""

    chunk: int  # the queries in each chunk, except the last of a sequence
    chunks: int  # at most, in all sequences
    slots: int  # at most, in all chunks
    least_slots: int  # of a chunk, unless its sequence has fewer keys


class Keys(NamedTuple):
    # [3, tokens, entries]: where the rows of its sequence that see each key end and begin, and its rank. Of two keys
    # that one row sees, the one with the lower rank stays no shorter.
    table: Tensor
    ranks: int  # more than any


class Chunks:
    """Tokens count through all sequences. An entry is a head, or a group of heads that see the same keys.

    Attributes:
        cu_seqlens: where the queries of each chunk start, and where its slots do.
        token: [slots, entries], the key in each slot.
        ranges: [1, entries, slots, 2], column ranges within the chunk.
    """

    def __init__(self, keys: Keys, query_origins: Tensor, key_origins: Tensor, budget: Budget) -> None:
        end, begin, _ = keys.table
        (tokens, entries), size = begin.shape, budget.chunk

        def count_to(stop: int) -> Tensor:
            return torch.arange(stop, device=begin.device)

        def find(ends: Tensor, count: int) -> Tensor:
            """Which of the intervals that have these ends holds each of `count` places. The last takes the rest."""
            return torch.searchsorted(ends[:-1], count_to(count), right=True)

        # The chunks, and an empty one after them.
        first_chunk = _starts((query_origins.diff() + (size - 1)) // size)
        sequence = find(first_chunk[1:], budget.chunks + 1)
        first_query = query_origins[sequence].add(count_to(budget.chunks + 1) - first_chunk[sequence], alpha=size)
        first_query = torch.minimum(first_query, query_origins[-1])
        first_key, end_key = key_origins.unfold(0, 2, 1)[sequence[:-1]].unbind(1)

        # A pair for each key and each chunk that sees it, key by key. The budget leaves some pairs spare.
        earliest = begin // size
        self._first_pair = _starts((((end + (size - 1)) // size - earliest) * (end > begin)).flatten())
        key = find(self._first_pair[1:], budget.slots * entries)
        pair = count_to(budget.slots * entries)
        self._spare = pair >= self._first_pair[-1]
        own_chunk = pair + (earliest.flatten() - self._first_pair[:-1])[key]
        of_pair = keys.table.flatten(1)[:, key]
        rows, rank = of_pair[:2].sub_(own_chunk, alpha=size).clamp_(0, size), of_pair[2]

        # A list is the pairs of one chunk and entry. It starts with the keys that the first row sees, best first, and
        # the others follow as they arrive. So most tiles are full or empty, and no later token moves a key to another
        # slot, which would change how earlier rows round.
        first_list = count_to(entries).add(first_chunk[find(key_origins[1:], tokens), None], alpha=entries)
        lists = budget.chunks * entries
        self._list = first_list.flatten()[key].add_(own_chunk, alpha=entries).masked_fill_(self._spare, lists)
        stride = keys.ranks + size
        place = torch.where(rows[1] > 0, rows[1] + keys.ranks, rank).add(self._list, alpha=stride)
        places, self._order = (place.int() if (lists + 1) * stride < 2**31 else place).sort(stable=True)
        list_begins = torch.arange(0, (lists + 1) * stride, stride, dtype=places.dtype, device=begin.device)
        self._first_in_list = torch.searchsorted(places, list_begins)
        lengths = self._first_in_list.diff().view(-1, entries)

        least = (end_key - first_key).clamp_(max=budget.least_slots) * (first_query.diff() > 0)
        first_slot = _starts(torch.maximum(lengths.amax(1), least))
        self.cu_seqlens = first_query, first_slot

        # Filler repeats the first key of its list or, if there is none, some key of the same sequence. So it brings no
        # NaN into a tile that is visited.
        chunk = find(first_slot[1:], budget.slots)
        index = (count_to(budget.slots) - first_slot[chunk])[:, None]
        is_used = index < lengths[chunk]
        sorted_pair = self._first_in_list[:-1].view(-1, entries)[chunk].addcmul_(index, is_used)
        source = self._order[sorted_pair.clamp_(max=len(pair) - 1)]
        self.token = (key[source] // entries).clamp_(first_key[chunk, None], (end_key - 1)[chunk, None])
        self.ranges = (rows[:, source] * is_used).permute(2, 1, 0)[None]

    def bags(self) -> tuple[Tensor, Tensor, Tensor]:
        """The way back, for `embedding_bag`: the slots of each key, as indices into [slots, entries].

        Returns those, where each key's begin, and the beginnings of more bags. They share the spare pairs, which would
        otherwise all fall to one thread.
        """
        pairs, entries = len(self._order), self.token.shape[1]
        count = torch.arange(pairs, device=self._order.device)
        index = torch.empty_like(count).scatter_(0, self._order, count) - self._first_in_list[self._list]
        slot = self.cu_seqlens[1][self._list // entries] + index
        indices = (slot * entries + self._list % entries).masked_fill_(self._spare, 0)
        spare_bags = (count[::_SPARE_PAIRS_PER_BAG] + self._first_pair[-1]).clamp_(max=pairs)
        return indices, self._first_pair[:-1], spare_bags


def _starts(lengths: Tensor) -> Tensor:
    """Of intervals laid end to end, and then the end of the last."""
    return pad(lengths, (1, 0)).cumsum(0)
