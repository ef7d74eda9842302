"""The top-k mask. A call turns its scores into the interval of rows that see each key.

Over a cache, few queries see few of the keys, and so those are listed as `kv_indices`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise._call import Call
from tilewise._layout import Layout, Shape, origins, place_keys
from tilewise._mask import Deferred, Mask
from tilewise._selection import Stays, best_before, select
from tilewise._tracing import is_tracing

# A GPU runs this many queries on the same kernel with or without indices.
_FEW_QUERIES = 32
# Longer chunks leave a faster kernel for them, which pays if they list a small share of the keys.
_KEYS_PER_INDEX = 4


class TopK(Deferred):
    """Its tensors are the scores and, if there are any, the documents."""

    def __init__(self, tensors: tuple[Tensor, ...], k: int, causal: bool) -> None:
        super().__init__("top_k", tensors, (k, int(causal)))

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Mask:
        return TopK(super()._copied(copy).tensors, self.ints[0], bool(self.ints[1]))

    def _evaluated(self, shape: Shape, layout: Layout, device: torch.device) -> Mask:
        scores, documents, lengths = self._operands(shape, layout, device)
        k, causal = self.ints
        find = _ranges_op if is_tracing() else _ranges
        cu_seqlens, offsets = list(layout.cu_seqlens), list(layout.offsets)
        ranges = find(scores, documents, k, bool(causal), shape.queries, shape.keys, cu_seqlens, offsets, lengths)
        # To the core these are column ranges. The ranks and the first ints are for the gather.
        ints = k, causal, int(documents is not None), *layout.extent(shape)
        return Mask("top_k_ranges", (ranges[..., :2], ranges[..., 2]), ints)

    def _as_indices(self, shape: Shape, layout: Layout, device: torch.device) -> tuple[Tensor, Mask | None] | None:
        (scores, *documents), (k, causal) = self.tensors, self.ints
        keys = min(scores.shape[2], shape.keys)
        if documents or scores.dtype == torch.float64 or scores.shape[1] not in (1, shape.kv_heads):
            return None
        if not (k and keys and shape.queries and layout.sequences(shape) > 0):
            return None
        if shape.queries > _FEW_QUERIES and (k + shape.queries) * _KEYS_PER_INDEX > keys:
            return None
        scores, _, lengths = self._operands(shape, layout, device)
        assert lengths is not None
        find = _indices_op if is_tracing() else _indices
        indices, *ranges = find(
            scores, min(k, keys), bool(causal), shape.queries, shape.keys, list(layout.cu_seqlens), lengths
        )
        return indices, Mask("column_ranges", (ranges[0],), (0,)) if ranges else None

    def _operands(
        self, shape: Shape, layout: Layout, device: torch.device
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The scores, the documents and, over a cache, the lengths."""
        scores, documents = self.tensors[0].detach(), self.tensors[1] if len(self.tensors) > 1 else None
        _check(scores, documents, shape, layout, device)
        if not layout.is_cached:
            return scores, documents, None
        if scores.shape[2] > shape.keys:
            scores, documents = scores[..., : shape.keys], None if documents is None else documents[:, : shape.keys]
        if layout.kv_lengths is None:
            return scores, documents, torch.full((max(layout.sequences(shape), 0),), shape.keys, device=device)
        if layout.kv_lengths.dim() != 1 or layout.kv_lengths.shape[0] != layout.sequences(shape):
            _check_cache(scores, shape.batch, shape.queries, shape.keys, layout.cu_seqlens, layout.kv_lengths)
        return scores, documents, layout.kv_lengths


