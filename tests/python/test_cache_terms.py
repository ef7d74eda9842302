"""Score terms and the two thresholds over a cache."""

import math

import pytest
import torch
from support.caches import Cache
from support.targets import CPU, CUDA, NATIVE, REFERENCE, on
from support.terms import EVERY_TERM, random_terms

import tilewise as tw

CACHES = {
    "few": lambda: Cache(3, [1500, 2, 257], 24),
    "few_unpaged": lambda: Cache(3, [1500, 2, 257]),
    "many": lambda: Cache(140, [400, 100, 257], 24),
    "packed": lambda: Cache([3, 140, 0, 1, 33], [700, 270, 9, 0, 33], 16, padding=2),
}


@on(REFERENCE, CPU)
@pytest.mark.parametrize("name", EVERY_TERM)
@pytest.mark.parametrize("layout", ["few", "packed"])
def test_each_term_alone(target, layout, name):
    cache = CACHES[layout]()
    cache.check(target, cache.window(None, 1), random_terms(target, cache, [name]))


@pytest.mark.parametrize("layout", CACHES)
def test_all_terms_together(target, layout):
    """A sink counts once, however many parts the keys have."""
    cache = CACHES[layout]()
    cache.check(target, cache.causal(), random_terms(target, cache))


@pytest.mark.parametrize(
    "shape", [(None, 2, 1, None), (1, 1, 1, None), (1, None, None, None), (None, None, None, 1)], ids=str
)
@pytest.mark.any_family
def test_any_shape_of_bias(target, shape):
    cache = Cache(3, [700, 131], 16)
    cache.check(target, cache.causal(), random_terms(target, cache, ["bias"], shape))


@pytest.mark.parametrize("page_size", [None, 16], ids=["unpaged", "paged"])
@on(REFERENCE, CPU)
def test_packed_queries_with_terms_for_each_key(target, page_size):
    cache = Cache([3, 40, 0, 1], [300, 170, 9, 131], page_size, padding=2)
    terms = random_terms(target, cache, ["bias", "gate"], (None, 2, 1, None))
    cache.check(target, cache.causal(), terms._replace(activation="identity"))


@pytest.mark.any_family
def test_parts_that_the_bias_hides(target):
    cache = Cache(3, [3000, 900, 131], 16)
    terms = random_terms(target, cache, ["bias"])
    terms.bias[0, :, :, :2000] = terms.bias[0, 1] = terms.bias[1, :, 2] = terms.bias[1, :, :, 64:] = -math.inf
    cache.check(target, cache.causal(), terms)


def with_a_dominant_first_key(target, cache, gaps):
    """At scale 1, logits are 0 for key 0 and -gaps[b] for the others."""
    inputs = cache.inputs(target)
    q, k = torch.zeros_like(inputs.q), torch.zeros_like(inputs.k)
    q[..., 0], k[:, 1:, :, 0] = gaps.view(-1, 1, 1), -1
    return inputs._replace(q=q, k=k)


@on(*NATIVE)
@pytest.mark.parametrize("page_size", [None, 16], ids=["unpaged", "paged"])
@pytest.mark.any_family
def test_skipped_tiles_need_no_values(target, page_size):
    """The long sequence is split, and most of its parts do not hold the dominant key."""
    cache, counts = Cache(2, [8000, 700], page_size), tw.TileCounts()
    inputs, known = with_a_dominant_first_key(target, cache, torch.tensor(40)), cache.causal()
    dirty = inputs._replace(v=inputs.v.clone())
    dirty.v[:, 256:] = math.nan
    skipping = target.given(scale=1.0, skip_threshold=0.01, tile_counts=counts)
    cache.assert_accurate(cache.call(target.device, dirty, known).run(skipping), inputs, known, scale=1.0)
    assert 0.9 < counts.softmax.share < 1


@on(CPU.having(torch.bfloat16), CUDA)  # float32 would show that equal terms round alike
@pytest.mark.any_family
def test_the_threshold_counts_the_keys_of_the_whole_sequence(target):
    """Each weight is 0.6 / n, so none may go. By the count of a part, all would."""
    cache, counts = Cache(2, [8000, 700], 16), tw.TileCounts()
    inputs = with_a_dominant_first_key(target, cache, (cache.key_counts / 1.5).log())
    cache.check(target.given(scale=1.0, skip_threshold=0.5, tile_counts=counts), cache.causal(), inputs=inputs)
    assert counts.softmax.tested > 0
    assert counts.softmax.skipped == 0


@on(*NATIVE)
@pytest.mark.parametrize("queries", [2, 140], ids=["few", "many"])
def test_a_gate_spares_the_tiles_that_it_closes(target, queries):
    cache, counts = Cache(queries, [1200, 650], 24), tw.TileCounts()
    inputs, known, terms = cache.inputs(target), cache.causal(), random_terms(target, cache, ["gate"])
    terms.alpha.abs_().add_(1)
    terms.delta[:, 128:384] = -1000
    dirty = inputs._replace(k=inputs.k.clone())
    dirty.k[:, 128:384] = math.nan
    call = cache.call(target.device, dirty, known, terms)
    call.arguments["gate"] = call.arguments["gate"]._replace(threshold=1e-12)
    cache.assert_accurate(call.run(target.given(tile_counts=counts)), inputs, known, terms)
    assert 0 < counts.gate.skipped < counts.gate.tested
