"""Which keys `top_k` chooses. test_gather.py has the attention over them."""

import math
from functools import partial

import pytest
import torch
from support.known_masks import Masks
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.oracle import assert_accurate, check
from support.targets import CPU, NATIVE, Size, differentiate, on, tokens_of
from support.terms import usual_dim
from support.top_k import SCORES, known_top_k, random_documents, random_scores

import tilewise as tw

pytestmark = pytest.mark.any_family
either_way = pytest.mark.parametrize("causal", [True, False], ids=["causal", "all_keys"])


def assert_chooses(known, size):
    mask = known.mask
    if known.layout:
        lengths = (size.queries, size.heads), (size.keys, size.kv_heads)
        q, k = (
            torch.empty(size.batch, *shape, 8, dtype=torch.float64, device=known.visible.device) for shape in lengths
        )
        mask = known.planned((q, k)).mask
    dense = mask.to_dense(size.batch, size.heads, size.queries, size.keys)
    assert dense.equal(known.visible.expand_as(dense))


def test_by_hand():
    mask = tw.top_k(torch.tensor([[[1.0, -math.inf, 3, 1, 2, 2]]]), 2)
    seen = [row.nonzero().flatten().tolist() for row in mask.to_dense(1, 1, 6, 6)[0, 0]]
    assert seen == [[0], [0], [0, 2], [0, 2], [2, 4], [2, 4]]


@either_way
@pytest.mark.parametrize("kind", SCORES)
@on(*NATIVE)
def test_scores(target, kind, causal):
    masks = Masks(Size(203, 203, batch=1, heads=2), target.device)
    assert_chooses(known_top_k(masks, SCORES[kind](random_scores(masks, 2)), 30, causal), masks.size)


@on(*NATIVE)
def test_rows_too_long_for_a_gpu_to_sort_in_one_block(target):
    masks = Masks(Size(40, 5000, batch=1, heads=2), target.device)
    scores = SCORES["nan_and_inf"](random_scores(masks, 2) / 2).round()
    assert_chooses(known_top_k(masks, scores, 2500), masks.size)


@either_way
@pytest.mark.parametrize("has_documents", [False, True], ids=["whole", "documents"])
@pytest.mark.parametrize(
    "make",
    [
        lambda device: Masks(Size(64, 64), device),
        lambda device: Masks(Size(1, 70), device),
        lambda device: Masks(Size(30, 71), device),
        lambda device: Masks(Size(71, 30), device),
        lambda device: Masks(Size(3, 1), device),
        lambda device: PackedMasks(Packing([40, 0, 9, 1, 20], [40, 5, 0, 30, 11], (3, 4)), device),
        lambda device: SlicedMasks(Size(30, 40), 50, 20, 90, device),
    ],
    ids=["square", "one_query", "more_keys", "more_queries", "one_key", "packed", "slice"],
)
@on(*NATIVE)
def test_layouts(target, make, has_documents, causal):
    masks = make(target.device)
    documents = random_documents(masks) if has_documents else None
    for k, entries, batch in [(0, 1, None), (1, 4, 1), (7, 2, None), (masks.size.keys, 1, 1), (2**62, 2, None)]:
        known = known_top_k(masks, random_scores(masks, entries, batch), k, causal, documents)
        assert_chooses(known, masks.size)


def test_a_slice_of_queries_may_lie_after_every_key():
    masks = SlicedMasks(Size(30, 40), 25, 0, 40, "cpu")
    assert_chooses(known_top_k(masks, random_scores(masks, 2), 5), masks.size)


