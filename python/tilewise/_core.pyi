"""The C++ core. It views tensors without owning them, so callers keep them alive."""

from typing import Any

from torch import Tensor

from tilewise._layout import Layout, Shape
from tilewise._mask import Mask
from tilewise._precision import Factor, Precision
from tilewise._terms import Terms

_Outputs = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # out, lse, normalizers, tile_counts
_Gradients = tuple[Tensor | None, ...]  # d_out, d_lse, dq, dk, dv, d_bias, d_sinks, d_alpha, d_delta

class UnsupportedError(NotImplementedError): ...

class ViewError(ValueError):
    """The core cannot use a tensor where it lies, but could use a copy."""

class Problem:
    """Workspaces are allocated on the device of `like`."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask | None,
        layout: Layout,
        scale: float | None,
        deterministic: bool,
        terms: Terms | None,
        precision: Precision | None,
    ) -> None: ...
    @property
    def scale(self) -> float: ...
    @property
    def keys(self) -> int: ...
    def refusal(self) -> str | None: ...
    def backward_refusal(self) -> str | None: ...
    def forward(self, outputs: _Outputs, like: Tensor, stream: int, threads: int, /) -> None: ...
    def backward(
        self, outputs: _Outputs, gradients: _Gradients, like: Tensor, stream: int, threads: int, /
    ) -> None: ...
    def plan(self, like: Tensor, stream: int, threads: int, /) -> tuple[Tensor, tuple[int, ...]]: ...

class HostMask:
    """A mask without a call. Its tensors and the layout's are on the CPU."""

    def __init__(self, mask: Mask | None, shape: Shape, layout: Layout) -> None: ...
    def check(self, imply_kv_heads: bool = False) -> None: ...
    def density(self) -> float: ...
    def tiles(self, batch: int, head: int, /) -> bytes:
        """Five int32 for each visited tile: first query, queries, first key, keys, and whether it is partial."""

def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    layout: tuple[Tensor | None, ...],
    terms: tuple[Tensor | None, ...],
    numbers: tuple[float | None, ...],
    precision: tuple[Any, Any, Any] | None,
    tracks_gradients: bool,
    return_lse: bool,
    deterministic: bool,
    backend: str,
    stream: int,
    threads: int,
    /,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """See _shortcut.py."""

def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    k_descale: Factor,
    v_descale: Factor,
    stream: int,
    threads: int,
    /,
) -> None:
    """Raises ViewError, before any write, if a tensor is negated or one that it reads may overlap a cache."""

def check_append(k_cache: Tensor, k: Tensor, layout: Layout, /) -> None:
    """That each new token has its own slot. The layout is on the CPU; of the other two only the shapes matter."""

def check_factor_values(name: str, factor: Tensor, divides: bool, /) -> None:
    """That each is finite and, if it divides, not 0. The tensor is on the CPU."""

def find_evictions(k: int, arrays: dict[str, Tensor], stream: int, threads: int, /) -> None: ...
def chunk_steps(
    steps: list[str], sizes: tuple[int, ...], arrays: dict[str, Tensor], stream: int, threads: int, /
) -> None: ...
def setting(name: str, /) -> str:
    """An environment variable, or "" if it is not set."""

def cuda_refusal(index: int, /) -> str | None: ...
