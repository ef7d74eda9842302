"""The mask that a Transformers model builds once and hands to its layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import causal_mask_function, sdpa_mask

import tilewise as tw
from tilewise._mask import Deferred
from tilewise._tracing import is_tracing
from tilewise.integrations._symbolic import Tokens, both, recognize

if "q_length" not in inspect.signature(sdpa_mask).parameters:
    raise ImportError(
        f"Transformers {transformers.__version__} describes masks in an older way; expected 5.17 or later"
    )

# From here on, a GPU has faster tiles for a row that is known to be one document.
_ROW_WORTH_A_WAIT = 2048
_NOT_A_TENSOR = (
    'this model computes with its attention mask, and attn_implementation="tilewise" builds no tensor for one; '
    'load it, or that part of it, with "sdpa" or "eager"'
)


class Packing(NamedTuple):
    """What a layer's keyword arguments say of documents."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    position_ids: Tensor | None

    def documents(self, q: Tensor, k: Tensor) -> tw.Mask | None:
        if self.cu_seqlens_q is not None and self.cu_seqlens_k is not None:
            return tw.documents(_sequence_ids(self.cu_seqlens_q, q), _sequence_ids(self.cu_seqlens_k, k))
        if self.position_ids is None:
            return None
        starts = self.position_ids.to(q.device) == 0
        can_look = not (is_tracing() or (q.is_cuda and torch.cuda.is_current_stream_capturing()))
        if can_look and (q.is_cpu or q.shape[1] >= _ROW_WORTH_A_WAIT) and not starts[:, 1:].any():
            return None
        return tw.documents(starts.cumsum(1))


def _sequence_ids(cu_seqlens: Tensor, tokens: Tensor) -> Tensor:
    """The lengths run through the whole batch."""
    batch, length = tokens.shape[:2]
    positions = torch.arange(batch * length, device=tokens.device).view(batch, length)
    return torch.searchsorted(cu_seqlens.to(tokens.device).contiguous(), positions, right=True)


