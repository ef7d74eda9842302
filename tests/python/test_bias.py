"""The bias: every way of broadcasting it, values that hide elements, and elements that are hidden."""

import itertools
import math

import pytest
import torch
from support.known_masks import Masks
from support.targets import CPU, CUDA, REFERENCE, Size, on
from support.term_oracle import assert_terms_accurate, check_terms
from support.terms import Terms, random_terms, run_terms, usual_dim

import tilewise as tw

SIZE = Size(131, 150)
# Rows of this many keys are aligned, which lets a GPU load them by vectors.
ALIGNED = Size(200, 328)
SHAPES = list(itertools.product([2, 1], [4, 2, 1], [None, 1], [None, 1]))


def problem(target, shape=None, dtype=None, size=SIZE):
    masks = Masks(size, target.device)
    return target.inputs(size, usual_dim(target)), random_terms(target, masks, ["bias"], shape, dtype), masks


def name_of(shape):
    return "x".join("S" if size is None else str(size) for size in shape)


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
@on(REFERENCE, CPU)
def test_every_shape(target, shape):
    inputs, terms, masks = problem(target, shape, size=SIZE if target is CPU else Size(9, 11))
    check_terms(target, inputs, terms, masks, masks.window(100, 20))


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [SIZE, ALIGNED], ids=str)
@on(CUDA)
def test_every_shape_on_a_gpu(target, shape, dtype, size):
    inputs, terms, masks = problem(target, shape, dtype, size)
    check_terms(target, inputs, terms, masks, masks.window(170, 20))


@pytest.mark.parametrize("shape", [(1, 2, None, None), (2, 1, 1, None), (1, 4, None, 1)], ids=name_of)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@on(CPU.having(torch.bfloat16))
def test_both_dtypes_beside_16_bit_inputs(target, shape, dtype):
    inputs, terms, masks = problem(target, shape, dtype)
    check_terms(target, inputs, terms, masks, masks.causal())


@pytest.mark.parametrize("shape", [(1, 1, None, None), (1, 4, 1, None)], ids=name_of)
def test_an_expanded_bias_gets_a_gradient_for_each_element(target, shape):
    inputs, terms, masks = problem(target, shape)
    check_terms(target, inputs, Terms(terms.bias.expand(2, 4, SIZE.queries, SIZE.keys)), masks, masks.causal())


def test_a_transposed_bias(target):
    inputs, terms, masks = problem(target)
    check_terms(target, inputs, Terms(terms.bias.mT.contiguous().mT), masks, masks.causal())


@pytest.mark.parametrize("only", [["bias"], ["q", "k", "v"]], ids=["only", "all_but"])
def test_the_bias_requires_a_gradient(target, only):
    inputs, terms, masks = problem(target)
    check_terms(target, inputs, terms, masks, masks.causal(), only=only)


@pytest.mark.parametrize("shape", [None, (2, 4, 1, None), (2, 4, None, 1)], ids=["whole", "per_key", "per_query"])
def test_minus_infinity_hides(target, shape):
    """Some rows have it throughout, and some in their whole first tile."""
    inputs, terms, masks = problem(target, shape)
    bias = terms.bias.masked_fill(terms.bias < -0.5, -math.inf)
    bias[0, 1] = bias[1, 2, :, :128] = bias[1, 3, 4:8] = -math.inf
    results = check_terms(target, inputs, Terms(bias), masks, masks.causal())
    assert (results.lse[0, 1] == -math.inf).all()
    assert not results.d_bias[bias == -math.inf].any()


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=["own_dtype", "float32"])
def test_a_row_at_the_lowest_finite_value(target, dtype):
    """It swallows the products, so such a row takes the mean of its values. Beside other values it hides."""
    inputs, terms, masks = problem(target, dtype=dtype)
    lowest, known = torch.finfo(terms.bias.dtype).min, masks.window(None, None)
    terms.bias[:, :, 5] = terms.bias[:, :, 9, :128] = terms.bias[:, :, 130, 3:] = lowest
    results = run_terms(target, inputs, terms, known)
    assert all(x.isfinite().all() for x in results.present.values())
    mean = inputs.v.float().mean(1).repeat_interleave(2, dim=1)
    torch.testing.assert_close(results.out[:, 5].float(), mean, rtol=0.01, atol=1e-3)

    inputs.d_out[:, 5] = inputs.d_lse[:, :, 5] = 0
    results = run_terms(target, inputs, terms, known)
    results.out[:, 5], results.lse[:, :, 5] = 0, -math.inf
    assert_terms_accurate(results, inputs, Terms(terms.bias.where(terms.bias > lowest, -math.inf)), masks, known)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [(1, 1, None, None), (1, 1, 1, None)], ids=["whole", "per_key"])
def test_a_hidden_bias_may_hold_anything(target, shape, value):
    """The window leaves whole tiles hidden, and parts of others."""
    inputs, terms, masks = problem(target, shape, size=Size(140, 456, batch=1))
    known = masks.window(40, 0)
    hidden = ~known.visible if shape[2] is None else ~known.visible.any(2, keepdim=True)
    results = run_terms(target, inputs, Terms(terms.bias.masked_fill(hidden, value)), known)
    assert_terms_accurate(results, inputs, terms, masks, known)
    assert not results.d_bias[hidden].any()


@on(CUDA)
def test_a_tile_of_bias_is_read_before_the_next_replaces_it(target):
    """A cap and ALiBi make the reads late. Only a fence keeps TMA from overtaking them."""
    inputs = target.inputs(Size(300, 424, batch=16))
    bias = torch.randn(1, 1, 300, 424, device=target.device).to(target.dtype)
    target = target.given(bias=bias, softcap=2, alibi_slopes=torch.full((4,), 0.01, device=target.device))
    first, *others = (target.attend(*inputs[:3], tw.causal())[0] for _ in range(20))
    assert all(torch.equal(first, other) for other in others)
