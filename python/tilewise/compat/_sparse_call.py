"""A call of flash-sparse-attn, put together as one of `attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewise import masks
from tilewise._arguments import require_count, require_like, require_number, require_tensor, wrong_type
from tilewise._precision import FLOAT8
from tilewise._terms import Gate
from tilewise.compat._conventions import causal_if, flag, require_dims, require_per_sequence, scale_of
from tilewise.functional import attention
from tilewise.quantizing import quantize

# The library's sizes for `is_local`.
_NEAR, _SINK = 1024, 64


class SparseCall:
    """Starts from one of the four layouts, gains what its function offers, and is run once."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, longest: int, **arguments: Any) -> None:
        self.q, self.k, self.v = q, k, v
        self.longest = longest  # the Sk that defaults go by
        self.arguments = arguments
        self.is_decoding = False  # the caller's q, alpha and results lack the axis of queries
        self.has_token_pages = False  # the caller's k, v and delta lack the axis of a page's slots

    @staticmethod
    def batched(
        q: Tensor, k: Tensor, v: Tensor, is_causal: bool, page_table: Tensor | None, seqused_k: Tensor | None
    ) -> SparseCall:
        slots = require_dims("key", k, "B or pages", "Sk or page size", "Hkv", "D").shape[1]
        pages = 1 if page_table is None else require_dims("page_table", page_table, "B", "max_pages").shape[1]
        mask = causal_if("is_causal", is_causal)
        return SparseCall(q, k, v, slots * pages, mask=mask, page_table=page_table, kv_lengths=seqused_k)

    @staticmethod
    def packed(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        is_causal: bool,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_k: int,
        seqused_q: Tensor | None,
        seqused_k: Tensor | None,
    ) -> SparseCall:
        require_dims("key", k, "total", "Hkv", "D")
        if seqused_q is not None or seqused_k is not None:
            # Each sequence becomes three: what is used, the other queries without keys, and the other keys alone.
            q_start, q_used, q_end = _bounds("q", cu_seqlens_q, seqused_q)
            k_start, k_used, k_end = _bounds("k", cu_seqlens_k, seqused_k)
            cu_seqlens_q = torch.cat([q_start[:1], torch.stack([q_used, q_end, q_end], 1).flatten()])
            cu_seqlens_k = torch.cat([k_start[:1], torch.stack([k_used, k_used, k_end], 1).flatten()])
        longest, mask = _longest(max_seqlen_k), causal_if("is_causal", is_causal)
        return SparseCall(q, k, v, longest, mask=mask, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)

    @staticmethod
    def decoding(
        q: Tensor, k: Tensor, v: Tensor, page_table: Tensor | None, seqused_k: Tensor | None, indices: Tensor | None
    ) -> SparseCall:
        call = SparseCall.batched(require_dims("query", q, "B", "H", "D")[:, None], k, v, False, page_table, seqused_k)
        call.is_decoding = True
        if indices is not None:
            call.arguments["kv_indices"] = require_dims("gather_kv_indices", indices, "B", "n")[:, None, None]
        return call

    @staticmethod
    def packed_decoding(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_k: int,
        seqused_k: Tensor | None,
        indices: Tensor | None,
    ) -> SparseCall:
        """As a cache with a page for each token, since only a cache gets the kernel that reads k once for a group."""
        start, used, _ = _bounds("k", cu_seqlens_k, seqused_k)
        table = start[:, None] + torch.arange(_longest(max_seqlen_k), dtype=start.dtype, device=start.device)
        k, v = require_dims("key", k, "total", "Hkv", "D"), require_dims("value", v, "total", "Hkv", "D")
        call = SparseCall.decoding(q, k[:, None], v[:, None], table, used - start, indices)
        call.has_token_pages = True
        return call

    def add_windows(self, window_sizes: Tensor | None, is_local: bool) -> None:
        if not flag("is_local", is_local) and window_sizes is None:
            return
        if "kv_indices" in self.arguments:
            raise ValueError(
                "gather_kv_indices is given with window_sizes or is_local; expected it alone, since flash-sparse-attn "
                "then ignores the windows"
            )
        sizes = self._partition() if window_sizes is None else require_tensor("window_sizes", window_sizes)
        self.arguments["mask"] = masks.head_windows(sizes)

    def add_threshold(self, softmax_threshold: float | None) -> None:
        self.arguments["skip_threshold"] = _threshold("softmax_threshold", softmax_threshold, 1.0) or None

    def add_gate(self, alpha: Tensor, delta: Tensor, is_logsigmoid: bool, gate_threshold: float | None) -> None:
        threshold = _threshold("gate_threshold", gate_threshold, 1 / max(self.longest, 1))
        self.arguments["gate"] = Gate(
            require_dims("alpha", alpha, "B", "H")[:, None] if self.is_decoding else alpha,
            require_dims("delta", delta, "total", "Hkv")[:, None] if self.has_token_pages else delta,
            "logsigmoid" if flag("is_logsigmoid_gate", is_logsigmoid) else "identity",
            min(threshold, 1.0) or None,
        )

    def run(
        self,
        softmax_scale: float | None,
        is_quant: bool,
        scales: tuple[Tensor | None, ...],
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
    ) -> Any:
        """`out` and `lse` are the caller's buffers."""
        q, k, v = self.q, self.k, self.v
        if flag("is_quant", is_quant):
            (q, k, v), self.arguments["descale"] = _in_float8((q, k, v), scales)
        elif any(scale is not None for scale in scales):
            raise ValueError("query_scale, key_scale or value_scale is given; expected is_quant=True with them")
        result, sums = attention(q, k, v, scale=scale_of(softmax_scale), return_lse=True, **self.arguments)
        if self.is_decoding:
            result, sums = result[:, 0], sums[..., 0]
        out, lse = _delivered("out", result, out), _delivered("lse", sums.detach(), lse)
        return (out, lse) if flag("return_lse", return_lse) else out

    def _partition(self) -> Tensor:
        """`partition_windows`, computed on the device: copying its table there would wait, and break a capture."""
        heads = self.k.shape[-2]
        near = min(_NEAR, self.longest)
        sink = min(_SINK, self.longest - near)
        edges = torch.arange(heads + 1, device=self.k.device) * (self.longest - near - sink) // max(heads, 1)
        gaps = edges[:-1]
        return torch.stack([torch.full_like(gaps, sink), edges.diff(), gaps, torch.full_like(gaps, near)], 1)


