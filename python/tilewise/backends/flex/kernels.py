"""FlexAttention compiled for a GPU, and what stands in for it on the CPU."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise._call import Call
from tilewise._core import UnsupportedError
from tilewise._trials import is_capturing
from tilewise.backends.flex.blocks import BLOCK
from tilewise.backends.flex.scores import ScoreMod

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# From q, k and v [B, H, S, D] to out and lse.
Attend: TypeAlias = "Callable[[Tensor, Tensor, Tensor, ScoreMod, BlockMask | None], tuple[Tensor, Tensor]]"

_NARROWEST_HEAD = 16
# The kernel for decoding needs a static batch size. Float32 stays exact whatever PyTorch allows its own products.
_OPTIONS = {"BACKEND": "TRITON", "FLOAT32_PRECISION": "'ieee'"}
# PyTorch's own tiles allow for neither the tensors that a mod reads nor a v wider than q, and may not fit.
_SMALL_TILES = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 16, "num_stages": 1, "num_warps": 4} | {
    f"bwd_BLOCK_{name}": 16 for name in ("M1", "N1", "M2", "N2")
}
_WIDEST_ROW_OF_OWN_TILES = 512  # bytes
_MOST_COMPILES = 1024

_lock = threading.Lock()
# Of each variant: why its compiles have failed so far, one for each choice of tiles.
_failures: dict[Hashable, list[str]] = {}


def run(call: Call, backward: bool, work: Callable[[Attend], None]) -> None:
    """Calls `work` with the function that attends on the call's device."""
    if call.q.is_cpu:
        work(functools.partial(_stand_in, call.problem.scale))
    else:
        _run_compiled(call, backward, work)


def _run_compiled(call: Call, backward: bool, work: Callable[[Attend], None]) -> None:
    """If a compile fails, `work` starts again with small tiles. If they fail too, this raises UnsupportedError."""
    is_wide = max(call.q.shape[3], call.v.shape[3]) * call.q.dtype.itemsize > _WIDEST_ROW_OF_OWN_TILES
    choices = [_SMALL_TILES] if is_wide else [{}, _SMALL_TILES]
    try:
        _compiled()
    except Exception as error:  # such as a Python that is too new, or no folder for the compiler's cache
        raise UnsupportedError(f"torch.compile does not start here: {_first_line(error)}") from error
    failures = _failures.setdefault(_variant(call, backward), [])
    for tiles in choices[len(failures) :]:
        try:
            with _whole_dispatcher():
                return work(functools.partial(_attend, call.problem.scale, _OPTIONS | tiles))
        except _compiler_errors() as error:
            failures.append(_first_line(error))
    raise UnsupportedError(f"FlexAttention does not compile here: {failures[-1]}")


def _whole_dispatcher() -> contextlib.AbstractContextManager[object]:
    """Inside an operator, parts of it are off, and in a compiled graph's first run even vmap, which the compiler needs.

    Each other state would also be compiled apart.
    """
    core: Any = torch._C
    guard: contextlib.AbstractContextManager[object] = core._ForceDispatchKeyGuard(
        core._dispatch_tls_local_include_set(), _usually_excluded_keys()
    )
    return guard


@functools.cache
def _usually_excluded_keys() -> object:
    with ThreadPoolExecutor(1) as fresh_thread:
        return fresh_thread.submit(torch._C._dispatch_tls_local_exclude_set).result()


def _variant(call: Call, backward: bool) -> Hashable:
    program = None if call.mask is None else call.mask.program
    terms = tuple(term is None for term in call.terms)
    return call.q.device, call.q.dtype, call.q.shape[3], call.v.shape[3], program, terms, backward


def _compiler_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def _first_line(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {next(iter(str(cause).splitlines()), '')}"


def _attend(
    scale: float, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, logit: ScoreMod, blocks: BlockMask | None
) -> tuple[Tensor, Tensor]:
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes
    from torch.utils._python_dispatch import any_torch_dispatch_mode_on_stack

    # The compiler would skip the function, and from then on do so outside the mode too.
    if any_torch_dispatch_mode_on_stack():
        raise UnsupportedError("torch.compile is turned off under a dispatch mode, such as FlopCounterMode")
    # Past its limit the compiler would give up, and sizes that happen to be equal would be compiled as one.
    limits = config.patch(
        recompile_limit=_MOST_COMPILES, accumulated_recompile_limit=_MOST_COMPILES, specialize_float=True
    )
    stance = torch.compiler.set_stance("fail_on_recompile") if is_capturing(q) else contextlib.nullcontext()
    try:
        with _lock, limits, shapes.patch(use_duck_shape=False), stance:  # type: ignore[attr-defined]
            out, lse = _compiled()(*map(_token_major, (q, k, v)), logit, blocks, scale, options)
    except RuntimeError as error:
        if is_capturing(q) and "fail_on_recompile" in str(error):
            raise UnsupportedError(
                "FlexAttention cannot compile during a CUDA graph's capture; call it once before"
            ) from None
        raise
    return out[..., : v.shape[3]], lse


def _token_major(x: Tensor) -> Tensor:
    """In one layout, since each other would be compiled apart."""
    rows = x.transpose(1, 2)
    if rows.shape[3] < _NARROWEST_HEAD:
        rows = pad(rows, (0, _NARROWEST_HEAD - rows.shape[3]))
    return rows.contiguous().view(-1).view(rows.shape).transpose(1, 2)


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def attend(
        q: Tensor, k: Tensor, v: Tensor, logit: ScoreMod, blocks: BlockMask | None, scale: float, options: Any
    ) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            raise UnsupportedError("torch.compile is turned off here, and without it FlexAttention stores every score")
        results: Any = flex_attention(
            q, k, v, logit, blocks, scale, enable_gqa=True, kernel_options=options, return_aux=AuxRequest(lse=True)
        )
        return results[0], results[1].lse

    return torch.compile(attend, fullgraph=True, dynamic=True)


def _stand_in(
    scale: float, q: Tensor, k: Tensor, v: Tensor, logit: ScoreMod, blocks: BlockMask | None
) -> tuple[Tensor, Tensor]:
    """What the kernels make of the same arguments. On the CPU, PyTorch's have neither lse nor a backward pass."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    b, h, i, j = (torch.arange(n, device=q.device).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(scores.shape))
    scores = logit(scores, b, h, i, j)
    if blocks is not None:
        lists = (blocks.kv_num_blocks, blocks.kv_indices), (blocks.full_kv_num_blocks, blocks.full_kv_indices)
        partial, full = (_members(*pair)[:, :, i // BLOCK, j // BLOCK] for pair in lists)
        scores = scores.masked_fill(~(full | (partial & blocks.mask_mod(b, h, i, j))), -math.inf)
    is_blind = scores.amax(3, keepdim=True) == -math.inf
    scores = scores.masked_fill(is_blind, 0)
    out = (scores.softmax(3) @ v).masked_fill(is_blind, 0)
    return out.to(q.dtype), scores.logsumexp(3).masked_fill(is_blind[..., 0], -math.inf)


def _members(counts: Any, columns: Any) -> Tensor:
    is_listed: Tensor = torch.arange(columns.shape[3], device=columns.device) < counts[..., None]
    return torch.zeros_like(is_listed).scatter_(3, columns.long(), is_listed)
