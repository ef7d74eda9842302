"""Which keys are among the k best, and for how long. Every shape is static, so nothing waits for a GPU.

A key that drops out of the k best so far never returns, so one interval of positions says when it is among them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.backends import native

_MAGNITUDE_BITS, _BITS_OF_INFINITY = 0x7FFF_FFFF, 0x7F80_0000  # of a float32


class Stays(NamedTuple):
    """Key j is chosen at positions [begin[..., j], end[..., j]), which is empty if it never is."""

    begin: Tensor
    end: Tensor
    rank: Tensor  # from 0; the keys of earlier runs come first

    def as_ranges(self, shift: Tensor | int, rows: Tensor | int) -> Tensor:
        """[..., 2]: where each key's rows end and begin, as in column ranges. Position j is row j + shift."""
        bounds = (torch.stack([self.end, self.begin]) + shift).clamp_(min=0).clamp_(max=rows)
        return (bounds * (bounds[0] > bounds[1])).movedim(0, -1)


def best_first(scores: Tensor) -> Tensor:
    """The positions along the last dim, by rank. Ties go to the lower one, and NaN counts as +inf."""
    # A GPU sorts by bits, which would tell apart the signs of NaN and of zero.
    plain = scores.nan_to_num(math.inf, math.inf, -math.inf).add_(0.0).contiguous()
    return plain.sort(dim=-1, descending=True, stable=True).indices


def best_before(scores: Tensor, k: int, ends: Tensor) -> Tensor:
    """The positions of the k best of those below `ends`, in any order, and -1 for each that is lacking.

    `topk` is several times faster than a sort, but breaks ties at will. So it gets integers that never tie: the score
    in the high half and the position in the low one. The scores must therefore fit float32.
    """
    position = torch.arange(scores.shape[2], device=scores.device)
    bits = torch.where(position < ends, scores.float(), -math.inf)
    bits = bits.nan_to_num_(math.inf, math.inf, -math.inf).view(torch.int32)
    demerits = torch.addcmul(position, bits & _MAGNITUDE_BITS, bits.sign(), value=-(1 << 32))
    least, positions = demerits.topk(k, largest=False, sorted=False)
    return positions.masked_fill_(least >= _BITS_OF_INFINITY << 32, -1)


def select(scores: Tensor, k: int, causal: bool, runs: Tensor | None) -> Stays:
    """For scores [B, E, S]. Only keys with the same number in `runs` [B|1, S] compete. The numbers never fall."""
    keys = scores.shape[2]
    position = torch.arange(keys, device=scores.device).expand_as(scores)
    by_rank, bounds = best_first(scores), {}
    if runs is not None:
        runs = runs[:, None].expand_as(scores).contiguous()
        bounds = {"run_begins": torch.searchsorted(runs, runs), "run_ends": torch.searchsorted(runs, runs, right=True)}
        by_rank = by_rank.gather(2, runs.gather(2, by_rank).sort(dim=2, stable=True).indices)
    is_eligible = scores != -math.inf
    if causal:
        ends, rank = native.evictions(k, {"by_rank": by_rank, **bounds})
        return Stays(position, ends * is_eligible, rank)

    run_begin, run_end = bounds.get("run_begins", torch.zeros_like(position)), bounds.get("run_ends", keys)
    rank = torch.empty_like(by_rank).scatter_(2, by_rank, position)
    return Stays(run_begin, ((rank < run_begin + k) & is_eligible) * run_end, rank)
