"""Masks: values that say which keys each query sees.

Below, i is a query's position, j a key's, and d = i + Sk - Sq - j: the last query lines up with the last key.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from tilewise._arguments import (
    UNBOUNDED,
    clipped,
    require_bool,
    require_count,
    require_position,
    require_tensor,
    wrong_type,
)
from tilewise._mask import Mask, MaskMod
from tilewise._top_k import TopK


def causal(align: Literal["bottom_right", "top_left"] = "bottom_right") -> Mask:
    """d >= 0; aligned top left, j <= i."""
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"causal: align is {align!r}; expected 'bottom_right' or 'top_left'")
    return Mask("causal" if align == "bottom_right" else "causal_top_left")


def window(left: int | None, right: int | None = 0) -> Mask:
    """-right <= d <= left; None is unbounded."""
    back = UNBOUNDED if left is None else require_position("window: left", left, "an int or None")
    ahead = UNBOUNDED if right is None else require_position("window: right", right, "an int or None")
    if back + ahead < 0:
        raise ValueError(f"window: left is {left} and right is {right}, which leaves no key; None means unbounded")
    return Mask("window", ints=(back, ahead))


def prefix(n: int | Tensor) -> Mask:
    """j < n, for an int or an integer tensor [B|1]."""
    if isinstance(n, Tensor):
        return Mask("prefix_per_batch", (require_tensor("prefix: n", n),))
    length = require_position("prefix: n", n, "an int or a tensor [B]")
    if length < 0:
        raise ValueError(f"prefix: n is {n}; expected 0 or more")
    return Mask("prefix", ints=(length,))


def documents(ids: Tensor, key_ids: Tensor | None = None) -> Mask:
    """ids[b, i] == key_ids[b, j], for integer ids [B|1, Sq] and key_ids [B|1, Sk], in any order.

    Without `key_ids`, ids are the keys', and query i has ids[b, i + Sk - Sq].
    """
    require_tensor("documents: ids", ids)
    if key_ids is None:
        return Mask("documents", (ids,))
    return Mask("documents_with_keys", (ids, require_tensor("documents: key_ids", key_ids)))


def column_ranges(x: Tensor, causal: bool) -> Mask:
    """FlashMask: integer x [B|1, H|Hkv|1, Sk, n] gives the rows hidden from each key.

    causal, n = 1: d < 0 and [x0, Sq)         not causal, n = 2: [x0, Sq) and [0, x1)
    causal, n = 2: d < 0 and [x0, x1)         not causal, n = 4: [x0, x1) and [x2, x3)
    """
    bounds = require_tensor("column_ranges: x", x)
    return Mask("column_ranges", (bounds,), (int(require_bool("column_ranges: causal", causal)),))


def blocks(keep: Tensor, size: int | tuple[int, int] = 128) -> Mask:
    """keep[b, h, i // size_q, j // size_k] is nonzero; `size` is an int or the pair (size_q, size_k).

    `keep` is bool or integer, [B|1, H|Hkv|1, ceil(Sq / size_q), ceil(Sk / size_k)].
    """
    pair = size if isinstance(size, tuple | list) else (size, size)
    sizes = tuple(require_position("blocks: size", side, "an int or a pair of ints") for side in pair)
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"blocks: size is {size}; expected a positive int or a pair of them")
    return Mask("blocks", (require_tensor("blocks: keep", keep),), sizes)


def dense(keep: Tensor) -> Mask:
    """keep[b, h, i, j], for bool keep [B|1, H|Hkv|1, Sq|1, Sk|1]. Passing the tensor itself as a mask does the same."""
    return Mask("dense", (require_tensor("dense: keep", keep),))


def tree(keep: Tensor) -> Mask:
    """For speculative decoding: bool keep [B|1, Sq, Sq] governs the last Sq keys, and the earlier ones are visible."""
    return Mask("tree", (require_tensor("tree: keep", keep),))


def head_windows(sizes: Tensor) -> Mask:
    """Integer sizes [Hkv, 4] give each head of k its (sink, width, gap, near).

    Visible: d >= 0 and (j < sink or d < near or near + gap <= d < near + gap + width).
    """
    return Mask("head_windows", (require_tensor("head_windows: sizes", sizes),))


def partition_windows(
    Sk: int,
    Hkv: int,
    near: int = 1024,
    sink: int = 64,
    balance: Literal["width", "area"] = "width",
    device: torch.device | str = "cpu",
) -> Tensor:
    """Sizes for `head_windows`, int32 [Hkv, 4], that share the distant past among the heads.

    Every head sees the `near` latest keys and the first `sink`. The distances in between are cut into one band per
    head, of equal width or, with balance="area", of equal work in a causal prefill. Compute the table once, for
    prefill and decode alike; under tensor parallelism each rank slices its rows from the table of all heads.
    """
    keys, heads = require_count("partition_windows: Sk", Sk), require_count("partition_windows: Hkv", Hkv, least=1)
    if keys > torch.iinfo(torch.int32).max:
        raise ValueError(f"partition_windows: Sk is {keys}; expected it to fit int32")
    near = min(require_count("partition_windows: near", near), keys)
    sink = min(require_count("partition_windows: sink", sink), keys - near)
    if balance not in ("width", "area"):
        raise ValueError(f"partition_windows: balance is {balance!r}; expected 'width' or 'area'")
    distant = keys - sink - near

    def gap(head: int) -> int:
        if balance == "width":
            return distant * head // heads
        # floor(distant * (1 - sqrt(1 - head / heads))), in integers so that every machine cuts alike.
        square = -(-distant * distant * (heads - head) // heads)
        return distant - (math.isqrt(square - 1) + 1 if square else 0)

    sizes = [(sink, gap(head + 1) - gap(head), gap(head), near) for head in range(heads)]
    return torch.tensor(sizes, dtype=torch.int32, device=device)


def top_k(scores: Tensor, k: int, causal: bool = True, documents: Tensor | None = None) -> Mask:
    """j is among the k best of the keys at d >= 0 or, if not causal, of all keys, by float scores [B|1, H|Hkv|1, Sk].

    Ties go to the lower j. A score of -inf is never chosen, and NaN counts as +inf. The ranking ignores other masks.
    It is confined to each packed sequence, and to each run of equal ids in `documents`, integers [B|1, Sk]; a query
    then sees only the run that holds its key at d = 0. The choice has no gradient: to train the scores, also pass
    them as `bias=scores[:, :, None]`.

    Over a cache, scores and documents have a batch entry for each sequence, and may hold anything past its length.
    """
    if not require_tensor("top_k: scores", scores).is_floating_point() or scores.dtype.itemsize == 1:
        raise wrong_type("top_k: scores", scores, "float32, bfloat16, float16 or float64")
    if scores.dim() != 3:
        raise ValueError(f"top_k: scores has shape {list(scores.shape)}; expected [B|1, H|Hkv|1, Sk]")
    tensors: tuple[Tensor, ...] = (scores,)
    if documents is not None:
        ids = require_tensor("top_k: documents", documents)
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise wrong_type("top_k: documents", ids, "integers")
        if ids.dim() != 2:
            raise ValueError(f"top_k: documents has shape {list(ids.shape)}; expected [B|1, Sk]")
        tensors = (scores, ids)
    return TopK(tensors, clipped(require_count("top_k: k", k)), require_bool("top_k: causal", causal))


def from_function(f: MaskMod) -> Mask:
    """f(b, h, i, j), a FlexAttention `mask_mod`: it takes four scalar tensors, runs under vmap and returns a bool.

    Each call evaluates it at every position, in pieces, and waits for the GPU; `plan` does that once for many calls.
    Packed or over a cache, b is the sequence and i and j are its own positions, each from 0; with offsets they are
    global. `torch.compile` cannot trace the evaluation, so with fullgraph=True pass a plan made outside.
    """
    if not callable(f):
        raise wrong_type("from_function: f", f, "a function of (b, h, i, j)")
    from tilewise._mask_mods import FunctionMask  # late, because it imports the compiler

    return FunctionMask(f)
