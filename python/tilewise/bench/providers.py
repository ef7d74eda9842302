"""The contestants: one small function each, which binds an implementation to a case or raises with the reason."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

import tilewise as tw
from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import using_kernels
from tilewise.bench.families import BLOCK, DENSE_FAMILIES
from tilewise.bench.passes import Attend, Passes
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
        return Passes(attend, self._inputs, heads_first=False, cuda_kernels=self._case.cuda_kernels)


def tilewise(case: Case, inputs: Inputs) -> Passes:
    return TilewiseCall(case, inputs).passes()


def triton(case: Case, inputs: Inputs) -> Passes:
    """tilewise's Triton back end."""
    return TilewiseCall(case, inputs, "triton").passes()


def cudnn(case: Case, inputs: Inputs) -> Passes:
    return Passes(_fused_sdpa(SDPBackend.CUDNN_ATTENTION, case), inputs, heads_first=True)


def flash(case: Case, inputs: Inputs) -> Passes:
    """FlashAttention-2, as PyTorch ships it."""
    attend = _fused_sdpa(SDPBackend.FLASH_ATTENTION, case)

    # With the heads first in memory, each backward pass would begin by copying the output and its gradient.
    def on_views(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    return Passes(on_views, inputs, heads_first=False)


def efficient(case: Case, inputs: Inputs) -> Passes:
    """PyTorch's memory-efficient kernel, its only fused one that gives a bias its gradient."""
    return Passes(_fused_sdpa(SDPBackend.EFFICIENT_ATTENTION, case, "trained_bias"), inputs, heads_first=True)


def _fused_sdpa(backend: SDPBackend, case: Case, *terms: str) -> Attend:
    _require_gpu(case)
    require_one_dtype(case)
    _require_term(case, *terms)
    if case.mask not in DENSE_FAMILIES:
        raise NotImplementedError("it skips no tiles under this mask")

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, attn_mask=bias, is_causal=case.mask == "causal", enable_gqa=_grouped(case)
            )

    return attend


def flex(case: Case, inputs: Inputs) -> Passes:
    _require_gpu(case)
    require_one_dtype(case)
    score_mod = inputs.term.score_mod
    if score_mod is None:
        _require_term(case)
    # These take a second to import, which only this provider should pay.
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    # A backward pass that reuses its saved buffers cannot run twice.
    autograd_config.donated_buffer = False
    # A pool of compilers would still be starting, and taking the host's cores, while the timing runs.
    inductor_config.compile_threads = 1
    # Each case is a recompilation, and past a limit Dynamo would silently run the slow, uncompiled function.
    dynamo_config.recompile_limit = dynamo_config.accumulated_recompile_limit
    dynamo_config.fail_on_recompile_limit_hit = True
    compiled = torch.compile(flex_attention, dynamic=False)
    heads = case.n_heads if inputs.family.per_head else None
    batch = case.batch if inputs.term.family else None
    block_mask = create_block_mask(inputs.family.predicate, batch, heads, case.queries, case.seq_len, case.device)

    def attend(q: Tensor, k: Tensor, v: Tensor, **tensors: Tensor) -> Tensor:
        def bound(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            assert score_mod is not None
            return score_mod(tensors, score, b, h, i, j)

        out = compiled(
            q, k, v, score_mod=bound if score_mod else None, block_mask=block_mask, enable_gqa=_grouped(case)
        )
        assert isinstance(out, Tensor)
        return out

    return Passes(attend, inputs, heads_first=True)


def sdpa(case: Case, inputs: Inputs) -> Passes:
    require_one_dtype(case)
    _require_term(case)
    visible = None
    if case.mask not in DENSE_FAMILIES:
        heads = case.n_heads if inputs.family.per_head else 1
        visible = create_mask(inputs.family.predicate, None, heads, case.queries, case.seq_len, case.device)
    attend = partial(
        scaled_dot_product_attention, attn_mask=visible, is_causal=case.mask == "causal", enable_gqa=_grouped(case)
    )
    return Passes(attend, inputs, heads_first=True)


def fa2(case: Case, inputs: Inputs) -> Passes:
    return _flash_attn("flash_attn", case, inputs)


def fa3(case: Case, inputs: Inputs) -> Passes:
    return _flash_attn("flash_attn_interface", case, inputs)


def fa4(case: Case, inputs: Inputs) -> Passes:
    return _flash_attn("flash_attn.cute", case, inputs)


def _flash_attn(module: str, case: Case, inputs: Inputs) -> Passes:
    _require_gpu(case)
    function = getattr(importlib.import_module(module), "flash_attn_func", None)
    if function is None:
        raise ImportError(f"{module} has no flash_attn_func")
    require_one_dtype(case)
    _require_term(case)
    if case.mask not in DENSE_FAMILIES:
        raise NotImplementedError("it does not have this mask")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = function(q, k, v, causal=case.mask == "causal", deterministic=case.deterministic)
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out

    return Passes(attend, inputs, heads_first=False)


def _require_gpu(case: Case) -> None:
    if case.device != "cuda":
        raise NotImplementedError("it needs a GPU")


def require_one_dtype(case: Case) -> None:
    if not case.has_one_dtype:
        raise NotImplementedError("it has neither float8 nor an output type of its own")


def _require_term(case: Case, *served: str) -> None:
    if case.term not in (None, *served):
        raise NotImplementedError(f"it does not have the term {case.term}")


def _grouped(case: Case) -> bool:
    return case.kv_heads != case.n_heads


PROVIDERS: dict[str, Callable[[Case, Inputs], Passes]] = {
    "tilewise": tilewise,
    "triton": triton,
    "cudnn": cudnn,
    "flash": flash,
    "efficient": efficient,
    "flex": flex,
    "sdpa": sdpa,
    "fa2": fa2,
    "fa3": fa3,
    "fa4": fa4,
}

# Those whose failure fails a run.
OWN_PROVIDERS = ("tilewise", "triton")

_PEERS_OF_TERMS = {"trained_bias": "efficient"} | dict.fromkeys(("softcap", "alibi", "gate", "trained_gate"), "flex")


def default_providers(case: Case) -> tuple[str, ...]:
    if not case.has_one_dtype:
        return ("tilewise",)
    if case.step:
        if case.step != "plain" or case.queries > 1 or case.page_size or case.eager:
            return ("tilewise",)
        return ("tilewise", "cudnn", "flash") if case.device == "cuda" else ("tilewise", "sdpa")
    if case.term:
        peer = _PEERS_OF_TERMS.get(case.term) if case.device == "cuda" else None
        return ("tilewise", peer) if peer else ("tilewise",)
    if case.device == "cpu":
        return ("tilewise", "sdpa")
    return ("tilewise", "cudnn", "flex") if case.mask in DENSE_FAMILIES else ("tilewise", "flex")
