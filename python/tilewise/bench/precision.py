"""The types in which a case holds its tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewise as tw

FLOAT8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32} | FLOAT8_DTYPES


class Precision(NamedTuple):
    """What a call is told about its types. Each factor is [1, 1]."""

    descale: tuple[Tensor | None, ...] | None = None
    out_dtype: torch.dtype | None = None
    out_scale: Tensor | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def real(self, name: str, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that (a part of) q, k, v or out stands for. Any other tensor stands for itself."""
        factor = dict(zip("qkv", self.descale or (), strict=False), out=self.out_scale).get(name)
        return x.to(dtype) if factor is None else x.to(dtype) * factor


def dtype_to_draw(name: str) -> torch.dtype:
    return torch.bfloat16 if name in FLOAT8_DTYPES else DTYPES[name]


def store(
    q: Tensor, k: Tensor, v: Tensor, dtype: str, kv_dtype: str | None, out_dtype: str | None
) -> tuple[Tensor, Tensor, Tensor, Precision]:
    def converted(x: Tensor, name: str) -> tuple[Tensor, Tensor | None]:
        return tw.quantize(x, DTYPES[name]) if name in FLOAT8_DTYPES else (x.to(DTYPES[name]), None)

    is_latent = v.data_ptr() == k.data_ptr()
    (q, of_q), (k, of_k) = converted(q, dtype), converted(k, kv_dtype or dtype)
    v, of_v = (k[..., : v.shape[-1]], of_k) if is_latent else converted(v, kv_dtype or dtype)
    # A mean of values needs no more range than they do.
    out_scale = of_v if out_dtype in FLOAT8_DTYPES else None
    descale = None if of_k is None else (of_q, of_k, of_v)
    return q, k, v, Precision(descale, None if out_dtype is None else DTYPES[out_dtype], out_scale)
