"""skip_threshold drops only what it may, and does drop that.

Kernels test a tile against the keys before it, and decide for many queries and keys at once. So in these inputs the
first keys dominate, and a long tail follows.
"""

import math

import pytest
import torch
from support.known_masks import Masks
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.oracle import check
from support.targets import CPU, NATIVE, REFERENCE, Size, on
from support.term_oracle import check_terms
from support.terms import random_terms, usual_dim
from support.visibility import backward_weights, forward_weights

import tilewise as tw

DOMINANT = 100
# From here on, no kernel's tile holds a dominant key.
TAIL = 256


def unsplit_batch(target):
    """A GPU splits the keys of a small call among its blocks, most of which then never meet the dominant ones."""
    return 48 if target.device == "cuda" else 1


def with_a_tail(target, masks, gaps, dim=128):
    """At scale 1, logits are 0 for the dominant keys and -gaps[b, i, h] for the others."""
    inputs = target.inputs(masks.size, dim)
    q, k = torch.zeros_like(inputs.q), torch.zeros_like(inputs.k)
    q[..., 0], k[..., 0] = gaps, -(masks.j - masks.j.min() >= DOMINANT).view(-1, 1).to(k.dtype)
    return inputs._replace(q=q, k=k)


def causal(masks):
    """The mask, and n."""
    return masks.causal(), masks.d + masks.j + 1


def band(masks):
    return masks.window(None, 50), masks.size.keys


def assert_drops_only_what_it_may(target, masks, mask_and_n, threshold):
    """Head by head, the tail's weights go from far below the bound to just above it. Some single keys stand out."""
    known, n = mask_and_n(masks)
    size, device = masks.size, target.device
    at_the_bound = math.log(torch.as_tensor(n)[known.visible if mask_and_n is causal else ...].max() / DOMINANT)
    margins = torch.tensor([14, 2, 0.3, 0.05, -0.05, -0.3, -0.6, -1.5], device=device)
    q, k, v, *_ = with_a_tail(target, masks, at_the_bound - math.log(threshold) + margins)
    q[:, 37::101, :, 1], k[:, 333::290, :, 1] = q[:, 37::101, :, 0], 1

    logits = torch.einsum("bihd,bjhd->bhij", q[..., :2].double(), k[..., :2].double().repeat_interleave(2, dim=2))
    exact = logits.masked_fill(~known.visible, -math.inf).softmax(3).nan_to_num()
    target = target.given(**known.layout, scale=1.0, skip_threshold=threshold)
    passes = [read(target, known.mask, size, q, k, v) for read in (forward_weights, backward_weights)]
    left = exact.masked_fill(passes[0] == 0, 0).sum(3, keepdim=True).clamp(min=1e-9)
    for weights in passes:
        dropped = (weights == 0) & known.visible
        assert not (dropped & (exact >= threshold / n)).any()
        assert (dropped | ((weights >= 0.98 * exact) & (weights <= 1.02 * exact / left))).all()
    return [((weights == 0) & known.visible).any() for weights in passes]


@on(*NATIVE)
@pytest.mark.parametrize(("mask_and_n", "threshold"), [(causal, 0.01), (band, 0.3)], ids=["causal", "band"])
def test_the_bound(target, mask_and_n, threshold):
    masks = Masks(Size(140, 760, unsplit_batch(target), 8, 4), target.device)
    assert all(assert_drops_only_what_it_may(target, masks, mask_and_n, threshold))


@on(*NATIVE)
@pytest.mark.parametrize("layout", ["packed", "slice"])
def test_the_bound_counts_the_keys_of_the_whole_sequence(target, layout):
    """On a GPU these calls are split, and a slice has far fewer keys than n."""
    if layout == "packed":
        masks = PackedMasks(Packing([20, 120], [130, 630], (3, 2)), target.device, heads=8, kv_heads=4)
    else:
        masks = SlicedMasks(Size(140, 640, 1, 8, 4), 5000, 1000, 6000, target.device)
    assert any(assert_drops_only_what_it_may(target, masks, causal, 0.01))