@pytest.mark.parametrize("size", [Size(0, 600), Size(600, 0), Size(600, 600, batch=0)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
@on(*NATIVE)
def test_empty_sizes(target, size, deterministic):
    mask = tw.top_k(torch.ones(size.batch, 2, size.keys, device=target.device), 4)
    results = target.given(deterministic=deterministic).run(target.inputs(size, 64), mask)
    assert results.out.shape[:2] == (size.batch, size.queries)
    assert not any(x.any() for x in (results.out, *results[2:]))


@on(CPU)
def test_it_combines_and_its_ranking_ignores_the_other_masks(target):
    masks = Masks(Size(90, 120), target.device)
    first, second = (known_top_k(masks, random_scores(masks, entries), 9) for entries in (2, 4))
    near = masks.window(20, 0)
    for known in (first & near, first | near, ~first, first & second, ~(first | second) & masks.causal()):
        check(target.given(deterministic=True), target.inputs(masks.size, 8), known)


@on(CPU)
def test_a_mask_reads_its_scores_anew_and_a_plan_does_not(target):
    masks = Masks(Size(90, 120), target.device)
    scores, inputs = random_scores(masks, 2), target.inputs(masks.size, 8)
    before = known_top_k(masks, scores, 9)
    planned = before.planned(inputs)
    after = known_top_k(masks, scores.neg_(), 9)
    assert_accurate(target.run(inputs, before.mask), inputs, after.visible)
    check(target, inputs, planned)


@on(*NATIVE)
def test_the_last_score_changes_no_earlier_output(target):
    masks = Masks(Size(700, 700, batch=1), target.device)
    (q, k, v, *_), scores = target.inputs(masks.size), random_scores(masks, 2)
    outs = []
    for last in (-math.inf, 100):
        scores[..., -1] = last
        outs.append(target.given(bias=scores[:, :, None]).attend(q, k, v, tw.top_k(scores, 40))[0])
    assert outs[0][:, :-1].equal(outs[1][:, :-1])
    assert not outs[0][:, -1].equal(outs[1][:, -1])


@either_way
@pytest.mark.parametrize("form", ["ids", "cu_seqlens"])
@on(*NATIVE)
def test_each_of_eight_documents_is_as_if_alone(target, form, causal):
    lengths = [300, 1, 17, 140, 20, 21, 60, 90]
    packing = Packing(lengths, lengths)
    masks = PackedMasks(packing, target.device)
    inputs, scores = target.inputs(masks.size, usual_dim(target)), random_scores(masks, 2)
    if form == "ids":
        results = target.run(inputs, tw.top_k(scores, 20, causal, masks.b.view(1, -1)))
    else:
        results = target.given(**masks.layout).run(inputs, tw.top_k(scores, 20, causal))
    for sequence, length in enumerate(lengths):
        own = packing.tokens(sequence)
        alone = known_top_k(Masks(Size(length, length, batch=1), target.device), scores[..., own[1]], 20, causal)
        assert_accurate(tokens_of(results, *own), tokens_of(inputs, *own), alone.visible)


@on(*NATIVE)
def test_one_compiled_graph_serves_every_length(target):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def attend(scores, documents, layout, q, k, v):
        return target.given(**layout).attend(q, k, v, tw.top_k(scores, 20, documents=documents))

    for length, stance in ((90, "default"), (530, "fail_on_recompile")):
        masks = PackedMasks(Packing([length - 30, 30], [length - 30, 30]), target.device)
        scores, documents = random_scores(masks, 2), random_documents(masks)
        inputs = target.inputs(masks.size, usual_dim(target))
        with torch.compiler.set_stance(stance):
            results = differentiate(partial(attend, scores, documents, masks.layout), inputs)
        assert_accurate(results, inputs, known_top_k(masks, scores, 20, True, documents).visible)


def test_a_planned_choice_holds_for_its_own_lengths_only():
    x = torch.zeros(1, 6, 2, 4)
    combined = tw.plan(tw.top_k(torch.zeros(1, 2, 6), 3), x, x) & tw.causal()
    with pytest.raises(ValueError, match="planned for 6 queries and 6 keys, and holds the choice of top_k"):
        tw.attention(x[:, 1:], x, x, mask=combined)


def _ids(*shape, **options):
    return torch.zeros(shape, dtype=torch.int64, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": [1.0]}, TypeError, "top_k: scores is of type list; expected a tensor"),
        ({"scores": _ids(2, 2, 6)}, TypeError, "top_k: scores is a torch.int64 tensor; expected float32"),
        ({"scores": torch.zeros(2, 6)}, ValueError, r"top_k: scores has shape \[2, 6\]; expected \[B\|1, H"),
        ({"scores": torch.zeros(3, 2, 6)}, ValueError, r"scores has shape \[3, 2, 6\].*B is 2, H 8, Hkv 2 and Sk 6"),
        ({"scores": torch.zeros(2, 4, 6)}, ValueError, r"top_k: scores has shape \[2, 4, 6\]"),
        ({"scores": torch.zeros(2, 2, 7)}, ValueError, r"top_k: scores has shape \[2, 2, 7\]"),
        ({"scores": torch.zeros(2, 2, 6, device="meta")}, ValueError, "top_k: scores is on meta; expected it on cpu"),
        ({"k": -1}, ValueError, "top_k: k is -1; expected 0 or more"),
        ({"k": 2.0}, TypeError, "top_k: k is of type float; expected an int"),
        ({"causal": 1}, TypeError, "top_k: causal is of type int"),
        ({"documents": torch.zeros(2, 6)}, TypeError, "top_k: documents is a torch.float32 tensor; expected integers"),
        ({"documents": _ids(6)}, ValueError, r"top_k: documents has shape \[6\]"),
        ({"documents": _ids(2, 5)}, ValueError, r"top_k: documents has shape \[2, 5\].*Sk 6"),
        ({"documents": _ids(2, 6, device="meta")}, ValueError, "top_k: documents is on meta"),
    ],
)
def test_bad_arguments(changes, error, message):
    q, k = torch.zeros(2, 5, 8, 4), torch.zeros(2, 6, 2, 4)
    with pytest.raises(error, match=message):
        tw.attention(q, k, k, mask=tw.top_k(**{"scores": torch.zeros(2, 2, 6), "k": 3} | changes))


def test_a_bad_layout_is_reported_as_with_any_mask():
    x, mask = torch.zeros(6, 2, 4), tw.top_k(torch.zeros(1, 2, 6), 3)
    with pytest.raises(ValueError, match=r"cu_seqlens_k has shape \[3\]"):
        tw.attention(x, x, x, mask=mask, cu_seqlens_q=torch.tensor([0, 6]), cu_seqlens_k=torch.tensor([0, 2, 6]))
    with pytest.raises(ValueError, match=r"top_k: scores has shape .* Sk 7 or more"):
        tw.attention(x[None], x[None], x[None], mask=mask, k_offset=1)
