"""The shapes of multi-head latent attention: head dims up to 576 and 512, where v may be a view of k."""

import pytest
import torch
from support.caches import Cache
from support.targets import CPU, CUDA, NATIVE, on
from support.terms import random_terms


def latent(queries, lengths, page_size=16, heads=16, strides="v_in_k", **others):
    return Cache(queries, lengths, page_size, heads=heads, kv_heads=1, strides=strides, **others)


def check(target, cache, known, dims=(576, 512), **others):
    cache.check(target, known, inputs=cache.inputs(target, *dims), **others)


@pytest.mark.parametrize("strides", ["v_in_k", "plain"])
def test_decode(target, strides):
    cache = latent(1, [1100, 0, 33], strides=strides)
    check(target, cache, cache.causal())


@on(CPU.having(torch.bfloat16), CUDA)
def test_128_heads(target):
    cache = latent(2, [300, 70], 64, heads=128)
    check(target, cache, cache.causal())


def test_prefill_without_a_cache(target):
    cache = latent(70, [150], None, heads=3, keys=150)
    del cache.layout["kv_lengths"]
    check(target, cache, cache.causal())


@pytest.mark.any_family
def test_packed_chunks(target):
    cache = latent([1, 40, 0, 2], [300, 70, 9, 131], heads=4, padding=2)
    check(target, cache, cache.causal())


@pytest.mark.any_family
def test_indices_for_each_query(target):
    cache = latent(2, [700, 131])
    check(target, cache, cache.indexed(cache.causal(), cache.indices(2, 1, 2, 150)))


@on(*NATIVE)
@pytest.mark.any_family
def test_terms(target):
    cache = latent(1, [700, 131])
    check(target, cache, cache.window(500), terms=random_terms(target, cache))


@pytest.mark.parametrize(("dims", "strides"), [((320, 256), "v_in_k"), ((320, 320), "plain")], ids=str)
@pytest.mark.any_family
def test_other_wide_head_dims(target, dims, strides):
    cache = latent(1, [700, 131], strides=strides)
    check(target, cache, cache.causal(), dims)
