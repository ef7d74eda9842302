"""The mask families, each written twice: as a FlexAttention predicate and as a tilewise mask.

They are seeded, so every provider and every run is timed on the same work. All rows see at least one key.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tilewise as tw

BLOCK = 128

DENSE_FAMILIES = ("full", "causal")
SPARSE_FAMILIES = (
    "window_1024",
    "sink_window",
    "causal_document",
    "short_documents",
    "prefix_document",
    "shared_question",
    "random_eviction",
    "blocks_10pct",
)
FAMILY_NAMES = (*DENSE_FAMILIES, *SPARSE_FAMILIES, "blocks_25pct", "blocks_50pct", "documents_2048", "head_windows")
PACKABLE_FAMILIES = ("causal_document", "short_documents", "documents_2048")


class Family(NamedTuple):
    predicate: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (batch, head, query, key) -> visible
    mask: tw.Mask | None
    per_head: bool = False  # whether the key heads differ
    reach: int | None = None  # if set, a query sees at most its own key and this many before it
    lengths: Tensor | None = None  # set if this is causal attention within consecutive documents


def family(name: str, length: int, device: torch.device | str, heads: int = 1, kv_heads: int = 1) -> Family:
    rng = torch.Generator().manual_seed(0)
    position = torch.arange(length)

    # Eight documents. Each is a question, in its first quarter, and three answers that do not see each other.
    cuts = torch.randperm(length, generator=rng)[:7].sort().values
    document = torch.bucketize(position, cuts, right=True)
    bounds = torch.cat([torch.tensor([0]), cuts, torch.tensor([length])])
    start, end = bounds[document], bounds[document + 1]
    quarter = (position - start) * 4 // (end - start)
    quarter_end = start + ((quarter + 1) * (end - start) + 3) // 4

    short_cuts = torch.randperm(length, generator=rng)[: length // 256].sort().values
    lifetime = (torch.rand(length, generator=rng) * (length - position)).long()
    evicted_at = (position + 1 + lifetime).clamp(max=length)

    position, document, start, end, quarter, quarter_end, evicted_at = (
        x.to(device) for x in (position, document, start, end, quarter, quarter_end, evicted_at)
    )
    in_prefix = quarter == 0

    match name:
        case "full":
            return Family(lambda b, h, q, k: (q >= 0) & (k >= 0), None)
        case "causal":
            return causal_band(None)
        case "window_1024":
            return causal_band(1024)
        case "sink_window":
            return Family(
                lambda b, h, q, k: (q >= k) & ((q - k < 1024) | (k < 64)),
                tw.causal() & (tw.window(1023) | tw.prefix(64)),
            )
        case "causal_document":
            return _causal_documents(document)
        case "short_documents":
            return _causal_documents(torch.bucketize(position, short_cuts.to(device)))
        case "documents_2048":
            ends = torch.randint(1024, 3073, (length // 1024,), generator=rng).cumsum(0)
            return _causal_documents(torch.bucketize(position, ends.to(device), right=True))
        case "prefix_document":
            return Family(
                lambda b, h, q, k: (document[q] == document[k]) & ((q >= k) | in_prefix[k]),
                _ranges(end, torch.where(in_prefix, start, position), causal=False),
            )
        case "shared_question":
            return Family(
                lambda b, h, q, k: (
                    (q >= k) & (document[q] == document[k]) & (in_prefix[k] | (quarter[q] == quarter[k]))
                ),
                _ranges(torch.where(in_prefix, end, quarter_end), causal=True),
            )
        case "random_eviction":
            return Family(lambda b, h, q, k: (q >= k) & (q < evicted_at[k]), _ranges(evicted_at, causal=True))
        case "blocks_10pct":
            return _random_blocks(0.1, length, device, rng)
        case "blocks_25pct":
            return _random_blocks(0.25, length, device, rng)
        case "blocks_50pct":
            return _random_blocks(0.5, length, device, rng)
        case "head_windows":
            return _head_windows(tw.partition_windows(length, kv_heads).to(device), heads // kv_heads)
    raise ValueError(f"the family is {name!r}; expected one of {', '.join(FAMILY_NAMES)}")


def causal_band(window: int | None, offset: int = 0) -> Family:
    """The first query is at the key `offset`. A window counts a query's own key."""

    def predicate(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        q = q + offset if offset else q
        return q >= k if window is None else (q >= k) & (q - k < window)

    if window is None:
        return Family(predicate, tw.causal())
    return Family(predicate, tw.window(window - 1), reach=None if offset else window - 1)


def _causal_documents(ids: Tensor) -> Family:
    lengths = ids.unique_consecutive(return_counts=True)[1]
    return Family(
        lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]),
        tw.causal() & tw.documents(ids[None]),
        reach=int(lengths.max()) - 1,
        lengths=lengths,
    )


def _ranges(*columns: Tensor, causal: bool) -> tw.Mask:
    return tw.column_ranges(torch.stack(columns, dim=-1)[None, None].int(), causal)


def _random_blocks(share: float, length: int, device: torch.device | str, rng: torch.Generator) -> Family:
    side = -(-length // BLOCK)
    keep = ((torch.rand(side, side, generator=rng) < share) | torch.eye(side, dtype=torch.bool)).to(device)
    return Family(lambda b, h, q, k: keep[q // BLOCK, k // BLOCK], tw.blocks(keep[None, None], BLOCK))


def _head_windows(sizes: Tensor, group: int) -> Family:
    sink, width, gap, near = sizes.repeat_interleave(group, 0).T.contiguous()
    start, end = near + gap, near + gap + width

    def predicate(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        d = q - k
        visible: Tensor = (d >= 0) & ((k < sink[h]) | (d < near[h]) | ((d >= start[h]) & (d < end[h])))
        return visible

    return Family(predicate, tw.head_windows(sizes), per_head=True)
