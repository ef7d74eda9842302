"""How calls over a cache are checked, planned, compiled and routed. Other files test their results."""

import warnings

import pytest
import torch
from support.arguments import bools, cases, ints
from support.targets import CPU, CUDA, NATIVE, REFERENCE, no_waiting, on
from torch._dynamo.testing import CompileCounterWithBackend

import tilewise as tw
from tilewise import functional

pytestmark = pytest.mark.any_family


def paged(target=CPU, batch=2, pages=3):
    """With the pages of 4 slots in reverse order, and 5, 11, 5, ... keys."""
    generator, dim = torch.Generator().manual_seed(0), 128 if target.device == "cuda" else 8
    shapes = {"q": (batch, 2, 4, dim), "k": (batch * pages, 4, 2, dim), "v": (batch * pages, 4, 2, dim)}
    call = {name: torch.randn(shape, generator=generator).to(target.dtype) for name, shape in shapes.items()}
    call["kv_lengths"] = ints(5, 11).repeat(batch)[:batch].int()
    call["page_table"] = torch.arange(batch * pages).flip(0).view(batch, pages).int()
    return {name: x.to(target.device) for name, x in call.items()}


def unpaged(call):
    table = call["page_table"]
    return call | {name: call[name][table].flatten(1, 2) for name in "kv"} | {"page_table": None}


def packed(call):
    starts = torch.arange(len(call["q"]) + 1, device=call["q"].device) * call["q"].shape[1]
    return call | {"q": call["q"].flatten(0, 1), "cu_seqlens_q": starts}


def without(call, *names):
    return {name: x for name, x in call.items() if name not in names}


LAYOUTS = {"unpaged": unpaged, "paged": dict, "packed": packed, "packed_unpaged": lambda call: packed(unpaged(call))}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@cases(
    ({"kv_lengths": [5, 11]}, TypeError, "kv_lengths is of type list"),
    ({"kv_lengths": torch.ones(2)}, TypeError, "kv_lengths has dtype float32"),
    ({"kv_lengths": ints(5)}, ValueError, r"kv_lengths has shape \[1\]"),
    ({"kv_lengths": ints(5, 11).to("meta")}, ValueError, "kv_lengths is on"),
    ({"page_table": 3}, TypeError, "page_table is of type int"),
    ({"page_table": bools(2, 3)}, TypeError, "page_table has dtype bool"),
    ({"page_table": ints(0, 1)}, ValueError, r"page_table has shape \[2\]"),
    ({"page_table": ints([0, 1, 2])}, ValueError, r"page_table has shape \[1, 3\]"),
    ({"page_table": None}, ValueError, "or a page_table"),
    ({"kv_indices": [0]}, TypeError, "kv_indices is of type list"),
    ({"kv_indices": torch.zeros(2, 1, 1, 1)}, TypeError, "kv_indices has dtype float32"),
    ({"kv_indices": ints([0], [1])}, ValueError, r"kv_indices has shape \[2, 1\]"),
    ({"kv_indices": ints(0).expand(2, 4, 1, 1)}, ValueError, r"kv_indices has shape \[2, 4, 1, 1\]"),
    ({"k": torch.zeros(24, 2, 8)}, ValueError, r"k has shape \[24, 2, 8\]; expected \[pages, page size"),
    ({"v": torch.zeros(6, 5, 2, 8)}, ValueError, r"v has shape \[6, 5, 2, 8\]"),
    ({"q": torch.zeros(4, 4, 8)}, ValueError, "or cu_seqlens_q for packed queries"),
    ({"cu_seqlens_q": ints(0, 2, 4)}, ValueError, r"q has shape \[2, 2, 4, 8\]; expected \[total"),
    ({"cu_seqlens_q": ints(0, 2, 4), "cu_seqlens_k": ints(0, 5, 16)}, ValueError, "cu_seqlens_k is given with"),
    ({"k_offset": 3}, ValueError, "a slice or a cache"),
    ({"gate": tw.Gate(torch.ones(2, 2, 4), torch.ones(2, 12, 2))}, ValueError, r"delta has shape \[2, 12, 2\]"),
)
def test_bad_arguments(bad, error, message):
    with pytest.raises(error, match=message):
        tw.attention(**paged() | bad)