def _check(scores: Tensor, documents: Tensor | None, shape: Shape, layout: Layout, device: torch.device) -> None:
    batch, heads, keys = scores.shape
    fits_heads = heads in (1, shape.heads, shape.kv_heads) or (
        not shape.kv_heads and heads and shape.heads % heads == 0
    )
    least = shape.keys
    if layout.offsets:
        # A query finds its document among the keys' ids.
        least = max(layout.offsets[1] + shape.keys, 0 if documents is None else layout.offsets[0] + shape.queries)
    may_be_longer = len(layout.offsets) > 0 or layout.is_cached
    fits_keys = layout.kv_lengths is not None or (keys >= least if may_be_longer else keys == least)
    sequences = layout.sequences(shape) if layout.is_cached else shape.batch
    if batch not in (1, sequences) or not fits_heads or not fits_keys:
        # Only now, since formatting a size ties a compiled graph to it.
        length = least if layout.kv_lengths is None else "the longest of kv_lengths"
        raise ValueError(
            f"top_k: scores has shape {list(scores.shape)}; expected [B|1, H|Hkv|1, Sk], where B is {sequences}, "
            f"H {shape.heads}, Hkv {shape.kv_heads or 'a divisor of H'} and Sk {length}{' or more' * may_be_longer}"
        )
    if documents is not None and (documents.shape[0] not in (1, sequences) or documents.shape[1] != keys):
        raise ValueError(
            f"top_k: documents has shape {list(documents.shape)}; expected [B|1, Sk], where B is {sequences} and "
            f"Sk {keys}"
        )
    for name, tensor in (("scores", scores), ("documents", documents)):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"top_k: {name} is on {tensor.device}; expected it on {device}")


def _check_cache(
    scores: Tensor, batch: int, queries: int, capacity: int, cu_seqlens: Sequence[Tensor], lengths: Tensor
) -> None:
    """The core checks the lengths before they are used here, also against the key axis of the scores."""
    layout, number = Layout(cu_seqlens, (), lengths), scores.new_empty(())
    q = number.expand(batch, queries, 1, 1)
    key = number.expand(max(cu_seqlens[0].numel() - 1, 0) if cu_seqlens else batch, capacity, 1, 1)
    mask = None
    if scores.shape[2] < capacity:
        mask = Mask("column_ranges", (number.new_zeros((), dtype=torch.int32).expand(1, 1, scores.shape[2], 2),), (0,))
    Call(q, key, key, mask, layout)


def _shape_of_ranges(scores: Tensor, documents: Tensor | None, lengths: Tensor | None) -> tuple[int, ...]:
    batch, heads, keys = scores.shape
    if lengths is not None:
        return lengths.shape[0], heads, keys, 3
    return batch if documents is None or batch != 1 else documents.shape[0], heads, keys, 3


def _ranges(
    scores: Tensor,
    documents: Tensor | None,
    k: int,
    causal: bool,
    queries: int,
    keys: int,
    cu_seqlens: Sequence[Tensor],
    offsets: Sequence[int],
    lengths: Tensor | None,
) -> Tensor:
    """int32 [B|1, E, Sk, 3]: where the rows that see each key end and begin, as in column ranges, and its rank."""
    if lengths is not None:
        _check_cache(scores, 1 if cu_seqlens else len(lengths), queries, keys, cu_seqlens, lengths)
    elif cu_seqlens or offsets:  # the core checks the layout before it is used here
        q, key = (scores.new_empty(()).expand(1, length, 1, 1) for length in (queries, keys))
        Call(q, key, key, None, Layout(cu_seqlens, offsets))
    ranges = scores.new_empty(_shape_of_ranges(scores, documents, lengths), dtype=torch.int32)
    if not ranges.numel():
        return ranges
    length = scores.shape[2]
    scores = scores.expand(ranges.shape[:3])
    runs = None if documents is None else _number_runs(documents)

    if lengths is None:
        sequence, rows, shift = place_keys(Shape(1, 1, 1, queries, keys), Layout(cu_seqlens), scores.device)
    else:
        ends, rows = _cached_sequences(lengths, length, cu_seqlens, queries)
        sequence, shift = None, rows - ends
        scores = scores.masked_fill(torch.arange(length, device=scores.device) >= ends, -math.inf)
    if sequence is not None:
        runs = sequence[None] if runs is None else runs + sequence
    elif offsets:
        rows, shift = offsets[0] + queries, 0  # the ranges are those of the whole sequence
        if rows > length:  # the keys chosen last stay for the queries after them
            scores = pad(scores, (0, rows - length), value=-math.inf)
    elif queries == 1:
        causal = False  # the only query comes after every key

    stays = Stays(*(x[..., :length] for x in select(scores, min(k, length), causal, runs)))
    ranges[..., 2] = stays.rank
    if causal or documents is not None:
        ranges[..., :2] = stays.as_ranges(shift, rows)
    else:
        ranges[..., 0], ranges[..., 1] = (stays.end > 0) * rows, 0
    return ranges