@on(*NATIVE)
def test_both_passes_skip_a_negligible_tail(target):
    masks, counts = Masks(Size(256, 1408, unsplit_batch(target)), target.device), tw.TileCounts()
    inputs = with_a_tail(target, masks, 25, usual_dim(target))
    inputs.v[:, :TAIL] = 0
    exact = target.run(inputs, tw.causal(), 1.0)
    results = target.given(skip_threshold=0.01, tile_counts=counts).run(inputs, tw.causal(), 1.0)
    for name, tokens in (("out", slice(None)), ("dk", slice(TAIL, None)), ("dv", slice(TAIL, None))):
        assert getattr(exact, name)[:, tokens].any(), name
        assert not getattr(results, name)[:, tokens].any(), name
    assert 0.75 < counts.softmax.share < 1
    assert counts.gate == (0, 0)


@on(*NATIVE)
@pytest.mark.sanitizer
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_tile_after_a_run_of_skipped_ones_gets_its_own_values(target, dim):
    """Runs of every length lie between the keys that matter. Some of those matter only to a few queries."""
    masks, counts = Masks(Size(200, 46 * 128, 1, 2, 2), target.device), tw.TileCounts()
    inputs = with_a_tail(target, masks, 25, dim)
    lifted = 128 * torch.arange(1, 10).cumsum(0) + 5
    inputs.k[:, lifted, 0, 0], inputs.k[:, lifted, 1, 1] = 0, 1
    inputs.q[:, 70::100, 1, 1] = 25
    skipping = target.given(skip_threshold=0.01, tile_counts=counts, deterministic=True)  # which splits no strip
    check(skipping, inputs, masks.causal(), scale=1.0)
    assert counts.softmax.share > 0.7


@on(*NATIVE)
def test_it_tests_the_scores_with_all_their_terms(target):
    """The bias alone makes the tail negligible, and lifts one key out of it."""
    masks, counts = Masks(Size(140, 901, unsplit_batch(target)), target.device), tw.TileCounts()
    inputs, terms = target.inputs(masks.size, usual_dim(target)), random_terms(target, masks)
    terms.bias[..., DOMINANT:] -= 70
    terms.bias[:, :, 77, 800] = 0
    terms.alibi_slopes.clamp_(max=0.01)
    target = target.given(skip_threshold=1e-4, tile_counts=counts)
    results = check_terms(target, inputs, terms, masks, masks.causal())
    assert counts.softmax.share > 0.5
    assert not results.d_bias[..., TAIL:600].any()
    assert not results.d_delta[:, TAIL:600].any()


@on(*NATIVE)
def test_even_weights_are_all_kept(target):
    masks, counts = Masks(Size(150, 420), target.device), tw.TileCounts()
    inputs = target.inputs(masks.size, usual_dim(target))
    check(target.given(skip_threshold=1e-3, tile_counts=counts), inputs, masks.causal())
    assert counts.softmax.tested > 0
    assert counts.softmax.skipped == 0


@on(REFERENCE)
def test_the_reference_drops_nothing(target):
    masks, counts = Masks(Size(9, 400), "cpu"), tw.TileCounts()
    inputs = with_a_tail(target, masks, 25, 8)
    results = target.given(skip_threshold=1.0, tile_counts=counts).run(inputs, None, 1.0)
    torch.testing.assert_close(results, target.run(inputs, None, 1.0), rtol=0, atol=0)
    assert counts.softmax == counts.gate == (0, 0)


@on(CPU)
def test_counts_add_up_over_forward_passes(target):
    inputs, counts = with_a_tail(target, Masks(Size(40, 600), "cpu"), 25, 8), tw.TileCounts()
    assert (counts.softmax, counts.softmax.share) == ((0, 0), 0)
    skipping = target.given(skip_threshold=0.01, tile_counts=counts)
    with torch.inference_mode():
        skipping.attend(*inputs[:3], scale=1.0)
    tested, skipped = counts.softmax
    assert 0 < skipped < tested

    skipping.run(inputs, scale=1.0)
    target.given(tile_counts=counts).run(inputs, scale=1.0)
    assert (counts.softmax, counts.softmax.share) == ((2 * tested, 2 * skipped), skipped / tested)
    counts.reset()
    assert counts.softmax == (0, 0)


@on(*NATIVE)
@pytest.mark.parametrize("spoiled", ["q", "k"])
def test_nan_is_never_negligible(target, spoiled):
    masks = Masks(Size(150, 420), target.device)
    inputs = target.inputs(masks.size, usual_dim(target))
    getattr(inputs, spoiled)[:, 128:] = torch.nan
    results = target.given(skip_threshold=1e-3).run(inputs, tw.causal())
    assert results.out[:, 128:].isnan().all()
    assert results.dq[:, 128:].isnan().all()
