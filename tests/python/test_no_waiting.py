"""No call waits for the GPU, so index values that live there are clamped and not checked."""

import pytest
import torch
from support.known_masks import KINDS, Masks, known_mask
from support.layouts import PackedMasks, Packing
from support.oracle import assert_accurate
from support.targets import CUDA, Size, differentiate, no_waiting, on
from support.term_oracle import assert_terms_accurate
from support.terms import random_terms, run_terms
from support.visibility import assert_sees

import tilewise as tw

pytestmark = on(CUDA)

SIZE = Size(300, 421)
each_kind = pytest.mark.parametrize(
    "kind", ["causal", "causal_documents", "ranges_and_blocks", "prefix_lm", "head_windows", "dense", "tree"]
)
# The same totals, number of sequences and longest lengths, so that all tensors keep their shapes.
PACKINGS = [
    Packing([200, 0, 60, 40], [260, 21, 70, 70]),
    Packing([1, 200, 0, 29], [1, 260, 0, 129], (70, 31)),
    Packing([0, 50, 50, 200], [0, 111, 50, 260]),
]
plain_and_planned = pytest.mark.parametrize("planned", [False, True], ids=["plain", "planned"])


@pytest.fixture(autouse=True)
def unchecked_indices(monkeypatch):
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)


def step(target, inputs, mask, planned):
    return target.run(inputs, tw.plan(mask, inputs.q, inputs.k) if planned else mask)


def packed_step(target, inputs, known, planned):
    return target.given(**known.layout).run(inputs, (known.planned(inputs) if planned else known).mask)


@each_kind
@plain_and_planned
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.any_family
def test_pytorch_sees_no_wait(target, kind, planned):
    inputs, known = target.inputs(SIZE), known_mask(kind, SIZE, target.device)
    with no_waiting():
        results = step(target, inputs, known.mask, planned)
    assert_accurate(results, inputs, known.visible)


@each_kind
@plain_and_planned
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.any_family
def test_pytorch_sees_no_wait_for_packed_sequences(target, kind, planned):
    masks = PackedMasks(PACKINGS[1], target.device)
    inputs, known = target.inputs(masks.size), KINDS[kind](masks)
    with no_waiting():
        results = packed_step(target, inputs, known, planned)
    assert_accurate(results, inputs, known.visible)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.any_family
def test_pytorch_sees_no_wait_for_slices_and_their_merge(target):
    inputs, known = target.inputs(SIZE), Masks(SIZE, target.device).causal()

    def attend(q, k, v):
        parts = [
            target.given(q_offset=SIZE.keys - SIZE.queries, k_offset=keys.start, deterministic=True).attend(
                q, k[:, keys], v[:, keys], known.mask
            )
            for keys in (slice(0, 200), slice(200, None))
        ]
        return tw.merge(*zip(*parts, strict=True))

    with no_waiting():
        results = differentiate(attend, inputs)
    assert_accurate(results, inputs, known.visible, stages=2)


@plain_and_planned
@pytest.mark.parametrize(
    ("kind", "deterministic"), [("causal", False), ("causal", True), ("causal_documents", False), ("blocks", False)]
)
def test_a_graph_replays_with_new_cu_seqlens(target, kind, deterministic, planned):
    target, inputs = target.given(deterministic=deterministic), target.inputs(SIZE._replace(batch=1))
    known, *others = (KINDS[kind](PackedMasks(packing, target.device, seed)) for seed, packing in enumerate(PACKINGS))
    packed_step(target, inputs, known, planned)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = packed_step(target, inputs, known, planned)

    for new in others:
        destinations, sources = ((*x.layout.values(), *x.mask.tensors) for x in (known, new))
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source)
        graph.replay()
        assert_accurate(results, inputs, new.visible)


@each_kind
@plain_and_planned
@pytest.mark.parametrize("dim", [128, 100], ids=["aligned", "unaligned"])
def test_a_graph_replays_with_new_inputs_and_mask(target, kind, planned, dim):
    inputs, mask = target.inputs(SIZE, dim), known_mask(kind, SIZE, target.device).mask
    step(target, inputs, mask, planned)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(target, inputs, mask, planned)

    for seed in (1, 2):
        new_inputs, new = target.inputs(SIZE, dim, seed=seed), known_mask(kind, SIZE, target.device, seed)
        for destination, source in zip((*inputs, *mask.tensors), (*new_inputs, *new.mask.tensors), strict=True):
            destination.copy_(source)
        graph.replay()
        assert_accurate(results, new_inputs, new.visible)


