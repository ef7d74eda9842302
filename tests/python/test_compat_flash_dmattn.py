"""tilewise.compat.flash_dmattn, against what flash-dmattn 1.2 documents."""

import math
import runpy

import pytest
import torch
from support.arguments import bools, cases, ints
from support.compat import check, compiled, grid, joined, normal, plain, signature
from support.targets import CPU, NATIVE, on

import tilewise as tw
from tilewise.compat import flash_dmattn as dma

pytestmark = pytest.mark.any_family

FIVE = "softmax_scale=None, is_causal=None, softcap=None, deterministic=None, return_attn_probs=None"
TENSORS = "query, key, value, attn_mask=None, attn_bias=None"


def test_signatures():
    assert signature(dma.flash_dmattn_func) == signature(dma.flash_dmattn_func_auto("cpu")) == f"{TENSORS}, {FIVE}"
    assert signature(dma.flash_dmattn_varlen_func) == (
        f"query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, {FIVE}, block_table=None"
    )
    assert signature(dma.triton_dmattn_func) == f"{TENSORS}, is_causal=False, softmax_scale=None"
    assert signature(dma.flex_dmattn_func) == f"{TENSORS}, is_causal=None, softmax_scale=None"
    assert signature(dma.create_mask) == (
        "attention_bias, attention_mask, batch_size, query_len, key_len, window_size, min_dtype, block_size=None"
    )


def check_masked(target, function, shape, softcap=None):
    q, k, v, bias, noise = normal(target, (2, 150, 4, 128), (2, 136, 2, 128), (2, 136, 2, 128), shape, shape)
    keep = noise > -0.5
    visible = keep.cpu()[..., :136] & (grid(q, k)[2] >= 0)
    result = check(
        lambda q, k, v, bias: function(q, k, v, keep, bias, 0.1, True, softcap, None, True),
        lambda q, k, v, bias: plain(q, k, v, visible, 0.1, softcap, bias[..., :136], empty_lse=math.inf),
        *(q, k, v, bias),
    )
    assert len(result) == 3 and result[2] is None


@on(*NATIVE)
@pytest.mark.parametrize("keys", [136, 256], ids=["exact", "padded"])
def test_a_mask_and_a_bias_for_each_head_of_k(target, keys):
    check_masked(target, dma.flash_dmattn_func_auto(target.backend), (2, 2, 150, keys))


@pytest.mark.parametrize(("shape", "softcap"), [((1, 4, 1, 136), 2.0), ((2, 1, 150, 136), 0.0)])
def test_broadcasting_and_softcap(shape, softcap):
    check_masked(CPU, dma.flash_dmattn_func, shape, softcap)


def test_it_compiles():
    check_masked(CPU, compiled(lambda *x: dma.flash_dmattn_func_auto("cpu")(*x)), (2, 2, 1, 256))


def test_defaults_and_each_function_s_alignment():
    q, k, v, numbers = normal(CPU, (2, 20, 2, 16), (2, 30, 2, 16), (2, 30, 2, 16), (2, 2, 20, 30))
    top_left = bools(20, 30).tril()
    check(dma.flash_dmattn_func, plain, q, k, v)
    check(dma.triton_dmattn_func, plain, q, k, v)
    check(dma.flex_dmattn_func, lambda *x: plain(*x, top_left), q, k, v)
    check(lambda *x: dma.flex_dmattn_func(*x, is_causal=False), plain, q, k, v)
    visible = top_left & (numbers > 0)
    check(lambda *x: dma.triton_dmattn_func(*x, numbers, None, True, 0.3), lambda *x: plain(*x, visible, 0.3), q, k, v)


