"""A mask over the whole sequence, in one form that serves any slice of it, and in one that the host can survey."""

from __future__ import annotations

import ctypes
import hashlib

import torch
from torch.nn.functional import pad

from tilewise import _core
from tilewise._layout import BATCHED, Layout, Shape
from tilewise._mask import Deferred, Mask, _apply, _DeferredOperation, require_mask
from tilewise._predicates import TOP_K_INTS
from tilewise._top_k import TopK
from tilewise._views import unexpanded
from tilewise.distributed._survey import CHUNK, Survey
from tilewise.masks import column_ranges, window


class _Ranked(Deferred):
    """The choice of a top-k. It is the same for every slice, so they share one sort and one tensor of ranges."""

    def _evaluated(self, shape: Shape, layout: Layout, device: torch.device) -> Mask:
        return Mask(self.program, self.tensors, (*self.ints[:TOP_K_INTS], *layout.extent(shape)))


def require_whole(value: object) -> Mask:
    mask = window(None, None) if value is None else require_mask("mask", value)._unplanned()
    if mask._pins or {"bit_tiles", "top_k_ranges"} & set(mask.program.split()):
        raise ValueError(
            "mask comes from a tw.plan that holds for one layout only; expected the mask that the plan was made from"
        )
    return mask


def for_slices(mask: Mask, shape: Shape, device: torch.device) -> Mask:
    if isinstance(mask, _DeferredOperation):
        return _apply(mask._operator, *[for_slices(operand, shape, device) for operand in mask._operands])
    if isinstance(mask, TopK):
        ranked = mask._evaluated(shape, BATCHED, device)
        return _Ranked(ranked.program, ranked.tensors, ranked.ints)
    if "tree" not in mask.program.split():
        return mask
    _core.HostMask(mask._on_cpu(), shape, BATCHED).check()
    # With as many queries as keys, a tree is a dense mask. No other leaf has bools in three dims.
    tensors = [x[:, None] if x.dtype == torch.bool and x.dim() == 3 else x for x in mask.tensors]
    return Mask(mask.program.replace("tree", "dense"), tuple(tensors), mask.ints)


def analyse(mask: Mask, shape: Shape, device: torch.device) -> tuple[Survey, str]:
    """For a result of `for_slices`: its survey, and a hash of its values."""
    on_host = _outlined(mask)._evaluated(shape, BATCHED, device)._on_cpu()
    digest = hashlib.sha256(repr(on_host).encode())
    for tensor in on_host.tensors + (mask.tensors if "top_k_ranges" in mask.program.split() else ()):
        distinct = unexpanded(tensor).contiguous().cpu()
        digest.update((ctypes.c_char * distinct.nbytes).from_address(distinct.data_ptr()))
    return Survey(on_host, shape), digest.hexdigest()[:16]


def _outlined(mask: Mask) -> Mask:
    """Shows at least as much: a top-k shows each whole chunk to the rows that see any key in it.

    Its scattered keys would make the host inspect every tile, which takes dozens of times as long.
    """
    if isinstance(mask, _DeferredOperation) and mask._operator != "~":
        return _apply(mask._operator, *map(_outlined, mask._operands))
    if not isinstance(mask, _Ranked):
        return mask
    length = mask.tensors[0].shape[2]
    ends, begins = pad(mask.tensors[0], (0, 0, 0, -length % CHUNK)).unflatten(2, (-1, CHUNK)).unbind(4)
    hulls = torch.stack([ends.amax(3), begins.masked_fill(ends == 0, length).amin(3)], dim=3)
    return column_ranges(hulls.repeat_interleave(CHUNK, dim=2)[:, :, :length], causal=False)
