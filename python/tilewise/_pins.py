"""What a plan's snapshot holds for. A mask made from a plan inherits its pins, and each call must honour them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tilewise._arguments import checks_gpu_indices
from tilewise._layout import Layout, Shape
from tilewise._tracing import is_tracing


class Pin:
    def layout_for(self, given: Layout) -> Layout:
        """The layout of a call that was given this one."""
        return given

    def check(self, shape: Shape) -> None:
        pass

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Pin:
        return self


class SizePin(Pin):
    """A function's values for one batch size or head count do not broadcast to others."""

    def __init__(self, field: str, size: int) -> None:
        self._field, self._size = field, size

    def check(self, shape: Shape) -> None:
        if getattr(shape, self._field) != self._size:
            raise ValueError(
                f"mask was planned for {self._field} = {self._size}, and holds a function's values for that; "
                f"expected the same of this call, which has {getattr(shape, self._field)}"
            )


class LayoutPin(Pin):
    """Packed lengths, a cache's lengths or offsets. `sources` has the caller's tensors, and `layout` their copies."""

    def __init__(self, layout: Layout, sources: Layout) -> None:
        self.layout, self.sources = layout, sources

    def layout_for(self, given: Layout) -> Layout:
        planned = self.layout
        if len(given.cu_seqlens) not in (0, len(planned.cu_seqlens)) or (given.offsets and planned.cu_seqlens):
            packing = _PACKINGS[len(planned.cu_seqlens)]
            raise ValueError(f"mask was planned {packing}; expected the same of this call")
        if given.offsets and list(given.offsets) != list(planned.offsets):
            raise ValueError(
                f"mask was planned for q_offset and k_offset {list(planned.offsets)}; "
                f"expected the same of this call, which has {list(given.offsets)}"
            )
        cu_seqlens, kv_lengths = planned.cu_seqlens, planned.kv_lengths
        if given.cu_seqlens:
            names = ("cu_seqlens_q", "cu_seqlens_k")[: len(cu_seqlens)]
            sides = zip(names, given.cu_seqlens, self.sources.cu_seqlens, cu_seqlens, strict=True)
            cu_seqlens = [_snapshot_of(*side) for side in sides]
        if given.kv_lengths is not None:
            if kv_lengths is None:
                raise ValueError("mask was planned without kv_lengths; expected the same of this call")
            kv_lengths = _snapshot_of("kv_lengths", given.kv_lengths, self.sources.kv_lengths, kv_lengths)
        return Layout(cu_seqlens, planned.offsets, kv_lengths, given.page_table, given.kv_indices)

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Pin:
        return LayoutPin(self.layout.copied(copy), self.sources)


_PACKINGS = (
    "without cu_seqlens_q and cu_seqlens_k",
    "with cu_seqlens_q over a cache",
    "with cu_seqlens_q and cu_seqlens_k",
)


def _snapshot_of(name: str, given: Tensor, source: Tensor | None, planned: Tensor) -> Tensor:
    if given is source:
        return planned
    same: Tensor = (_same_lengths_op if is_tracing() else _same_lengths)(name, given, planned)
    return same


def _same_lengths(name: str, given: Tensor, planned: Tensor) -> Tensor:
    """Returns `planned`, unless `given` is known to differ."""
    if given.is_floating_point() or given.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {given.dtype}; expected integers")
    if given.shape != planned.shape or given.device != planned.device:
        raise ValueError(
            f"{name} has shape {list(given.shape)} on {given.device}; "
            f"expected what mask was planned for, {list(planned.shape)} on {planned.device}"
        )
    if (given.is_cpu or checks_gpu_indices()) and not torch.equal(given, planned):
        raise ValueError(f"{name} holds other lengths than mask was planned for; expected the same, or a new plan")
    return planned


@torch.library.custom_op("tilewise::same_lengths", mutates_args=())
def _same_lengths_op(name: str, given: Tensor, planned: Tensor) -> Tensor:
    return _same_lengths(name, given, planned).clone()  # an operator may not return its input


_same_lengths_op.register_fake(lambda name, given, planned: torch.empty_like(planned))
