"""What the contestants in a step share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.bench.case import Case
from tilewise.bench.steps import Step


class Server(NamedTuple):
    calls: Sequence[Callable[[], Any]]  # what is timed
    output: Callable[[Any], Tensor]  # [queries, H, Dv] from what the last call returned


def batched(tokens: Tensor, case: Case) -> Tensor:
    return torch.unflatten(tokens, 0, (case.batch, -1))


def cache(case: Case, step: Step, unused: float = math.nan) -> tuple[Tensor, Tensor, Tensor | None]:
    """k, v and the page table. Pages lie in shuffled order."""
    if case.page_size is None and len(set(step.lengths)) == 1:
        return batched(step.k, case), batched(step.v, case), None
    size = case.page_size or case.seq_len
    j = torch.arange(case.seq_len, device=case.device)
    is_token = j < torch.tensor(step.lengths, device=case.device)[:, None]
    is_page = is_token[:, ::size]
    pages = int(is_page.sum())
    numbers = (
        torch.randperm(pages, generator=torch.Generator().manual_seed(0)) if case.page_size else torch.arange(pages)
    )
    table = torch.full_like(is_page, -1, dtype=torch.int32).masked_scatter_(is_page, numbers.int().to(case.device))
    slots = (table[:, j // size].long() * size + j % size)[is_token]

    def stored(x: Tensor) -> Tensor:
        pool = x.new_full((pages * size, *x.shape[1:]), unused)
        pool.view(torch.uint8).index_copy_(0, slots, x.view(torch.uint8))  # PyTorch has no such kernel for float8
        return torch.unflatten(pool, 0, (pages, size))

    k = stored(step.k)
    v = k[..., : case.value_dim] if case.step == "mla" else stored(step.v)
    return k, v, table if case.page_size else None
