"""How many tiles the two thresholds skipped."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._tracing import is_tracing


class Tally(NamedTuple):
    tested: int
    skipped: int

    @property
    def share(self) -> float:
        """Of the tested tiles, those skipped; 0 if none was tested."""
        return self.skipped / self.tested if self.tested else 0.0


class TileCounts:
    """Pass it to any number of calls as `tile_counts`. Each forward pass adds to it, on its own device.

    Adding never waits for a GPU; reading `gate` or `softmax` does.
    """

    def __init__(self) -> None:
        self._totals: dict[torch.device, Tensor] = {}  # as the core's TileCounts

    @property
    def gate(self) -> Tally:
        """Of a gate's threshold: the blocks of 128 x 128 that the mask leaves."""
        return Tally(*self._read()[:2])

    @property
    def softmax(self) -> Tally:
        """Of `skip_threshold`: the pieces of tiles that the kernel can skip by themselves."""
        return Tally(*self._read()[2:])

    def reset(self) -> None:
        for totals in self._totals.values():
            totals.zero_()

    def __repr__(self) -> str:
        return f"TileCounts(gate={self.gate}, softmax={self.softmax})"

    def _read(self) -> list[int]:
        return [sum(column) for column in zip([0] * 4, *(x.tolist() for x in self._totals.values()), strict=True)]

    def _add(self, counts: Tensor) -> None:
        if counts.device not in self._totals:
            self._totals[counts.device] = _lasting_zeros(counts)
        self._totals[counts.device].add_(counts)


def _lasting_zeros(like: Tensor) -> Tensor:
    if is_tracing():
        return torch.zeros_like(like)
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "tile_counts is first used inside a CUDA graph, whose replays would clear it; expected a call before that"
        )
    # A tensor made in inference mode cannot be added to outside it.
    with torch.inference_mode(False):
        return torch.zeros_like(like)
