"""The C++ core. It views tensors without owning them, so callers keep them alive."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewise._config import Config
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
    def run(
        self,
        outputs: _Outputs,
        gradients: _Gradients | None,
        config: Config | None,
        like: Tensor,
        stream: int,
        threads: int,
        /,
    ) -> None:
        """The backward pass, or without gradients the forward one. Without a configuration it takes the tuned one."""

    def compile(
        self, outputs: _Outputs, gradients: _Gradients | None, config: Config, capability: int | None, /
    ) -> None:
        """What `run` would launch, on its own device or on a GPU of this compute capability."""

    def plan(self, like: Tensor, stream: int, threads: int, /) -> tuple[Tensor, tuple[int, ...]]: ...

class HostMask:
    """A mask without a call. Its tensors and the layout's are on the CPU."""

    def __init__(self, mask: Mask | None, shape: Shape, layout: Layout) -> None: ...
    def check(self, imply_kv_heads: bool = False) -> None: ...
    def density(self) -> float: ...
    def tiles(self, batch: int, head: int, /) -> bytes:
        """Five int32 for each visited tile: first query, queries, first key, keys, and whether it is partial."""
    def runs(self) -> bytearray:
        """The first four, for each run of adjacent tiles in each batch entry and head in which the mask differs."""

class TuningKey:
    """See src/tuning/key.h."""

    def __init__(self, problem: Problem, backward: bool, device: str, kernels: str, /) -> None: ...
    def find(self) -> Config | None:
        """The stored configuration, whether or not it can run."""

    device: str
    kernels: str
    pass_name: str
    dtypes: str
    head_dim: int
    value_dim: int
    group: int
    mask: str
    features: str
    matrices: int
    queries: int
    keys: int

class TuningEntry:
    key: TuningKey
    config: Config
    seconds: float
    built_in_seconds: float
    candidates: int

def tune(key: TuningKey, candidates: list[Config], trials: object, /) -> tuple[TuningEntry, dict[Config, str]]:
    """Stores the entry, and also tells why some candidates were not timed. See Trials in src/tuning/tuner.h."""

# These four answer for the core's own kernels, which must serve the problem.
def tuning_key(problem: Problem, backward: bool, /) -> TuningKey: ...
def tuned_config(problem: Problem, backward: bool, /) -> Config | None: ...
def candidates(problem: Problem, backward: bool, /) -> list[Config]: ...
def config_in_effect(problem: Problem, backward: bool, config: Config, /) -> Config: ...
def compile_helpers(capability: int, /) -> None: ...
def cache_folder() -> str:
    """It is "" if there is none."""

def stored_configs() -> list[tuple[str, TuningEntry | None, str]]:
    """Each file's path, and its entry or why it has none."""

def stored_kernels() -> tuple[int, int]:
    """How many, and their bytes."""

def clear_configs() -> int: ...
def clear_kernels() -> int: ...

class TileLister:
    """Builds the forward plan and, given a second (queries, keys), the backward one. See src/mask/tile_lists.h."""

    def __init__(
        self,
        mask: Mask | None,
        shape: Shape,
        layout: Layout,
        tiles: Sequence[tuple[int, int]],
        like: Tensor,
        stream: int,
        threads: int,
    ) -> None: ...
    def strips_shape(self, plan: int, /) -> list[int]: ...
    def most(self, plan: int, /) -> list[int]: ...
    def count(self, plan: int, strips: Tensor, totals: Tensor, /) -> None: ...
    def fill(self, plan: int, strips: Tensor, tiles: Tensor, bitmaps: Tensor, /) -> None: ...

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
