"""The score terms, each written twice: as a FlexAttention `score_mod` and as tilewise's arguments. They are seeded."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

import tilewise as tw
from tilewise.bench.families import BLOCK, Family

THRESHOLD_NAMES = ("skip_most", "skip_none", "gate_most")
TERM_NAMES = (
    *("key_bias", "trained_key_bias", "trained_bias", "softcap", "alibi", "gate", "trained_gate"),
    *("trained_sinks", "dropout", "dynamic", *THRESHOLD_NAMES),
)

HEAD_AXES = {"bias": 1, "sinks": 0, "alpha": 2, "delta": 2}

_CAP = 30.0
THRESHOLD = 0.01
GAP = 20.0  # between the logits of the keys that matter and of those that a threshold should skip
_TOKENS_PER_KEPT_KEY = 16

Tensors = Mapping[str, Tensor]


class Term(NamedTuple):
    """Both forms take the tensors, since each contestant has its own copies to differentiate."""

    arguments: Callable[[Tensors], dict[str, Any]] = lambda tensors: {}
    score_mod: Callable[..., Tensor] | None = None  # (tensors, scaled score, batch, head, query, key) -> score
    tensors: Tensors = MappingProxyType({})  # by the names of HEAD_AXES
    trained: bool = False  # whether the tensors need gradients
    dropout: float = 0.0  # with seed 0
    family: Family | None = None  # in place of the case's


def term(name: str, q: Tensor, k: Tensor, rng: torch.Generator, *, causal: bool, exact: bool) -> Term:
    """`skip_most` changes q and k in place. `exact` leaves a threshold out, and all else the same."""
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    group, trained = heads // kv_heads, name.startswith("trained_")
    threshold = None if exact else THRESHOLD

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng, device=q.device, dtype=q.dtype)

    def key_bias(t: Tensors, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + t["bias"][b, h // group, j]

    match name.removeprefix("trained_"):
        case "key_bias":
            return Term(
                lambda t: {"bias": t["bias"][:, :, None]}, key_bias, {"bias": random(batch, kv_heads, keys)}, trained
            )
        case "bias":
            bias = random(1, heads, queries, keys)
            return Term(dict, lambda t, score, b, h, i, j: score + t["bias"][0, h, i, j], {"bias": bias}, trained)
        case "softcap":
            return Term(lambda t: {"softcap": _CAP}, lambda t, score, b, h, i, j: _CAP * torch.tanh(score / _CAP))
        case "alibi":
            slopes = torch.exp2(torch.arange(1, heads + 1, device=q.device) * (-8 / heads))
            return Term(
                lambda t: {"alibi_slopes": slopes},
                lambda t, score, b, h, i, j: score - slopes[h] * (i + (keys - queries) - j).abs(),
            )
        case "gate":
            return _gate(random(batch, queries, heads), random(batch, keys, kv_heads), dim)._replace(trained=trained)
        case "sinks":
            return Term(dict, tensors={"sinks": random(heads).float()}, trained=trained)
        case "dropout":
            seed = torch.zeros(1, dtype=torch.int64, device=q.device)
            return Term(lambda t: {"dropout": 0.1, "dropout_seed": seed}, dropout=0.1)
        case "dynamic":
            scores, kept = random(batch, kv_heads, keys), max(1, keys // _TOKENS_PER_KEPT_KEY)
            ends = _evictions(scores, kept)
            return Term(
                lambda t: {"bias": t["bias"][:, :, None], "mask": tw.top_k(t["bias"], kept)},
                key_bias,
                {"bias": scores},
                trained=True,
                family=Family(lambda b, h, i, j: (i >= j) & (i < ends[b, h // group, j]), None, per_head=True),
            )
        case "skip_none":
            return Term(lambda t: {"skip_threshold": threshold})
        case "skip_most":
            # One channel lowers the logits of all keys but the first.
            q[..., 0], k[..., 0] = 8, 0
            k[:, _first_quarter(keys, causal) :, :, 0] = -GAP * math.sqrt(dim) / 8
            return Term(lambda t: {"skip_threshold": threshold})
        case "gate_most":
            alpha, delta = 1 + random(batch, queries, heads).abs(), random(batch, keys, kv_heads)
            delta[:, _first_quarter(keys, causal) :] -= GAP * math.sqrt(dim)
            return _gate(alpha, delta, dim, threshold)
    raise ValueError(f"the term is {name!r}; expected one of {', '.join(TERM_NAMES)}")


def _gate(alpha: Tensor, delta: Tensor, dim: int, threshold: float | None = None) -> Term:
    group, scale = alpha.shape[2] // delta.shape[2], dim**-0.5

    def score_mod(t: Tensors, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        product = t["alpha"][b, i, h].float() * t["delta"][b, j, h // group].float()
        gated: Tensor = score - scale * softplus(-product)  # -softplus(-x) is logsigmoid(x)
        return gated

    return Term(
        lambda t: {"gate": tw.Gate(t["alpha"], t["delta"], threshold=threshold)},
        score_mod,
        {"alpha": alpha, "delta": delta},
    )


def _first_quarter(keys: int, causal: bool) -> int:
    """How many keys, from the first on, take a quarter of the tiles."""
    share = 1 - math.sqrt(0.75) if causal else 0.25
    return max(1, round(keys * share / BLOCK)) * BLOCK


def _evictions(scores: Tensor, kept: int) -> Tensor:
    """The first query that no longer has each key among its `kept` best. By plain counting, in quadratic time."""
    ranks = scores.argsort(descending=True, stable=True).argsort().int()
    ends = []
    for some in ranks.split(max(1, (1 << 27) // ranks.numel()), dim=-1):
        better_so_far = (ranks[..., None, :] < some[..., None]).cumsum(-1, dtype=torch.int32)
        ends.append((better_so_far < kept).sum(-1))
    return torch.cat(ends, dim=-1)
