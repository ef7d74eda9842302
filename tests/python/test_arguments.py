"""A bad argument raises an error that names it, says what was given, and what is expected."""

import math

import pytest
import torch
from support.arguments import cases, floats
from support.targets import CUDA, Size, on
from torch.nn.attention.flex_attention import create_block_mask

import tilewise as tw


def ints(*shape, fill=0, **options):
    return torch.full(shape, fill, **options)


# B = 2, Sq = 5, Sk = 7, H = 6, Hkv = 2, D = 8
GOOD = {"q": floats(2, 5, 6, 8), "k": floats(2, 7, 2, 8), "v": floats(2, 7, 2, 8)}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@cases(
    ({"q": [1.0]}, TypeError, "q is of type list"),
    ({"v": None}, TypeError, "v is of type NoneType"),
    ({"k": floats(2, 7, 2, 8).to_sparse()}, TypeError, "k is a sparse"),
    ({"q": floats(5, 6, 8)}, ValueError, r"q has shape \[5, 6, 8\]"),
    ({"v": floats(2, 7, 2, 8, 1)}, ValueError, r"v has shape \[2, 7, 2, 8, 1\]"),
    ({"k": floats(1, 7, 2, 8)}, ValueError, r"k has shape \[1, 7, 2, 8\]"),
    ({"k": floats(2, 7, 2, 4)}, ValueError, r"k has shape \[2, 7, 2, 4\]"),
    ({"v": floats(2, 6, 2, 8)}, ValueError, r"v has shape \[2, 6, 2, 8\]"),
    ({"v": floats(2, 7, 1, 8)}, ValueError, r"v has shape \[2, 7, 1, 8\]"),
    ({"v": floats(2, 7, 2, 0)}, ValueError, r"v has shape \[2, 7, 2, 0\]"),
    ({"k": floats(2, 7, 4, 8), "v": floats(2, 7, 4, 8)}, ValueError, "k has 4 heads"),
    ({"k": floats(2, 7, 0, 8), "v": floats(2, 7, 0, 8)}, ValueError, "k has 0 heads"),
    ({"q": ints(2, 5, 6, 8)}, TypeError, "q has dtype int64"),
    ({"q": floats(2, 5, 6, 8, dtype=torch.complex64)}, TypeError, "q has dtype torch.complex64"),
    ({"k": floats(2, 7, 2, 8, dtype=torch.float16)}, TypeError, "k has dtype float16"),
    ({"v": floats(2, 7, 2, 8, device="meta")}, ValueError, "v is on"),
    ({"scale": "0.1"}, TypeError, "scale is of type str"),
    ({"scale": True}, TypeError, "scale is of type bool"),
    ({"scale": torch.tensor(0.1)}, TypeError, "scale is a torch.float32 tensor"),
    ({"scale": math.nan}, ValueError, "scale is nan"),
    ({"scale": -math.inf}, ValueError, "scale is -inf"),
    ({"return_lse": 1}, TypeError, "return_lse is of type int"),
    ({"deterministic": 1}, TypeError, "deterministic is of type int"),
    ({"backend": None}, TypeError, "backend is of type NoneType"),
    ({"backend": "fastest"}, ValueError, "backend is 'fastest'"),
    ({"mask": "causal"}, TypeError, "mask is of type str"),
    ({"mask": floats(2, 6, 5, 7)}, TypeError, "mask is a torch.float32 tensor"),
    ({"mask": tw.prefix(ints(3))}, ValueError, r"prefix: n has shape \[3\]"),
    ({"mask": tw.prefix(floats(2))}, TypeError, "prefix: n has dtype float32"),
    ({"mask": tw.prefix(ints(2, fill=-1))}, ValueError, r"prefix: n\[0\] is -1"),
    ({"mask": tw.documents(ints(7))}, ValueError, r"documents: ids has shape \[7\]"),
    ({"mask": tw.documents(ints(2, 5))}, ValueError, r"documents: ids has shape \[2, 5\]"),
    ({"mask": tw.documents(ints(2, 7, fill=True))}, TypeError, "documents: ids has dtype bool"),
    ({"mask": tw.documents(ints(2, 7, device="meta"))}, ValueError, "documents: ids is on"),
    ({"mask": tw.documents(ints(2, 5), ints(2, 5))}, ValueError, r"documents: key_ids has shape \[2, 5\]"),
    ({"q": floats(2, 9, 6, 8), "mask": tw.documents(ints(2, 7))}, ValueError, "documents: ids of 7 keys"),
    ({"mask": tw.column_ranges(ints(2, 2, 7, 3), False)}, ValueError, r"column_ranges: x has shape \[2, 2, 7, 3\]"),
    ({"mask": tw.column_ranges(ints(2, 2, 7, 1), False)}, ValueError, r"column_ranges: x has shape \[2, 2, 7, 1\]"),
    ({"mask": tw.column_ranges(ints(2, 2, 7, 4), True)}, ValueError, r"column_ranges: x has shape \[2, 2, 7, 4\]"),
    ({"mask": tw.column_ranges(ints(2, 3, 7, 1), True)}, ValueError, r"column_ranges: x has shape \[2, 3, 7, 1\]"),
    ({"mask": tw.column_ranges(floats(2, 2, 7, 1), True)}, TypeError, "column_ranges: x has dtype float32"),
    ({"mask": tw.column_ranges(ints(1, 1, 7, 1, fill=6), True)}, ValueError, r"column_ranges: x\[0, 0, 0, 0\] is 6"),
    ({"mask": tw.column_ranges(ints(1, 1, 7, 2, fill=-1), True)}, ValueError, r"column_ranges: x\[0, 0, 0, 0\] is -1"),
    ({"mask": tw.blocks(ints(1, 1, 1, 1), 4)}, ValueError, r"blocks: keep has shape \[1, 1, 1, 1\]"),
    ({"mask": tw.blocks(ints(2, 2), 4)}, ValueError, r"blocks: keep has shape \[2, 2\]"),
    ({"mask": ~tw.causal() | tw.blocks(floats(1, 1, 1, 1))}, TypeError, "blocks: keep has dtype float32"),
    ({"mask": tw.head_windows(ints(6, 4))}, ValueError, r"head_windows: sizes has shape \[6, 4\]"),
    ({"mask": tw.head_windows(ints(2, 3))}, ValueError, r"head_windows: sizes has shape \[2, 3\]"),
    ({"mask": tw.head_windows(floats(2, 4))}, TypeError, "head_windows: sizes has dtype float32"),
    ({"mask": tw.head_windows(ints(2, 4, fill=-1))}, ValueError, r"head_windows: sizes\[0, 0\] is -1"),
    ({"mask": tw.dense(ints(2, 3, 5, 7, fill=True))}, ValueError, r"dense: keep has shape \[2, 3, 5, 7\]"),
    ({"mask": tw.dense(ints(1, 1, 7, 5, fill=True))}, ValueError, r"dense: keep has shape \[1, 1, 7, 5\]"),
    ({"mask": tw.dense(ints(1, 1, 5, 7, fill=True, device="meta"))}, ValueError, "dense: keep is on"),
    ({"mask": tw.tree(ints(1, 5, 7, fill=True))}, ValueError, r"tree: keep has shape \[1, 5, 7\]"),
    ({"mask": tw.tree(ints(5, 5, fill=True))}, ValueError, r"tree: keep has shape \[5, 5\]"),
    ({"mask": tw.tree(ints(1, 5, 5))}, TypeError, "tree: keep has dtype int64"),
)
def test_attention(backend, bad, error, message):
    with pytest.raises(error, match=f"^{message}.*; expected"):
        tw.attention(**{**GOOD, "backend": backend, **bad})


