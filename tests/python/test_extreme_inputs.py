"""Values and sizes at which other attention libraries have failed."""

import math

import pytest
import torch
from support.known_masks import Masks
from support.oracle import assert_accurate, check
from support.targets import CPU, CUDA, NATIVE, REFERENCE, Inputs, Results, Size, on

import tilewise as tw

IN_BF16 = [target.having(torch.bfloat16) for target in (REFERENCE, CPU, CUDA)]


def test_causal_with_more_queries_than_keys_has_zero_rows(target):
    size = Size(5, 2)
    inputs, causal = target.inputs(size, 16), Masks(size, target.device).causal()
    results = target.run(inputs, causal.mask)
    assert not results.out[:, :3].any()
    assert (results.lse[..., :3] == -math.inf).all()
    assert_accurate(results, inputs, causal.visible)


def test_causal_with_fewer_queries_than_keys_is_aligned_bottom_right(target):
    inputs = target.inputs(Size(2, 5), 16)
    visible = torch.tensor([[True, True, True, True, False], [True] * 5], device=target.device)
    assert_accurate(target.run(inputs, tw.causal()), inputs, visible)


@on(*IN_BF16)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_huge_equal_inputs_give_v(target, causal):
    size = Size(200, 200)
    inputs = target.inputs(size, 64)
    for x in inputs[:3]:
        x.fill_(133120)
    known = Masks(size, target.device).window(None, 0 if causal else None)
    results = target.run(inputs, known.mask)
    assert (results.out == 133120).all()
    assert_accurate(results, inputs, known.visible, scale=0, only=["dv"])
    assert all(x.isfinite().all() for x in results)


@on(*IN_BF16)
def test_logits_near_minus_2e5_are_an_ordinary_softmax(target):
    size = Size(200, 300)
    causal = Masks(size, target.device).causal()
    inputs = target.inputs(size, 64)
    # Small integers keep the sums exact. Channel 0 then takes 1280 * 1280 / 8 from every logit.
    inputs = inputs._replace(q=inputs.q.round(), k=inputs.k.round())
    inputs.q[..., 0], inputs.k[..., 0] = 1280, -1280
    results = target.run(inputs, causal.mask)
    for x in (inputs.q, inputs.k, results.dq, results.dk):
        x[..., 0] = 0
    assert_accurate(results, inputs, causal.visible, only=["out", "dq", "dk", "dv"])
    unshifted = target.run(inputs, causal.mask).lse
    torch.testing.assert_close(results.lse, unshifted - 204800, rtol=0, atol=0.1)


@on(*NATIVE)
@pytest.mark.parametrize(("dim", "keys"), [(64, 1100), (128, 1100), (128, 8200)])
@pytest.mark.parametrize(("floor", "leap"), [(0, 120), (40, 180), (-200, 120), (1024, 120)])
def test_logits_that_leap_far_along_a_row(target, dim, keys, floor, leap):
    """A weight would overflow if its pivot stayed. Only some rows leap, each at a key of its own."""
    # A GPU would split fewer strips.
    size = Size(300, keys, batch=1, heads=48 if target.backend == "cuda" else 1, kv_heads=1)
    inputs = target.inputs(size, dim)
    inputs = inputs._replace(q=inputs.q.round(), k=inputs.k.round())
    inputs.q[..., :9], inputs.k[..., :9] = 0, 0
    inputs.q[..., 0], inputs.k[..., 0] = 8, floor
    for channel in range(1, 9):
        inputs.q[:, 35 * channel, :, channel], inputs.k[:, 131 * channel, :, channel] = 8, leap
    results = target.run(inputs, None, 1 / 8)
    inputs.k[..., 0] = 0
    assert_accurate(results, inputs, Masks(size, target.device).no_mask().visible, 1 / 8, only=["out", "dv"])


def test_a_hidden_key_may_have_a_huge_logit(target):
    size = Size(150, 150)
    inputs = target.inputs(size, 64)
    inputs.k[:, -1] *= 1e4
    check(target, inputs, Masks(size, target.device).window(None, -1))


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize(
    "size",
    [
        Size(9, 9, batch=0),
        Size(0, 9),
        Size(9, 0),
        Size(0, 0),
        Size(9, 9, heads=0, kv_heads=0),
        Size(9, 9, heads=0, kv_heads=2),
    ],
    ids=str,
)
def test_empty_sizes(target, size, masked):
    inputs = target.inputs(size)
    ids = (torch.zeros(size.batch, length, dtype=torch.int32, device=target.device) for length in size[:2])
    results = target.run(inputs, tw.documents(*ids) & tw.causal() if masked else None)
    zeros = (torch.zeros_like(x) for x in inputs[:3])
    expected = Results(torch.zeros_like(inputs.d_out), torch.full_like(inputs.d_lse, -math.inf), *zeros)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("stored", [False, True], ids=["causal", "documents"])
def test_a_batch_of_65536(target, stored):
    size = Size(8, 8, batch=65536, heads=1, kv_heads=1)
    masks = Masks(size, target.device)
    known = masks.documents(masks.ids(count=2)) & masks.causal() if stored else masks.causal()
    check(target, target.inputs(size, 8), known)


@on(*IN_BF16)
def test_a_batch_stride_of_2_to_the_30(target):
    size = Size(140, 140, batch=3, heads=2)
    inputs = target.inputs(size, 64)
    # On the CPU, memory that is never touched costs nothing.
    storage = torch.empty(2**31 + 2**17, dtype=target.dtype, device=target.device)
    far_apart = [
        storage.as_strided(x.shape, (2**30, *x.stride()[1:]), index * 2**15).copy_(x)
        for index, x in enumerate(inputs[:4])
    ]
    check(target, Inputs(*far_apart, inputs.d_lse), Masks(size, target.device).causal())


@on(*(target.having(torch.bfloat16) for target in NATIVE))
def test_keys_of_over_2_to_the_31_elements(target):
    size = Size(100, 1024, batch=1, heads=8, kv_heads=8)
    inputs = target.inputs(size)
    inputs = inputs._replace(v=inputs.k)
    keys = torch.empty(1, 2**21 + size.keys, 8, 128, dtype=target.dtype, device=target.device)
    keys[:, -size.keys :] = inputs.k
    window = Masks(size, target.device).window(300)
    results = Results(*target.attend(inputs.q, keys, keys, window.mask), None, None, None)
    assert_accurate(results, inputs, window.visible, only=["out", "lse"])


@on(CUDA)
@pytest.mark.usefixtures("one_at_a_time")
def test_outputs_and_gradients_of_over_2_to_the_31_elements(target):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    size = Size(256, 256, batch=1, heads=8, kv_heads=8)
    one = target.inputs(size).q
    many = one.expand(2**13 + 2, -1, -1, -1).contiguous()
    causal = Masks(size, target.device).causal()
    results = target.run(Inputs(many, many, many, many, None), causal.mask, 0.01)
    first, last = (Results(*(x[[entry]] for x in results)) for entry in (0, -1))
    del many, results
    torch.cuda.empty_cache()
    assert_accurate(first, Inputs(one, one, one, one, None), causal.visible, 0.01)
    assert_accurate(last, Inputs(one, one, one, one, None), causal.visible, 0.01)
