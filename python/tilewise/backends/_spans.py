"""What the back ends that take one sequence at a time do before and after those."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tilewise._call import Call, Gradients, Outputs, dtype_of_sums
from tilewise._pieces import Piece
from tilewise.backends._scores import sink_gradients


def whole_spans(call: Call) -> list[Piece]:
    """Reading packed or cached lengths waits for their GPU."""
    shape = call.shape
    return [Piece.whole(span, shape, call.layout.offsets) for span in call.layout.spans(shape)]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if not torch.amp.autocast_mode.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def start_outputs(call: Call, outputs: Outputs) -> None:
    """As if no row saw a key."""
    outputs.out.zero_()
    outputs.lse.fill_(-math.inf)
    if call.terms.sinks is not None:
        outputs.lse[:, :, : call.layout.unpadded_queries(call.shape)] = call.terms.sinks[:, None]
    outputs.normalizers[..., 0], outputs.normalizers[..., 1] = 0, outputs.lse
    if outputs.tile_counts is not None:
        outputs.tile_counts.zero_()


@contextlib.contextmanager
def summing(into: Gradients) -> Iterator[Gradients]:
    """Zeros in the precision of sums, to add to. Each is rounded once, into its gradient."""
    dtype = dtype_of_sums(into.dq.dtype)
    sums = Gradients._make([None if x is None else x.zero_().to(dtype) for x in into])
    yield sums
    for gradient, total in zip(into, sums, strict=True):
        if gradient is not None and total is not None:
            gradient.copy_(total)


def add_sink_gradients(call: Call, lse: Tensor, row_sums: Tensor, sums: Gradients) -> None:
    """`row_sums` are d_out . out - d_lse."""
    if sums.d_sinks is not None and call.terms.sinks is not None:
        sums.d_sinks.add_(sink_gradients(call.terms.sinks, lse, row_sums))
