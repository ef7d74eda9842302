"""Modules that learn what to attend to."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from tilewise._arguments import require_count, require_like, require_tensor, wrong_type
from tilewise._call import dtype_of_sums
from tilewise._precision import FLOAT8, Descale
from tilewise._selection import best_first
from tilewise.caches import append_kv
from tilewise.functional import attention
from tilewise.masks import top_k

__all__ = ["DynamicMaskAttention", "DynamicMaskCache"]


class DynamicMaskCache:
    """What one layer remembers while it decodes. It starts empty, and never holds more than the layer's budget.

    A key that drops out of the best never returns, so only the best are kept, each head's own in their order.

    Attributes:
        length: the tokens seen so far, and so the position of the next.
        held: None, or keys [B, n, Hkv, D], values [B, n, Hkv, Dv] and scores [B, Hkv, n].
    """

    def __init__(self) -> None:
        self.length = 0
        self.held: tuple[Tensor, Tensor, Tensor] | None = None

    def _followed_by(self, k: Tensor, v: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.held is None:
            return k, v, scores
        keys, values, held_scores = self.held
        for name, new, old in (("k", k, keys), ("v", v, values)):
            require_like(
                f"{name}, to follow the cache,", new, (len(old), new.shape[1], *old.shape[2:]), old.dtype, old.device
            )
        return torch.cat([keys, k], 1), torch.cat([values, v], 1), torch.cat([held_scores, scores], 2)

    def _keep_best(self, k: Tensor, v: Tensor, scores: Tensor, budget: int) -> None:
        best = best_first(scores.detach())[..., :budget].sort().values
        batch, head = (torch.arange(size, device=best.device) for size in best.shape[:2])
        rows = batch[:, None, None], best.mT, head
        self.held = k[rows], v[rows], scores.gather(2, best)


class DynamicMaskAttention(torch.nn.Module):
    """Causal attention in which each query sees the `budget` keys that score best, with their scores as a bias.

    A key's score for each key head is `A * softplus(proj(v with heads joined))`. The projections that make q, k and v,
    and any rotary embedding, are the caller's.
    """

    def __init__(
        self,
        kv_heads: int,
        value_dim: int,
        budget: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.kv_heads = require_count("kv_heads", kv_heads, least=1)
        self.value_dim = require_count("value_dim", value_dim, least=1)
        self.budget = require_count("budget", budget, least=1)
        self.proj = torch.nn.Linear(self.kv_heads * self.value_dim, self.kv_heads, device=device, dtype=dtype)
        self.A = torch.nn.Parameter(torch.ones(self.kv_heads, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        self.proj.reset_parameters()
        torch.nn.init.ones_(self.A)

    def extra_repr(self) -> str:
        return f"kv_heads={self.kv_heads}, value_dim={self.value_dim}, budget={self.budget}"

    def scores(self, v: Tensor) -> Tensor:
        """Float32 [B, Hkv, Sk] of v [B, Sk, Hkv, Dv]; of packed v [total, Hkv, Dv], [1, Hkv, total]."""
        if require_tensor("v", v).dim() not in (3, 4) or v.shape[-2:] != (self.kv_heads, self.value_dim):
            heads = f"{self.kv_heads}, {self.value_dim}"
            raise ValueError(f"v has shape {list(v.shape)}; expected [B, Sk, {heads}] or, packed, [total, {heads}]")
        if not v.is_floating_point():
            raise wrong_type("v", v, "floats")
        if v.dtype in FLOAT8:
            raise wrong_type("v", v, "its values before quantizing, since scores know no descale")
        joined, sums = (v if v.dim() == 4 else v[None]).flatten(2), dtype_of_sums(v.dtype)

        def computed_in(dtype: torch.dtype) -> Tensor:
            projected = linear(joined.to(dtype), self.proj.weight.to(dtype), self.proj.bias.to(dtype))
            wide = dtype_of_sums(dtype)  # a score may be too large for float16
            return (self.A.to(wide)[:, None] * softplus(projected.mT.contiguous().to(wide))).to(sums)

        # How a product rounds depends on its number of rows. Rounded from float64, equal values still tie, whether
        # they came in a prefill or one by one. The gradient needs no such care, and so no wide copy is kept for it.
        with torch.no_grad():
            scores = computed_in(torch.float64)
        if torch.is_grad_enabled():
            rough = computed_in(v.dtype)
            scores = scores + (rough - rough.detach())
        return scores

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        keep: Tensor | None = None,
        documents: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: DynamicMaskCache | None = None,
        scores: Tensor | None = None,
        kv_lengths: Tensor | None = None,
        page_table: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        descale: Descale = None,
        out_dtype: torch.dtype | None = None,
        deterministic: bool = False,
        backend: str = "auto",
    ) -> Tensor:
        """The output [B, Sq, H, Dv]. Arguments that `attention` also has mean the same.

        Args:
            keep: bool [B, Sk], False at padding, which then takes none of the budget.
            documents: integers [B|1, Sk]. Each run of equal ids is attended to as if it were alone.
            cu_seqlens: of both queries and keys, for packed sequences. With `kv_lengths`, of the queries alone.
            cache: holds the earlier tokens, and takes in these. q, k, v and `keep` then cover only the new ones.
            scores: [B, Hkv, Sk] in place of `self.scores(v)`. With `kv_lengths` or `page_table`, k and v are caches,
                and these are the scores that `append` has stored.
        """
        is_cached = kv_lengths is not None or page_table is not None
        if cache is not None and (is_cached or scores is not None):
            raise ValueError("cache is given with scores, kv_lengths or page_table; expected one kind of cache")
        if is_cached and scores is None:
            raise ValueError("scores is None with kv_lengths or page_table; expected the tensor that `append` fills")
        scores = self.scores(v) if scores is None else self._require_scores(scores)
        if keep is not None:
            require_like("keep", keep, (len(scores), scores.shape[2]), torch.bool, scores.device)
            scores = scores.masked_fill(~keep[:, None], -math.inf)
        new_tokens = scores.shape[2]
        if cache is not None:
            _check_decoding(cache, q, k, v, documents is not None or cu_seqlens is not None)
            k, v, scores = cache._followed_by(k, v, scores)
        out = attention(
            q,
            k,
            v,
            mask=top_k(scores, self.budget, documents=documents),
            bias=scores[:, :, None],
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            cu_seqlens_q=cu_seqlens,
            cu_seqlens_k=None if is_cached else cu_seqlens,
            kv_lengths=kv_lengths,
            page_table=page_table,
            descale=descale,
            out_dtype=out_dtype,
            deterministic=deterministic,
            backend=backend,
        )
        if cache is not None:
            cache._keep_best(k, v, scores, self.budget)
            cache.length += new_tokens
        return out

    def append(
        self,
        k_cache: Tensor,
        v_cache: Tensor,
        scores: Tensor,
        k: Tensor,
        v: Tensor,
        kv_lengths: Tensor,
        page_table: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        descale: Descale = None,
    ) -> None:
        """`append_kv`, which also writes the new tokens' scores to float32 [B, Hkv, longest length], never paged."""
        with torch.no_grad():
            new = self.scores(v)
        sequences = require_tensor("kv_lengths", kv_lengths).numel()
        shape = sequences, self.kv_heads, self._require_scores(scores).shape[2]
        require_like("scores", scores, shape, new.dtype, new.device)
        append_kv(k_cache, v_cache, k, v, kv_lengths, page_table, cu_seqlens, descale)
        # As keys of head dim 1, with values that are the same tensor.
        held, new = scores.mT[..., None], (new if v.dim() == 4 else new[0]).mT[..., None]
        append_kv(held, held, new, new, kv_lengths, cu_seqlens=cu_seqlens)

    def _require_scores(self, scores: Tensor) -> Tensor:
        if require_tensor("scores", scores).dim() != 3 or scores.shape[1] != self.kv_heads:
            raise ValueError(f"scores has shape {list(scores.shape)}; expected [B, {self.kv_heads}, Sk]")
        return scores


def _check_decoding(cache: object, q: Tensor, k: Tensor, v: Tensor, is_packed: bool) -> None:
    if not isinstance(cache, DynamicMaskCache):
        raise wrong_type("cache", cache, "a tw.nn.DynamicMaskCache")
    if is_packed:
        raise ValueError("cache is given with documents or cu_seqlens; expected one sequence in each batch entry")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if require_tensor(name, x).dim() != 4:
            raise ValueError(
                f"{name} has shape {list(x.shape)}; expected [B, new tokens, heads, head dim] with a cache"
            )
    if q.shape[1] > k.shape[1]:
        raise ValueError(
            f"q has {q.shape[1]} tokens and k {k.shape[1]}; expected no more queries than new keys, "
            "since the cache has dropped keys that earlier queries see"
        )