@cases(
    (lambda: tw.causal("left"), ValueError, "causal: align is 'left'"),
    (lambda: tw.window(1.5), TypeError, "window: left is of type float"),
    (lambda: tw.window(1, True), TypeError, "window: right is of type bool"),
    (lambda: tw.window(-1, -1), ValueError, "window: left is -1 and right is -1"),
    (lambda: tw.window(ints(2).numpy()), TypeError, "window: left is of type ndarray"),
    (lambda: tw.documents(ints(1, 3)).to(torch.int8), TypeError, "to: device is of type dtype"),
    (lambda: tw.causal().to("gpu"), ValueError, "to: device is 'gpu'"),
    (lambda: tw.causal().to_dense(1, 1, 2, 3, torch.bool), TypeError, "to_dense: device is of type dtype"),
    (lambda: tw.prefix(-1), ValueError, "prefix: n is -1"),
    (lambda: tw.prefix([1, 2]), TypeError, "prefix: n is of type list"),
    (lambda: tw.documents([0, 0, 1]), TypeError, "documents: ids is of type list"),
    (lambda: tw.documents(ints(1, 3), 3), TypeError, "documents: key_ids is of type int"),
    (lambda: tw.column_ranges(None, True), TypeError, "column_ranges: x is of type NoneType"),
    (lambda: tw.column_ranges(ints(1, 1, 7, 1), "yes"), TypeError, "column_ranges: causal is of type str"),
    (lambda: tw.blocks([[1]]), TypeError, "blocks: keep is of type list"),
    (lambda: tw.blocks(ints(1, 1, 1, 1), 0), ValueError, "blocks: size is 0"),
    (lambda: tw.blocks(ints(1, 1, 1, 1), (1, 2, 3)), ValueError, r"blocks: size is \(1, 2, 3\)"),
    (lambda: tw.blocks(ints(1, 1, 1, 1), 64.0), TypeError, "blocks: size is of type float"),
    (lambda: tw.causal() & 1, TypeError, "the right side of & is of type int"),
    (lambda: tw.causal() and tw.window(3), TypeError, "a mask has no truth value"),
    (lambda: tw.causal().to_dense(1, 1, -2, 3), ValueError, "to_dense: Sq is -2"),
    (lambda: tw.documents(ints(1, 4)).to_dense(1, 1, 3, 3), ValueError, r"documents: ids has shape \[1, 4\]"),
    (lambda: tw.head_windows([[1, 1, 1, 1]]), TypeError, "head_windows: sizes is of type list"),
    (lambda: tw.dense([True]), TypeError, "dense: keep is of type list"),
    (lambda: tw.tree(None), TypeError, "tree: keep is of type NoneType"),
    (lambda: tw.from_function(3), TypeError, "from_function: f is of type int"),
    (lambda: tw.partition_windows(-1, 2), ValueError, "partition_windows: Sk is -1"),
    (lambda: tw.partition_windows(9, 0), ValueError, "partition_windows: Hkv is 0"),
    (lambda: tw.partition_windows(9, 2, near=1.5), TypeError, "partition_windows: near is of type float"),
    (lambda: tw.partition_windows(9, 2, sink=-1), ValueError, "partition_windows: sink is -1"),
    (lambda: tw.partition_windows(9, 2, balance="even"), ValueError, "partition_windows: balance is 'even'"),
    (lambda: tw.plan("causal", GOOD["q"], GOOD["k"]), TypeError, "mask is of type str"),
    (lambda: tw.plan(tw.causal(), GOOD["q"], 7), TypeError, "k is of type int"),
    (lambda: tw.plan(tw.causal(), floats(5, 8), GOOD["k"]), ValueError, r"q has shape \[5, 8\]"),
    (lambda: tw.plan(tw.prefix(ints(2, fill=-3)), GOOD["q"], GOOD["k"]), ValueError, r"prefix: n\[0\] is -3"),
)
def test_masks_and_plans(bad, error, message):
    with pytest.raises(error, match=f"^{message}"):
        bad()


