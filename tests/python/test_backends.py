"""Which back end serves a call."""

import contextlib
import itertools
import warnings

import pytest
import torch
from support.features import FEATURES, support_table
from support.known_masks import Masks
from support.oracle import assert_accurate
from support.processes import run_python
from support.targets import CPU, CUDA, NATIVE, PORTABLE, REFERENCE, Size, differentiate, on
from support.term_oracle import assert_terms_accurate
from support.terms import differentiate_terms, random_terms

import tilewise as tw

pytestmark = pytest.mark.any_family

SIZE = Size(40, 50)


@pytest.fixture(autouse=True)
def no_preference(monkeypatch):
    monkeypatch.delenv("TILEWISE_BACKEND", raising=False)


@pytest.fixture
def no_warnings_yet(monkeypatch):
    monkeypatch.setattr(tw.backends, "_warned", set())


def test_importing_and_listing_the_back_ends_load_nothing_optional():
    script = """
        import sys, torch, tilewise

        def loaded():
            optional = "triton", "matplotlib", "rich", "transformers", "torch._dynamo", "torch._inductor"
            return [name for name in (*optional, "torch.nn.attention.flex_attention") if name in sys.modules]

        assert not loaded(), loaded()
        print(*tilewise.available_backends())
        tilewise.attention(*[torch.ones(1, 2, 1, 4, dtype=torch.float64)] * 3)
        assert not loaded(), loaded()
    """
    assert run_python(script, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0") == "cpu flex reference"


@pytest.mark.gpu
def test_a_call_on_the_cpu_does_not_start_cuda():
    """A process that forks afterwards can then still use it."""
    script = """
        import os, torch, tilewise

        tilewise.attention(*[torch.ones(1, 2, 1, 4, dtype=torch.float64)] * 3)
        if os.fork() == 0:
            os._exit(0 if torch.ones(1, device="cuda").item() == 1 else 1)
        print(os.wait()[1])
    """
    assert run_python(script) == "0"


@pytest.mark.gpu
def test_available_backends_with_a_gpu():
    assert tw.available_backends() == list(support_table())


@on(*NATIVE)
@pytest.mark.filterwarnings("error")
def test_auto_takes_the_native_back_end(target):
    q, k, v, *_ = target.inputs(SIZE)
    assert torch.equal(tw.attention(q, k, v), tw.attention(q, k, v, backend=target.backend))
    assert not torch.equal(tw.attention(q, k, v), tw.attention(q, k, v, backend="reference"))


@contextlib.contextmanager
def own_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if str(warning.message).startswith("tilewise")]


@on(CPU.having(torch.float64), CUDA.having(torch.float32))
def test_auto_falls_back_with_one_warning(target, no_warnings_yet):
    inputs = target.inputs(SIZE, 64)
    with own_warnings() as messages:
        for _ in range(2):
            results = differentiate(lambda q, k, v: tw.attention(q, k, v, return_lse=True), inputs)
    taken = "reference" if target.device == "cpu" else "triton"
    (message,) = messages
    assert f"using the {taken} back end" in message
    assert str(target.dtype).removeprefix("torch.") in message
    assert_accurate(results, inputs, only=["lse"])
    torch.testing.assert_close(results.out, tw.attention(*inputs[:3], backend="reference"))


def test_a_new_cause_warns_again_and_a_new_size_does_not(no_warnings_yet):
    with own_warnings() as messages:
        for dim in (600, 601):
            tw.attention(*CPU.inputs(Size(3, dim), dim, 8)[:3])
        tw.attention(*CPU.having(torch.float64).inputs(SIZE, 8)[:3])
    assert [("head dim 600" in message, "float64" in message) for message in messages] == [(True, False), (False, True)]


class Scripted:
    """A back end that is absent, refuses, fails to compile or runs, and notes each pass that it is given."""

    def __init__(self, name, behaviour, passes):
        self.name, self.behaviour, self.passes = name, behaviour, passes

    def absence(self):
        return f"{self.name} is absent" if self.behaviour == "absent" else None

    def refusal(self, call):
        return f"{self.name} refuses" if self.behaviour == "refuses" else None

    def forward(self, *_):
        self.passes.append(self.name)
        if self.behaviour == "fails":
            raise tw.UnsupportedError(f"{self.name} fails")

    backward = forward


@pytest.fixture
def scripted(monkeypatch, no_warnings_yet):
    def install(triton, flex):
        passes, behaviours = [], {"cuda": "refuses", "cpu": "refuses", "triton": triton, "flex": flex, "reference": ""}
        assert [name for name in behaviours if name in support_table()] == list(tw.backends.absences())
        monkeypatch.setattr(tw.backends, "_BACKENDS", {n: Scripted(n, b, passes) for n, b in behaviours.items()})
        return passes

    return install