@pytest.mark.parametrize(
    ("dtype", "far"), [(torch.int32, 1), (torch.int32, 2**31 - 1000), (torch.int64, 2**32)], ids=str
)
@pytest.mark.parametrize(("causal", "n"), [(True, 1), (True, 2), (False, 2), (False, 4)])
@pytest.mark.any_family
def test_column_ranges_outside_the_rows_are_clamped(target, causal, n, dtype, far):
    masks = Masks(SIZE, target.device)
    x = masks.bounds(causal, n).to(dtype)
    x = torch.where(x < 80, -far, torch.where(x > 220, SIZE.queries + far, x))
    assert_sees(target, masks.column_ranges(x, causal), SIZE)


def test_a_negative_prefix_is_clamped(target):
    lengths = torch.tensor([-(2**32) + 5, 200], device=target.device)
    assert_sees(target, Masks(SIZE, target.device).prefix(lengths), SIZE)


@pytest.mark.any_family
def test_tilewise_check_raises(target, monkeypatch):
    monkeypatch.setenv("TILEWISE_CHECK", "1")
    q, k, v, *_ = target.inputs(SIZE)
    masks = Masks(SIZE, target.device)
    x = masks.bounds(True, 2)
    assert_sees(target, masks.column_ranges(x, True), SIZE)
    x[1, 0, 7, 1] = SIZE.queries + 1
    with pytest.raises(ValueError, match=r"column_ranges: x\[1, 0, 7, 1\] is 301"):
        target.attend(q, k, v, tw.column_ranges(x, True))
    with pytest.raises(ValueError, match=r"column_ranges: x\[1, 0, 7, 1\] is 301"):
        tw.plan(tw.column_ranges(x, True), q, k)


@pytest.mark.any_family
def test_tilewise_check_is_0_or_1(target, monkeypatch):
    monkeypatch.setenv("TILEWISE_CHECK", "yes")
    with pytest.raises(ValueError, match="TILEWISE_CHECK is 'yes'"):
        target.attend(*target.inputs(SIZE)[:3], known_mask("blocks", SIZE, target.device).mask)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.any_family
def test_pytorch_sees_no_wait_for_score_terms_seeds_and_counts(target):
    masks, counts = Masks(SIZE, target.device), tw.TileCounts()
    inputs, terms, known = target.inputs(SIZE), random_terms(target, masks), masks.causal()
    target = target.given(skip_threshold=1e-9, tile_counts=counts)
    with no_waiting():
        results = run_terms(target, inputs, terms, known)
        run_terms(target, inputs, terms._replace(dropout_seed=None), known)
    assert_terms_accurate(results, inputs, terms, masks, known)
    assert counts.softmax.tested > 0


def test_a_graph_replays_with_new_terms_and_goes_on_counting(target):
    masks, counts = Masks(SIZE, target.device), tw.TileCounts()
    inputs, known = target.inputs(SIZE), masks.causal()
    terms, *others = (
        random_terms(target, masks, seed=seed)._replace(dropout_seed=torch.tensor([seed], device=target.device))
        for seed in range(3)
    )
    target = target.given(skip_threshold=1e-9, tile_counts=counts)
    run_terms(target, inputs, terms, known)
    tested = counts.softmax.tested
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_terms(target, inputs, terms, known)

    for new in others:
        for destination, source in zip(terms, new, strict=True):
            if isinstance(source, torch.Tensor):
                destination.copy_(source)
        graph.replay()
        assert_terms_accurate(results, inputs, new, masks, known)
    assert counts.softmax.tested == 3 * tested > 0


@pytest.mark.any_family
def test_each_replay_draws_a_new_seed(target):
    target, inputs = target.given(dropout=0.4), target.inputs(SIZE)
    target.attend(*inputs[:3])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = target.attend(*inputs[:3])
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all()
    assert not out.equal(first)


@pytest.mark.any_family
def test_counts_cannot_start_inside_a_graph(target):
    inputs = target.inputs(SIZE)
    target.attend(*inputs[:3])
    refused = pytest.raises(ValueError, match="tile_counts is first used inside a CUDA graph")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
        target.given(tile_counts=tw.TileCounts()).attend(*inputs[:3])
