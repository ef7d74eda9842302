"""One rank's kernel calls and messages in each stage. Every rank derives its own from the same survey."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._mask import Mask
from tilewise.distributed._dealing import Shard
from tilewise.distributed._pacing import Read, pace
from tilewise.distributed._survey import CHUNK, Survey


class Block(NamedTuple):
    """One kernel call."""

    queries: range  # in the sequence
    keys: range
    rows: slice  # in this rank's shard
    columns: slice  # among the keys of its source
    mask: Mask


class Parcel(NamedTuple):
    """Keys of one rank that another sees."""

    peer: int
    tokens: Tensor  # where they are in their owner's shard


class Source(NamedTuple):
    """Keys of one rank, and the calls that read them."""

    blocks: list[Block]
    parcel: Parcel | None = None  # None for the rank's own
    # If a block spans keys that are not sent, the parcel is spread over zeros as long as its owner's shard.
    spread: int | None = None


class Stage(NamedTuple):
    sources: list[Source]
    outgoing: list[Parcel]

    @property
    def incoming(self) -> list[Parcel]:
        return [source.parcel for source in self.sources if source.parcel is not None]


def positions_of(shard: Shard) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in shard or [range(0)]])


def schedule(
    survey: Survey, shards: Sequence[Shard], rank: int, mask_of: Callable[[range, range], Mask], device: torch.device
) -> list[Stage]:
    """All ranks get as many stages, and a parcel is in the same one for both its ends."""
    positions = [positions_of(shard) for shard in shards]
    visits = torch.stack([survey.visits_by(shard) for shard in shards])

    def seen_in(read: Read) -> Tensor:
        chunks = positions[read.owner][read.tokens] // CHUNK
        return visits[read.reader, chunks].nonzero().flatten().add_(read.tokens.start)

    def source(read: Read) -> Source:
        held = positions[read.owner]
        first, last = held[read.tokens][[0, -1]].tolist()
        runs = [range(max(run.start, first), min(run.stop, last + 1)) for run in shards[read.owner]]
        found = list(
            filter(None, itertools.starmap(survey.trimmed, itertools.product(shards[rank], filter(None, runs))))
        )
        parcel, spread = None, None
        if read.owner != rank:
            tokens = seen_in(read)
            parcel, sent = Parcel(read.owner, tokens.to(device)), held[tokens]
            if all(len(sent[_find(keys, sent)]) == len(keys) for _, keys in found):
                held = sent
            else:
                spread = len(held)
        blocks = [Block(*pair, _find(pair[0], positions[rank]), _find(pair[1], held), mask_of(*pair)) for pair in found]
        return Source(blocks, parcel, spread)

    return [
        Stage(
            [source(read) for read in reads if read.reader == rank],
            [Parcel(read.reader, seen_in(read).to(device)) for read in reads if read.owner == rank != read.reader],
        )
        for reads in pace(visits, positions)
    ]


def _find(tokens: range, positions: Tensor) -> slice:
    return slice(*torch.searchsorted(positions, positions.new_tensor([tokens.start, tokens.stop])).tolist())