@pytest.mark.parametrize("table", [None, ints([0, 1], [2, -1])], ids=["packed", "paged"])
def test_packed_sequences(table):
    def function(q, k, v):
        k, v = (x if table is None else x.unflatten(0, (3, 8)) for x in (k, v))
        return dma.flash_dmattn_varlen_func(
            q, k, v, ints(0, 5, 15), ints(0, 16, 24), 10, 16, 0.3, True, 2.0, True, True, table
        )

    def oracle(q, k, v):
        sequences = zip(q.split([5, 10]), k.split(16), v.split(16), strict=True)
        return joined(plain(*x, grid(*x[:2])[2] >= 0, 0.3, 2.0, empty_lse=math.inf) for x in sequences)

    check(function, oracle, *normal(CPU, (15, 4, 16), (24, 2, 16), (24, 2, 16)), gradients=table is None)


def test_availability_is_found_when_it_is_asked_for(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tw.backends, "available_backends", lambda: pytest.fail("the import looked for back ends"))
        runpy.run_path(dma.__file__)
    monkeypatch.setattr(dma, "available_backends", lambda: ["cpu", "triton", "reference"])
    from tilewise.compat.flash_dmattn import CUDA_AVAILABLE, FLEX_AVAILABLE, TRITON_AVAILABLE

    assert (CUDA_AVAILABLE, TRITON_AVAILABLE, FLEX_AVAILABLE) == (False, True, False)
    assert dma.get_available_backends() == ["triton"] and not hasattr(dma, "ROCM_AVAILABLE")
    assert dma.flash_dmattn_func_auto() is dma.flash_dmattn_func
    with pytest.raises(RuntimeError, match="backend is 'cuda'; expected None, or one that is usable here: cpu, triton"):
        dma.flash_dmattn_func_auto("cuda")


@pytest.mark.parametrize(
    ("padding", "window", "block", "expected"),
    [
        (None, 3, None, [1, 0, 0, 1, 0, 0, 1]),
        (None, 9, None, [1, 1, 1, 1, 0, 1, 1]),
        ([[0, 1, 1, 1, 1, 1, 1]], 3, None, [0, 0, 1, 1, 0, 0, 1]),
        ([[1, 0]], 3, None, [1, 0, 1, 1, 0, 0, 0]),
        ([[[[0, 1, 0, 0, 1, 0, 0]]]], 3, None, [0, 1, 0, 0, 0, 0, 0]),
        (None, 4, 2, [0, 0, 1, 1, 0, 0, 1]),
        (None, 4, 3, [1, 1, 1, 0, 0, 0, 1]),
    ],
)
def test_create_mask(padding, window, block, expected):
    bias = torch.tensor([9.0, 1, 6, 8, -99, 2, 7]).expand(1, 1, 2, 7)
    mask = dma.create_mask(bias, padding and torch.tensor(padding).bool(), 1, 2, 7, window, -99, block)
    assert mask.dtype == torch.bool and mask.tolist() == [[[expected] * 2]]


X = torch.zeros(1, 4, 1, 8)


@cases(
    (lambda: dma.flash_dmattn_func(X, X, X, torch.ones(1, 1, 4, 4)), TypeError, "attn_mask is a torch.float32 tensor"),
    (lambda: dma.flash_dmattn_func(X, X, X, bools(4, 4)), ValueError, r"attn_mask has shape \[4, 4\]"),
    (lambda: dma.flash_dmattn_func(X, X, X, None, torch.ones(1, 1, 4, 3)), ValueError, "bias has shape"),
    (lambda: dma.flash_dmattn_func(X, X, X, None, None, True, 0.3), TypeError, "is_causal is of type float"),
    (lambda: dma.flash_dmattn_func_auto("rocm"), ValueError, "backend is 'rocm'"),
    (lambda: dma.flash_dmattn_func_auto("cpu")(*[X.double()] * 3), tw.UnsupportedError, "the cpu back end"),
    (lambda: dma.create_mask(X, bools(1, 5), 1, 1, 8, 2, -9), ValueError, r"attention_mask has shape \[1, 5\]"),
)
def test_bad_arguments(bad, error, message):
    with pytest.raises(error, match=message):
        bad()
