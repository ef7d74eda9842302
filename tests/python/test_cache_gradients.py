"""The backward pass with kv_lengths. Slots past a length hold NaN, and their gradients are zero."""

import pytest
import torch
from support.caches import Cache, check_gradients
from support.known_masks import KINDS, Masks
from support.targets import CPU, NATIVE, REFERENCE, Size, on
from support.terms import random_terms


@pytest.mark.parametrize("queries", [1, 5, 150])
def test_any_number_of_queries(target, queries):
    cache = Cache(queries, [421, 0, 1, 128, 305], keys=700)
    check_gradients(target, cache, cache.causal())
    check_gradients(target, cache, cache.no_mask())


@on(*NATIVE)
def test_through_split_keys(target):
    cache = Cache(2, [3000, 70])
    check_gradients(target, cache, cache.causal())


@on(*NATIVE)
@pytest.mark.parametrize("queries", [1, 7])
def test_few_queries_without_a_cache(target, queries):
    masks = Masks(Size(queries, 1500), "cpu")
    check_gradients(target, masks, masks.causal())


@on(REFERENCE, CPU)
@pytest.mark.parametrize("kind", ["documents", "ranges_and_blocks", "head_windows", "dense", "tree", "function"])
def test_masks(target, kind):
    cache = Cache(40, [300, 131], keys=450)
    check_gradients(target, cache, KINDS[kind](cache))


@pytest.mark.parametrize(
    ("queries", "bias_shape"), [(3, None), (140, (1, 2, 1, None))], ids=["few", "many_with_a_bias_per_key"]
)
def test_all_terms(target, queries, bias_shape):
    cache = Cache(queries, [300, 131, 0], keys=450)
    results = check_gradients(target, cache, cache.causal(), random_terms(target, cache, bias_shape=bias_shape))
    assert not results.d_bias[..., 300:].any()


@on(*NATIVE)
@pytest.mark.parametrize("queries", [3, 150])
def test_deterministic_gradients_repeat(target, queries):
    cache, target = Cache(queries, [900, 131, 0], keys=1100), target.given(deterministic=True)
    first, *others = (check_gradients(target, cache, cache.window(600)).present for _ in range(3))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
