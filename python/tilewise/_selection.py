"""Which keys are among the k best, and for how long. Every shape is static, so nothing waits for a GPU.

A key that drops out of the k best so far never returns, so one interval of positions says when it is among them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.backends import native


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