@pytest.mark.parametrize(("causal", "n"), [(True, 1), (True, 2), (False, 2), (False, 4)])
def test_the_last_bound_is_checked_too(causal, n):
    x = ints(2, 6, 7, n)
    x[-1, -1, -1, -1] = 6
    with pytest.raises(ValueError, match=rf"x\[1, 5, 6, {n - 1}\] is 6; expected from 0 to Sq = 5"):
        tw.attention(**GOOD, mask=tw.column_ranges(x, causal))


@pytest.mark.parametrize("shape", [(5, 7), (5, 1, 7), (7,)], ids=str)
@pytest.mark.any_family
def test_a_padding_mask_is_not_broadcast_when_the_batch_equals_sq(target, shape):
    q, k, v, *_ = target.inputs(Size(5, 7, batch=5))
    with pytest.raises(ValueError, match=r"has shape .*; expected .*\[B\|1"):
        target.attend(q, k, v, ints(*shape, fill=True, device=target.device))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32], ids=str)
@pytest.mark.any_family
def test_a_tensor_of_numbers_is_not_a_mask(target, dtype):
    q, k, v, *_ = target.inputs(Size(5, 7))
    numbers = torch.ones(1, 1, 5, 7, dtype=dtype, device=target.device)
    for mask in (lambda: numbers, lambda: tw.dense(numbers), lambda: tw.causal() & numbers):
        with pytest.raises(TypeError, match=r"expected .*bool"):
            target.attend(q, k, v, mask())


