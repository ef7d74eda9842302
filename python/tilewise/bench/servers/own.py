"""tilewise's calls over a cache."""

import itertools
import math
from functools import partial
from typing import Any

import torch

import tilewise as tw
from tilewise.bench.case import Case
from tilewise.bench.precision import dtype_to_draw
from tilewise.bench.servers.cache import Server, batched, cache
from tilewise.bench.steps import Step


def step_calls(case: Case, step: Step) -> list[partial[Any]]:
    """One for each of the step's draws."""
    integers = partial(torch.tensor, dtype=torch.int32, device=case.device)
    k, v, table = cache(case, step)
    q, lengths = step.q, integers(step.lengths)
    given: dict[str, Any] = {"page_table": table, "deterministic": case.deterministic, "backend": case.device}
    if case.step != "uncached":
        given["kv_lengths"] = lengths
    if case.queries > 1:
        given["mask"] = tw.causal()
    if case.step in ("packed", "mixed"):
        given["cu_seqlens_q"] = integers([0, *itertools.accumulate(step.queries)])
    else:
        q = batched(q, case)
    return [
        partial(tw.attention, q, k, v, **(given | dict(draw)), **step.precision.arguments)
        for draw in step.feature.draws
    ]


def tilewise(case: Case, step: Step) -> Server:
    calls = step_calls(case, step)
    if case.step != "append":
        return Server(calls, lambda out: out.flatten(0, -3))

    (_, k, v), lengths, table = calls[0].args, calls[0].keywords["kv_lengths"], calls[0].keywords["page_table"]
    new = [batched(x, case)[:, -case.queries :].clone() for x in (step.k, step.v)]
    append = partial(tw.append_kv, k, v, kv_lengths=lengths - case.queries, page_table=table)
    if step.precision.descale:
        new = [step.precision.real(name, x).to(dtype_to_draw(case.dtype)) for name, x in zip("kv", new, strict=True)]
        append = partial(append, descale=step.precision.descale[1:])
    append(*(torch.full_like(x, math.nan) for x in new))
    return Server([partial(append, *new)], lambda _: calls[0]().flatten(0, 1))
