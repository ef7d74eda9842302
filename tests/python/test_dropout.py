"""Which weights dropout drops, read off exactly as in `support.visibility`."""

import math

import pytest
import torch
from support.known_masks import Masks
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.targets import CPU, NATIVE, Size, on
from support.term_oracle import kept_by_dropout
from support.terms import usual_dim
from support.visibility import backward_weights, forward_weights
from torch.utils.checkpoint import checkpoint

import tilewise as tw

SIZE = Size(150, 203)


def revealed(read, target, masks, known):
    q, k, v, *_ = target.inputs(masks.size)
    return read(target.given(**known.layout), known.mask, masks.size, torch.zeros_like(q), k, v).float()


def assert_drops_as_defined(target, masks, probability, seed):
    known = masks.causal()
    kept = kept_by_dropout(masks, probability, seed) & known.visible
    expected = kept / known.visible.sum(-1, keepdim=True).clamp(min=1) / (1 - probability)
    for read in (forward_weights, backward_weights):
        weights = revealed(read, target.given(dropout=probability, dropout_seed=seed), masks, known)
        torch.testing.assert_close(weights, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize(("probability", "seed"), [(0.1, 0), (0.9, -3), (0.5, 2**64 - 1)])
def test_both_passes_drop_what_the_definition_says(target, probability, seed):
    assert_drops_as_defined(target, Masks(SIZE, target.device), probability, seed)


def test_slices_drop_by_their_positions_in_the_whole(target):
    masks = SlicedMasks(SIZE, 2**28 + 77, 2**28 + 3, 2**29, target.device)
    assert_drops_as_defined(target, masks, 0.3, torch.tensor(5, device=target.device))


@on(CPU)
def test_packed_sequences_drop_by_their_own_positions(target):
    assert_drops_as_defined(target, PackedMasks(Packing([130, 0, 70], [150, 9, 70], (3, 2)), "cpu"), 0.3, 5)


@on(CPU)
@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_drops_are_independent(target, probability):
    """Each statistic is in standard deviations of what independent drops give."""
    masks = Masks(Size(256, 256), "cpu")

    def standardized(seed):
        given = target.given(dropout=probability, dropout_seed=seed)
        dropped = revealed(forward_weights, given, masks, masks.no_mask()) == 0
        return (dropped.double() - probability) / math.sqrt(probability * (1 - probability))

    def score(x):
        return float(x.sum()) / math.sqrt(x.numel())

    x = standardized(1)
    pairs = x[..., 0::2, :] * x[..., 1::2, :]
    scores = {
        "rate": score(x),
        "next seed": score(x * standardized(2)),
        "batch": score(x[0] * x[1]),
        "heads": score(x[:, 1:] * x[:, :-1]),
        "queries": score(pairs),
        "keys": score(x[..., 1:] * x[..., :-1]),
        "diagonal": score(x[..., 1:, 1:] * x[..., :-1, :-1]),
        "transpose": score((x * x.mT).triu(1)) * math.sqrt(2),
        # The words of a rectangle's four corners cancel, before they are mixed.
        "corners": score(pairs[..., 0::2] * pairs[..., 1::2]),
        "spread of rows": score(x.sum(3).square() / 256 - 1) / math.sqrt(2),
        "spread of columns": score(x.sum(2).square() / 256 - 1) / math.sqrt(2),
    }
    assert {name: value for name, value in scores.items() if abs(value) > 4.5} == {}


def dropping(target):
    def attend(q, k, v):
        return target.given(dropout=0.4).attend(q, k, v, tw.causal())[0]

    return attend, target.inputs(SIZE, usual_dim(target))


@on(*NATIVE)
@pytest.mark.any_family
def test_it_follows_manual_seed(target):
    attend, inputs = dropping(target)
    torch.manual_seed(3)
    first, second = attend(*inputs[:3]), attend(*inputs[:3])
    torch.manual_seed(3)
    assert attend(*inputs[:3]).equal(first)
    assert not second.equal(first)


@on(*NATIVE)
@pytest.mark.any_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_again(target, reentrant):
    attend, inputs = dropping(target)

    def gradients(function):
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        torch.manual_seed(3)
        out = function(*leaves)
        torch.rand(9, device=target.device)
        out.backward(inputs.d_out)
        return [x.grad for x in leaves]

    again = gradients(lambda *leaves: checkpoint(attend, *leaves, use_reentrant=reentrant))
    torch.testing.assert_close(again, gradients(attend), rtol=0.01, atol=1e-4)


@on(CPU)
def test_no_dropout_and_a_given_seed_draw_nothing(target):
    q, k, v, *_ = target.inputs(Size(9, 9), 8)
    state = torch.get_rng_state()
    assert tw.attention(q, k, v, dropout=0, dropout_seed=3).equal(tw.attention(q, k, v, dropout=0))
    tw.attention(q, k, v, dropout=0.5, dropout_seed=3)
    assert torch.get_rng_state().equal(state)