@pytest.mark.parametrize(
    ("device", "triton", "flex", "tried", "reasons"),
    [
        ("meta", "runs", "runs", ["triton"], []),
        ("meta", "absent", "runs", ["flex"], ["triton is absent"]),
        ("meta", "fails", "runs", ["triton", "flex"], ["triton fails"]),
        ("meta", "refuses", "fails", ["flex", "reference"], ["triton refuses", "flex fails"]),
        ("cpu", "runs", "runs", ["reference"], []),
    ],
    ids=str,
)
def test_the_order_of_the_fallback(scripted, device, triton, flex, tried, reasons):
    passes = scripted(triton, flex)
    q = torch.ones(1, 2, 1, 4, device=device, requires_grad=True)
    with own_warnings() as messages:
        tw.attention(q, q, q).sum().backward()
    assert passes == 2 * tried
    (message,) = messages
    assert all(part in message for part in (f"using the {tried[-1]} back end", "cpu refuses", *reasons))


@pytest.mark.parametrize("behaviour", ["absent", "refuses", "fails"])
def test_a_named_back_end_never_falls_back(scripted, behaviour):
    passes = scripted(behaviour, "runs")
    with pytest.raises(tw.UnsupportedError, match=f"triton (is )?{behaviour}"):
        tw.attention(*CPU.inputs(SIZE)[:3], backend="triton")
    assert set(passes) <= {"triton"}


@pytest.mark.parametrize("names", list(itertools.permutations(["cpu", "flex", "reference"], 2)), ids="-".join)
@pytest.mark.parametrize("terms", [["sinks"], ["bias", "gate"]], ids="-".join)
def test_a_backward_pass_may_follow_the_forward_pass_of_another(monkeypatch, names, terms):
    def attend(q, k, v, terms):
        monkeypatch.setenv("TILEWISE_BACKEND", names[0])
        results = tw.attention(q, k, v, mask=tw.causal(), return_lse=True, **terms.arguments)
        monkeypatch.setenv("TILEWISE_BACKEND", names[1])
        return results

    masks = Masks(Size(50, 40), "cpu")
    inputs, terms = CPU.inputs(masks.size, 16), random_terms(CPU, masks, terms)
    assert_terms_accurate(differentiate_terms(attend, inputs, terms), inputs, terms, masks, masks.causal())


@on(CPU.having(torch.float64), CUDA.having(torch.float32))
def test_a_named_back_end_refuses_a_dtype(target):
    with pytest.raises(tw.UnsupportedError, match=f"{target.backend}.*{str(target.dtype).removeprefix('torch.')}"):
        target.attend(*target.inputs(SIZE)[:3])


@on(*NATIVE)
@pytest.mark.parametrize("dims", [(1000, 64), (64, 1000), (577, 64), (64, 513)], ids=str)
def test_a_named_back_end_refuses_a_head_dim(target, dims):
    with pytest.raises(tw.UnsupportedError, match=str(max(dims))):
        target.attend(*target.inputs(SIZE, *dims)[:3])


@on(*NATIVE)
def test_a_named_back_end_refuses_another_device(target):
    with pytest.raises(tw.UnsupportedError, match=f"tensors are on {target.device}"):
        tw.attention(*target.inputs(SIZE)[:3], backend="cuda" if target is CPU else "cpu")


def test_the_support_table_has_every_back_end_and_feature():
    assert list(support_table()) == list(tw.backends.absences())
    assert all(list(column) == list(FEATURES) for column in support_table().values())


@on(*NATIVE, *PORTABLE, REFERENCE.having(torch.bfloat16))
def test_the_support_table_says_what_is_refused(target, monkeypatch):
    monkeypatch.setattr("tilewise.backends.triton._is_beyond_the_interpreter", lambda call: False)
    served = {
        name: tw.explain(**feature.example(target), backend=target.backend).backend == target.backend
        for name, feature in FEATURES.items()
    }
    assert served == support_table()[target.backend]


def test_unsupported_error_is_a_not_implemented_error():
    assert issubclass(tw.UnsupportedError, NotImplementedError)


def test_the_environment_replaces_auto_only(monkeypatch):
    q, k, v, *_ = CPU.inputs(SIZE)
    by_name = {name: tw.attention(q, k, v, backend=name) for name in ("cpu", "reference")}
    assert not torch.equal(*by_name.values())
    monkeypatch.setenv("TILEWISE_BACKEND", "reference")
    assert torch.equal(tw.attention(q, k, v), by_name["reference"])
    assert torch.equal(tw.attention(q, k, v, backend="cpu"), by_name["cpu"])


def test_a_back_end_named_by_the_environment_never_falls_back(monkeypatch):
    monkeypatch.setenv("TILEWISE_BACKEND", "cuda")
    with pytest.raises(tw.UnsupportedError, match=r"cuda.*TILEWISE_BACKEND"):
        tw.attention(*CPU.inputs(SIZE)[:3])


def test_an_unknown_name_in_the_environment(monkeypatch):
    monkeypatch.setenv("TILEWISE_BACKEND", "fastest")
    with pytest.raises(ValueError, match=r"TILEWISE_BACKEND is 'fastest'.*'cpu'"):
        tw.attention(*CPU.inputs(SIZE)[:3])
