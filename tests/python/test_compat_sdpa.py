"""tilewise.compat.sdpa, against PyTorch's own function in float64."""

import math

import pytest
import torch
from support.arguments import bools, cases
from support.compat import assert_matches, check, compiled, exact, normal, signature
from support.targets import CPU, NATIVE, on
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tilewise as tw
from tilewise.compat import sdpa as module
from tilewise.compat.sdpa import scaled_dot_product_attention as sdpa

pytestmark = pytest.mark.any_family

L, S = 37, 50


def pytorch(q, k, v, attn_mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        mask = None if attn_mask is None else attn_mask.cpu()
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)


def check_both(*tensors, **options):
    return check(lambda *x: sdpa(*x, **options), lambda *x: pytorch(*x, **options), *tensors)


def some_bools(target, *shape):
    return normal(target, shape, seed=2)[0] > -0.5


def test_signature():
    expected = "query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False"
    assert signature(sdpa) == expected


@on(*NATIVE)
@pytest.mark.parametrize(("queries", "keys"), [(150, 203), (203, 150)])
def test_causal_is_aligned_top_left(target, queries, keys):
    tensors = normal(target, (2, 4, queries, 128), (2, 2, keys, 128), (2, 2, keys, 128))
    check_both(*tensors, is_causal=True, enable_gqa=True, scale=0.05)


@on(*NATIVE)
def test_a_bool_mask_with_empty_rows_over_shared_keys(target):
    keep = some_bools(target, 2, 1, 150, 203)
    keep[:, :, 4:8] = False
    out = check_both(*normal(target, (2, 4, 150, 128), (1, 4, 203, 128), (1, 4, 203, 128)), attn_mask=keep)
    assert not out[:, :, 4:8].any()


@on(*NATIVE)
def test_a_float_mask_gets_its_gradient(target):
    check_both(*normal(target, (2, 4, 150, 128), (2, 4, 208, 128), (2, 4, 208, 128), (4, 150, 208)))


# The dims before the last two, of query, key, value and the mask.
LEADING = [
    ((), (), (), ()),
    ((3,), (3,), (3,), (3,)),
    ((3,), (), (1,), ()),
    ((), (3,), (3,), (1,)),
    ((2, 4), (2, 1), (2, 1), (2, 1)),
    ((2, 4), (2, 1), (2, 4), (4,)),
    ((1, 1), (2, 4), (2, 4), ()),
    ((2, 4), (4,), (), (1, 4)),
    ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 1)),
    ((2, 3, 2), (2, 3, 1), (2, 3, 1), (2,)),
    ((2, 3, 2), (2, 1, 2), (1, 3, 2), (3, 1)),
    ((5, 2, 4, 3), (5, 2, 4, 3), (5, 2, 4, 3), (1, 2, 1, 3)),
    ((2, 0, 3), (2, 0, 3), (2, 0, 3), (2, 1, 3)),
]


@pytest.mark.parametrize("leading", LEADING, ids=str)
@pytest.mark.parametrize("growth", [0, math.inf], ids=["sliced", "merged"])
def test_leading_dims_broadcast(leading, growth, monkeypatch):
    monkeypatch.setattr(module, "_GROWTH", growth)
    *tensors, bias = normal(CPU, *map(tuple.__add__, leading, [(L, 8), (S, 8), (S, 12), (L, S)]))
    check_both(*tensors, bias)
    check_both(*tensors, attn_mask=bias > 0)


@pytest.mark.parametrize("leading", [((6,), (2,), (2,)), ((2, 12), (2, 2), (2, 3)), ((2, 3, 4), (2, 1, 1), (2, 3, 2))])
def test_grouped_heads(leading):
    tensors = normal(CPU, *map(tuple.__add__, leading, [(L, 8), (S, 8), (S, 8)]), (leading[0][-1], 1, S))
    check_both(*tensors, enable_gqa=True)


@pytest.mark.parametrize("shape", [(S,), (L, 1), (2, 1, 1, S)])
def test_a_mask_broadcasts_along_queries_or_keys(shape):
    check_both(*normal(CPU, (2, 3, L, 8), (2, 3, S, 8), (2, 3, S, 8)), attn_mask=some_bools(CPU, *shape))


def test_an_expanded_leaf_gets_a_gradient_for_each_element():
    *tensors, bias = normal(CPU, (2, 3, L, 8), (2, 3, S, 8), (2, 3, S, 8), (L, S))
    check_both(*tensors, bias.expand(2, 3, L, S))


@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_mask_shared_by_one_batch_dim_is_not_copied(is_expanded, monkeypatch):
    q, bias = normal(CPU, (6, 3, 2, 64, 4), (3, 2, 64, 64))
    seen = []
    monkeypatch.setattr(
        module, "attention", lambda *x, **named: seen.append(named["bias"]) or tw.attention(*x, **named)
    )
    out = sdpa(q, q, q, bias.expand(6, -1, -1, -1, -1) if is_expanded else bias)
    assert [x.untyped_storage().data_ptr() for x in seen] == [bias.data_ptr()] * 3
    assert_matches(out, pytorch(*map(exact, (q, q, q, bias))), q.dtype)


def test_causal_and_a_mask_both_apply():
    keep = some_bools(CPU, L, S)
    tensors = normal(CPU, (2, L, 8), (2, S, 8), (2, S, 8))
    check(lambda *x: sdpa(*x, keep, is_causal=True), lambda *x: pytorch(*x, keep.tril()), *tensors)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, S - L)])
