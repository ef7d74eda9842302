"""The Triton back end at sizes that its interpreter can afford, and what only it does. See also support/portable.py."""

import warnings

import pytest
import torch
from support.caches import Cache, check_gradients
from support.known_masks import KINDS, Masks, known_mask
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.oracle import assert_accurate, check
from support.processes import run_python
from support.targets import TRITON, TRITON_ON_CPU, Size, differentiate, no_waiting, on
from support.term_oracle import check_terms
from support.terms import random_terms
from support.visibility import assert_sees

import tilewise as tw
from tilewise._config import Config
from tilewise.backends.triton import TritonBackend, lists

pytestmark = pytest.mark.any_family

# Two tiles each way, of which one is whole.
SIZE = Size(140, 150, batch=1, heads=2, kv_heads=1)
TERMS = ("bias", "softcap", "alibi_slopes", "sinks", "gate")
PACKING = Packing([0, 130, 7], [5, 140, 0], padding=(3, 2))


def use_tiles(monkeypatch, queries, keys):
    monkeypatch.setattr(TritonBackend, "tuned", lambda *_: Config(queries, keys, warps=4, stages=2))


@pytest.fixture
def listings(monkeypatch):
    """The tiles that were listed."""
    made, listed = [], lists._listed

    def watched(mask, shape, layout, tiles, like):
        made.append(found := listed(mask, shape, layout, tiles, like))
        return found

    monkeypatch.setattr(lists, "_listed", watched)
    return made


@on(TRITON_ON_CPU)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(target, kind):
    assert_sees(target, known_mask(kind, SIZE, target.device), SIZE, dim=1, value_dim=SIZE.keys)


@on(TRITON_ON_CPU, TRITON)
@pytest.mark.parametrize("tile", [(16, 32), (64, 16)], ids=str)
def test_small_tiles_under_a_mask_for_each_head(target, tile, monkeypatch):
    """The heads of a group then order their strips differently."""
    use_tiles(monkeypatch, *tile)
    masks = Masks(Size(70, 50, batch=1, heads=2, kv_heads=1), target.device)
    keep = torch.stack([masks.j[0, 0] <= masks.i[0, 0] - 20, masks.j[0, 0] >= masks.i[0, 0]])[None]
    check(target, target.inputs(masks.size, 20, 12), masks.dense(keep))


@on(TRITON)
@pytest.mark.parametrize("rank", range(11))
def test_each_configuration_that_the_tuner_may_store(target, rank, monkeypatch):
    def candidate(backend, call, backward):
        candidates = backend.candidates(call, backward)
        return candidates[rank % len(candidates)]

    monkeypatch.setattr(TritonBackend, "tuned", candidate)
    size = Size(400, 450, batch=1)
    check(target, target.inputs(size), known_mask("ranges_and_blocks", size, target.device))


@on(TRITON_ON_CPU, TRITON)
@pytest.mark.parametrize(
    "make_masks",
    [
        lambda: Masks(SIZE, "cpu"),
        lambda: PackedMasks(PACKING, "cpu", heads=2, kv_heads=1),
        lambda: Cache(9, [135, 0], heads=2, kv_heads=1),
    ],
    ids=["batched", "packed", "cached"],
)
def test_all_terms(target, make_masks):
    masks = make_masks()
    check_gradients(target, masks, masks.causal(), random_terms(target, masks, TERMS))


@on(TRITON_ON_CPU, TRITON)
@pytest.mark.parametrize("shape", [(1, 1, None, None), (1, 2, 1, None), (None, 1, None, 1), (1, 1, 1, 1)], ids=str)
def test_a_bias_that_broadcasts(target, shape):
    masks = Masks(Size(64, 40, heads=2, kv_heads=1), "cpu")
    check_gradients(target, masks, masks.no_mask(), random_terms(target, masks, ["bias"], shape))


@on(TRITON_ON_CPU)
def test_alibi_in_a_slice(target):
    masks = SlicedMasks(Size(20, 30, batch=1, heads=1, kv_heads=1), 7, 12, 50, target.device)
    check_terms(
        target, target.inputs(masks.size), random_terms(target, masks, ["alibi_slopes"]), masks, masks.no_mask()
    )


