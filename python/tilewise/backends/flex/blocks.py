"""A mask as a BlockMask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewise import _predicates
from tilewise._mask import Mask
from tilewise._pieces import Piece

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128
# Evaluated at once. A predicate's largest tensors take eight bytes for each.
_MOST_ELEMENTS = 1 << 25


def block_mask(mask: Mask, piece: Piece, device: torch.device, by_key_too: bool) -> BlockMask:
    """It has batch entries and heads only where the mask does. A backward pass needs the lists `by_key_too`."""
    from torch.nn.attention.flex_attention import BlockMask  # late, because it imports the compiler

    partial, full = _classified(mask, piece, device)
    lists: list[Any] = [*_listed(partial), *_listed(full)]
    lists += [*_listed(partial.mT), *_listed(full.mT)] if by_key_too else [None] * 4
    mask_mod = _predicates.predicate(mask, _predicates.Operands(piece, device))
    return BlockMask(piece.sizes[2:], *lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=mask_mod)  # type: ignore[misc]


def _classified(mask: Mask, piece: Piece, device: torch.device) -> tuple[Tensor, Tensor]:
    """Which blocks are partial, and which full: bools [entries|1, heads|1, rows of blocks, columns]."""
    keys = piece.sizes[3]
    entries, heads, _, _ = _predicates.visible(mask, piece._replace(rows=slice(0, 1)), device).shape
    strips = piece.cut(rows=max(_MOST_ELEMENTS // (entries * heads * keys * BLOCK), 1) * BLOCK)
    anything, everything = [], []
    for strip in strips:
        visible = _predicates.visible(mask, strip, device).expand(entries, heads, strip.sizes[2], keys)
        blocks = _in_blocks(visible.view(torch.uint8))  # these reduce several times faster than bools
        anything.append(blocks.amax(3).amax(4))
        everything.append(blocks.amin(3).amin(4))
    full = torch.cat(everything, 2) != 0
    return (torch.cat(anything, 2) != 0) & ~full, full


def _in_blocks(x: Tensor) -> Tensor:
    """[..., rows of blocks, BLOCK, columns, BLOCK]. What lies past an end is hidden, as FlexAttention expects."""
    padding = 0, -x.shape[3] % BLOCK, 0, -x.shape[2] % BLOCK
    whole = torch.nn.functional.pad(x, padding) if any(padding) else x
    return torch.unflatten(torch.unflatten(whole, 3, (-1, BLOCK)), 2, (-1, BLOCK))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many each row has, and its columns with those first. The kernels assume the strides of a new tensor."""
    order = blocks.view(torch.uint8).argsort(dim=3, descending=True, stable=True)
    counts, columns = (x.to(torch.int32, memory_format=torch.contiguous_format) for x in (blocks.sum(3), order))
    return counts, columns
