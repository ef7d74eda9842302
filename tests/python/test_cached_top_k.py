"""`top_k` and functions over a cache, where each sequence has its own positions and lengths."""

import math

import pytest
import torch
from support import interpreter
from support.caches import Cache, captured, check_gradients
from support.targets import CPU, FLEX_ON_CPU, NATIVE, REFERENCE, TRITON, TRITON_ON_CPU, Size, cases, on
from support.terms import random_terms
from support.top_k import SCORES, known_top_k, random_documents, random_scores
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import create_block_mask

import tilewise as tw
from tilewise._top_k import TopK

pytestmark = pytest.mark.any_family
either_way = pytest.mark.parametrize("causal", [True, False], ids=["causal", "all_keys"])

LENGTHS = [300, 3, 0, 77, 41]
CACHES = {
    "one_query": lambda: Cache(1, LENGTHS, 16),
    "few_queries": lambda: Cache(5, LENGTHS, capacity=400),
    "packed": lambda: Cache([1, 6, 0, 0, 4], LENGTHS, 7, padding=2, keys=400, capacity=301),
    "chunk": lambda: Cache([40, 1, 2, 1, 0], LENGTHS, 16),
    "long_chunk": lambda: Cache(90, LENGTHS, 16),
}


@pytest.fixture
def ranked(monkeypatch):
    """The masks that have ranked every key, where the others list the best."""
    masks, evaluate = [], TopK._evaluated
    monkeypatch.setattr(TopK, "_evaluated", lambda self, *arguments: masks.append(self) or evaluate(self, *arguments))
    return masks


def cached_top_k(cache, scores, k, causal=True, documents=None):
    """With NaN past each length, which would count as the best score."""
    known = known_top_k(cache, scores.expand(cache.size.batch, -1, -1), k, causal, documents)
    return cache._known(tw.top_k(cache.spoiled(scores, 2), k, causal, documents), known.visible)


@either_way
@pytest.mark.parametrize("name", CACHES)
@on(CPU)
def test_layouts(target, ranked, name, causal):
    cache = CACHES[name]()
    for k, entries, batch in [(1, 2, 1), (12, 1, None), (12, 2, None)]:
        cache.assert_sees(target, cached_top_k(cache, random_scores(cache, entries, batch).round(), k, causal))
    assert bool(ranked) == (name == "long_chunk")
    for k, entries in [(0, 2), (2**62, 1), (12, 4)]:
        cache.assert_sees(target, cached_top_k(cache, random_scores(cache, entries).round(), k, causal))


# Not as a `target`, whose refusal of kv_indices would skip the test.
@pytest.mark.parametrize("portable", cases(TRITON_ON_CPU, TRITON.having(torch.float32), FLEX_ON_CPU))
@pytest.mark.parametrize("named_by", ["argument", "environment"])
def test_a_back_end_without_indices_gets_no_list(portable, named_by, monkeypatch):
    def attend(device, backend):
        q, k, v, lengths = (x.to(device) for x in (*inputs[:3], torch.tensor([40, 9])))
        return tw.attention(q, k, v, mask=tw.top_k(k[..., 0].mT, 5), kv_lengths=lengths, backend=backend).cpu()

    if portable.backend == "triton":
        interpreter.prepare_for(portable)
    inputs = portable.inputs(Size(3, 40, heads=2), 16)
    expected = attend("cpu", "cpu")
    monkeypatch.setenv("TILEWISE_BACKEND", portable.backend if named_by == "environment" else "")
    found = attend(portable.device, portable.backend if named_by == "argument" else "auto")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("queries", [1, 4])
@on(*NATIVE)
def test_scores(target, kind, queries):
    cache = Cache(queries, [500, 30, 257], 16)
    cache.assert_sees(target, cached_top_k(cache, SCORES[kind](random_scores(cache, 2)), 40))


@on(CPU)
def test_the_most_extreme_scores_keep_their_order(target):
    tiny, huge = 2.0**-149, torch.finfo(torch.float32).max
    scores = torch.tensor([[[-math.inf, -huge, -tiny, -0.0, 0.0, tiny, huge, -math.nan, math.inf]]])
    cache = Cache(1, [9], keys=9)
    for k in range(1, 10):
        cache.assert_sees(target, known_top_k(cache, scores, k))