@on(TRITON_ON_CPU, TRITON)
def test_those_that_share_a_bias_take_turns(target):
    masks = Masks(Size(64, 40, batch=2, heads=4, kv_heads=2), "cpu")
    terms = random_terms(target, masks, ["bias"], (1, 2, None, None))
    runs = [
        check_gradients(target.given(deterministic=True), masks, masks.no_mask(), terms)
        for _ in range(5 if target.device == "cuda" else 1)
    ]
    assert all(torch.equal(run.d_bias, runs[0].d_bias) for run in runs)


@on(TRITON_ON_CPU.having(torch.float16), TRITON)
def test_float32_output(target):
    inputs = target.inputs(SIZE)
    results = target.given(out_dtype=torch.float32).run(inputs._replace(d_out=inputs.d_out.float()))
    assert results.out.dtype == torch.float32
    assert not torch.equal(results.out, results.out.to(target.dtype).float())
    assert_accurate(results._replace(out=results.out.to(target.dtype)), inputs)


@on(TRITON_ON_CPU, TRITON)
def test_a_plan_is_listed_once(target, listings):
    size = SIZE._replace(queries=20, heads=1)
    inputs, known = target.inputs(size), known_mask("causal_documents", size, target.device)
    planned = tw.plan(known.mask, inputs.q, inputs.k)
    for _ in range(2):
        assert_accurate(target.run(inputs, planned), inputs, known.visible)
    assert len(listings) == 2
    kept = len(lists._kept)
    del planned
    assert len(lists._kept) == kept - 1


@on(TRITON_ON_CPU, TRITON)
@pytest.mark.parametrize("route", ["on_the_host", "counted_first"])
def test_other_routes_to_the_lists(target, route, monkeypatch):
    if route == "on_the_host":
        monkeypatch.setattr(lists.native, "has_kernels", lambda tensor: False)
    else:
        monkeypatch.setattr(lists, "_MOST_BYTES_UNCOUNTED", 0)
    size = SIZE._replace(heads=1)
    check(target, target.inputs(size), known_mask("causal_documents", size, target.device))


@on(TRITON_ON_CPU)
def test_hidden_tiles_are_not_read(target):
    inputs = target.inputs(Size(5, 300, batch=1, heads=1, kv_heads=1), 16)
    keep = torch.tensor([1, 0, 1]).view(1, 1, 1, 3)
    expected = target.run(inputs, tw.blocks(keep))
    inputs.k[:, 128:256] = inputs.v[:, 128:256] = torch.nan
    assert all(map(torch.equal, target.run(inputs, tw.blocks(keep)), expected))


@on(TRITON_ON_CPU)
def test_tuning(target, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tilewise._trials.seconds_per_call", lambda *_: 1e-3)
    q, k, v, *_ = target.inputs(Size(5, 9, batch=1, heads=1, kv_heads=1), 16)
    found = tw.tune(q.requires_grad_(), k, v, backend="triton")
    assert [(each.candidates, each.rejections) for each in found.values()] == [(2, {})] * 2
    assert str(tw.explain(q, k, v, backend="triton")).count("tiles of 128 x 128, 4 warps, 1 stage (tuned)") == 2


@on(TRITON.having(torch.float32))
def test_auto_takes_it_for_float32(target, monkeypatch):
    monkeypatch.delenv("TILEWISE_BACKEND", raising=False)
    inputs = target.inputs(SIZE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        results = differentiate(lambda q, k, v: tw.attention(q, k, v, return_lse=True), inputs)
    assert all(map(torch.equal, results, target.run(inputs)))


@on(TRITON)
def test_a_graph_replays_with_a_new_mask(target):
    q, k, v, *_ = inputs = target.inputs(SIZE)
    ids = torch.zeros(1, SIZE.keys, dtype=torch.int32, device=q.device)
    mask, graph = tw.documents(ids) & tw.causal(), torch.cuda.CUDAGraph()
    target.run(inputs, mask)
    with no_waiting():
        target.run(inputs, mask)
    with torch.cuda.graph(graph):
        out, _ = target.attend(q, k, v, mask)
    ids[:, 77:] = 1
    graph.replay()
    assert torch.equal(out, target.attend(q, k, v, mask)[0])


def test_kernels_compile_for_two_makers_and_once_for_all_lengths(tmp_path):
    source = """
        from support.triton_builds import check_builds
        check_builds()
    """
    run_python(source, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
