"""tilewise's back ends."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import tilewise as tw
from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.families import BLOCK
from tilewise.bench.passes import Attend, Passes
from tilewise.bench.providers.requirements import require_gpu
from tilewise.bench.terms import Tensors


class TilewiseCall:
    """A case in tilewise's terms."""

    def __init__(self, case: Case, inputs: Inputs, backend: str | None = None) -> None:
        self._case, self._inputs, self._backend = case, inputs, backend or case.device
        self.mask = inputs.family.mask
        self.layout: dict[str, Any] = {}
        if case.packed:
            assert inputs.family.lengths is not None
            starts = pad(inputs.family.lengths.repeat(case.batch).cumsum(0), (1, 0)).int()
            self.mask, self.layout = tw.causal(), {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        if case.all_blocks:
            grid = -(-case.queries // BLOCK), -(-case.seq_len // BLOCK)
            ones = tw.blocks(torch.ones(1, 1, *grid, dtype=torch.int32, device=case.device), BLOCK)
            self.mask = ones if self.mask is None else self.mask & ones

    def arguments(self, tensors: Tensors) -> dict[str, Any]:
        # A plain mask is planned inside each timed pass, and a named back end never falls back to a slower one.
        given = {"mask": self.mask, "deterministic": self._case.deterministic, "backend": self._backend}
        return given | self.layout | self._inputs.precision.arguments | self._inputs.term.arguments(tensors)

    def skipped_share(self) -> float:
        """Of the tiles that the case's threshold tests in a forward pass."""
        counts, inputs = tw.TileCounts(), self._inputs
        with using_kernels(self._case.cuda_kernels):
            tw.attention(inputs.q, inputs.k, inputs.v, tile_counts=counts, **self.arguments(inputs.term.tensors))
        return max(counts.gate.share, counts.softmax.share)

    def laid_out(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self._case.packed else x

    def passes(self) -> Passes:
        def attention(q: Tensor, k: Tensor, v: Tensor, **tensors: Tensor) -> Tensor:
            out: Tensor = tw.attention(q, k, v, **self.arguments(tensors))
            return out

        def packed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attention(*map(self.laid_out, (q, k, v))).view(*q.shape[:-1], v.shape[-1])

        attend: Attend = packed if self._case.packed else attention
        return Passes(attend, self._inputs, heads_first=False, context=partial(using_kernels, self._case.cuda_kernels))


def tilewise(case: Case, inputs: Inputs) -> Passes:
    """The device's own back end, cuda or cpu."""
    return TilewiseCall(case, inputs).passes()


def triton(case: Case, inputs: Inputs) -> Passes:
    require_gpu(case)
    return TilewiseCall(case, inputs, "triton").passes()


def flex(case: Case, inputs: Inputs) -> Passes:
    require_gpu(case)
    return TilewiseCall(case, inputs, "flex").passes()


def reference(case: Case, inputs: Inputs) -> Passes:
    return TilewiseCall(case, inputs, "reference").passes()