class LayerMask:
    """It holds no position as an int, so that one compiled step serves a static cache at every length.

    Attributes:
        shape: that of the tensor for which it stands.
        kv_lengths: over a cache, how many of its slots are in use.
        has_band: whether it depends on the distance from a query to a key, and so holds only for its own shape.
        may_be_packed: whether it is causal, over rows with no padding, no past and no documents yet. Transformers looks
            for those in the position ids only without a cache, and only if the model asks it to.
    """

    ndim = 4

    def __init__(
        self,
        mask: tw.Mask | None,
        shape: tuple[int, int, int, int],
        kv_lengths: Tensor | None = None,
        has_band: bool = False,
        may_be_packed: bool = False,
    ) -> None:
        self.mask, self.shape, self.kv_lengths = mask, shape, kv_lengths
        self.has_band, self.may_be_packed = has_band, may_be_packed
        self._plans: dict[tuple[object, ...], tuple[tw.Mask | None, Packing]] = {}

    def arguments(self, q: Tensor, k: Tensor, packing: Packing) -> dict[str, Any]:
        """Those of `tw.attention`, for q and k as it takes them. Layers of one shape and device share a plan."""
        queries, keys = self.shape[2:]
        if self.has_band and (q.shape[1] != queries or k.shape[1] != keys):
            raise ValueError(
                f"attention_mask was made for {queries} queries and {keys} keys; "
                f"expected the layer's {q.shape[1]} and {k.shape[1]}"
            )
        if packing.cu_seqlens_q is not None and self.has_band and queries != keys:
            raise ValueError("cu_seq_lens_q is given with a cache that has other tokens or spare slots; expected none")
        positions = packing.position_ids
        if positions is not None and not (self.may_be_packed and positions.dim() == 2 and positions.shape[1] == keys):
            packing = Packing(packing.cu_seqlens_q, packing.cu_seqlens_k, None)

        lengths = None if self.kv_lengths is None else self.kv_lengths.to(q.device)
        # A step of decoding starts sooner without a plan, and a traced graph cannot hold one.
        if is_tracing() or q.shape[1] == 1:
            return {"mask": self._whole(q, k, packing), "kv_lengths": lengths}
        key = q.device, q.dtype, q.shape, k.shape, *map(id, packing)
        if key not in self._plans:
            mask = self._whole(q, k, packing)
            if mask is not None and (mask.tensors or isinstance(mask, Deferred)):
                mask = tw.plan(mask, q, k, kv_lengths=lengths)
            self._plans[key] = mask, packing  # which keeps the ids in the key from being reused
        return {"mask": self._plans[key][0], "kv_lengths": lengths}

    def _whole(self, q: Tensor, k: Tensor, packing: Packing) -> tw.Mask | None:
        mask = self.mask
        if mask is not None and mask.tensors and mask.tensors[0].device != q.device:
            mask = mask.to(q.device)
        return both(mask, packing.documents(q, k))

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        # Not a TypeError, which an operator would replace by its own.
        raise tw.UnsupportedError(_NOT_A_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise tw.UnsupportedError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no attribute {name!r}: {_NOT_A_TENSOR}")


def layer_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | LayerMask | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: object,
) -> LayerMask:
    """A function for Transformers' `AttentionMaskInterface`. `use_vmap` means that a model has added to the function.

    It never returns None, which a model with attention of its own would take for no mask at all.
    """
    if isinstance(attention_mask, LayerMask):  # `generate` makes the mask for a static cache ahead of the model
        return attention_mask
    device = torch.device(device)
    queries, keys = Tokens(q_offset, q_length, device), Tokens(kv_offset, kv_length, device)
    shape = batch_size, 1, q_length, kv_length
    padding = None if attention_mask is None else _padding(attention_mask, kv_offset, kv_length)

    if not use_vmap and (visible := recognize(mask_function, queries, keys)) is not None:
        mask = both(visible.mask(), padding)
        # tilewise lines the last query up with the last key in use.
        used = q_offset + q_length - kv_offset
        is_aligned = not isinstance(used, Tensor) and used == kv_length
        if is_aligned and q_length == kv_length:
            may_be_packed = visible.is_causal and not visible.has_documents and padding is None
            return LayerMask(mask, shape, None, visible.has_band, may_be_packed)
        if visible.is_causal and (isinstance(used, Tensor) or used <= kv_length):
            return LayerMask(mask, shape, torch.zeros(batch_size, dtype=torch.int32, device=device) + used, True)
        if is_aligned or not visible.has_band:
            return LayerMask(mask, shape, None, visible.has_band)
    return LayerMask(both(_any_function(mask_function, batch_size, queries, keys), padding), shape, None, True)


def _padding(attention_mask: Tensor, first: int, keys: int) -> tw.Mask:
    """Keys past the end of the tensor are hidden."""
    if attention_mask.dim() != 2:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; expected [B, Sk] or [B, 1, Sq, Sk]")
    keep = attention_mask[:, first : first + keys].bool()
    # This also copies, so the strides stay the same as the tensor grows.
    keep = pad(keep, (0, keys - keep.shape[1])).clone(memory_format=torch.contiguous_format)
    return tw.dense(keep[:, None, None])


def _any_function(function: Callable[..., Any], batch: int, queries: Tokens, keys: Tokens) -> tw.Mask:
    # `from_function` waits for the GPU, which one row is not worth, and it cannot be traced.
    if is_tracing() or queries.length == 1:
        place: tuple[int, int, int, Any, Any] = batch, queries.length, keys.length, queries.first, keys.first
        keep = sdpa_mask(
            *place, mask_function=function, allow_is_causal_skip=False, use_vmap=True, device=queries.device
        )
        assert keep is not None
        return tw.dense(keep)
    head = torch.zeros((), dtype=torch.int64, device=queries.device)  # Transformers gives all heads the first's mask
    first_query = queries.first + 0  # a copy, since a static cache advances its tensor before a layer attends

    def shifted(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b, i, j = (index.to(queries.device) for index in (b, i, j))
        visible: Tensor = function(b, head, i + first_query, j + keys.first)
        return visible

    return tw.from_function(shifted)
