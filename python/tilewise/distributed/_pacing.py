"""Which keys each rank reads in each stage.

Ranks meet at every stage, so equal totals of work are not enough: in a plain ring over documents, each step waits for
another busy rank. Here every stage gives every rank the same work. A rank goes round the ring at its own pace, cuts a
shard where its quota ends, and fills up with its own keys, which need no transfer. Under a causal mask that is the
plain ring.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from tilewise.distributed._survey import CHUNK

# Missing a quota by 1 / this is better than a kernel call on a sliver, and so is waiting for 1 / this of the room.
_SLIVER = 6


class Read(NamedTuple):
    reader: int
    owner: int
    tokens: slice  # of the owner's shard. Only those that the reader sees are sent


class _Queue:
    """The chunks of one owner that one reader has yet to read."""

    def __init__(self, work: list[int], seen: list[int], tokens: list[int]) -> None:
        self._work, self._seen, self._tokens = work, seen, tokens  # the sums before each chunk, and after the last
        self._next = 0

    @property
    def work(self) -> int:
        return self._work[-1] - self._work[self._next]

    def take(self, work: int, slack: int, room: int | None = None) -> tuple[slice, int, int] | None:
        """About `work`, in at most `room` seen keys: their span, their work and their number."""
        first, goal = self._next, self._work[self._next] + work
        stop = len(self._work) - 1 if self.work <= work + slack else bisect_left(self._work, goal)
        if room is not None:
            stop = min(stop, bisect_right(self._seen, self._seen[first] + room) - 1)
        if stop <= first or self._work[stop] == self._work[first]:
            return None
        self._next = stop
        span = slice(self._tokens[first], self._tokens[stop])
        return span, self._work[stop] - self._work[first], self._seen[stop] - self._seen[first]


def pace(visits: Tensor, positions: Sequence[Tensor]) -> list[list[Read]]:
    """`visits` are each rank's tiles in each chunk of keys, and `positions` those of each rank's tokens.

    In no stage does a rank receive more keys than the longest shard has, or send twice that: the start of a long
    document has many readers. The first stage and the last read only the ranks' own keys, which hides the first
    transfer and the last return of gradients.
    """
    ranks, room = len(positions), max(map(len, positions))
    at_owners = [_queues_at(visits, own) for own in positions]
    queues = [[at_owner[reader] for at_owner in at_owners] for reader in range(ranks)]
    rings = [[(rank - step) % ranks for step in range(1, ranks)] for rank in range(ranks)]
    rings = [[owner for owner in ring if queues[rank][owner].work] for rank, ring in enumerate(rings)]
    quota = -(-int(visits.sum(1).max()) // ranks)
    slack, done = quota // _SLIVER, [0] * ranks
    stages: list[list[Read]] = []

    def read(reader: int, owner: int, work: int, fits: int | None = None) -> int:
        """Adds to the last stage, and returns how many keys."""
        taken = queues[reader][owner].take(work, slack, fits)
        if taken is None:
            return 0
        stages[-1].append(Read(reader, owner, taken[0]))
        done[reader] += taken[1]
        return taken[2]

    for due in itertools.count(-(-quota // 2), quota):
        if not any(rings):
            break
        stages.append([])
        can_send = [2 * room] * ranks
        for rank, ring in enumerate(rings):
            can_receive = room
            for owner in ring if len(stages) > 1 else ():
                if due - done[rank] <= slack or can_receive * _SLIVER < room:
                    break
                if can_send[owner] * _SLIVER >= room:
                    keys = read(rank, owner, due - done[rank], min(can_receive, can_send[owner]))
                    can_receive, can_send[owner] = can_receive - keys, can_send[owner] - keys
            ring[:] = [owner for owner in ring if queues[rank][owner].work]
            if due - done[rank] > slack:
                read(rank, rank, due - done[rank])
    stages.append([])
    for rank in range(ranks):
        read(rank, rank, queues[rank][rank].work)
    return stages


def _queues_at(visits: Tensor, positions: Tensor) -> list[_Queue]:
    """Each reader's, at the owner of these positions."""
    chunks, counts = (positions // CHUNK).unique_consecutive(return_counts=True)
    work, seen, tokens = (
        pad(x.cumsum(-1), (1, 0)).tolist() for x in (visits[:, chunks], (visits[:, chunks] > 0) * counts, counts)
    )
    return [_Queue(*sums, tokens) for sums in zip(work, seen, strict=True)]
