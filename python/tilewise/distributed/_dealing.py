"""Deals chunks of queries to ranks, so that each gets the same number of them and the same work.

Lay the chunks on a circle, and slide an arc of one rank's length around it. The arc's work averages one rank's share,
and changes by at most a chunk's work at each step, so somewhere it is that share. A rank takes that arc, and the circle
closes behind it. Each rank thus adds at most two cuts, which keeps the kernel calls few and large. Under a causal mask
this gives the zigzag order of ring attention.

Where a rank has so few chunks that one is a large part of its work, swaps of single chunks do the rest.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise.distributed._survey import tokens_of

Shard = tuple[range, ...]  # a rank's tokens: rising, and neither empty nor adjacent

# One cut is worth missing a rank's share of the work by 1 / this.
_CUTS_PER_SHARE = 200
# A rank with more work than this, in hundredths of a share, swaps chunks. It tries its heaviest ones.
_MOST_WORK, _CANDIDATES = 105, 64


def deal(work: Tensor, length: int, ranks: int) -> list[Shard]:
    """`work` has an int64 for each chunk. Integers make every machine deal alike."""
    left, owners = torch.arange(len(work), device="cpu"), torch.empty_like(work)
    for rank in range(ranks):
        count = -(-len(left) // (ranks - rank))
        if count < len(left):
            left = left.roll(-_best_start(work, left, count, ranks - rank))
        owners[left[:count]] = rank
        left = left[count:].sort().values
    for _ in range(2 * ranks):
        if not _relieve_busiest(work, owners, ranks):
            break
    return [_as_shard((owners == rank).nonzero().flatten(), length) for rank in range(ranks)]


def contiguous(lengths: Sequence[int]) -> list[Shard]:
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [(range(start, stop),) if start < stop else () for start, stop in edges]


def _best_start(work: Tensor, left: Tensor, count: int, ranks: int) -> int:
    """Where among the chunks `left` an arc of `count` comes closest to 1 / `ranks` of their work."""
    own = work[left]
    total = own.sum()
    before = torch.cat([own.new_zeros(1), own, own[: count - 1]]).cumsum(0)
    misses = ((before[count:] - before[:-count]) * ranks - total).abs()
    is_uncut = (left - left.roll(1) == 1).long()
    new_cuts = is_uncut + is_uncut.roll(-count)
    return int((misses * _CUTS_PER_SHARE + new_cuts * total).argmin())


def _relieve_busiest(work: Tensor, owners: Tensor, ranks: int) -> bool:
    """Makes the best swap, if one is needed and helps."""
    loads = work.new_zeros(ranks).index_add_(0, owners, work)
    most, busiest = loads.max(0)
    if most * ranks * 100 <= work.sum() * _MOST_WORK:
        return False
    own = (owners == busiest).nonzero().flatten()
    own = own[work[own].argsort(descending=True, stable=True)[:_CANDIDATES]]
    moved = work[own, None] - work
    after = torch.maximum(most - moved, loads[owners] + moved)
    if after.min() >= most:
        return False
    given, taken = divmod(int(after.argmin()), len(work))
    owners[own[given]] = owners[taken]
    owners[taken] = busiest
    return True


def _as_shard(chunks: Tensor, length: int) -> Shard:
    runs = chunks.tensor_split((chunks.diff() > 1).nonzero().flatten() + 1)
    return tuple(tokens_of(range(int(run[0]), int(run[-1]) + 1), range(length)) for run in runs if len(run))
