"""What PyTorch itself offers."""

import math
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from tilewise.bench.case import Case, Inputs
from tilewise.bench.environment import deterministic_algorithms
from tilewise.bench.passes import Attend, Passes
from tilewise.bench.providers.requirements import require_gpu, require_one_dtype, require_term

# It holds several tensors of this size, and a host that runs out of memory kills the process.
_MOST_PLAIN_SCORES = {"cpu": 1 << 28, "cuda": 1 << 32}


def cudnn(case: Case, inputs: Inputs) -> Passes:
    attend = _fused(SDPBackend.CUDNN_ATTENTION, case)
    if case.is_offset:
        raise NotImplementedError("PyTorch aligns its causal mask to the top left")
    return passes(attend, case, inputs, heads_first=True)


def flash(case: Case, inputs: Inputs) -> Passes:
    """FlashAttention-2, as PyTorch ships it."""
    attend = _fused(SDPBackend.FLASH_ATTENTION, case)

    # With the heads first in memory, each backward pass would begin by copying the output and its gradient.
    def on_views(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    return passes(on_views, case, inputs, heads_first=False)


def efficient(case: Case, inputs: Inputs) -> Passes:
    """PyTorch's memory-efficient kernel, its only fused one that gives a bias its gradient."""
    terms = () if case.is_offset else ("trained_bias",)
    return passes(_fused(SDPBackend.EFFICIENT_ATTENTION, case, *terms), case, inputs, heads_first=True)


def sdpa(case: Case, inputs: Inputs) -> Passes:
    """Whichever kernel PyTorch chooses."""
    require_one_dtype(case)
    require_term(case)
    mask = _causal_mask(case) if case.is_dense else _visible(case, inputs)
    is_causal = case.mask == "causal" and mask is None
    attend = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=is_causal, enable_gqa=case.is_grouped)
    return passes(attend, case, inputs, heads_first=True)


def flex(case: Case, inputs: Inputs) -> Passes:
    return _flex(case, inputs, None)


def flex_tuned(case: Case, inputs: Inputs) -> Passes:
    """max-autotune. Its CUDA graphs would copy the inputs, and take over the outputs."""
    return _flex(case, inputs, "max-autotune-no-cudagraphs")


def plain(case: Case, inputs: Inputs) -> Passes:
    """The formula as it is written, which stores every score."""
    require_one_dtype(case)
    require_term(case)
    if (count := case.batch * case.n_heads * case.queries * case.seq_len) > _MOST_PLAIN_SCORES[case.device]:
        raise NotImplementedError(f"it would store {count:,} scores")
    hidden = None if case.mask == "full" else ~_visible(case, inputs)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if case.is_grouped:
            k, v = (x.repeat_interleave(case.n_heads // case.kv_heads, 1) for x in (k, v))
        scores = q @ k.mT / math.sqrt(case.d_head)
        return (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1) @ v

    return passes(attend, case, inputs, heads_first=True)


def passes(attend: Attend, case: Case, inputs: Inputs, *, heads_first: bool, has_backward: bool = True) -> Passes:
    """Of a function that is deterministic if PyTorch is told to be."""
    context = deterministic_algorithms if case.deterministic else nullcontext
    return Passes(attend, inputs, heads_first=heads_first, has_backward=has_backward, context=context)


def _fused(backend: SDPBackend, case: Case, *terms: str) -> Attend:
    require_gpu(case)
    require_one_dtype(case)
    require_term(case, *terms)
    if not case.is_dense:
        raise NotImplementedError("it skips no tiles under this mask")
    mask = _causal_mask(case)
    is_causal, grouped = case.mask == "causal" and mask is None, case.is_grouped

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        with sdpa_kernel(backend):
            given = mask if bias is None else bias
            return scaled_dot_product_attention(q, k, v, given, is_causal=is_causal, enable_gqa=grouped)

    return attend


def _causal_mask(case: Case) -> Tensor | None:
    """None where `is_causal`, which aligns to the top left, is enough."""
    if not case.is_offset:
        return None
    from torch.nn.attention.bias import causal_lower_right  # late, because it imports the compiler

    return causal_lower_right(case.queries, case.seq_len)


def _visible(case: Case, inputs: Inputs) -> Tensor:
    heads = case.n_heads if inputs.family.per_head else 1
    return create_mask(inputs.family.predicate, None, heads, case.queries, case.seq_len, case.device)


def _flex(case: Case, inputs: Inputs, mode: str | None) -> Passes:
    require_gpu(case)
    require_one_dtype(case)
    score_mod = inputs.term.score_mod
    if score_mod is None:
        require_term(case)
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
    compiled = torch.compile(flex_attention, dynamic=False, mode=mode)
    heads = case.n_heads if inputs.family.per_head else None
    batch = case.batch if inputs.term.family else None
    block_mask = create_block_mask(inputs.family.predicate, batch, heads, case.queries, case.seq_len, case.device)

    def attend(q: Tensor, k: Tensor, v: Tensor, **tensors: Tensor) -> Tensor:
        def bound(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            assert score_mod is not None
            return score_mod(tensors, score, b, h, i, j)

        out = compiled(
            q, k, v, score_mod=bound if score_mod else None, block_mask=block_mask, enable_gqa=case.is_grouped
        )
        assert isinstance(out, Tensor)
        return out

    return passes(attend, case, inputs, heads_first=True)