def _indices(
    scores: Tensor, k: int, causal: bool, queries: int, capacity: int, cu_seqlens: Sequence[Tensor], lengths: Tensor
) -> list[Tensor]:
    """The keys that some query sees, [B, E, 1, n], and then their column ranges if the queries differ in them."""
    _check_cache(scores, 1 if cu_seqlens else len(lengths), queries, capacity, cu_seqlens, lengths)
    if queries == 1 or not causal:
        return [best_before(scores, k, lengths.view(-1, 1, 1)).unsqueeze(2)]

    # A key that the first query does not see never returns, and each later query brings only its own.
    keys = scores.shape[2]
    ends, rows = _cached_sequences(lengths, keys, cu_seqlens, queries)
    after_first = ends - rows + 1
    earlier = best_before(scores, k, after_first).sort().values
    later = after_first + torch.arange(queries - 1, device=scores.device)
    later.masked_fill_((later < 0) | (later >= ends), -1)
    listed = torch.cat([earlier, later.expand(-1, scores.shape[1], -1)], 2)

    # Ranked among themselves, the listed keys stay for the same rows. The first query is at place k - 1 of the list.
    their_scores = scores.expand(len(listed), -1, -1).gather(2, listed.clamp(min=0)).masked_fill_(listed < 0, -math.inf)
    found = select(their_scores, k, True, None).as_ranges(1 - k, rows).int()
    ranges = found.new_zeros(*listed.shape[:2], keys + 1, 2)  # with a spare key, for the -1s
    return [listed.unsqueeze(2), ranges.scatter_(2, (listed % (keys + 1))[..., None].expand_as(found), found)]


def _cached_sequences(
    lengths: Tensor, keys: int, cu_seqlens: Sequence[Tensor], queries: int
) -> tuple[Tensor, Tensor | int]:
    """How many keys and queries each has, as the kernels clamp them: [B, 1, 1]."""
    rows = origins(cu_seqlens[0], queries).diff().view(-1, 1, 1) if cu_seqlens else queries
    return lengths.long().clamp(0, keys).view(-1, 1, 1), rows


def _number_runs(ids: Tensor) -> Tensor:
    starts = pad(ids[:, 1:] != ids[:, :-1], (1, 0))
    return starts.flatten().cumsum(0).view(ids.shape)


# As an operator the selection stays out of a compiled graph, which could not serve other lengths with it.
_ranges_op = torch.library.custom_op("tilewise::top_k_ranges", _ranges, mutates_args=())
_indices_op = torch.library.custom_op("tilewise::top_k_indices", _indices, mutates_args=())


@_ranges_op.register_fake
def _fake_ranges(scores: Tensor, documents: Tensor | None, *rest: Any) -> Tensor:
    return scores.new_empty(_shape_of_ranges(scores, documents, rest[-1]), dtype=torch.int32)


@_indices_op.register_fake
def _fake_indices(scores: Tensor, k: int, causal: bool, queries: int, *rest: Any) -> list[Tensor]:
    entries = rest[-1].shape[0], scores.shape[1]
    if queries == 1 or not causal:
        return [scores.new_empty(*entries, 1, k, dtype=torch.int64)]
    return [
        scores.new_empty(*entries, 1, k + queries - 1, dtype=torch.int64),
        scores.new_empty(*entries, scores.shape[2] + 1, 2, dtype=torch.int32),
    ]