def test_causal_biases(make, diagonal):
    tensors = normal(CPU, (2, 3, L, 8), (2, 3, S, 8), (2, 3, S, 8))
    check(lambda *x: sdpa(*x, make(L, S)), lambda *x: pytorch(*x, bools(L, S).tril(diagonal)), *tensors)


def test_jagged_tensors():
    of_q, of_k = torch.tensor([0, 5, 25]), torch.tensor([0, 9, 20])

    def nested(q, k, v):
        q, k, v = (
            torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2)
            for x, offsets in ((q, of_q), (k, of_k), (v, of_k))
        )
        out = sdpa(q, k, v, is_causal=True, enable_gqa=True)
        assert out.shape == q.shape
        return out.transpose(1, 2).values()

    def one_by_one(q, k, v):
        sequences = zip(q.split([5, 20]), k.split([9, 11]), v.split([9, 11]), strict=True)
        outs = [pytorch(*[x.transpose(0, 1) for x in own], is_causal=True, enable_gqa=True) for own in sequences]
        return torch.cat(outs, 1).transpose(0, 1)

    check(nested, one_by_one, *normal(CPU, (25, 4, 8), (20, 2, 8), (20, 2, 8)))


@pytest.mark.filterwarnings("ignore:tilewise. using the")
def test_float64_keeps_its_precision_under_autocast():
    with torch.autocast("cpu"):
        check_both(*normal(CPU.having(torch.float64), (2, L, 8), (2, S, 8), (2, S, 8), (L, S)))


@on(*NATIVE)
@pytest.mark.parametrize("mask_dtype", [torch.float32, torch.float16])
def test_autocast(target, mask_dtype):
    q, k, v, bias = normal(
        target.having(torch.float32), (2, 4, 150, 128), (2, 4, 208, 128), (2, 4, 208, 128), (4, 150, 208)
    )
    with torch.autocast(target.device, torch.bfloat16):
        out = sdpa(q.requires_grad_(), k.half(), v.bfloat16(), bias.to(mask_dtype))
    assert out.dtype == torch.bfloat16
    assert_matches(out, pytorch(*map(exact, (q, k, v, bias))), torch.bfloat16)


@pytest.mark.parametrize("p", [0.25, 1.0])
def test_dropout_drops_weights_and_scales_the_rest(p):
    torch.manual_seed(0)
    weights = sdpa(torch.zeros(8, 64, 4), torch.zeros(8, 64, 4), torch.eye(64), None, p) * 64
    assert (weights == 0).float().mean().item() == pytest.approx(p, abs=0.02)
    assert ((weights[weights != 0] * (1 - p) - 1).abs() < 1e-5).all()


def test_the_output_is_laid_out_like_the_query():
    (x,) = normal(CPU, (2, 3, L, 8))
    assert sdpa(x, x, x).is_contiguous()
    assert sdpa(*[x.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()


def test_the_scale_may_be_a_tensor():
    check_both(*normal(CPU, (L, 8), (S, 8), (S, 8)), scale=torch.tensor(-0.5))


def test_one_graph_serves_every_length():
    function = compiled(lambda q, k, v, bias: sdpa(q, k, v, bias, enable_gqa=True), dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in ((L, S), (61, 45)):
            tensors = normal(CPU, (3, 4, queries, 8), (3, 2, keys, 8), (3, 2, keys, 8), (queries, keys))
            check(function, lambda *x: pytorch(*x, enable_gqa=True), *tensors)


Q, K = torch.zeros(2, 4, 5, 8), torch.zeros(2, 2, 7, 8)


@cases(
    (lambda: sdpa(Q, K, K), ValueError, "have 4, 2 and 2 heads"),
    (lambda: sdpa(K, Q, Q, enable_gqa=True), ValueError, "expected divisors of query's 2"),
    (lambda: sdpa(Q[0], K[0], K[0]), ValueError, "expected leading dims that broadcast"),
    (lambda: sdpa(Q[0, 0, 0], K, K), ValueError, r"query has shape \[8\]"),
    (lambda: sdpa(Q, None, K), TypeError, "key is of type NoneType"),
    (lambda: sdpa(Q, K, K, bools(2, 5, 7), enable_gqa=True), ValueError, r"broadcasts to \[2, 4, 5, 7\]"),
    (lambda: sdpa(Q[:1], Q[:1], Q[:1], bools(2, 1, 5, 5)), ValueError, r"broadcasts to \[1, 4, 5, 5\]"),
    (lambda: sdpa(Q, Q, Q, bools(1, 1, 1, 5, 5)), ValueError, r"attn_mask has shape \[1, 1, 1, 5, 5\]"),
    (lambda: sdpa(Q, Q, Q, bools(5, 5).int()), TypeError, "attn_mask is a torch.int32 tensor"),
    (lambda: sdpa(Q, Q, Q, causal_lower_right(5, 7)), ValueError, r"causal bias of size \[5, 7\]"),
    (lambda: sdpa(Q, Q, Q, is_causal=1), TypeError, "is_causal is of type int"),
    (lambda: sdpa(torch.nested.as_nested_tensor(Q, layout=torch.jagged), Q, Q), tw.UnsupportedError, "query is not"),
)
def test_bad_arguments(bad, error, message):
    with pytest.raises(error, match=message):
        bad()
