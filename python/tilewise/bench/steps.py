"""The steps of a server, each written twice: as tilewise's arguments and as what the queries see. They are seeded."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import tilewise as tw
from tilewise.bench.case import Case
from tilewise.bench.families import BLOCK
from tilewise.bench.precision import Precision, dtype_to_draw, store
from tilewise.bench.terms import GAP, THRESHOLD, Tensors, Term, term

STEP_NAMES = (
    *("plain", "uncached", "uneven", "packed", "mixed", "append", "mla"),
    *("window", "head_windows", "blocks", "tree", "top_k", "indices", "head_indices", "terms", "skip_most"),
)

_SHORT_SEQUENCE = 1000
_CHOSEN_KEYS = 2048
_KEYS_PER_VISIBLE = 8
# So few keys would stay in L2 from one call to the next, so successive calls choose others.
_DRAWS = 8


class Feature(NamedTuple):
    """What a step adds to causal attention over a cache."""

    draws: Sequence[Mapping[str, Any]] = (MappingProxyType({}),)  # tilewise's arguments, for one call after another
    keep: Tensor | None = None  # what the last of them leaves visible: bool [B|1, Hkv|1, Sq|1, Sk]
    term: Term = Term()
    share_of_values: float = 1.0  # of the visible keys, those whose value is needed


class Step(NamedTuple):
    """Tensors are [tokens, heads, head dim], with one sequence after another."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: list[int]
    lengths: list[int]
    feature: Feature
    precision: Precision

    @staticmethod
    def random(case: Case) -> "Step":
        rng = torch.Generator(case.device).manual_seed(0)
        queries, lengths = [case.queries] * case.batch, [case.seq_len] * case.batch
        if case.step == "uneven":
            lengths[1:] = [max(case.queries, min(_SHORT_SEQUENCE, case.seq_len // 2))] * (case.batch - 1)
        if case.step == "mixed":
            queries[:-1] = [1] * (case.batch - 1)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=rng, device=case.device, dtype=dtype_to_draw(case.dtype))

        q, k = random(sum(queries), case.n_heads, case.d_head), random(sum(lengths), case.kv_heads, case.d_head)
        v = k[..., : case.value_dim] if case.step == "mla" else random(*k.shape[:2], case.value_dim)
        feature = _feature(case, q, k, rng)
        q, k, v, precision = store(q, k, v, case.dtype, case.kv_dtype, case.out_dtype)
        return Step(q, k, v, queries, lengths, feature, precision)

    def copied(self) -> "Step":
        is_latent = self.v.data_ptr() == self.k.data_ptr()
        k = self.k.clone()
        return self._replace(k=k, v=k[..., : self.v.shape[-1]] if is_latent else self.v.clone())

    def visible(self, sequence: int, rows: Tensor) -> Tensor:
        """Bools [Hkv|1, rows, Sk]."""
        keys, keep = self.lengths[sequence], self.feature.keep
        causal = torch.arange(keys, device=rows.device) <= rows[None, :, None] + (keys - self.queries[sequence])
        return causal if keep is None else causal & keep[sequence % len(keep), :, rows % keep.shape[2]]


def _feature(case: Case, q: Tensor, k: Tensor, rng: torch.Generator) -> Feature:
    """A step that has one also has sequences of equal length."""
    batch, kv_heads, queries, keys = case.batch, case.kv_heads, case.queries, case.seq_len
    chosen = max(1, min(_CHOSEN_KEYS, keys // _KEYS_PER_VISIBLE))
    j = torch.arange(keys, device=q.device)

    def distance() -> Tensor:
        return j[keys - queries :].view(1, 1, -1, 1) - j

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=rng, device=q.device)

    def marked(indices: Tensor) -> Tensor:
        return indices.new_zeros((*indices.shape[:-1], keys), dtype=torch.bool).scatter_(-1, indices.long(), True)

    match "window" if case.window_size else case.step:
        case "window":
            left = case.window_size - 1 if case.window_size else keys // _KEYS_PER_VISIBLE
            return Feature([{"mask": tw.window(left)}], distance() <= left)
        case "head_windows":
            sizes = tw.partition_windows(keys, kv_heads, near=min(1024, chosen), device=q.device)
            (sink, width, gap, near), d = sizes.T[..., None, None], distance()
            keep = (j < sink) | (d < near) | ((near + gap <= d) & (d < near + gap + width))
            return Feature([{"mask": tw.head_windows(sizes)}], keep)
        case "blocks":
            blocks = uniform(batch, kv_heads, 1, -(-keys // BLOCK)) < 1 / _KEYS_PER_VISIBLE
            blocks[..., 0] = True
            mask = tw.blocks(blocks, (queries, BLOCK))
            return Feature([{"mask": mask if queries == 1 else mask & tw.causal()}], blocks[..., j // BLOCK])
        case "tree":
            # In a binary tree whose nodes are numbered from 1, an ancestor's number is a prefix of the node's.
            node = torch.arange(1, queries + 1, device=q.device)
            ancestors = torch.stack([node[:, None] >> up == node for up in range(queries.bit_length())]).any(0)
            keep = pad(ancestors, (keys - queries, 0), value=True)
            return Feature([{"mask": tw.tree(ancestors[None])}], keep[None, None])
        case "top_k":
            draws = [uniform(batch, kv_heads, keys) for _ in range(_DRAWS)]
            so_far = draws[-1][:, :, None].masked_fill(distance() < 0, -math.inf)
            best = so_far.argsort(descending=True, stable=True)[..., :chosen]
            return Feature([{"mask": tw.top_k(scores, chosen)} for scores in draws], marked(best))
        case "indices" | "head_indices":
            entries = kv_heads if case.step == "head_indices" else 1
            draws = [uniform(batch, entries, 1, keys).topk(chosen).indices.int() for _ in range(_DRAWS)]
            return Feature([{"kv_indices": indices} for indices in draws], marked(draws[-1]))
        case "terms":
            q, k = (torch.unflatten(x, 0, (batch, -1)) for x in (q, k))
            names = "softcap", "key_bias", "alibi", "sinks"
            together = _one_after_another([term(name, q, k, rng, causal=True, exact=False) for name in names])
            return Feature([together.arguments(together.tensors)], term=together)
        case "skip_most":
            # The keys that matter recur, since a part of a split sequence can compare only its own.
            matters = j // BLOCK % _KEYS_PER_VISIBLE == 0
            q[..., 0] = 8
            k[..., 0] = torch.where(matters, 0, -GAP * math.sqrt(case.d_head) / 8).repeat(batch)[:, None]
            return Feature([{"skip_threshold": THRESHOLD}], share_of_values=matters.float().mean().item())
    return Feature()


def _one_after_another(terms: Sequence[Term]) -> Term:
    score_mods: list[Callable[..., Tensor]] = [each.score_mod for each in terms if each.score_mod]
    tensors = {name: x for each in terms for name, x in each.tensors.items()}

    def arguments(_: Tensors) -> dict[str, Any]:
        return {name: x for each in terms for name, x in each.arguments(each.tensors).items()}

    def score_mod(t: Tensors, score: Tensor, *place: Tensor) -> Tensor:
        for modify in score_mods:
            score = modify(t, score, *place)
        return score

    return Term(arguments, score_mod, tensors)
