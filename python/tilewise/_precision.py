"""The types that a call reads and writes, and the factors that go with float8. See include/tilewise/precision.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise import _core
from tilewise._arguments import checks_gpu_indices, require_number, require_tensor, wrong_type
from tilewise._views import stored, stored_on_cpu

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

Factor = float | Tensor | None
Descale = Sequence[Factor] | None


class Precision(NamedTuple):
    q_descale: Factor = None
    k_descale: Factor = None
    v_descale: Factor = None
    out_scale: Factor = None
    out_dtype: torch.dtype | None = None

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self[:4]

    def dtype_of_out(self, q: Tensor) -> torch.dtype:
        return self.out_dtype or (torch.bfloat16 if q.dtype in FLOAT8 else q.dtype)

    def with_factors(self, factors: Sequence[Factor]) -> Precision:
        return Precision._make((*factors, self.out_dtype))


DEFAULT_PRECISION = Precision()


def by_kind(factors: Sequence[Factor]) -> tuple[list[Tensor | None], list[float | None]]:
    """The tensors and the numbers, with None in each other's places: an operator's parameter has one type."""
    tensors = [x if isinstance(x, Tensor) else None for x in factors]
    return tensors, [None if isinstance(x, Tensor) else x for x in factors]


def from_kinds(tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Factor]:
    """The inverse of `by_kind`."""
    return [number if tensor is None else tensor for tensor, number in zip(tensors, numbers, strict=True)]


def stored_factors(factors: Sequence[Factor]) -> list[Factor]:
    return [stored(x) if isinstance(x, Tensor) else x for x in factors]


def require_precision(descale: object, out_dtype: object, out_scale: object) -> Precision:
    if descale is None and out_dtype is None and out_scale is None:
        return DEFAULT_PRECISION
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise wrong_type("out_dtype", out_dtype, "a torch.dtype or None")
    return Precision._make((*require_descale(descale, "qkv"), require_factor("out_scale", out_scale), out_dtype))


def require_descale(value: object, owners: str) -> list[Factor]:
    """`owners` has a letter for each entry."""
    if value is None:
        return [None] * len(owners)
    expected = f"({', '.join(owners)}), each None, a number or a float32 tensor [B|1, Hkv|1]"
    if not isinstance(value, tuple | list):
        raise wrong_type("descale", value, expected)
    if len(value) != len(owners):
        raise ValueError(f"descale has {len(value)} entries; expected {expected}")
    return [require_factor(f"descale: {owner}", factor) for owner, factor in zip(owners, value, strict=True)]


def require_factor(name: str, value: object) -> Factor:
    if value is None:
        return None
    if isinstance(value, Tensor):
        return require_tensor(name, value)
    return require_number(name, value, "None, a number or a float32 tensor [B|1, Hkv|1]")


def check_values(name: str, factor: Factor, *, divides: bool) -> None:
    """Those of a tensor on the CPU or, under TILEWISE_CHECK=1, on a GPU."""
    if isinstance(factor, Tensor) and (factor.is_cpu or (factor.is_cuda and checks_gpu_indices())):
        _core.check_factor_values(name, stored_on_cpu(factor), divides)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As the kernels round. For float8 they saturate, where PyTorch's own conversion gives NaN or infinity."""
    if dtype in FLOAT8:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)
