"""Bad packings and offsets, and masks that do not fit them."""

import pytest
import torch
from support.arguments import bools, cases, ints
from support.targets import CUDA, on

import tilewise as tw

# Two sequences: 2 queries on 3 keys, and 3 on 4.
PACKED = {
    "q": torch.zeros(5, 6, 8),
    "k": torch.zeros(7, 2, 8),
    "v": torch.zeros(7, 2, 8),
    "cu_seqlens_q": ints(0, 2, 5),
    "cu_seqlens_k": ints(0, 3, 7),
}
# The queries end at position 15, and the keys at 11.
SLICED = {name: PACKED[name][None] for name in "qkv"} | {"q_offset": 10, "k_offset": 4}

BAD_VALUES = [
    ({"cu_seqlens_q": ints(1, 2, 5)}, ValueError, r"cu_seqlens_q\[0\] is 1"),
    ({"cu_seqlens_q": ints(0, -1, 5)}, ValueError, r"cu_seqlens_q\[1\] is -1"),
    ({"cu_seqlens_k": ints(0, 4, 3)}, ValueError, r"cu_seqlens_k\[2\] is 3"),
    ({"cu_seqlens_k": ints(0, 3, 8)}, ValueError, r"cu_seqlens_k\[2\] is 8"),
    ({"cu_seqlens_k": ints(0, 3, 2**32 + 7)}, ValueError, r"cu_seqlens_k\[2\] is 4294967303"),
    ({"mask": tw.blocks(bools(2, 1, 1, 2), 2)}, ValueError, "blocks: keep does not serve sequence 1"),
    ({"mask": tw.tree(bools(1, 2, 2))}, ValueError, "tree: keep does not serve sequence 1"),
    ({"mask": tw.column_ranges(torch.full((1, 1, 7, 1), 3), True)}, ValueError, r"x\[0, 0, 0, 0\] is 3"),
    ({"mask": tw.head_windows(ints([1, 1, 1, 1], [1, 1, -2, 1]))}, ValueError, r"sizes\[1, 2\] is -2"),
    (
        {"cu_seqlens_k": ints(0, 6, 7), "mask": tw.documents(torch.arange(7)[None])},
        ValueError,
        "documents: ids does not serve sequence 1",
    ),
]
each_backend = pytest.mark.parametrize("backend", ["reference", "cpu"])


@each_backend
@cases(
    *BAD_VALUES,
    ({"cu_seqlens_k": None}, ValueError, "cu_seqlens_k"),
    ({"cu_seqlens_q": None}, ValueError, "cu_seqlens_q"),
    ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q is of type list"),
    ({"cu_seqlens_q": ints(0, 2, 5).float()}, TypeError, "cu_seqlens_q has dtype float32"),
    ({"cu_seqlens_q": ints([0, 2, 5])}, ValueError, r"cu_seqlens_q has shape \[1, 3\]"),
    ({"cu_seqlens_q": ints().long()}, ValueError, r"cu_seqlens_q has shape \[0\]"),
    ({"cu_seqlens_k": ints(0, 7)}, ValueError, r"cu_seqlens_k has shape \[2\]"),
    ({"cu_seqlens_k": ints(0, 3, 7).to("meta")}, ValueError, "cu_seqlens_k is on"),
    ({"q": SLICED["q"]}, ValueError, r"q has shape \[1, 5, 6, 8\]"),
    ({"v": SLICED["v"]}, ValueError, r"v has shape \[1, 7, 2, 8\]"),
    ({"q_offset": 0}, ValueError, "q_offset"),
    ({"mask": tw.prefix(ints(1, 1, 1))}, ValueError, r"prefix: n has shape \[3\]"),
    ({"mask": tw.documents(bools(2, 7).long())}, ValueError, r"documents: ids has shape \[2, 7\]"),
    ({"mask": bools(2, 1, 5, 7)}, ValueError, r"has shape \[2, 1, 5, 7\]"),
    ({"mask": tw.blocks(bools(3, 1, 1, 1))}, ValueError, r"blocks: keep has shape \[3, 1, 1, 1\]"),
)
def test_packed(backend, bad, error, message):
    with pytest.raises(error, match=f"{message}.*expected"):
        tw.attention(**{**PACKED, "backend": backend, **bad})


@on(CUDA)
@cases(*BAD_VALUES)
@pytest.mark.any_family
def test_tilewise_check_reads_the_values_on_a_gpu(target, monkeypatch, bad, error, message):
    monkeypatch.setenv("TILEWISE_CHECK", "1")
    arguments = PACKED | {name: PACKED[name].to(target.dtype) for name in "qkv"} | bad
    with pytest.raises(error, match=message):
        tw.attention(**{name: x.to(target.device) for name, x in arguments.items()})


@each_backend
@cases(
    ({"q_offset": -1}, ValueError, "q_offset is -1"),
    ({"k_offset": 2**40}, ValueError, f"k_offset is {2**40}"),
    ({"k_offset": 2**70}, ValueError, "k_offset is"),
    ({"q_offset": 1.0}, TypeError, "q_offset is of type float"),
    ({"k_offset": True}, TypeError, "k_offset is of type bool"),
    ({"k_offset": torch.tensor(4)}, TypeError, "k_offset is a torch.int64 tensor"),
    ({"mask": tw.tree(bools(1, 5, 5))}, ValueError, "tree"),
    ({"mask": bools(1, 1, 14, 11)}, ValueError, r"has shape \[1, 1, 14, 11\]"),
    ({"mask": bools(1, 1, 15, 10)}, ValueError, r"has shape \[1, 1, 15, 10\]"),
    ({"mask": tw.documents(bools(1, 14).long())}, ValueError, r"documents: ids has shape \[1, 14\]"),
    ({"mask": tw.column_ranges(bools(1, 1, 7, 1).long(), True)}, ValueError, r"x has shape \[1, 1, 7, 1\]"),
    ({"mask": tw.blocks(bools(1, 1, 3, 3), 4)}, ValueError, r"blocks: keep has shape \[1, 1, 3, 3\]"),
)
def test_sliced(backend, bad, error, message):
    with pytest.raises(error, match=f"{message}.*expected"):
        tw.attention(**{**SLICED, "backend": backend, **bad})


def test_a_plan_checks_its_layout():
    q, k = PACKED["q"], PACKED["k"]
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[2\] is 8"):
        tw.plan(None, q, k, cu_seqlens_q=ints(0, 2, 5), cu_seqlens_k=ints(0, 3, 8))
    with pytest.raises(TypeError, match="cu_seqlens"):
        tw.plan(None, q, k, cu_seqlens=ints(0, 2, 5))
