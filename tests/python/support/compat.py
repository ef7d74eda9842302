"""For the drop-in modules: their libraries' documented maths in float64, and how results are held to it."""

import inspect
import itertools
import math
from contextlib import nullcontext

import torch

from support.targets import no_waiting

# Of the largest element. The kernels' accuracy has its own tests; a wrong translation is off by far more.
_TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 3e-2}


def normal(target, *shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(target.device, target.dtype) for shape in shapes]


def int32(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def starts(lengths):
    return [0, *itertools.accumulate(lengths)]


def grid(q, k):
    """Each query's row, each key's column, and how far the key lies before the query's diagonal."""
    queries, keys = q.shape[-3], k.shape[-3]
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    return i, j, i + keys - queries - j


def per_query_head(x, q, axis=-3):
    return x if x.dim() < 3 else x.repeat_interleave(q.shape[-2] // x.shape[axis], axis)


def plain(q, k, v, visible=None, scale=None, softcap=0, bias=None, gate=None, empty_lse=-math.inf):
    """(out, lse) for [..., S, H, D]. `gate` is added before the scale, and `bias` after the cap."""
    scores = torch.einsum("...ihd,...jhd->...hij", q, per_query_head(k, q, -2)) + (0 if gate is None else gate)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + per_query_head(bias, q)
    terms = scores.exp() if visible is None else scores.exp() * per_query_head(visible, q)
    sums = terms.sum(-1, keepdim=True)
    out = torch.einsum("...hij,...jhd->...ihd", terms / sums.where(sums > 0, 1), per_query_head(v, q, -2))
    return out, sums[..., 0].detach().log().masked_fill(sums[..., 0] == 0, empty_lse)


def joined(results):
    """The (out, lse) of each sequence, packed."""
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, -1)


def exact(x):
    return x.detach().cpu().double()


def assert_matches(got, want, dtype):
    """`dtype` is that of the inputs."""
    assert got.shape == want.shape
    magnitude = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    torch.testing.assert_close(exact(got), want.detach(), rtol=0, atol=_TOLERANCE[dtype] * magnitude)


def without_waiting(x):
    return no_waiting() if x.is_cuda else nullcontext()


def check(function, oracle, *tensors, gradients=True):
    """Both take the tensors, and return out or (out, lse, ...). On a GPU, `function` must not wait."""
    dtype = tensors[0].dtype
    leaves = [x.detach().requires_grad_(gradients) for x in tensors]
    exact_leaves = [exact(x).requires_grad_(gradients) for x in tensors]
    with without_waiting(leaves[0]):
        result = function(*leaves)
    got, want = (x if isinstance(x, tuple | list) else [x] for x in (result, oracle(*exact_leaves)))
    assert got[0].dtype == dtype
    assert_matches(got[0], want[0], dtype)
    if len(got) > 1:
        assert got[1].dtype == torch.float32
        assert_matches(got[1], want[1], dtype)
    if gradients:
        d_out = torch.randn(got[0].shape, generator=torch.Generator().manual_seed(1)).to(got[0])
        found, expected = (
            torch.autograd.grad(got[0], leaves, d_out),
            torch.autograd.grad(want[0], exact_leaves, exact(d_out)),
        )
        for one, other in zip(found, expected, strict=True):
            assert_matches(one, other, dtype)
    return result


def compiled(function, backend="eager", **options):
    """By default only Dynamo runs: what follows it sees the same operators as in test_compile.py."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def signature(function):
    """Without annotations or brackets."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]
