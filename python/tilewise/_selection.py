"""Which keys are among the k best, and for how long. Every shape is static, so nothing waits for a GPU.

A key that drops out of the k best so far never returns, so one interval of positions says when it is among them:

1. A key gets in if fewer than k earlier keys rank above it.
2. Once k are in, each key that gets in pushes out the worst. So those that got in leave in the order of their ranks,
   and the n-th worst of them leaves when the (k + n)-th arrives.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_WORD_BYTES = 8


class Stays(NamedTuple):
    """Key j is chosen at positions [begin[..., j], end[..., j]), which is empty if it never is."""

    begin: Tensor
    end: Tensor
    rank: Tensor  # from 0; the keys of earlier runs come first


def best_first(scores: Tensor) -> Tensor:
    """The positions along the last dim, by rank. Ties go to the lower one, and NaN counts as +inf."""
    # A GPU sorts by bits, which would tell apart the signs of NaN and of zero.
    plain = scores.nan_to_num(math.inf, math.inf, -math.inf).add_(0.0).contiguous()
    return plain.sort(dim=-1, descending=True, stable=True).indices


def select(scores: Tensor, k: int, causal: bool, runs: Tensor | None) -> Stays:
    """For scores [B, E, S]. Only keys with the same number in `runs` [B|1, S] compete. The numbers never fall."""
    keys = scores.shape[2]
    block = _block_size(keys)
    extra = -keys % block
    if extra:
        scores = pad(scores, (0, extra), value=-math.inf)
    position = torch.arange(keys + extra, device=scores.device).expand_as(scores)
    by_rank = best_first(scores)
    if runs is None:
        run_begin, run_end = position[..., :1], position.new_full((*scores.shape[:2], 1), keys)
    else:
        runs = torch.cat([runs, runs[:, -1:].expand(-1, extra)], 1)[:, None]
        run_begin, run_end = (torch.searchsorted(runs, runs, right=right).expand_as(scores) for right in (False, True))
        by_rank = by_rank.gather(2, runs.expand_as(scores).gather(2, by_rank).sort(dim=2, stable=True).indices)
    rank = torch.empty_like(by_rank).scatter_(2, by_rank, position)

    # Every key of an earlier run is both earlier and better.
    rivals = _count_earlier_and_better(rank, by_rank, block) if causal else rank
    chosen = (rivals < run_begin + k) & (scores != -math.inf)
    if not causal:
        return Stays(run_begin.expand_as(rank)[..., :keys], (run_end * chosen)[..., :keys], rank[..., :keys])

    # These counts run on from one row to the next, which cancels in their differences.
    arrivals = _running_count(chosen)
    before_run = arrivals.gather(2, run_begin) - chosen.gather(2, run_begin).long()
    worse = arrivals.gather(2, run_end - 1) - _running_count(chosen.gather(2, by_rank)).gather(2, rank)
    pushed_out = torch.searchsorted(arrivals, worse + (before_run + k), right=True)
    return Stays(position[..., :keys], (torch.minimum(pushed_out, run_end) * chosen)[..., :keys], rank[..., :keys])


def _running_count(flags: Tensor) -> Tensor:
    """As one row, since a GPU is slow at scanning a few long ones."""
    return flags.flatten().cumsum(0).view(flags.shape)


def _block_size(keys: int) -> int:
    """Balances the (keys / block)^2 entries of the table below against its keys * block comparisons."""
    words: int = math.ceil(2 * keys ** (1 / 3) / _WORD_BYTES)
    return _WORD_BYTES * min(words, 255)  # a byte holds the sum of that many flags


def _count_earlier_and_better(rank: Tensor, by_rank: Tensor, block: int) -> Tensor:
    """For each key, how many have both a lower position and a lower rank. Both are cut into blocks."""
    *rows, keys = rank.shape
    blocks = keys // block

    # Those in both an earlier and a better block: prefix sums over a table of the keys in each pair of blocks.
    own_block, rank_block = torch.arange(keys, device=rank.device) // block, rank // block
    side = blocks + 1
    table = rank.new_zeros(*rows, side * side, dtype=torch.int32)
    table.scatter_add_(2, rank_block + (own_block * side + side + 1), table.new_ones(()).expand(rank.shape))
    table = table.view(*rows, side, side).cumsum_(3).mT.contiguous().cumsum_(3)
    distant = table.flatten(2).gather(2, own_block.add(rank_block, alpha=side))

    # The others share the key's block of positions or, coming from an earlier one, its block of ranks.
    values = torch.stack([rank, by_rank // block]).int()
    near, close_in_rank = _count_earlier_and_lower(values.view(2, *rows, blocks, block)).flatten(3)
    return distant.add_(near).add_(close_in_rank.gather(2, rank))


def _count_earlier_and_lower(values: Tensor) -> Tensor:
    """Along the last dim, by comparing all pairs. The flags are masked and added eight at a time."""
    block = values.shape[-1]
    earlier = values.new_ones(block, block, dtype=torch.bool).tril_(-1).view(torch.int64)
    lower = (values[..., None, :] < values[..., None]).view(torch.int64)
    return lower.bitwise_and_(earlier).sum(-1, keepdim=True).view(torch.uint8).sum(-1, dtype=torch.int16)
