"""The other providers' calls over a cache."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewise.bench.case import Case, Inputs
from tilewise.bench.providers import PROVIDERS
from tilewise.bench.providers.libraries import flash_attn_mask, flashinfer_wrapper, imported, only_output
from tilewise.bench.providers.requirements import require_gpu, require_one_dtype
from tilewise.bench.servers.cache import Server, batched, cache
from tilewise.bench.steps import Step
from tilewise.bench.terms import Term

_SDPA_BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "sdpa": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}


def sdpa(name: str, case: Case, step: Step, *, heads_first: bool, folded: bool) -> Server:
    """`folded` passes the heads that share a head of k as that head's queries, which then share one read of it."""
    if not case.is_plain_decoding:
        raise NotImplementedError("it is timed only for one plain query on a contiguous cache")
    require_one_dtype(case)
    if name != "sdpa":
        require_gpu(case)
    k, v = (batched(x, case).transpose(1, 2) for x in (step.k, step.v))
    if heads_first:
        k, v = k.contiguous(), v.contiguous()
    q = step.q.view(case.batch, case.kv_heads if folded else case.n_heads, -1, case.d_head)

    def attend() -> Tensor:
        with sdpa_kernel(_SDPA_BACKENDS[name]):
            return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])

    return Server([attend], lambda out: out.flatten(1, 2))


def flash_attn_with_kvcache(name: str, case: Case, step: Step) -> Server:
    function = imported(name, "flash_attn_with_kvcache", case)
    k, v, table, lengths = _plain_cache(case, step)
    layout = {"cache_seqlens": lengths, "block_table" if name == "fa2" else "page_table": table}
    return Server([partial(function, batched(step.q, case), k, v, **layout, **flash_attn_mask(case))], _tokens)


def fa4(case: Case, step: Step, *, splits: int) -> Server:
    """With 0 it chooses how to split the keys, which it cannot do on every GPU."""
    function = imported("fa4", "flash_attn_varlen_func", case)
    k, v, table, lengths = _plain_cache(case, step)
    given = {"seqused_k": lengths, "page_table": table, "num_splits": splits} | flash_attn_mask(case)
    return Server([partial(function, batched(step.q, case), k, v, **given)], _tokens)


def flashinfer(case: Case, step: Step, *, tensor_cores: bool) -> Server:
    """It has only pages, so a contiguous cache is pages of one key, in order. Its plan is not timed."""
    wrapper = flashinfer_wrapper("BatchDecodeWithPagedKVCacheWrapper", case, use_tensor_cores=tensor_cores)
    if case.queries > 1 or case.value_dim != case.d_head:
        raise NotImplementedError("it is timed only for one query, with one head dim")
    k, v, table, lengths = _plain_cache(case, step)
    numbers = partial(torch.arange, dtype=torch.int32, device=case.device)
    if table is None:
        k, v, table = step.k[:, None], step.v[:, None], numbers(len(step.k)).view(case.batch, -1)
    size = k.shape[1]
    wrapper.plan(
        *(numbers(case.batch + 1) * table.shape[1], table.flatten(), (lengths - 1) % size + 1),
        *(case.n_heads, case.kv_heads, case.d_head, size),
        window_left=case.window - 1 if case.window else -1,
        q_data_type=step.q.dtype,
    )
    return Server([partial(wrapper.run, step.q, (k, v))], lambda out: out)


def forward_pass(name: str, case: Case, step: Step) -> Server:
    """A provider that knows no cache can still attend to all of a contiguous one."""
    _require_plain(case)
    if case.page_size:
        raise NotImplementedError("it is timed only on a contiguous cache")
    mask = "causal" if case.queries > 1 or case.window else "full"
    case = replace(case, step=None, seq_len_q=case.queries, mask=mask)
    q, k, v = (batched(x, case) for x in (step.q, step.k, step.v))
    inputs = Inputs(q, k, v, q, case.family(), Term(), step.precision)
    forward = torch.no_grad()(PROVIDERS[name](case, inputs).prepare("fwd"))
    return Server([forward], lambda results: _tokens(results["out"]))


def _plain_cache(case: Case, step: Step) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """k, v, the page table and the lengths."""
    _require_plain(case)
    # A peer may read a whole page, and give the rest of it weights of zero.
    return *cache(case, step, unused=0), torch.tensor(step.lengths, dtype=torch.int32, device=case.device)


def _require_plain(case: Case) -> None:
    require_one_dtype(case)
    if case.step != "plain":
        raise NotImplementedError("it is timed only in the plain step")


def _tokens(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return only_output(result).flatten(0, 1)