@either_way
@pytest.mark.parametrize("name", CACHES)
@on(CPU)
def test_documents(target, name, causal):
    cache = CACHES[name]()
    cache.assert_sees(target, cached_top_k(cache, random_scores(cache, 2), 7, causal, random_documents(cache, 20)))


@pytest.mark.parametrize("name", ["one_query", "packed"])
@on(REFERENCE, CPU)
def test_it_combines_and_its_ranking_ignores_other_masks_and_indices(target, name):
    cache = CACHES[name]()
    first, second = (cached_top_k(cache, random_scores(cache, 2), 60) for _ in range(2))
    near = cache.window(50)
    indexed = cache.indexed(first, cache.indices(cache.size.batch, 2, 1, 150))
    for known in (first & near, near & (second & first), first | near, ~first & near, indexed):
        cache.assert_sees(target, known)


@pytest.mark.parametrize("queries", [1, 4])
@on(*NATIVE)
def test_only_the_chosen_keys_are_read(target, queries):
    """If others were, the NaN in them would spread."""
    cache = Cache(queries, [500, 30, 257], 16)
    inputs, known = cache.inputs(target), cached_top_k(cache, random_scores(cache, 2), 20)
    is_hidden = ~known.visible.any(2)[:, ::2].mT[..., None]
    is_hidden &= cache.d[:, 0, 0, :, None, None] >= 0  # a later query's own key may be read in vain
    dirty = inputs._replace(k=inputs.k.masked_fill(is_hidden, math.nan), v=inputs.v.masked_fill(is_hidden, math.nan))
    cache.assert_accurate(cache.call(target.device, dirty, known).run(target), inputs, known)


@on(CPU)
def test_score_terms_keep_the_true_positions(target):
    cache = CACHES["few_queries"]()
    known = cached_top_k(cache, random_scores(cache, 2), 12)
    cache.check(target, known, random_terms(target, cache, ["bias", "alibi_slopes"]))


@pytest.mark.parametrize("queries", [1, 5, 90])
@on(CPU)
def test_gradients_without_pages(target, queries):
    cache = Cache(queries, LENGTHS)
    terms = random_terms(target, cache, ["bias"], bias_shape=(None, 2, 1, None))
    check_gradients(target, cache, cached_top_k(cache, random_scores(cache, 2), 12), terms)


@on(CPU)
def test_deterministic_bits_do_not_depend_on_the_batch(target):
    cache = Cache([2, 90], [300, 200])
    call = cache.call("cpu", cache.inputs(target), cached_top_k(cache, random_scores(cache, 2), 12))
    scores, lengths = call.arguments["mask"].tensors[0], call.arguments["kv_lengths"]
    target = target.given(deterministic=True)
    alone, _ = target.given(kv_lengths=lengths[:1]).attend(
        call.q[None, :2], call.k[:1], call.v[:1], tw.top_k(scores[:1], 12)
    )
    assert call.run(target)[0][:2].equal(alone[0])


@on(CPU)
def test_a_plan_keeps_the_choice(target):
    cache = CACHES["packed"]()
    inputs, known = cache.inputs(target), cached_top_k(cache, random_scores(cache, 2), 12)
    call = cache.call("cpu", inputs, known).planned()
    known.mask.tensors[0].neg_()
    cache.assert_accurate(call.run(target), inputs, known)


@on(CPU)
def test_without_lengths_every_page_is_full(target):
    cache = Cache(3, [64, 64], 16, keys=70, capacity=64)
    inputs, known = cache.inputs(target), cached_top_k(cache, random_scores(cache, 2), 12)
    call = cache.call("cpu", inputs, known)
    del call.arguments["kv_lengths"]
    cache.assert_accurate(call.run(target), inputs, known)
    with pytest.raises(ValueError, match=r"top_k: scores has shape \[2, 2, 63\].*Sk 64 or more"):
        call.run(target.given(mask=tw.top_k(torch.zeros(2, 2, 63), 12)))


