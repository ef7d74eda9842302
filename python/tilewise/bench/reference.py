"""The check that precedes every timing: plain float32 attention on a sample of the problem."""

import math

import torch
from torch import Tensor

from tilewise.backends import _dropout
from tilewise.bench.case import Inputs
from tilewise.bench.passes import Outputs
from tilewise.bench.steps import Step
from tilewise.bench.terms import HEAD_AXES, Tensors, Term
from tilewise.bench.visibility import strips

# Of the error's norm over the result's: about four times what rounding to half precision causes.
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
# Rounding to e4m3 causes 2.7e-2, and to e5m2 twice that. Beside float8 queries, the weights may be rounded to e4m3.
_TOLERANCES |= {torch.float8_e4m3fn: 7e-2, torch.float8_e5m2: 1e-1}
# The gradients of a term are sums that largely cancel.
_TERM_SLACK = 5
_ROWS_OF_A_STEP = 64


class WrongResultError(Exception):
    pass


def tolerance_of(q: Tensor, result: Tensor) -> float:
    return max(_TOLERANCES[q.dtype], _TOLERANCES[result.dtype])


class Reference:
    """Covers the last batch entry and the last key head's group: the first would hide a wrong stride.

    The gradients of a term's tensors are covered in every batch entry, since those may share a tensor.
    """

    def __init__(self, inputs: Inputs) -> None:
        batch, term = len(inputs.q), inputs.term
        self._kv_heads = inputs.k.shape[2]
        self._q, self._precision = inputs.q, inputs.precision
        tensors = {name: x.detach().float().requires_grad_(term.trained) for name, x in term.tensors.items()}
        for entry in range(0 if term.trained else batch - 1, batch):
            self._expected = self._of_entry(inputs, entry, tensors)
        for name, x in tensors.items():
            if x.grad is not None:
                self._expected[f"d_{name}"] = self._last_group(x.grad, HEAD_AXES[name]).clone()

    def check(self, results: Outputs) -> None:
        for name, result in results.items():
            expected, axis = self._expected[name], HEAD_AXES.get(name.removeprefix("d_"))
            sample = self._sample(name, result, -1) if axis is None else self._last_group(result, axis)
            tolerance = tolerance_of(self._q, result) * (1 if axis is None else _TERM_SLACK)
            # With a single visible key, dq and dk are exactly zero.
            judge(name, result, (sample - expected).norm() / expected.norm().clamp(min=1), tolerance)

    def _of_entry(self, inputs: Inputs, entry: int, tensors: Tensors) -> Outputs:
        """Also adds to the gradients of `tensors`."""
        q, k, v, d_out = (self._sample(name, getattr(inputs, name), entry) for name in ("q", "k", "v", "d_out"))
        heads = inputs.q.shape[2]
        b, h = torch.tensor(entry, device=q.device), torch.arange(heads - len(q), heads, device=q.device)
        out = torch.empty_like(d_out)
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for queries, in_reach, visible in strips(inputs, heads - 1, entry):
            seen = visible.any(0).nonzero()[:, 0]
            keys = in_reach[seen]
            leaves = [x.requires_grad_() for x in (q[:, queries], k[:, keys], v[:, keys])]
            scores = (leaves[0] / math.sqrt(q.shape[-1])) @ leaves[1].mT
            place = b.view(1, 1, 1), h[:, None, None], queries[:, None], keys
            strip = _weights(scores, visible[:, seen], inputs.term, tensors, place) @ leaves[2]
            out[:, queries] = strip.detach()
            # Through a product, whose kernel gives autograd's thread a CUDA context before cuBLAS warns of none.
            (strip * d_out[:, queries]).sum().backward()
            for total, rows, leaf in zip((dq, dk, dv), (queries, keys, keys), leaves, strict=True):
                assert leaf.grad is not None
                total.index_add_(1, rows, leaf.grad)
        return {"out": out, "dq": dq, "dk": dk, "dv": dv}

    def _last_group(self, x: Tensor, head_axis: int) -> Tensor:
        return x.detach().chunk(self._kv_heads, head_axis)[-1].float()

    def _sample(self, name: str, x: Tensor, entry: int) -> Tensor:
        """As float32 [heads, length, head dim]."""
        return self._precision.real(name, self._last_group(x[entry], 1)).transpose(0, 1)


class StepReference:
    """Covers the last key head's group, in some rows of the first and the last sequence."""

    def __init__(self, step: Step) -> None:
        heads, term = step.q.shape[1], step.feature.term
        self._heads = torch.arange(heads - heads // step.k.shape[1], heads, device=step.q.device)
        self._q, self._precision = step.q, step.precision
        self._expected: list[tuple[Tensor, Tensor]] = []
        for sequence in {0, len(step.lengths) - 1}:
            queries, keys = step.queries[sequence], step.lengths[sequence]
            i = torch.arange(queries - 1, -1, -math.ceil(queries / _ROWS_OF_A_STEP), device=step.q.device)
            rows = i + sum(step.queries[:sequence])
            first = sum(step.lengths[:sequence])
            k, v = (step.precision.real(name, getattr(step, name)[first : first + keys, -1]) for name in "kv")
            scores = self._sample("q", step.q, rows) @ k.T / math.sqrt(k.shape[1])
            j = torch.arange(keys, device=i.device)
            place = i.new_full((1, 1, 1), sequence), self._heads[:, None, None], i[:, None], j
            weights = _weights(scores, step.visible(sequence, i)[-1], term, term.tensors, place)
            self._expected.append((rows, weights.nan_to_num() @ v))  # a row that sees no key gives zeros

    def check(self, out: Tensor) -> None:
        for rows, expected in self._expected:
            error = (self._sample("out", out, rows) - expected).norm() / expected.norm()
            judge("out", out, error, tolerance_of(self._q, out))

    def _sample(self, name: str, x: Tensor, rows: Tensor) -> Tensor:
        return self._precision.real(name, x)[rows, self._heads[:, None]]


def judge(name: str, result: Tensor, error: Tensor, tolerance: float) -> None:
    if not error <= tolerance:
        raise WrongResultError(f"{name} has relative error {error.item():.1e}; at most {tolerance:.0e} passes")
    if not (result.float() if result.itemsize == 1 else result).isfinite().all():
        raise WrongResultError(f"{name} is not finite")


def _weights(scores: Tensor, visible: Tensor, term: Term, tensors: Tensors, place: tuple[Tensor, ...]) -> Tensor:
    """`place` is the batch entry, head, query and key of each score."""
    if term.score_mod:
        scores = term.score_mod(tensors, scores, *place)
    scores = scores.masked_fill(~visible, -math.inf)
    weights = scores.softmax(-1)
    if "sinks" in tensors:
        weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - tensors["sinks"][place[1]])
    if term.dropout:
        seed = place[0].new_zeros(1)
        weights = weights * _dropout.kept(term.dropout, seed, *place) / (1 - term.dropout)
    return weights
