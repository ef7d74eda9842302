"""The core's sparse form of any mask: a code for each tile, and bitmaps for the partial ones (mask.h: bit_tiles)."""

import torch
from torch import Tensor

SIZE = 128
HIDDEN = -1
VISIBLE = -2
_WORD_BITS = 32


def count(tokens: int) -> int:
    return -(-tokens // SIZE)


class Bitmaps:
    """Collects the bitmaps of partial tiles."""

    def __init__(self, device: torch.device) -> None:
        self._parts = [torch.zeros(0, SIZE, SIZE // _WORD_BITS, dtype=torch.int32, device=device)]
        self._count = 0
        self._places = torch.arange(_WORD_BITS, dtype=torch.int32, device=device)

    def encode(self, visible: Tensor) -> Tensor:
        """The codes [...] of bool tiles [..., keys, queries]. This waits for a GPU."""
        as_bytes = visible.view(torch.uint8)  # these reduce several times faster than bools
        full = as_bytes.amin((-2, -1)) != 0
        partial = (as_bytes.amax((-2, -1)) != 0) & ~full
        bits = torch.unflatten(visible[partial], -1, (SIZE // _WORD_BITS, _WORD_BITS))
        self._parts.append((bits.int() << self._places).sum(-1, dtype=torch.int32))
        indices = partial.flatten().cumsum(0).view_as(partial) + (self._count - 1)
        self._count += len(bits)
        return torch.where(partial, indices, torch.where(full, VISIBLE, HIDDEN)).int()

    def joined(self) -> Tensor:
        return torch.cat(self._parts)


def is_visible(code: Tensor, bitmaps: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Of the elements (i, j), given the codes of their tiles."""
    if len(bitmaps) == 0:
        return code == VISIBLE
    words = bitmaps[code.clamp(min=0), j % SIZE, i % SIZE // _WORD_BITS]
    return torch.where(code < 0, code == VISIBLE, (words >> (i % _WORD_BITS).int()) & 1 != 0)
