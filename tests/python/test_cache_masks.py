"""Every kind of mask over a cache, and the keys that it spares."""

import math

import pytest
import torch
from support.caches import Cache
from support.known_masks import KINDS
from support.targets import CPU, NATIVE, REFERENCE, on
from support.terms import random_terms
from support.top_k import known_top_k, random_scores

import tilewise as tw


def mixed_chunks(page_size=16):
    return Cache([3, 140, 0, 1, 33, 9], [400, 270, 9, 130, 33, 200], page_size, padding=2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.any_family
def test_each_kind_with_few_queries(target, kind):
    cache = Cache(7, [600, 7, 257], 16)
    cache.assert_sees(target, KINDS[kind](cache))


@on(REFERENCE, CPU)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_each_kind_with_chunks(target, kind, packed):
    cache = mixed_chunks() if packed else Cache(140, [400, 140, 257])
    cache.assert_sees(target, KINDS[kind](cache))


@on(*NATIVE)
def test_kinds_together_with_chunks(target):
    """One expression, since on a GPU each costs two compiles."""
    m = mixed_chunks(24)
    first = m.documents(m.ids()) & m.blocks(m.keep((50, 70)), (50, 70)) & m.tree(m.branches())
    second = m.dense(m.elements()) & m.column_ranges(m.bounds(True, 2), True)
    m.assert_sees(target, first | second | m.head_windows(m.window_sizes() // 4))


@pytest.mark.parametrize(("heads", "queries"), [(6, 5), (34, 9)], ids=["few_rows", "many_rows"])
@pytest.mark.any_family
def test_masks_that_differ_among_the_heads_of_a_group(target, heads, queries):
    m = Cache(queries, [500, 131], 16, heads=heads)
    blocks = m.blocks(m.keep((2, 64), heads=heads), (2, 64))
    m.assert_sees(target, blocks & m.dense(m.elements(heads=heads)))


@pytest.mark.any_family
def test_head_windows_with_split_keys(target):
    cache = Cache(2, [4096, 1500, 60], heads=8, kv_heads=4)
    known = cache.head_windows(tw.partition_windows(4096, 4, near=100, sink=4))
    cache.check(target, known)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.any_family
def test_top_k_ranks_only_the_keys_within_the_length(target, queries, causal):
    cache = Cache(queries, [500, 30, 257], 16)
    scores = random_scores(cache, 2) + 100 * cache.is_unused[:, 0]
    cache.assert_sees(target, known_top_k(cache, scores, 40, causal))


@pytest.mark.parametrize("page_size", [None, 16], ids=["unpaged", "paged"])
@pytest.mark.parametrize(("keys", "capacity"), [(700, 304), (300, 704)], ids=["longer", "shorter"])
@pytest.mark.any_family
def test_key_axes_need_not_be_the_capacity(target, keys, capacity, page_size):
    m = Cache(5, [300, 131], page_size, keys=keys, capacity=capacity)
    known = m.dense(m.elements()) | (m.documents(m.ids()) & m.column_ranges(m.bounds(True, 2), True))
    m.check(target, known & m.blocks(m.keep(32), 32), random_terms(target, m, ["bias"]))


@pytest.mark.parametrize("queries", [7, 140], ids=["few", "many"])
def test_a_plan_serves_a_cache(target, queries):
    cache = Cache(queries, [600, 140, 257], 16)
    inputs, known = cache.inputs(target), KINDS["causal_documents"](cache)
    cache.assert_accurate(cache.call(target.device, inputs, known).planned().run(target), inputs, known)


SPARING = {
    "window": lambda m: m.window(300),
    "head_windows": lambda m: m.head_windows(torch.tensor([[4, 200, 900, 50], [0, 300, 200, 1]])),
    "blocks": lambda m: m.blocks(m.keep(heads=2)),
    "top_k": lambda m: known_top_k(m, random_scores(m, 2) + 100 * (m.j[0] // 128 == 2), 60),
}


@on(*NATIVE)
@pytest.mark.parametrize("kind", SPARING)
@pytest.mark.any_family
def test_hidden_tiles_are_not_read(target, kind):
    """If they were, the NaN in them would spread."""
    cache = Cache(2, [2000, 900], keys=2048)
    inputs, known = cache.inputs(target), SPARING[kind](cache)
    is_seen = known.visible.expand(2, 4, 2, 2048).reshape(2, 2, 4, 16, 128).any(4).any(2)
    is_hidden = ~is_seen.repeat_interleave(128, 2).mT[..., None]
    assert is_hidden[0, :1920].float().mean() > 0.2
    dirty = inputs._replace(k=inputs.k.masked_fill(is_hidden, math.nan), v=inputs.v.masked_fill(is_hidden, math.nan))
    cache.assert_accurate(cache.call(target.device, dirty, known).run(target), inputs, known)
