"""kv_indices: alone, over a cache, and with packed sequences."""

import math

import pytest
import torch
from support.caches import Cache, check_gradients
from support.known_masks import KINDS, Masks
from support.layouts import PackedMasks, Packing
from support.targets import CPU, NATIVE, REFERENCE, Size, on
from support.terms import random_terms
from support.visibility import assert_sees

# The first three axes of the indices, for 2 sequences, 2 key heads and any number of queries.
SHARING = {
    "shared": lambda queries: (2, 1, 1),
    "per_head": lambda queries: (2, 2, 1),
    "per_query": lambda queries: (2, 1, queries),
    "per_head_and_query": lambda queries: (2, 2, queries),
    "one_batch_entry": lambda queries: (1, 2, queries),
}
each_sharing = pytest.mark.parametrize("sharing", SHARING)


def with_indices(masks, known, sharing, count):
    return masks.indexed(known, masks.indices(*SHARING[sharing](masks.size.queries), count))


@each_sharing
@pytest.mark.parametrize("page_size", [None, 3], ids=["unpaged", "paged"])
@pytest.mark.any_family
def test_they_show_exactly_the_listed_keys(target, sharing, page_size):
    cache = Cache(5, [500, 131], page_size)
    cache.assert_sees(target, with_indices(cache, cache.no_mask(), sharing, 77))


@pytest.mark.parametrize("count", [0, 1, 63, 64, 333, 2051])
@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
@pytest.mark.any_family
def test_any_number_of_them(target, count, integers):
    cache = Cache(2, [3000, 131], 16)
    indices = cache.indices(2, 2, 1, count).to(integers)
    indices[..., 5::50] = torch.iinfo(integers).max
    indices[..., 6::50] = torch.iinfo(integers).min + 7  # its low bits are a position
    cache.check(target, cache.indexed(cache.causal(), indices))


@pytest.mark.parametrize("sharing", ["per_head", "per_query"])
def test_many_queries(target, sharing):
    cache = Cache(150, [500, 131], 16)
    cache.assert_sees(target, with_indices(cache, cache.causal(), sharing, 77))


@pytest.mark.parametrize("group", [3, 71])
@pytest.mark.any_family
def test_any_group(target, group):
    cache = Cache(2, [500, 131], 16, heads=2 * group)
    cache.check(target, with_indices(cache, cache.causal(), "per_head_and_query", 77))


@on(REFERENCE, CPU)
@pytest.mark.parametrize("kind", KINDS)
def test_masks_go_by_the_true_positions(target, kind):
    cache = Cache(7, [400, 131], 16)
    cache.assert_sees(target, with_indices(cache, KINDS[kind](cache), "per_head_and_query", 200))


@pytest.mark.parametrize("sharing", ["shared", "per_head_and_query"])
@pytest.mark.any_family
def test_masks_and_terms_together(target, sharing):
    m = Cache(5, [900, 131], 24)
    known = m.window(700) & m.dense(m.elements(heads=4)) | m.documents(m.ids())
    m.check(target, with_indices(m, known, sharing, 400), random_terms(target, m))


@pytest.mark.parametrize("per_query", [False, True], ids=["per_sequence", "per_query"])
@pytest.mark.any_family
def test_packed_queries_over_pages(target, per_query):
    cache = Cache([3, 40, 0, 1], [400, 170, 9, 131], 16, padding=2)
    cache.assert_sees(target, cache.indexed(cache.causal(), cache.indices(4, 2, 40 if per_query else 1, 90)))


@on(*NATIVE)
@pytest.mark.any_family
def test_only_the_listed_keys_are_read(target):
    cache = Cache(2, [3000, 131])
    inputs, known = cache.inputs(target), with_indices(cache, cache.no_mask(), "per_head", 300)
    is_unlisted = ~known.visible[:, ::2].any(2).mT[..., None]
    k, v = (x.masked_fill(is_unlisted, math.nan) for x in (inputs.k, inputs.v))
    cache.assert_accurate(cache.call(target.device, inputs._replace(k=k, v=v), known).run(target), inputs, known)


@each_sharing
@pytest.mark.parametrize("count", [0, 77])
def test_gradients_without_a_cache(target, sharing, count):
    masks = Masks(Size(5, 300), "cpu")
    check_gradients(target, masks, with_indices(masks, masks.causal(), sharing, count))


def test_both_passes_see_the_same_keys(target):
    masks = Masks(Size(150, 300), target.device)
    assert_sees(target, with_indices(masks, masks.causal(), "per_head_and_query", 77), masks.size)


def test_gradients_with_lengths_and_terms(target):
    cache = Cache(5, [300, 131])
    check_gradients(target, cache, with_indices(cache, cache.causal(), "per_query", 99), random_terms(target, cache))


@pytest.mark.parametrize("per_query", [False, True], ids=["per_sequence", "per_query"])
def test_gradients_of_packed_sequences(target, per_query):
    masks = PackedMasks(Packing([3, 40, 0, 1], [200, 170, 9, 0], (2, 3)), "cpu")
    indices = masks.indices(1, 2, masks.size.queries, 70) if per_query else masks.indices(4, 2, 1, 70)
    check_gradients(target, masks, masks.indexed(masks.causal(), indices))
