"""Random problems over a cache: any layout, mask expression, indices and terms."""

import random

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.caches import STRIDES, Cache
from support.targets import CPU, REFERENCE, on
from support.terms import EVERY_TERM, random_terms

QUERIES = st.integers(1, 6) | st.sampled_from([16, 32, 33, 70])
LENGTHS = st.integers(0, 9) | st.integers(0, 400) | st.sampled_from([127, 128, 129, 256, 1100])


@st.composite
def caches(draw):
    lengths = draw(st.lists(LENGTHS, min_size=1, max_size=4))
    queries, padding = draw(QUERIES), 0
    if draw(st.booleans()):
        queries = draw(st.permutations([queries, *(draw(QUERIES | st.just(0)) for _ in lengths[1:])]))
        padding = draw(st.sampled_from([0, 1, 40]))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 7]))
    keys, capacity = (max(*lengths, 2) + draw(st.sampled_from([0, 1, 150])) for _ in range(2))
    return Cache(
        queries,
        lengths,
        draw(st.none() | st.integers(1, 40) | st.just(256)),
        heads=kv_heads * group,
        kv_heads=kv_heads,
        keys=keys,
        capacity=capacity,
        padding=padding,
        strides=draw(st.sampled_from(list(STRIDES))),
        integers=draw(st.sampled_from([torch.int32, torch.int64])),
        seed=draw(st.integers(0, 1000)),
    )


@on(REFERENCE, CPU, CPU.having(torch.bfloat16))
@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(cache=caches(), data=st.data())
def test_any_problem(target, cache, data):
    def whole_or_1(*sizes):
        return [data.draw(st.sampled_from([1, size])) for size in sizes]

    size, leaves = cache.size, data.draw(st.integers(0, 3))
    structure = random.Random(data.draw(st.integers(0, 1000)))
    known = cache.any_expression(structure, leaves) if leaves else cache.no_mask()
    if data.draw(st.booleans()):
        shape = whole_or_1(size.batch, size.kv_heads, size.queries)
        known = cache.indexed(known, cache.indices(*shape, data.draw(st.integers(0, 300))))
    names = data.draw(st.lists(st.sampled_from(EVERY_TERM), unique=True))
    terms = random_terms(target, cache, names, whole_or_1(size.batch, size.heads, size.queries, size.keys))
    cache.check(target, known, terms, cache.inputs(target, data.draw(st.sampled_from([8, 20, 64]))))