def _longest(max_seqlen_k: int | Tensor) -> int:
    """Programs also pass `lengths.max()`, at the cost of a wait."""
    return require_count("max_seqlen_k", max_seqlen_k.item() if isinstance(max_seqlen_k, Tensor) else max_seqlen_k)


def _bounds(side: str, cu_seqlens: Tensor, seqused: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence starts, where its used tokens end, and where it ends."""
    start, end = require_dims(f"cu_seqlens_{side}", cu_seqlens, "B + 1")[:-1], cu_seqlens[1:]
    return start, end if seqused is None else start + require_per_sequence(f"seqused_{side}", seqused, len(end)), end


def _threshold(name: str, value: float | None, default: float) -> float:
    threshold = default if value is None else require_number(name, value, "a number or None")
    if not threshold >= 0:
        raise ValueError(f"{name} is {threshold}; expected 0 or more")
    return threshold


def _in_float8(tensors: tuple[Tensor, ...], scales: tuple[Tensor | None, ...]) -> tuple[list[Tensor], list[Tensor]]:
    """q, k and v, and their descales."""
    names = "query", "key", "value"
    given = [x.dtype for name, x in zip(names, tensors, strict=True) if require_tensor(name, x).dtype in FLOAT8]
    pairs = []
    for name, x, scale in zip(names, tensors, scales, strict=True):
        if x.dtype not in FLOAT8:
            if scale is not None:
                raise wrong_type(name, x, f"float8, since {name}_scale is given")
            pairs.append(quantize(x, given[0] if given else torch.float8_e4m3fn))
            continue
        scale = require_tensor(f"{name}_scale", scale)
        if scale.numel() != 1:
            raise ValueError(f"{name}_scale has shape {list(scale.shape)}; expected one element")
        pairs.append((x, scale.float().view(1, 1)))
    return [x for x, _ in pairs], [descale for _, descale in pairs]


def _delivered(name: str, result: Tensor, buffer: Tensor | None) -> Tensor:
    if buffer is None:
        return result
    require_like(name, buffer, tuple(result.shape), result.dtype, result.device)
    # A buffer that kept its history would chain each step's graph to the one before.
    return (buffer.detach() if result.requires_grad else buffer).copy_(result)
