"""The contestants in a step: each lays the keys out in a cache of its own, and binds its calls to that."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilewise as tw
from tilewise.bench.case import Case
from tilewise.bench.precision import dtype_to_draw
from tilewise.bench.providers import require_one_dtype
from tilewise.bench.steps import Step

_SDPA_BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "sdpa": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}


class Server(NamedTuple):
    calls: Sequence[Callable[[], Any]]  # what is timed
    output: Callable[[Any], Tensor]  # [queries, H, Dv] from what the last call returned


def formulations(name: str, case: Case, step: Step) -> dict[str, Callable[[], Server]]:
    """The ways in which a provider can serve the step, by a description of each."""
    if name == "tilewise":
        return {"": partial(_tilewise, case, step)}
    return {
        f"{'heads' if heads_first else 'tokens'} first, {'group as queries' if folded else 'enable_gqa'}": partial(
            _peer, name, case, step, heads_first, folded
        )
        for heads_first, folded in itertools.product((True, False), repeat=2)
    }


def step_calls(case: Case, step: Step) -> list[partial[Any]]:
    """tilewise's, one for each of the step's draws."""
    integers = partial(torch.tensor, dtype=torch.int32, device=case.device)
    k, v, table = _cache(case, step)
    q, lengths = step.q, integers(step.lengths)
    given: dict[str, Any] = {"page_table": table, "deterministic": case.deterministic, "backend": case.device}
    if case.step != "uncached":
        given["kv_lengths"] = lengths
    if case.queries > 1:
        given["mask"] = tw.causal()
    if case.step in ("packed", "mixed"):
        given["cu_seqlens_q"] = integers([0, *itertools.accumulate(step.queries)])
    else:
        q = torch.unflatten(q, 0, (case.batch, -1))
    return [
        partial(tw.attention, q, k, v, **(given | dict(draw)), **step.precision.arguments)
        for draw in step.feature.draws
    ]


def _tilewise(case: Case, step: Step) -> Server:
    calls = step_calls(case, step)
    if case.step != "append":
        return Server(calls, lambda out: out.flatten(0, -3))

    (_, k, v), lengths, table = calls[0].args, calls[0].keywords["kv_lengths"], calls[0].keywords["page_table"]
    new = [torch.unflatten(x, 0, (case.batch, -1))[:, -case.queries :].clone() for x in (step.k, step.v)]
    append = partial(tw.append_kv, k, v, kv_lengths=lengths - case.queries, page_table=table)
    if step.precision.descale:
        new = [step.precision.real(name, x).to(dtype_to_draw(case.dtype)) for name, x in zip("kv", new, strict=True)]
        append = partial(append, descale=step.precision.descale[1:])
    append(*(torch.full_like(x, math.nan) for x in new))
    return Server([partial(append, *new)], lambda _: calls[0]().flatten(0, 1))


def _cache(case: Case, step: Step) -> tuple[Tensor, Tensor, Tensor | None]:
    """k, v and the page table. Pages lie in shuffled order, and unused slots hold NaN."""
    if case.page_size is None and len(set(step.lengths)) == 1:
        return torch.unflatten(step.k, 0, (case.batch, -1)), torch.unflatten(step.v, 0, (case.batch, -1)), None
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
        pool = x.new_full((pages * size, *x.shape[1:]), math.nan)
        pool.view(torch.uint8).index_copy_(0, slots, x.view(torch.uint8))  # PyTorch has no such kernel for float8
        return torch.unflatten(pool, 0, (pages, size))

    k = stored(step.k)
    v = k[..., : case.value_dim] if case.step == "mla" else stored(step.v)
    return k, v, table if case.page_size else None


def _peer(name: str, case: Case, step: Step, heads_first: bool, folded: bool) -> Server:
    """`folded` passes the heads that share a head of k as that head's queries, which then share one read of it."""
    if name not in _SDPA_BACKENDS or case.step != "plain" or case.queries > 1 or case.page_size:
        raise NotImplementedError("it is timed only for one plain query on a contiguous cache")
    require_one_dtype(case)
    if name != "sdpa" and case.device != "cuda":
        raise NotImplementedError("it needs a GPU")
    k, v = (torch.unflatten(x, 0, (case.batch, -1)).transpose(1, 2) for x in (step.k, step.v))
    if heads_first:
        k, v = k.contiguous(), v.contiguous()
    q = step.q.view(case.batch, case.kv_heads if folded else case.n_heads, -1, case.d_head)

    def attend() -> Tensor:
        with sdpa_kernel(_SDPA_BACKENDS[name]):
            return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])

    return Server([attend], lambda out: out.flatten(1, 2))
