"""Attention over scattered keys, which leave no tile empty, as attention over copies of them that lie together.

It rewrites a call into another for the same back end, whose packed sequences are chunks of the queries. The backward
pass gathers again, so that no copy has to be kept for it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tilewise._call import Call, Gradients, Outputs, Saved, dtype_of_sums
from tilewise._chunks import Budget, Chunks, Keys
from tilewise._layout import Layout, Shape, origins, place_keys
from tilewise._precision import DEFAULT_PRECISION, Factor
from tilewise._predicates import TOP_K_INTS
from tilewise._terms import NO_TERMS, Terms
from tilewise.backends import Passes, native
from tilewise.masks import column_ranges

_TILE = 128
_LEAST_CHUNK = 2 * _TILE
_MOST_TOKENS = (1 << 29) - 1  # that the core takes in one batch entry


class _Worthwhile(NamedTuple):
    rows_per_key: int  # to pay for copying it
    scores: int  # to pay for the small operations


# A dense mask may be mere padding, where the gather gains nothing. From these sizes on it also costs little.
_DENSE_ON_CPU = _Worthwhile(rows_per_key=1 << 12, scores=1 << 26)
_DENSE_ON_GPU = _Worthwhile(rows_per_key=1 << 14, scores=1 << 33)
# Fewer scores than this take a GPU less time than the gather takes to launch.
_TOP_K_SCORES_ON_GPU = 1 << 31


class _TopK(NamedTuple):
    ranges: Tensor
    ranks: Tensor
    k: int
    causal: int
    has_documents: int


class _Conjunction(NamedTuple):
    """A mask that shows each key to one interval of rows."""

    top_k: _TopK | None
    keeps: list[Tensor]  # [B|1, H|Hkv|1, Sk]
    causal: bool

    @property
    def entries(self) -> int:
        return max(tensor.shape[1] for tensor in ([self.top_k.ranges] if self.top_k else []) + self.keeps)


def gathering(backend: Passes, call: Call) -> Passes:
    """What runs the call: `backend`, behind the gather where that is possible and pays."""
    if call.mask is None or not call.mask.tensors or call.layout.is_cached or call.layout.kv_indices is not None:
        return backend
    mask = _as_conjunction(call.mask.program, call.mask.tensors, call.mask.ints)
    if mask is None or not (call.q.numel() and call.k.numel()) or _needs_positions(call.terms):
        return backend
    budget = _budget(call, mask) if _pays(call, mask) and native.has_kernels(call.q) else None
    if budget is None or max(budget.slots, call.q.shape[0] * call.q.shape[1]) > _MOST_TOKENS:
        return backend
    return _Gather(backend, call, mask, budget)


def as_gathered(backend: Passes, call: Call) -> Call:
    """The call that reaches `backend`: this one, or its rewrite by the gather."""
    runner = gathering(backend, call)
    return runner._call if isinstance(runner, _Gather) else call


def _as_conjunction(program: str, tensors: tuple[Tensor, ...], ints: tuple[int, ...]) -> _Conjunction | None:
    top_k, keeps, words, operands = None, [], program.split(), iter(tensors)
    for word in words:
        if word == "top_k_ranges" and top_k is None:
            top_k = _TopK(next(operands), next(operands), *ints[:TOP_K_INTS])
        elif word == "dense":
            keep = next(operands)
            if keep.shape[3] <= 1 or (keep.shape[2] != 1 and keep.stride(2)) or not keep.numel():
                return None
            keeps.append(keep[:, : None if keep.stride(1) else 1, 0])
        elif word not in ("causal", "&", "plan"):
            return None
    return _Conjunction(top_k, keeps, "causal" in words) if top_k or keeps else None


def _needs_positions(terms: Terms) -> bool:
    per_element = terms.bias is not None and 1 not in terms.bias.shape[2:]
    return per_element or terms.alibi_slopes is not None or terms.dropout > 0


def _pays(call: Call, mask: _Conjunction) -> bool:
    if call.deterministic:
        # The sizes depend on the batch, so they may decide nothing. They would also scale the threshold.
        return mask.top_k is not None and call.terms.skip_threshold is None
    shape = Shape.of(call.q, call.k)
    if mask.top_k is not None:
        scores = shape.batch * shape.heads * max(shape.queries, _TILE) * shape.keys
        return shape.keys > 2 * max(mask.top_k.k, _LEAST_CHUNK) and (
            scores >= _TOP_K_SCORES_ON_GPU or not call.q.is_cuda
        )
    least = _DENSE_ON_GPU if call.q.is_cuda else _DENSE_ON_CPU
    queries = shape.queries // max(call.layout.sequences(shape) // shape.batch, 1)
    return (
        queries * shape.heads >= least.rows_per_key * max(shape.kv_heads, mask.entries)
        and shape.batch * shape.heads * queries * shape.keys >= least.scores
        and shape.keys > _LEAST_CHUNK
    )


def _budget(call: Call, mask: _Conjunction) -> Budget | None:
    shape = Shape.of(call.q, call.k)
    sequences, queries, keys = call.layout.sequences(shape), shape.batch * shape.queries, shape.batch * shape.keys
    if not sequences:
        return None
    k = shape.keys if mask.top_k is None else min(mask.top_k.k, shape.keys)
    k = max(k, 1)
    if mask.top_k is None or not (mask.top_k.causal or mask.top_k.has_documents):
        # No key ever leaves, so each sequence is one chunk.
        return Budget(shape.queries, sequences, min(keys, sequences * k), k)

    # Deterministic calls cut alike whatever their sizes, unless one chunk holds all the queries either way.
    size = min(max(-(-mask.top_k.k // _TILE) * _TILE, _LEAST_CHUNK), shape.queries)
    cuts = shape.batch * ((shape.queries - 1) // size)
    chunks = sequences + cuts
    # Each key starts in one chunk, at most k cross each cut, and a sequence's first chunk may be filled up to k.
    by_keys = keys + k * cuts + min(keys, k * sequences)
    # A chunk's first row sees k keys and each other row brings one more, or its last document brings k at once.
    by_queries = queries + k * chunks * (1 if mask.top_k.causal else 2)
    return Budget(size, chunks, min(by_keys, by_queries), k)


def _describe_keys(call: Call, mask: _Conjunction) -> Keys:
    shape, device, entries = Shape.of(call.q, call.k), call.q.device, mask.entries
    q_offset, k_offset = call.layout.offsets or (0, 0)

    def by_token(x: Tensor) -> Tensor:
        x = x[:, :, k_offset : k_offset + shape.keys].transpose(1, 2)
        return x if x.shape[2] in (1, entries) else x.repeat_interleave(entries // x.shape[2], dim=2)

    keys = torch.zeros(3, shape.batch, shape.keys, entries, dtype=torch.int32, device=device)
    bounds, (end, begin, rank) = keys[:2], keys
    if mask.top_k is not None:
        bounds.copy_(by_token(mask.top_k.ranges).movedim(3, 0))
        rank.copy_(by_token(mask.top_k.ranks))
        if call.layout.offsets:
            bounds.sub_(q_offset)
    if mask.top_k is None or mask.causal:
        places = place_keys(shape, call.layout, device)
        if mask.top_k is None:
            end.transpose(1, 2).add_(places.rows)
        if mask.causal:
            begin.clamp_(min=(torch.arange(shape.keys, device=device) + places.shift).int()[:, None])
    for keep in mask.keeps:
        end *= by_token(keep)
    if call.layout.offsets:
        bounds.clamp_(0, shape.queries)
    return Keys(keys.flatten(1, 2), 1 if mask.top_k is None else mask.top_k.ranks.shape[2])


class _Gather:
    """Runs one call. The batch becomes part of the token axis, which costs no copy of a contiguous tensor."""

    def __init__(self, backend: Passes, call: Call, mask: _Conjunction, budget: Budget) -> None:
        self._backend, self._shape = backend, Shape.of(call.q, call.k)
        batch, _, _, queries, keys = self._shape[:5]
        starts = [
            origins(call.layout.cu_seqlens[side], tokens)
            if call.layout.cu_seqlens
            else torch.arange(0, (batch + 1) * tokens, tokens, device=call.q.device)
            for side, tokens in enumerate((queries, keys))
        ]
        self._chunks = Chunks(_describe_keys(call, mask), starts[0], starts[1], budget)
        token = self._chunks.token
        self._sources = (0, token) if batch == 1 else (token // keys, token % keys)
        precision = call.precision
        if precision is not DEFAULT_PRECISION:
            precision = precision.with_factors([self._by_chunk(factor) for factor in precision.factors])
        self._call = Call(
            _joined(call.q),
            self._gathered(call.k),
            self._gathered(call.v),
            column_ranges(self._chunks.ranges, causal=False),
            Layout(self._chunks.cu_seqlens),
            call.problem.scale,
            call.deterministic,
            call.terms if call.terms is NO_TERMS else self._gathered_terms(call, budget),
            precision,
        )

    def forward(self, _: Call, outputs: Outputs) -> None:
        by_row = [outputs.lse, outputs.normalizers]
        joined = [x if len(x) == 1 else x.new_empty(1, x.shape[1], len(x) * x.shape[2], *x.shape[3:]) for x in by_row]
        self._backend.forward(
            self._call, outputs._replace(out=_joined(outputs.out), lse=joined[0], normalizers=joined[1])
        )
        for into, result in zip(by_row, joined, strict=True):
            if into is not result:
                into.copy_(self._split_rows(result))

    def backward(self, _: Call, saved: Saved, d_out: Tensor, d_lse: Tensor | None, into: Gradients) -> None:
        call = self._call
        wanted = [gradient is not None for gradient in into[3:]]
        found = Gradients.empty(call.q[:, :0], call.k, call.v, call.terms, wanted)._replace(
            dq=_joined(into.dq), d_sinks=into.d_sinks, d_alpha=None if into.d_alpha is None else _joined(into.d_alpha)
        )
        normalizers = None if saved.normalizers is None else _joined_rows(saved.normalizers)
        saved = Saved(_joined(saved.out), _joined_rows(saved.lse), normalizers)
        self._backend.backward(call, saved, _joined(d_out), None if d_lse is None else _joined_rows(d_lse), found)

        bags = self._chunks.bags()
        into.dk.copy_(self._summed(found.dk, into.dk.shape[2], bags))
        into.dv.copy_(self._summed(found.dv, into.dv.shape[2], bags))
        if into.d_delta is not None and found.d_delta is not None:
            into.d_delta.copy_(self._summed(found.d_delta[..., None], into.d_delta.shape[2], bags)[..., 0])
        if into.d_bias is not None and found.d_bias is not None:
            if into.d_bias.shape[3] == 1:
                d_bias = torch.unflatten(self._split_rows(found.d_bias), 1, (into.d_bias.shape[1], -1)).sum(2)
            else:
                d_bias = self._summed(found.d_bias.permute(0, 3, 1, 2), into.d_bias.shape[1], bags).permute(0, 2, 3, 1)
            into.d_bias.copy_(d_bias.sum_to_size(into.d_bias.shape))

    def _gathered_terms(self, call: Call, budget: Budget) -> Terms:
        """Those whose gradients are summed afterwards get the precision of sums."""
        terms, (batch, heads, _, queries, keys), sums = call.terms, self._shape[:5], dtype_of_sums(call.q.dtype)
        if terms.bias is not None:
            if terms.bias.shape[3] == 1:
                # Where each query head has its own copy of the keys, an entry per key head no longer fits.
                bias = terms.bias.to(sums).repeat_interleave(heads // terms.bias.shape[1], dim=1)
                bias = _joined_rows(bias.expand(batch, -1, queries, 1))
            else:
                by_key = terms.bias.expand(batch, -1, 1, keys).permute(0, 3, 1, 2)
                bias = self._gathered(by_key).permute(0, 2, 3, 1).to(sums).contiguous()
            terms = terms._replace(bias=bias)
        if terms.alpha is not None and terms.delta is not None:
            delta = self._gathered(terms.delta[..., None])[..., 0].to(sums)
            terms = terms._replace(alpha=_joined(terms.alpha), delta=delta)
        if terms.skip_threshold is not None:
            # Kernels divide it by a chunk's number of slots, where the promise is about the original keys.
            q_offset, k_offset = call.layout.offsets or (keys - queries, 0)
            most_keys = max(q_offset + queries, k_offset + keys)
            terms = terms._replace(skip_threshold=terms.skip_threshold * budget.least_slots / most_keys)
        return terms

    def _by_chunk(self, factor: Factor) -> Factor:
        """[B|1, Hkv|1] as [chunks|1, heads of the gathered keys|1]."""
        if not isinstance(factor, Tensor):
            return factor
        if len(factor) != 1:
            factor = factor[self._chunks.sequences()]
        entries = self._chunks.token.shape[1]
        return factor.repeat_interleave(entries // factor.shape[1], dim=1) if 1 < factor.shape[1] < entries else factor

    def _gathered(self, x: Tensor) -> Tensor:
        """[B, Sk, heads, D] as [1, slots, heads, D]. Where there are more entries than heads, each has its own copy."""
        slots, entries = self._chunks.token.shape
        groups = min(entries, x.shape[2])
        group = torch.arange(entries, device=x.device)
        if groups != entries:
            group //= entries // groups
        rows = torch.unflatten(_in_wide_elements(x), 2, (groups, -1))[self._sources[0], self._sources[1], group]
        return rows.contiguous().flatten().view(x.dtype).view(1, slots, -1, x.shape[3])

    def _summed(self, gradient: Tensor, heads: int, bags: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """The adjoint of `_gathered`. `embedding_bag` adds in float32 and in a fixed order, and rounds once."""
        (slots, entries), (indices, first_of_key, first_of_spare) = self._chunks.token.shape, bags
        first_of_key = first_of_key[:: max(entries // heads, 1)]
        rows = gradient.contiguous().view(slots * entries, -1)
        sums = embedding_bag(indices, rows, torch.cat([first_of_key, first_of_spare]), mode="sum")
        return sums[: len(first_of_key)].view(self._shape.batch, self._shape.keys, heads, -1)

    def _split_rows(self, x: Tensor) -> Tensor:
        """The inverse of `_joined_rows`."""
        return torch.unflatten(x[0], 1, (self._shape.batch, -1)).transpose(0, 1)


def _joined(x: Tensor) -> Tensor:
    """[B, S, ...] as [1, B * S, ...]."""
    return x if len(x) == 1 else x.flatten(0, 1)[None]


def _joined_rows(x: Tensor) -> Tensor:
    """[B, H, S, ...] as [1, H, B * S, ...]."""
    return x if len(x) == 1 else x.transpose(0, 1).flatten(1, 2)[None].contiguous()


def _in_wide_elements(x: Tensor) -> Tensor:
    """Indexing copies one element at a time, so it is several times faster on the same bytes as vectors."""
    wide = torch.complex128
    ratio = wide.itemsize // x.dtype.itemsize
    is_whole = x.stride(3) == 1 and all(n % ratio == 0 for n in (x.shape[3], x.storage_offset(), *x.stride()[:3]))
    return x.view(wide) if is_whole and x.data_ptr() % wide.itemsize == 0 else x
