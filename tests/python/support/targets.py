"""The back ends under test, and inputs for them."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import tilewise as tw


class Size(NamedTuple):
    queries: int
    keys: int
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2

    def __str__(self):
        return f"{self.batch}x{self.queries}x{self.keys}-{self.heads}on{self.kv_heads}"


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor | None
    d_lse: Tensor | None


class Results(NamedTuple):
    out: Tensor
    lse: Tensor
    dq: Tensor
    dk: Tensor
    dv: Tensor


def tokens_of(tensors, queries: slice, keys: slice):
    """Some tokens of each of the `Inputs` or `Results`."""

    def part(name, x):
        return x[..., queries] if "lse" in name else x[:, keys if name in ("k", "v", "dk", "dv") else queries]

    return type(tensors)(*map(part, tensors._fields, tensors))


def differentiate(attend, inputs: Inputs) -> Results:
    """Both passes of attend(q, k, v) -> (out, lse). The inputs keep their strides."""
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    out, lse = attend(*leaves)
    used = [(y, dy) for y, dy in ((out, inputs.d_out), (lse, inputs.d_lse)) if dy is not None]
    outputs, d_outputs = zip(*used, strict=True)
    gradients = torch.autograd.grad(outputs, leaves, d_outputs, materialize_grads=True)
    return Results(out.detach(), lse.detach(), *gradients)


@dataclass(frozen=True)
class Target:
    backend: str
    dtype: torch.dtype
    device: str = "cpu"
    arguments: dict = field(default_factory=dict, compare=False)  # more of them for tw.attention

    def __str__(self):
        place = f"_on_{self.device}" if self.is_portable else ""
        return f"{self.backend}{place}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def is_portable(self):
        return self.backend in ("triton", "flex")

    def having(self, dtype):
        return replace(self, dtype=dtype)

    def given(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)

    def inputs(self, size: Size, dim=128, value_dim=None, seed=0) -> Inputs:
        generator = torch.Generator(self.device).manual_seed(seed)

        def normal(*shape, dtype=self.dtype):
            return torch.randn(shape, generator=generator, device=self.device).to(dtype)

        value_dim = value_dim or dim
        return Inputs(
            q=normal(size.batch, size.queries, size.heads, dim),
            k=normal(size.batch, size.keys, size.kv_heads, dim),
            v=normal(size.batch, size.keys, size.kv_heads, value_dim),
            d_out=normal(size.batch, size.queries, size.heads, value_dim),
            d_lse=normal(size.batch, size.heads, size.queries, dtype=torch.promote_types(self.dtype, torch.float32)),
        )

    def attend(self, q, k, v, mask=None, scale=None):
        """Packed tensors come and go as one batch entry, so that the same checks serve every layout."""
        arguments = {"mask": mask, "scale": scale, "return_lse": True, "backend": self.backend, **self.arguments}
        if "cu_seqlens_q" not in arguments:
            return tw.attention(q, k, v, **arguments)
        out, lse = tw.attention(q.squeeze(0), k.squeeze(0), v.squeeze(0), **arguments)
        return out[None], lse[None]

    def run(self, inputs: Inputs, mask=None, scale=None) -> Results:
        return differentiate(lambda q, k, v: self.attend(q, k, v, mask, scale), inputs)


# On a GPU each new (mask structure, dtype, padded head dim, pass, sign of scale, packed or not, deterministic or not)
# costs a compile for each family of kernels. So most cases stay with CUDA and head dim 128, and reuse the structures of
# `known_masks.KINDS`.
REFERENCE = Target("reference", torch.float32)
CPU = Target("cpu", torch.float32)
CUDA = Target("cuda", torch.bfloat16, "cuda")
NATIVE = (CPU, CUDA)
TRITON = Target("triton", torch.bfloat16, "cuda")
TRITON_ON_CPU = Target("triton", torch.float32)
FLEX = Target("flex", torch.bfloat16, "cuda")
FLEX_ON_CPU = Target("flex", torch.float32)
# These join every test that runs on REFERENCE; portable.py says which of those cases run by default.
PORTABLE = (TRITON_ON_CPU, TRITON, TRITON.having(torch.float32), FLEX_ON_CPU, FLEX)
EVERY_KERNEL = (CPU, CPU.having(torch.bfloat16), CPU.having(torch.float16), CUDA, CUDA.having(torch.float16))
EVERY_DTYPE = (REFERENCE, REFERENCE.having(torch.bfloat16), *EVERY_KERNEL)
# Of q and of v: the head dims that have GPU kernels of their own, besides 64 and 128.
WIDE_DIMS = [(96, 96), (192, 128), (192, 192), (256, 256)]


def cases(*targets):
    return [pytest.param(t, id=str(t), marks=[pytest.mark.gpu] if t.device == "cuda" else []) for t in targets]


def with_portable(*targets):
    """What holds for the reference holds for any back end."""
    return (*targets, *(t for t in PORTABLE if t not in targets)) if REFERENCE in targets else targets


def on(*targets):
    """Runs a test on these targets in place of the `target` fixture's own."""
    return pytest.mark.parametrize("target", cases(*with_portable(*targets)), indirect=True)


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
