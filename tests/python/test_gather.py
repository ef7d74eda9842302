"""Attention over gathered keys: for `top_k`, and for dense masks that depend on the key alone."""

import math
import random
from dataclasses import replace

import pytest
import torch
from support.known_masks import Masks
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.oracle import assert_accurate, check
from support.targets import CPU, CUDA, NATIVE, Results, Size, on, tokens_of
from support.term_oracle import assert_terms_accurate, check_terms
from support.terms import Terms, random_terms, run_terms, usual_dim
from support.top_k import known_top_k, random_documents, random_scores
from support.visibility import assert_sees, forward_weights
from torch.utils._python_dispatch import TorchDispatchMode

import tilewise as tw
from tilewise import _gather

LONG = Size(530, 560, batch=1)  # enough keys to be gathered, and three chunks of queries
SHORT = Size(50, 70)  # likewise, with `tiny_chunks`
shared_code = pytest.mark.any_family


@pytest.fixture
def gathered(monkeypatch):
    """The calls that the gather has made of others."""
    calls, rewrite = [], _gather._Gather.__init__

    def recording(self, *arguments):
        rewrite(self, *arguments)
        calls.append(self._call)

    monkeypatch.setattr(_gather._Gather, "__init__", recording)
    return calls


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Small problems then have many chunks, and any dense mask of keys is worth gathering."""
    for name in ("_TILE", "_LEAST_CHUNK"):
        monkeypatch.setattr(_gather, name, 4)
    for name in ("_DENSE_ON_CPU", "_DENSE_ON_GPU"):
        monkeypatch.setattr(_gather, name, _gather._Worthwhile(0, 0))


def known_keys(masks, entries, batch=None):
    keep = random_scores(masks, entries, batch)[:, :, None] > 0
    visible = keep[..., masks.columns].repeat_interleave(masks.size.heads // entries, dim=1)
    return masks._known(tw.dense(keep), visible)


def visited_tiles(call):
    q_lengths, k_lengths = (-(-x.diff() // 128) for x in call.layout.cu_seqlens)
    layout = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), call.layout.cu_seqlens, strict=True))
    return tw.plan(call.mask, call.q[0], call.k[0], **layout).density * (q_lengths * k_lengths).sum().item()


def random_masks(choose, device, seed):
    def length():
        return choose.choice([1, choose.randint(2, 20), choose.randint(20, 70)])

    def lengths(count):
        return [choose.choice([0, length(), length()]) for _ in range(count)]

    if seed % 3 == 0:
        return Masks(Size(length(), length() + 10, choose.randint(1, 3)), device, seed)
    if seed % 3 == 1:
        queries, keys = ([*lengths(2), length() + 10, *lengths(1)] for _ in range(2))
        padding = choose.choice([(0, 0), (5, 7)])
        return PackedMasks(Packing(queries, choose.choice([queries, keys]), padding), device, seed)
    return SlicedMasks(Size(length(), length() + 10), length() - 1, length() - 1, 150, device, seed)


@shared_code
@pytest.mark.parametrize("seed", range(60))
@on(*NATIVE)
def test_random_problems(target, seed, tiny_chunks, gathered):
    choose = random.Random(seed)
    masks = random_masks(choose, target.device, seed)

    def broadcast():
        return choose.choice([1, 2, 4]), choose.choice([1, None])

    scores = random_scores(masks, *broadcast())
    # Rising scores let every key in, which fills the slots that were set aside.
    scores = choose.choice([scores, scores.abs().cumsum(2), scores.masked_fill(scores < 0, -math.inf)])
    documents = choose.choice([None, random_documents(masks, 6)])
    top_k = known_top_k(masks, scores, choose.randint(0, 5), choose.random() < 0.6, documents)
    keys = known_keys(masks, *broadcast())
    known = choose.choice([top_k, top_k, top_k & keys, keys, keys & known_keys(masks, *broadcast())])
    known = choose.choice([known, known & masks.causal()])
    inputs = target.inputs(masks.size, 128 if target.device == "cuda" else choose.choice([5, 8]))
    check(target, inputs, choose.choice([known, known, known.planned(inputs)]))
    assert len(gathered) == 2


@on(*NATIVE)
def test_each_query_sees_just_its_keys(target, gathered):
    masks = Masks(LONG._replace(heads=2), target.device)
    assert_sees(target, known_top_k(masks, random_scores(masks, 2), 40), masks.size)
    assert gathered


@on(CPU.having(torch.bfloat16), *NATIVE)
def test_dynamic_mask_attention(target, gathered):
    masks = Masks(LONG, target.device)
    scores = random_scores(masks, 2)
    known, inputs = known_top_k(masks, scores, 150), target.inputs(LONG, usual_dim(target))
    check_terms(target, inputs, Terms(bias=scores[:, :, None]), masks, known)
    assert len(gathered) == 2


@shared_code
@pytest.mark.parametrize(
    ("entries", "bias_shape", "packed"),
    [
        (2, (None, 2, 1, None), False),
        (4, (1, 1, 1, None), False),
        (1, (None, 4, 1, None), False),
        (4, (1, 2, 1, None), True),
        (2, (None, 2, None, 1), False),
        (2, (1, 4, None, 1), True),
        (2, (1, 1, 1, 1), False),
    ],
    ids=str,
)
def test_terms_survive(target, entries, bias_shape, packed, tiny_chunks, gathered):
    packing = Packing([20, 0, 30], [40, 3, 30], (2, 3))
    masks = PackedMasks(packing, target.device) if packed else Masks(SHORT, target.device)
    terms = random_terms(target, masks, ("bias", "softcap", "sinks", "gate"), bias_shape)
    known = known_top_k(masks, random_scores(masks, entries), 6)
    check_terms(target, target.inputs(masks.size, usual_dim(target)), terms, masks, known)
    assert len(gathered) == 2


@pytest.mark.parametrize("term", ["alibi_slopes", "dropout", "bias"])
@on(CPU)
def test_terms_that_need_positions_are_not_gathered(target, term, tiny_chunks, gathered):
    masks = Masks(SHORT, target.device)
    known = known_top_k(masks, random_scores(masks, 2), 6)
    check_terms(target, target.inputs(SHORT, 8), random_terms(target, masks, [term]), masks, known)
    assert not gathered


@on(CPU)
def test_skip_threshold_still_counts_the_original_keys(target, gathered):
    size, k = Size(128, 2048, batch=1, heads=1, kv_heads=1), 256
    q, keys, v, *_ = target.inputs(size, 256)
    mask = tw.top_k(torch.zeros(1, 1, size.keys), k)

    def faint_keys_count(weight):
        """The second half of the chosen keys get this weight."""
        bias = torch.zeros(1, 1, 1, size.keys)
        bias[..., k // 2 :] = math.log(weight * k / 2)
        weights = forward_weights(
            target.given(bias=bias, skip_threshold=1.0), mask, size._replace(keys=k), q * 0, keys, v
        )
        return weights[..., k // 2 :].count_nonzero()

    assert faint_keys_count(1.5 / size.keys) == size.queries * k // 2
    assert faint_keys_count(1e-4 / size.keys) == 0
    assert gathered


@shared_code
@on(*NATIVE)
def test_attention_backward(target, tiny_chunks, gathered):
    masks = Masks(SHORT, target.device)
    known, inputs = known_top_k(masks, random_scores(masks, 2), 6), target.inputs(SHORT, usual_dim(target))
    out, lse = target.attend(*inputs[:3], known.mask)
    gradients = tw.attention_backward(inputs.d_out, *inputs[:3], out, lse, d_lse=inputs.d_lse, mask=known.mask)
    assert_accurate(Results(out, lse, *gradients[:3]), inputs, known.visible)
    assert len(gathered) == 2


@shared_code
@pytest.mark.parametrize("view", ["fused", "heads_first", "unaligned"])
@on(*NATIVE)
def test_strided_inputs(target, view, tiny_chunks):
    views = {
        "fused": lambda x: torch.cat([x, x], 2)[:, :, x.shape[2] :],
        "heads_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    }
    masks, inputs = Masks(SHORT, target.device), target.inputs(SHORT, usual_dim(target))
    inputs = inputs._make([*map(views[view], inputs[:4]), inputs.d_lse])
    check(target, inputs, known_top_k(masks, random_scores(masks, 2), 6))


@shared_code
@on(CPU.having(torch.bfloat16), CUDA)
def test_a_key_in_many_chunks_has_its_gradient_summed_in_float32(target, tiny_chunks):
    """Each of 1,000 chunks gives the one chosen key 4. A sum in 16 bits would stall at 1,024."""
    size = Size(4000, 4000, batch=1, heads=1, kv_heads=1)
    inputs = target.inputs(size, usual_dim(target))
    mask = tw.top_k(torch.zeros(1, 1, size.keys, device=target.device), 1)
    dv = target.run(inputs._replace(d_out=torch.ones_like(inputs.d_out)), mask).dv
    assert (dv[:, 0] == size.queries).all()
    assert not dv[:, 1:].any()


@shared_code
def test_filler_brings_no_nan_from_another_sequence(target, tiny_chunks):
    packing = Packing([30, 30, 30], [30, 30, 30], (4, 4))
    masks = PackedMasks(packing, target.device)
    inputs, scores = target.inputs(masks.size, usual_dim(target)), random_scores(masks, 2)
    scores[:, 1, 30:40] = -math.inf  # lists with nothing but filler
    known, own = known_top_k(masks, scores, 5), packing.tokens(1)
    for x in (*inputs[:4], scores.mT):
        x[:, :30] = x[:, 60:] = math.nan
    results = target.given(**known.layout).run(inputs, known.mask)
    assert_accurate(tokens_of(results, *own), tokens_of(inputs, *own), known.visible[..., own[0], own[1]])


@shared_code
@on(*NATIVE)
def test_filler_brings_no_nan_from_padding(target, tiny_chunks, gathered):
    masks = Masks(Size(20, 300), target.device)
    keep = masks.j >= 128 + 100 * masks.b
    inputs = target.inputs(masks.size, usual_dim(target))
    padded = inputs._replace(k=inputs.k.clone(), v=inputs.v.clone())
    padded.k[:, :128] = padded.v[:, :128] = math.nan
    assert_accurate(target.run(padded, keep.expand(2, 4, 20, 300)), inputs, keep)
    assert gathered[0].k.shape[2] == masks.size.kv_heads


@on(*NATIVE)
def test_deterministic_bits_depend_on_neither_the_run_nor_the_batch(target):
    target, packing = target.given(deterministic=True), Packing([70, 600, 90], [100, 600, 90])
    masks = PackedMasks(packing, target.device)
    inputs, scores = target.inputs(masks.size, usual_dim(target)), random_scores(masks, 2)

    def run(inputs, scores, layout):
        known = replace(masks.causal(), mask=tw.top_k(scores, 50), layout=layout)
        return run_terms(target, inputs, Terms(bias=scores[:, :, None]), known)

    first, *others = (run(inputs, scores, masks.layout) for _ in range(2))
    torch.use_deterministic_algorithms(True)  # PyTorch then runs other kernels for some of the gather's steps
    try:
        others.append(run(inputs, scores, masks.layout))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(x.equal(other.present[name]) for other in others for name, x in first.present.items())
    for queries, keys in map(packing.tokens, range(3)):
        assert run(tokens_of(inputs, queries, keys), scores[..., keys], {}).out.equal(first.out[:, queries])


class Watch(TorchDispatchMode):
    """Notes the operators that run, and the largest tensor that they make."""

    def __init__(self):
        super().__init__()
        self.operators, self.most_bytes = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.operators.add(operator)
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.most_bytes = max(self.most_bytes, result.nbytes)
        return result


@on(CPU)
def test_work_and_memory_follow_k_and_no_value_is_read(target, gathered):
    size, k = Size(16384, 16384, batch=1, heads=1, kv_heads=1), 512
    inputs, scores = target.inputs(size, 16), torch.randn(1, 1, size.keys, generator=torch.Generator().manual_seed(0))
    with Watch() as watch:
        target.run(inputs, tw.top_k(scores, k))
    assert visited_tiles(gathered[0]) * 128**2 < 1.3 * size.queries * k
    assert watch.most_bytes < 3 * inputs.k.nbytes
    assert torch.ops.aten.sort.stable in watch.operators
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert {operator for operator in watch.operators if waits & set(operator.tags)} <= {torch.ops.aten.index.Tensor}


@on(CPU)
def test_decoding_copies_about_k_keys(target, gathered):
    masks = Masks(Size(1, 3000), target.device)
    check(target, target.inputs(masks.size, 8), known_top_k(masks, random_scores(masks, 2), 64))
    assert gathered[0].k.shape[1] == masks.size.batch * 65


@on(CPU)
def test_a_dense_mask_of_keys_is_gathered_where_that_pays(target, gathered):
    size = Size(4096, 4096, batch=1, heads=4, kv_heads=1)
    (q, k, v, *_), keep = target.inputs(size, 8), torch.arange(size.keys).view(1, 1, 1, -1) % 16 == 0
    target.attend(q[:, :1000], k, v, keep)
    assert not gathered
    torch.testing.assert_close(target.attend(q, k, v, keep), target.attend(q, k[:, ::16], v[:, ::16]))
    assert visited_tiles(gathered[0]) == pytest.approx(32 * 2)


@shared_code
@pytest.mark.parametrize("packed", [False, True], ids=["documents", "packed"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@on(CUDA)
def test_nothing_waits_and_a_graph_replays_with_new_scores(target, packed, monkeypatch):
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)
    masks = PackedMasks(Packing([400, 130], [400, 160]), "cuda") if packed else Masks(LONG._replace(batch=2), "cuda")
    inputs, scores = target.inputs(masks.size), random_scores(masks, 2)
    documents, terms = None if packed else random_documents(masks, 2), Terms(bias=scores[:, :, None])
    known = known_top_k(masks, scores, 40, True, documents)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_terms(target, inputs, terms, known)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_terms(target, inputs, terms, known)
    scores.copy_(random_scores(masks, 2))
    graph.replay()
    assert_terms_accurate(results, inputs, terms, masks, known_top_k(masks, scores, 40, True, documents))


def test_a_bias_per_query_and_key_head_beside_scores_per_query_head():
    q, k = torch.randn(1, 8, 4, 8), torch.randn(1, 600, 2, 8)
    bias = torch.zeros(1, 2, 8, 1, requires_grad=True)
    _, lse = tw.attention(q, k, k, mask=tw.top_k(torch.randn(1, 4, 600), 5), bias=bias, return_lse=True)
    lse.sum().backward()
    torch.testing.assert_close(bias.grad, torch.full_like(bias, 2))


def test_a_slice_keeps_the_bound_of_the_whole_sequence():
    q, k, bias, scores = (
        torch.zeros(1, 128, 1, 8),
        torch.zeros(1, 1024, 1, 8),
        torch.zeros(1, 1, 1, 1024),
        torch.zeros(1, 1, 10128),
    )
    bias[..., 0] = 8  # the other 399 weights are 3e-4, and the limit is 1e-4
    mask = tw.top_k(scores, 400) & tw.causal()
    _, lse = tw.attention(q, k, k, mask=mask, bias=bias, q_offset=10000, skip_threshold=1, return_lse=True)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(math.exp(8) + 399)))


def test_meta_tensors_of_any_size():
    x = torch.empty(1, 8192, 2, 8, device="meta")
    for mask in (torch.ones(1, 1, 1, 8192, dtype=torch.bool, device="meta"), tw.top_k(x[..., 0].mT, 3)):
        assert tw.attention(x, x, x, mask=mask, backend="reference").shape == x.shape
