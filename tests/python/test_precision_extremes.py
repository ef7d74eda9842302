"""Float8 where its weights and sums have too little range: long rows, steep logits and NaN."""

import math

import pytest
import torch
from support.known_masks import Masks
from support.precision import FP32, USUAL, Expected, Roundings, Stored, assert_same_values, attend, check, each_of
from support.targets import NATIVE, Size, on
from support.terms import usual_dim

import tilewise as tw

each_usual = each_of(USUAL)


def long_row(target, types, queries, keys, needle, lead):
    """One key's logit lies `lead` above the log-sum of all others. Their values have a mean of 1, and its own is -1."""
    masks, dim = Masks(Size(queries, keys, 1, 1, 1), target.device), 128 if target.device == "cuda" else 8
    q, k, v = (x.float() for x in target.having(FP32).inputs(masks.size, dim)[:3])
    v += 1
    k[..., 0], k[:, needle], v[:, needle] = 0, 0, -1
    q[..., 0], k[:, needle, :, 0] = 8, (math.log(keys) + 0.5 + lead) * math.sqrt(dim) / 8
    stored = Stored(q.to(types.q), k.to(types.kv), v.to(types.kv), None, types.out, None)
    expected, (out, lse) = Expected(stored, masks, masks.no_mask()), attend(target, stored, masks, masks.no_mask())
    expected.check(target, out, lse)
    return out, float((out - expected.out).square().mean().sqrt())


@on(*NATIVE)
@each_usual
@pytest.mark.parametrize(
    ("needle", "lead"), [(0, 9), (-1, 9), (3, 0)], ids=["first", "last", "early_with_a_heavy_tail"]
)
@pytest.mark.parametrize("step", ["decode", "prefill", "unsplit_prefill"])
def test_one_key_among_128k_is_retrieved_and_the_error_does_not_grow(target, types, needle, lead, step):
    """In the heavy tail each weight is 2^-17 of the largest, and together they are as large as it."""
    queries = 1 if step == "decode" else 256 if target.device == "cuda" else 2
    target = target.given(deterministic=step == "unsplit_prefill")
    (_, short_error), (out, error) = (
        long_row(target, types, queries, keys, needle, lead) for keys in (1 << 10, 1 << 17)
    )
    if lead:
        assert (out + 1).abs().max() < 0.01
    # Tensor cores truncate, which over thousands of steps comes to about one rounding of a 16-bit weight.
    assert error <= 2 * short_error + (2**-8 if target.device == "cuda" else Roundings.of(target, types.q).sums)


def with_levels(target, types, masks, levels):
    """Random inputs, in which each key's logits are about its level."""
    dim = usual_dim(target)
    q, k, v = (x.cpu() for x in target.having(FP32).inputs(masks.size, dim)[:3])
    q[..., 0], k[..., 0] = 16, levels[:, None] * math.sqrt(dim) / 16
    return Stored(q.to(types.q), k.to(types.kv), v.to(types.kv), None, types.out, None)


@on(*NATIVE)
@each_usual
@pytest.mark.parametrize("deterministic", [False, True], ids=["split", "unsplit"])
@pytest.mark.parametrize("returns", [False, True], ids=["down", "down_and_up"])
def test_logits_that_fall_tile_after_tile_overflow_nothing(target, types, returns, deterministic):
    masks = Masks(Size(130, 4096, 1, 2, 1), "cpu")
    levels = (torch.arange(4096) // 128).clamp(max=10) * -20.0
    levels[-128:] *= not returns
    check(target.given(deterministic=deterministic), with_levels(target, types, masks, levels), masks, masks.no_mask())


@on(*NATIVE)
@each_usual
@pytest.mark.parametrize("scale", [8192, -8192])
def test_huge_logits_choose_the_best_keys(target, types, scale):
    """Small integers make the products exact, and so the ties."""
    masks = Masks(Size(150, 700), "cpu")
    q, k, v = (x.cpu() for x in target.having(FP32).inputs(masks.size, usual_dim(target))[:3])
    stored = Stored(q.sign().to(types.q), k.sign().to(types.kv), v.to(types.kv), (0.75, 0.5, 1), types.out, None)
    out, lse = attend(target, stored, masks, masks.causal(), scale=scale)
    expected = Expected(stored, masks, masks.causal(), scale=scale)
    torch.testing.assert_close(out.cpu().double(), expected.out, rtol=0, atol=2**-8)
    torch.testing.assert_close(lse.cpu().double(), expected.lse, rtol=2**-20, atol=0)


@on(*NATIVE)
@each_usual
def test_a_threshold_skips_what_follows_a_dominant_key(target, types):
    masks, counts = Masks(Size(150, 1500), "cpu"), tw.TileCounts()
    stored = with_levels(target, types, masks, (torch.arange(1500) == 0) * 30.0)
    check(target.given(skip_threshold=0.1, tile_counts=counts, deterministic=True), stored, masks, masks.causal())
    assert counts.softmax.share > 0.7


@on(*NATIVE)
@each_usual
def test_a_nan_stays_in_its_row(target, types):
    """A GPU has more strips here than blocks, so each block goes on to others."""
    masks = Masks(Size(150, 333, 8 if target.device == "cuda" else 1, 16, 2), "cpu")
    stored = Stored.random(types, masks, usual_dim(target))
    expected, _ = attend(target, stored, masks, masks.causal())
    q = stored.q.float()
    q[:, 140, ::2, 3] = expected[:, 140, ::2] = math.nan
    assert_same_values(attend(target, stored._replace(q=q.to(types.q)), masks, masks.causal())[0], expected)


@on(*NATIVE)
@pytest.mark.any_family
def test_a_deterministic_row_has_the_same_bits_whatever_form_its_bias_takes(target):
    """For one query a bias is per key, and for more it is per element."""
    stored = Stored.random(USUAL[0], Masks(Size(2, 333), "cpu"), usual_dim(target))
    q, k, v = (x.to(target.device) for x in stored[:3])
    bias = torch.randn(1, 4, 2, 333, generator=torch.Generator().manual_seed(0)).to(target.device)
    target = target.given(deterministic=True, **stored.arguments(target.device))
    alone, _ = target.given(bias=bias[:, :, :1]).attend(q[:, :1], k, v)
    together, _ = target.given(bias=bias).attend(q, k, v)
    assert_same_values(alone, together[:, :1])
