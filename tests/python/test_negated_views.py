"""Integer tensors whose memory has the opposite sign of their values. test_layouts.py has those of floats."""

import pytest
import torch
from support.targets import CPU, NATIVE, REFERENCE, Size, on

import tilewise as tw

pytestmark = pytest.mark.any_family


def negated(x):
    return torch._neg_view(-x)


def plain(x):
    return x


# Each takes a function that makes a tensor of a list. There are 2 sequences, of 3 queries and 8 keys.
CALLS = {
    "kv_indices": lambda x: {"kv_indices": x([[[[5, -1, 2, -3]]]])},
    "kv_lengths": lambda x: {"kv_lengths": x([5, 8])},
    "page_table": lambda x: {"page_table": x([[1], [0]])},
    "cu_seqlens": lambda x: {"cu_seqlens_q": x([0, 2, 6]), "cu_seqlens_k": x([0, 9, 16])},
    "cu_seqlens_over_a_cache": lambda x: {"cu_seqlens_q": x([0, 2, 6]), "kv_lengths": x([5, 8]).resolve_neg()},
    "prefix": lambda x: {"mask": tw.prefix(x([3, 6]))},
    "prefix_over_a_cache": lambda x: {"mask": tw.prefix(x([3, 6])), "kv_lengths": x([5, 8]).resolve_neg()},
    "documents": lambda x: {"mask": tw.documents(x([[1, 2, 2]]), x([[1, 1, 1, 2, 2, 2, 3, 3]]).resolve_neg())},
    "column_ranges": lambda x: {"mask": tw.column_ranges(x([[[[1], [2], [3], [3]] * 2]]), True)},
    "head_windows": lambda x: {"mask": tw.head_windows(x([[1, 2, 1, 2]] * 2))},
}
each_call = pytest.mark.parametrize("name", CALLS)


def call_of(target, name, view):
    arguments = CALLS[name](lambda values: view(torch.tensor(values, device=target.device)))
    q, k, v, *_ = target.inputs(Size(3, 8, 2, 4, 2), 128)
    if "cu_seqlens_q" in arguments:
        q = q.flatten(0, 1)
    if "cu_seqlens_k" in arguments:
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    return {"q": q, "k": k, "v": v, "backend": target.backend, **arguments}


@on(REFERENCE, *NATIVE)
@each_call
@pytest.mark.parametrize("checks", ["0", "1"])
def test_attention(target, monkeypatch, name, checks):
    monkeypatch.setenv("TILEWISE_CHECK", checks)
    assert tw.attention(**call_of(target, name, negated)).equal(tw.attention(**call_of(target, name, plain)))


@on(CPU)
@pytest.mark.parametrize("name", ["kv_indices", "kv_lengths", "cu_seqlens", "prefix"])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_gradients(target, name, compiles):
    def gradients(attend, view):
        call = call_of(target, name, view)
        leaves = [call[x].requires_grad_() for x in "qkv"]
        return torch.autograd.grad(attend(**call).square().sum(), leaves)

    torch.compiler.reset()
    attend = torch.compile(tw.attention, fullgraph=True, backend="aot_eager") if compiles else tw.attention
    torch.testing.assert_close(gradients(attend, negated), gradients(tw.attention, plain), atol=0, rtol=0)


@on(CPU)
@pytest.mark.parametrize("name", [name for name in CALLS if name != "kv_indices"])
def test_plans_functions_and_top_k(target, name):
    def results(view):
        call = call_of(target, name, view)
        mask = call.pop("mask", tw.causal())
        layout = {key: x for key, x in call.items() if key not in ("q", "k", "v", "backend")}
        plan = tw.plan(mask, view(call["q"]), view(call["k"]), **layout)
        keys = 16 if name == "cu_seqlens" else 8
        others = tw.from_function(lambda b, h, i, j: j % 3 != 0), tw.top_k(torch.arange(keys).sin()[None, None], 2)
        return [tw.attention(**call, mask=each) for each in (plan, mask & others[0], mask & others[1])]

    torch.testing.assert_close(results(negated), results(plain), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["prefix", "documents", "column_ranges", "head_windows"])
def test_to_dense(name):
    assert torch.equal(*(call_of(CPU, name, view)["mask"].to_dense(2, 4, 3, 8) for view in (negated, plain)))
