"""Plans: masks whose tile analysis is done once, for many calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewise import _core
from tilewise._arguments import require_int
from tilewise._autocast import tokens_under_autocast
from tilewise._call import Call
from tilewise._layout import Layout, Shape, require_layout, require_tokens
from tilewise._mask import Mask, MaskLike, require_mask
from tilewise._pins import LayoutPin
from tilewise._tracing import is_tracing
from tilewise.backends import native
from tilewise.backends.triton.lists import keep_lists
from tilewise.masks import window

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NO_TILES = (0, 0, 0, 0)


class Plan(Mask):
    """What `plan` returns. Combining it with another mask gives a plain mask over the same snapshot and layout."""

    def __init__(
        self, snapshot: Mask, shape: Shape, layout: Layout, given: Layout, storage: Tensor, tiles: tuple[int, ...]
    ) -> None:
        ints = (*snapshot.ints, *layout.extent(shape), *tiles)
        pins = [pin for pin in snapshot._pins if not isinstance(pin, LayoutPin)]
        if layout.cu_seqlens or layout.offsets or layout.kv_lengths is not None:
            pins.append(LayoutPin(layout._replace(page_table=None), given._replace(page_table=None)))
        super().__init__(f"{snapshot.program} plan", (*snapshot.tensors, storage), ints, tuple(pins))
        self._shape, self._layout = shape, layout

    @property
    def density(self) -> float:
        """The share of tiles that the forward pass visits; packed, of those within sequences. This waits for a GPU."""
        return self._on_host().density()

    def plot(self, batch: int = 0, head: int = 0, ax: Axes | None = None) -> Axes:
        """Draws the skipped, partial and full tiles of one batch entry and query head, on `ax` or in a new figure.

        Packed sequences are all in batch entry 0. This needs the extra `tilewise[plot]`, and waits for a GPU.
        """
        for name, index, count in (("batch", batch, self._shape.batch), ("head", head, self._shape.heads)):
            if not 0 <= require_int(f"plot: {name}", index) < count:
                raise ValueError(f"plot: {name} is {index}; expected 0 or more, and less than {count}")
        from tilewise._plot import draw  # late, because matplotlib is optional

        return draw(self._on_host().tiles(int(batch), int(head)), self._shape, self._layout.offsets, ax)

    def _on_host(self) -> _core.HostMask:
        return _core.HostMask(self._copied(Tensor.cpu), self._shape, self._layout.on_cpu())


def _snapshot(layout: Layout) -> Layout:
    """Of a page table, only the shape is kept."""
    cu_seqlens, offsets, kv_lengths, table, _ = layout
    copies = [tensor.clone() for tensor in cu_seqlens[:1]]
    copies += [copies[0] if tensor is cu_seqlens[0] else tensor.clone() for tensor in cu_seqlens[1:]]
    lengths = None if kv_lengths is None else kv_lengths.clone()
    return Layout(copies, offsets, lengths, None if table is None else table.new_zeros(()).expand(table.shape))


def plan(
    mask: MaskLike | None,
    q: Tensor,
    k: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    q_offset: int | None = None,
    k_offset: int | None = None,
) -> Plan:
    """Analyses `mask` for both passes, on the device of q and k; only a function or a BlockMask waits for it.

    The result is a snapshot of the mask and the layout: it serves any call with these lengths on this device, whatever
    later happens to their tensors. Only the shapes, dtype and device of q and k matter.

    A call with the plan may omit the layout, or pass the very same tensors. Anything else must equal the snapshot,
    which for values on a GPU is checked only under TILEWISE_CHECK=1. Of `page_table` only the shape matters: each call
    passes its own.
    """
    mask = window(None, None) if mask is None else require_mask("mask", mask)
    given = require_layout(cu_seqlens_q, cu_seqlens_k, q_offset, k_offset, kv_lengths, page_table)
    layout = _snapshot(mask._layout_for(given))
    for pin in mask._pins:
        if isinstance(pin, LayoutPin):
            lengths = pin.sources.kv_lengths if given.kv_lengths is None else given.kv_lengths
            given = Layout(given.cu_seqlens or pin.sources.cu_seqlens, kv_lengths=lengths)
    q, k = require_tokens("q", q, layout), require_tokens("k", k, layout)
    shape = Shape.of(q, k, layout)
    snapshot = mask._unplanned()._copied(torch.clone)._evaluated(shape, layout, q.device)
    # A traced graph cannot size the analysis.
    if is_tracing():
        return Plan(snapshot, shape, layout, given, q.new_empty(0, dtype=torch.uint8), _NO_TILES)
    q, k, _ = tokens_under_autocast(q, k, k)
    call = Call(q, k, k, snapshot, layout)
    storage, tiles = (q.new_empty(0, dtype=torch.uint8), _NO_TILES) if call.problem.refusal() else native.plan(call)
    keep_lists(storage)
    return Plan(snapshot, shape, layout, given, storage, tiles)