@on(REFERENCE, *NATIVE)
@cases(
    ({"kv_lengths": ints(5, 13)}, ValueError, r"kv_lengths\[1\] is 13"),
    ({"kv_lengths": ints(-1, 11)}, ValueError, r"kv_lengths\[0\] is -1"),
    ({"mask": bools(2, 1, 1, 10)}, ValueError, r"kv_lengths\[1\] is 11.*mask"),
    ({"bias": torch.zeros(2, 1, 1, 4)}, ValueError, r"kv_lengths\[0\] is 5.*bias"),
    ({"page_table": ints([0, 6, 9], [1, 2, 3])}, ValueError, r"page_table\[0, 1\] is 6"),
    ({"page_table": ints([0, 4, 9], [1, -1, 3])}, ValueError, r"page_table\[1, 1\] is -1"),
    ({"kv_indices": ints(3, 1, 3).view(1, 1, 1, 3)}, ValueError, r"kv_indices\[0, 0, 0, [02]\] is 3"),
)
def test_a_bad_value_is_named(target, monkeypatch, bad, error, message):
    monkeypatch.setenv("TILEWISE_CHECK", str(int(target.device == "cuda")))
    with pytest.raises(error, match=message):
        tw.attention(**paged(target) | {name: x.to(target.device) for name, x in bad.items()}, backend=target.backend)


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
@pytest.mark.parametrize("layout", ["paged", "packed_unpaged"])
@pytest.mark.parametrize("name", ["q", "v", "sinks"])
def test_a_call_without_a_backward_pass_says_so_at_once(backend, layout, name):
    call = LAYOUTS[layout](paged()) | {"backend": backend} | ({"sinks": torch.ones(4)} if name == "sinks" else {})
    expected = tw.attention(**call)
    call[name].requires_grad_()
    with pytest.raises(tw.UnsupportedError, match=r"no backward pass.*torch\.no_grad"):
        tw.attention(**call)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert tw.attention(**call).equal(expected)


def test_so_do_attention_backward_and_a_compiled_call():
    call = paged()
    out, lse = tw.attention(**call, return_lse=True)
    with pytest.raises(tw.UnsupportedError, match="no backward pass"):
        tw.attention_backward(out, out=out, lse=lse, **call)
    torch.compiler.reset()
    call["q"].requires_grad_()
    with pytest.raises(tw.UnsupportedError, match="no backward pass"):
        torch.compile(lambda: tw.attention(**call), fullgraph=True, backend="aot_eager")()


def test_latent_attention_is_native_unless_it_needs_a_gradient(monkeypatch):
    monkeypatch.delenv("TILEWISE_BACKEND", raising=False)
    monkeypatch.setattr(tw.backends, "_warned", set())
    q, k = torch.randn(1, 1, 2, 576), torch.randn(1, 9, 1, 576)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outs = [tw.attention(q, k, k[..., :512], softcap=softcap) for softcap in (None, 1e4)]
    q.requires_grad_()
    with pytest.raises(tw.UnsupportedError, match="576"):
        tw.attention(q, k, k[..., :512], backend="cpu")
    with pytest.warns(RuntimeWarning, match="reference.*576"):
        expected = tw.attention(q, k, k[..., :512])
    torch.testing.assert_close(outs, [expected, expected])