@pytest.mark.any_family
def test_a_function_must_give_bools(target):
    with pytest.raises(TypeError, match=r"from_function.*expected .*bool"):
        target.attend(*target.inputs(Size(5, 7))[:3], tw.from_function(lambda b, h, i, j: i - j))


def test_a_block_mask_of_other_lengths():
    with pytest.raises(ValueError, match=r"BlockMask.*expected"):
        tw.attention(**GOOD, mask=create_block_mask(lambda b, h, i, j: j <= i, None, None, 5, 200, "cpu"))


OUT, LSE = floats(2, 5, 6, 8), floats(2, 6, 5)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@cases(
    ({"d_out": None}, TypeError, "d_out is of type NoneType"),
    ({"d_out": OUT[:, :4]}, ValueError, r"d_out has shape \[2, 4, 6, 8\]"),
    ({"out": OUT[:1]}, ValueError, r"out has shape \[1, 5, 6, 8\]"),
    ({"lse": LSE.mT}, ValueError, r"lse has shape \[2, 5, 6\]"),
    ({"lse": LSE.half()}, TypeError, "lse has dtype (torch.)?float16"),
    ({"d_lse": LSE.mT}, ValueError, r"d_lse has shape \[2, 5, 6\]"),
)
def test_attention_backward(backend, bad, error, message):
    with pytest.raises(error, match=f"^{message}.*; expected"):
        tw.attention_backward(**{**GOOD, "d_out": OUT, "out": OUT, "lse": LSE, "backend": backend, **bad})


@cases(
    (([], []), ValueError, "outs"),
    (([OUT, OUT], [LSE]), ValueError, "lses"),
    (([OUT, OUT[:1]], [LSE, LSE]), ValueError, r"outs\[1\]"),
    (([OUT, OUT], [LSE, LSE.mT]), ValueError, r"lses\[1\]"),
    (([OUT], [LSE.mT]), ValueError, r"lses\[0\]"),
    (([OUT, None], [LSE, LSE]), TypeError, r"outs\[1\] is of type NoneType"),
)
def test_merge(bad, error, message):
    with pytest.raises(error, match=f"{message}.*expected"):
        tw.merge(*bad)


def test_too_many_masks():
    mask = tw.causal()
    for left in range(32):
        mask |= tw.window(left)
    with pytest.raises(ValueError, match="mask combines 33 masks; expected at most 32"):
        tw.attention(**GOOD, mask=mask)


def test_an_unknown_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="is_causal"):
        tw.attention(**GOOD, is_causal=True)


@on(CUDA)
@cases(
    ({"k": GOOD["k"].bfloat16()}, ValueError, "k is on cpu"),
    ({"mask": tw.documents(ints(2, 7))}, ValueError, "documents: ids is on cpu"),
    ({"mask": ints(1, 1, 5, 7, fill=True)}, ValueError, "dense: keep is on cpu"),
)
@pytest.mark.any_family
def test_a_tensor_left_on_the_cpu(target, bad, error, message):
    good = {name: x.to(target.device, target.dtype) for name, x in GOOD.items()}
    with pytest.raises(error, match=f"^{message}; expected .*cuda:0"):
        tw.attention(**{**good, **bad})
