"""Other attention libraries, none of which has to be installed. All align a causal mask to the bottom right."""

import importlib
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tilewise.bench.case import Case, Inputs
from tilewise.bench.passes import Passes
from tilewise.bench.providers import pytorch
from tilewise.bench.providers.requirements import require_band, require_gpu, require_one_dtype

# Where each is imported from. The builds of FlashAttention-3 differ.
_MODULES = {
    "fa2": ("flash_attn",),
    "fa3": ("flash_attn_interface", "flash_attn_3.flash_attn_interface"),
    "fa4": ("flash_attn.cute",),
    "xformers": ("xformers.ops.fmha",),
    "mslk": ("mslk.attention.cutlass_blackwell_fmha",),
    "flashinfer": ("flashinfer",),
}
_FLASHINFER_WORKSPACE_BYTES = 256 << 20


def fa2(case: Case, inputs: Inputs) -> Passes:
    return _like_flash_attn(imported("fa2", "flash_attn_func", case), case, inputs)


def fa3(case: Case, inputs: Inputs) -> Passes:
    function = imported("fa3", "flash_attn_func", case)
    if (case.dtype, case.kv_dtype or "e4m3", case.out_dtype or "bf16") != ("e4m3", "e4m3", "bf16"):
        return _like_flash_attn(function, case, inputs)
    factors = zip("qkv", inputs.precision.descale or (), strict=True)
    descales = {f"{name}_descale": x.repeat(case.batch, case.kv_heads) for name, x in factors if x is not None}
    return _like_flash_attn(function, case, inputs, **descales)


def fa4(case: Case, inputs: Inputs) -> Passes:
    return _like_flash_attn(imported("fa4", "flash_attn_func", case), case, inputs)


def mslk(case: Case, inputs: Inputs) -> Passes:
    function = imported("mslk", "cutlass_blackwell_fmha_func", case)
    # Elsewhere its kernel may launch and trap, which ends every later call on the GPU.
    if torch.cuda.get_device_capability()[0] != 10:
        raise NotImplementedError("it needs a GPU of compute capability 10")
    return _like_flash_attn(function, case, inputs)


def xformers(case: Case, inputs: Inputs) -> Passes:
    """It has grouped heads only as an axis of their own, in the forward pass."""
    attention, biases = (imported("xformers", name, case) for name in ("memory_efficient_attention", "attn_bias"))
    require_one_dtype(case)
    require_band(case)
    bias = None
    if case.window:
        bias = biases.LowerTriangularFromBottomRightMask().make_local_attention(case.window)
    elif case.mask == "causal":
        bias = biases.LowerTriangularFromBottomRightMask() if case.is_offset else biases.LowerTriangularMask()

    def grouped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = torch.unflatten(q, 2, (case.kv_heads, -1))
        k, v = (x[:, :, :, None].expand(-1, -1, -1, q.shape[3], -1) for x in (k, v))
        out: Tensor = attention(q, k, v, attn_bias=bias)
        return out.flatten(2, 3)

    attend = grouped if case.is_grouped else partial(attention, attn_bias=bias)
    return pytorch.passes(attend, case, inputs, heads_first=False, has_backward=not case.is_grouped)


def flashinfer(case: Case, inputs: Inputs) -> Passes:
    """Its plan is made on the host, and is not timed."""
    wrapper = flashinfer_wrapper("BatchPrefillWithRaggedKVCacheWrapper", case)
    require_band(case)
    sequences = torch.arange(case.batch + 1, dtype=torch.int32, device=case.device)
    wrapper.plan(
        *(sequences * case.queries, sequences * case.seq_len, case.n_heads, case.kv_heads, case.d_head),
        head_dim_vo=case.value_dim,
        causal=case.mask != "full",
        window_left=case.window - 1 if case.window else -1,
        q_data_type=inputs.q.dtype,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.unflatten(wrapper.run(*(x.flatten(0, 1) for x in (q, k, v))), 0, (case.batch, -1))

    return Passes(attend, inputs, heads_first=False, has_backward=False)


def flashinfer_wrapper(name: str, case: Case, **options: Any) -> Any:
    wrapper = imported("flashinfer", name, case)
    require_one_dtype(case)
    return wrapper(_flashinfer_workspace(case.device), "NHD", **options)


def imported(library: str, name: str, case: Case) -> Any:
    require_gpu(case)
    failures = []
    for module in _MODULES[library]:
        try:
            return getattr(importlib.import_module(module), name)
        # With only FlashAttention-4 installed, flash_attn is an empty package.
        except (ImportError, AttributeError) as error:
            failures.append(str(error))
    raise ImportError("; ".join(failures))


def flash_attn_mask(case: Case) -> dict[str, Any]:
    # They differ in how they write an unbounded window, so it is left to their defaults.
    return {"causal": case.mask != "full"} | ({"window_size": (case.window - 1, 0)} if case.window else {})


def only_output(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Some versions also return the lse."""
    return result[0] if isinstance(result, tuple) else result


def _like_flash_attn(function: Any, case: Case, inputs: Inputs, **descales: Tensor) -> Passes:
    if not descales:
        require_one_dtype(case)
    require_band(case)
    attend = partial(function, deterministic=case.deterministic, **flash_attn_mask(case), **descales)
    return Passes(lambda q, k, v: only_output(attend(q, k, v)), inputs, heads_first=False)


@cache
def _flashinfer_workspace(device: str) -> Tensor:
    return torch.zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