@on(REFERENCE, CPU)
@pytest.mark.parametrize(("bias_keys", "mask_keys"), [(11, 12), (20, 11), (20, 20)])
@pytest.mark.parametrize("route", ["autograd", "planned", "attention_backward"])
def test_gradients_keep_key_axes_that_differ(target, bias_keys, mask_keys, route):
    call = without(unpaged(paged()), "page_table")
    lengths = call.pop("kv_lengths")
    leaves = [*call.values(), torch.randn(2, 1, 2, bias_keys), torch.randn(2, 2, 4), torch.randn(2, 12, 2)]
    q, k, v, bias, alpha, delta = (x.requires_grad_() for x in leaves)
    keep = torch.arange(mask_keys).view(1, 1, 1, -1) != 2
    within = torch.arange(11) < lengths.view(2, 1, 1, 1)
    cut = {"bias": bias[..., :11], "gate": tw.Gate(alpha, delta[:, :11]), "mask": keep[..., :11] & within}
    expected = torch.autograd.grad(tw.attention(q, k[:, :11], v[:, :11], **cut).sum(), leaves)

    mask = tw.plan(keep, q, k, kv_lengths=lengths) if route == "planned" else keep
    call |= {"bias": bias, "gate": tw.Gate(alpha, delta), "mask": mask, "kv_lengths": lengths}
    out, lse = tw.attention(**call, return_lse=True, backend=target.backend)
    if route == "attention_backward":
        found = tw.attention_backward(torch.ones_like(out), out=out, lse=lse, **call, backend=target.backend)
    else:
        found = torch.autograd.grad(out.sum(), leaves)
    torch.testing.assert_close(found, expected)


def test_autograd_notices_that_the_lengths_changed():
    call = unpaged(paged())
    call["q"].requires_grad_()
    loss = tw.attention(**call).sum()
    call["kv_lengths"] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on(REFERENCE, CPU)
@each_layout
def test_a_plan_brings_its_snapshot_of_the_lengths(target, layout):
    call = LAYOUTS[layout](paged())
    expected = tw.attention(**call, mask=tw.window(3), backend=target.backend)
    plan = tw.plan(tw.window(3), **without(call, "v"))
    again = tw.plan(plan, **without(call, "v", "kv_lengths", "cu_seqlens_q"))
    copy = call["kv_lengths"].clone()
    call["kv_lengths"].zero_()
    for mask in (plan, again, plan & tw.causal()):
        for given in (call, call | {"kv_lengths": copy}, without(call, "kv_lengths", "cu_seqlens_q")):
            torch.testing.assert_close(tw.attention(**given, mask=mask, backend=target.backend), expected)


def test_a_plan_holds_no_pages():
    call = paged()
    plan = tw.plan(tw.causal(), **without(call, "v") | {"page_table": torch.full((2, 3), -1)})
    expected = tw.attention(**call, mask=tw.causal())
    torch.testing.assert_close(tw.attention(**call, mask=plan), expected)
    torch.testing.assert_close(tw.attention(**unpaged(call), mask=plan), expected)


def test_a_plan_shows_what_its_lengths_leave():
    q, k = torch.zeros(2, 1, 1, 8), torch.zeros(2, 512, 1, 8)
    plan = tw.plan(tw.window(9), q, k, kv_lengths=ints(100, 384))
    assert [row.nonzero().flatten().tolist() for row in plan.to_dense(2, 1, 1, 512).view(2, 512)] == [
        list(range(90, 100)),
        list(range(374, 384)),
    ]
    assert plan.density == 2 / 4


@cases(
    ({"kv_lengths": ints(5, 12)}, ValueError, "kv_lengths holds other lengths"),
    ({"kv_lengths": ints(5)}, ValueError, "kv_lengths has shape"),
    ({"page_table": ints([0, 1, 2, 3], [2, 3, 4, 5])}, ValueError, "planned for 2 queries and 12 keys"),
    ({"cu_seqlens_q": ints(0, 2, 4)}, ValueError, "planned without cu_seqlens_q"),
)
def test_a_plan_refuses_another_cache(bad, error, message):
    call = paged()
    with pytest.raises(error, match=message):
        tw.attention(**call | bad, mask=tw.plan(tw.causal(), **without(call, "v")))