@pytest.mark.parametrize("queries", [1, 4])
@on(*NATIVE)
def test_a_graph_follows_the_lengths_and_the_scores(target, queries, monkeypatch):
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)
    problems = []
    for seed, lengths in enumerate(([500, 30, 257], [9, 480, 300])):
        cache = Cache(queries, lengths, 16, keys=512, seed=seed)
        inputs, known = cache.inputs(target, seed=seed), cached_top_k(cache, random_scores(cache, 2), 40)
        call = cache.call(target.device, inputs, known)
        layout = call.arguments["kv_lengths"], call.arguments["page_table"]
        problems.append((call, [call.q, call.k, call.v, *layout, *call.arguments["mask"].tensors]))
    (first, held), (_, changed) = problems
    replay = captured(target, lambda: first.run(target))
    for old, new in zip(held, changed, strict=True):
        old.copy_(new)
    cache.assert_accurate(replay(), inputs, known)


@pytest.mark.parametrize("name", ["one_query", "packed", "long_chunk"])
@on(CPU)
def test_it_compiles(target, name):
    torch.compiler.reset()
    cache = CACHES[name]()
    inputs, known = cache.inputs(target), cached_top_k(cache, random_scores(cache, 2), 12)
    call = cache.call("cpu", inputs, known)
    scores = call.arguments.pop("mask").tensors[0]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(q, k, v, scores, arguments):
        return tw.attention(q, k, v, mask=tw.top_k(scores, 12) & tw.causal(), return_lse=True, **arguments)

    cache.assert_accurate(attend(call.q, call.k, call.v, scores, call.arguments), inputs, known)


@pytest.mark.parametrize("layout", [{"kv_lengths": torch.tensor([40, 9])}, {"q_offset": 30}], ids=["cache", "slice"])
def test_one_graph_serves_any_number_of_keys(layout):
    def attend(q, k, scores):
        return tw.attention(q, k, k, mask=tw.top_k(scores, 5), **layout)

    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    for keys in (40, 41, 57):
        inputs = torch.randn(2, 3, 2, 16), torch.randn(2, keys, 2, 16), torch.randn(2, 2, keys)
        assert compiled(*inputs).equal(attend(*inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize(
    ("scores", "lengths", "error", "message"),
    [
        ((2, 2, 30), [31, 5], ValueError, r"kv_lengths\[0\] is 31; .* key axis of the mask or the bias, 30"),
        ((2, 2, 60), [5, 51], ValueError, r"kv_lengths\[1\] is 51; .* capacity, 50"),
        ((3, 2, 50), [5, 5], ValueError, r"top_k: scores has shape \[3, 2, 50\].*B is 2"),
        ((2, 2, 50), [5, 5, 5], ValueError, r"kv_lengths has shape \[3\]"),
        ((2, 2, 50), [[5, 5]], ValueError, r"kv_lengths has shape \[1, 2\]"),
        ((2, 2, 50), [5.0, 5.0], TypeError, "kv_lengths has dtype float32"),
    ],
)
def test_bad_arguments(queries, scores, lengths, error, message):
    q, k = torch.zeros(2, queries, 4, 8), torch.zeros(2, 50, 2, 8)
    with pytest.raises(error, match=message):
        tw.attention(q, k, k, mask=tw.top_k(torch.zeros(scores), 3), kv_lengths=torch.tensor(lengths))


@pytest.mark.parametrize("name", ["few_queries", "packed", "long_chunk"])
@pytest.mark.parametrize("form", ["function", "block_mask"])
@on(CPU)
def test_a_function_is_asked_only_about_each_sequence_s_own_positions(target, name, form):
    cache = CACHES[name]()
    table = cache.bools(cache.size.batch, 1, cache.size.queries, max(LENGTHS))

    def function(b, h, i, j):
        return table[b, 0, i, j]

    mask = tw.from_function(function)
    if form == "block_mask":
        mask = create_block_mask(function, len(table), None, *table.shape[2:], "cpu", BLOCK_SIZE=32)
    visible = torch.nn.functional.pad(table, (0, cache.size.keys - max(LENGTHS)))
    cache.assert_sees(target, cache._known(mask, visible))


@pytest.mark.parametrize(("queries", "lengths"), [([2, 0], [5, 300]), (2, [0, 0])], ids=["no_queries", "no_keys"])
@on(CPU)
def test_a_function_beside_sequences_without_scores(target, queries, lengths):
    cache = Cache(queries, lengths)
    cache.assert_sees(target, cache.from_function(lambda b, h, i, j: (i + j) % 2 == 0))
