"""The top-k mask. A call turns its scores into the interval of rows that see each key."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise._call import Call
from tilewise._layout import Layout, Shape, place_keys
from tilewise._mask import Deferred, Mask
from tilewise._selection import select
from tilewise._tracing import is_tracing


class TopK(Deferred):
    """Its tensors are the scores and, if there are any, the documents."""

    def __init__(self, tensors: tuple[Tensor, ...], k: int, causal: bool) -> None:
        super().__init__("top_k", tensors, (k, int(causal)))

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Mask:
        return TopK(super()._copied(copy).tensors, self.ints[0], bool(self.ints[1]))

    def _evaluated(self, shape: Shape, layout: Layout, device: torch.device) -> Mask:
        scores, documents = self.tensors[0].detach(), self.tensors[1] if len(self.tensors) > 1 else None
        _check(scores, documents, shape, layout, device)
        k, causal = self.ints
        find = _ranges_op if is_tracing() else _ranges
        cu_seqlens, offsets = list(layout.cu_seqlens), list(layout.offsets)
        ranges = find(scores, documents, k, bool(causal), shape.queries, shape.keys, cu_seqlens, offsets)
        # To the core these are column ranges. The ranks and the first ints are for the gather.
        ints = k, causal, int(documents is not None), *layout.extent(shape)
        return Mask("top_k_ranges", (ranges[..., :2], ranges[..., 2]), ints)


def _check(scores: Tensor, documents: Tensor | None, shape: Shape, layout: Layout, device: torch.device) -> None:
    batch, heads, keys = scores.shape
    fits_heads = heads in (1, shape.heads, shape.kv_heads) or (
        not shape.kv_heads and heads and shape.heads % heads == 0
    )
    length, fits_keys = f"{shape.keys}", keys == shape.keys
    if layout.offsets:
        # A query finds its document among the keys' ids.
        least = max(layout.offsets[1] + shape.keys, 0 if documents is None else layout.offsets[0] + shape.queries)
        length, fits_keys = f"{least} or more", keys >= least
    if batch not in (1, shape.batch) or not fits_heads or not fits_keys:
        raise ValueError(
            f"top_k: scores has shape {list(scores.shape)}; expected [B|1, H|Hkv|1, Sk], where B is {shape.batch}, "
            f"H {shape.heads}, Hkv {shape.kv_heads or 'a divisor of H'} and Sk {length}"
        )
    if documents is not None and (documents.shape[0] not in (1, shape.batch) or documents.shape[1] != keys):
        raise ValueError(
            f"top_k: documents has shape {list(documents.shape)}; expected [B|1, Sk], where B is {shape.batch} and "
            f"Sk {keys}"
        )
    for name, tensor in (("scores", scores), ("documents", documents)):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"top_k: {name} is on {tensor.device}; expected it on {device}")


def _shape_of_ranges(scores: Tensor, documents: Tensor | None) -> tuple[int, ...]:
    batch, heads, keys = scores.shape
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
) -> Tensor:
    """int32 [B|1, E, Sk, 3]: where the rows that see each key end and begin, as in column ranges, and its rank."""
    if cu_seqlens or offsets:  # the core checks the layout before it is used here
        q, key = (scores.new_empty(()).expand(1, length, 1, 1) for length in (queries, keys))
        Call(q, key, key, None, Layout(cu_seqlens, offsets))
    ranges = scores.new_empty(_shape_of_ranges(scores, documents), dtype=torch.int32)
    if not ranges.numel():
        return ranges
    length = scores.shape[2]
    scores = scores.expand(ranges.shape[:3])
    runs = None if documents is None else _number_runs(documents)

    sequence, rows, shift = place_keys(Shape(1, 1, 1, queries, keys), Layout(cu_seqlens), scores.device)
    if sequence is not None:
        runs = sequence[None] if runs is None else runs + sequence
    elif offsets:
        rows, shift = offsets[0] + queries, 0  # the ranges are those of the whole sequence
        if rows > length:  # the keys chosen last stay for the queries after them
            scores = pad(scores, (0, rows - length), value=-math.inf)
    elif queries == 1:
        causal = False  # the only query comes after every key

    begin, end, rank = (x[..., :length] for x in select(scores, min(k, length), causal, runs))
    ranges[..., 2] = rank
    if causal or documents is not None:
        bounds = (torch.stack([end, begin]) + shift).clamp_(min=0).clamp_(max=rows)
        ranges[..., :2] = (bounds * (bounds[0] > bounds[1])).movedim(0, 3)
    else:
        ranges[..., 0], ranges[..., 1] = (end > 0) * rows, 0
    return ranges


def _number_runs(ids: Tensor) -> Tensor:
    starts = pad(ids[:, 1:] != ids[:, :-1], (1, 0))
    return starts.flatten().cumsum(0).view(ids.shape)


# As an operator the selection stays out of a compiled graph, which could not serve other lengths with it.
_ranges_op = torch.library.custom_op("tilewise::top_k_ranges", _ranges, mutates_args=())


@_ranges_op.register_fake
def _fake_ranges(scores: Tensor, documents: Tensor | None, *_: object) -> Tensor:
    return scores.new_empty(_shape_of_ranges(scores, documents), dtype=torch.int32)