def test_a_plan_without_lengths_refuses_them():
    call = unpaged(paged())
    with pytest.raises(ValueError, match=r"mask was planned.*kv_lengths"):
        tw.attention(**call, mask=tw.plan(tw.causal(), call["q"], call["k"]))


def step(new, q, k, v, kv_lengths, page_table, cu_seqlens_q=None, plans=False):
    tw.append_kv(k, v, new, -new, kv_lengths, page_table, cu_seqlens_q)
    kv_lengths += q.shape[1] if cu_seqlens_q is None else cu_seqlens_q.diff()
    layout = {"kv_lengths": kv_lengths, "page_table": page_table, "cu_seqlens_q": cu_seqlens_q}
    return tw.attention(q, k, v, mask=tw.plan(tw.causal(), q, k, **layout) if plans else tw.causal(), **layout)


def new_tokens(call):
    return torch.randn_like(call["q"][..., :2, :])


@pytest.mark.parametrize(
    ("device", "layout", "plans", "backend"),
    [
        (CPU, "unpaged", True, "aot_eager"),
        (CPU, "packed", False, "aot_eager"),
        pytest.param(CUDA, "paged", False, "inductor", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_step_compiles_once_for_all_lengths_and_sizes(device, layout, plans, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for batch, pages in ((6, 5), (9, 11)):
        call, twin = (LAYOUTS[layout](paged(device, batch, pages)) for _ in range(2))
        for _ in range(3):
            new = new_tokens(call)
            torch.testing.assert_close(compiled(new, **call, plans=plans), step(new, **twin))
        torch.testing.assert_close(call, twin, atol=0, rtol=0)
    assert counter.frame_count == 1


@on(CPU)
def test_lengths_and_indices_compile_with_gradients(target):
    torch.compiler.reset()
    call = unpaged(paged()) | {"kv_indices": ints(7, 0, 3).view(1, 1, 1, 3)}
    leaves = [call[name].requires_grad_() for name in "qkv"]
    functions = tw.attention, torch.compile(tw.attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(function(**call).square().sum(), leaves) for function in functions)
    )


@on(CUDA)
@pytest.mark.parametrize("plans", [False, True], ids=["plain", "planned"])
@pytest.mark.parametrize("layout", ["paged", "packed"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_pytorch_sees_no_wait_in_a_step(target, monkeypatch, layout, plans):
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)
    call = LAYOUTS[layout](paged(target, pages=5))
    new = new_tokens(call)
    with no_waiting():
        out = step(new, **call, plans=plans)
    torch.testing.assert_close(out, tw.attention(**call, mask=tw.causal(), backend="reference"), atol=2e-2, rtol=2e-2)


@on(*NATIVE)
@pytest.mark.parametrize(("layout", "has_terms"), [("paged", False), ("packed", False), ("paged", True)])
def test_plain_inference_takes_the_shortcut_to_the_same_bits(target, monkeypatch, layout, has_terms):
    for name in ("TILEWISE_CHECK", "TILEWISE_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    call = LAYOUTS[layout](paged(target)) | {"mask": tw.causal(), "scale": 0.3}
    if has_terms:
        bias, slopes, sinks = (torch.rand(shape, device=target.device) for shape in ((2, 1, 1, 12), (4,), (4,)))
        call |= {"bias": bias, "alibi_slopes": slopes, "sinks": torch.nn.Parameter(sinks, requires_grad=False)}
        call |= {"softcap": 3, "skip_threshold": 1e-9}
    with monkeypatch.context() as patch:
        patch.setattr(functional, "attend_directly", lambda *_: None)
        expected = tw.attention(**call, return_lse=True)
    monkeypatch.delattr(functional, "attend")
    torch.testing.assert_close(tw.attention(**call, return_lse=True), expected, atol=0, rtol=0)
    assert tw.attention(**call, backend=target.backend).equal(expected[0])
