"""Which back end serves a call."""

import warnings

import pytest
import torch
from support.features import FEATURES, support_table
from support.oracle import assert_accurate
from support.processes import run_python
from support.targets import CPU, CUDA, NATIVE, PORTABLE, REFERENCE, Size, differentiate, on

import tilewise as tw

pytestmark = pytest.mark.any_family

SIZE = Size(40, 50)


@pytest.fixture(autouse=True)
def no_preference(monkeypatch):
    monkeypatch.delenv("TILEWISE_BACKEND", raising=False)


@pytest.fixture
def no_warnings_yet(monkeypatch):
    monkeypatch.setattr(tw.backends, "_warned", set())


def test_available_backends_without_a_gpu():
    script = "import tilewise; print(*tilewise.available_backends())"
    assert run_python(script, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0") == "cpu reference"


@pytest.mark.gpu
def test_available_backends_with_a_gpu():
    assert tw.available_backends() == ["cuda", "cpu", "triton", "reference"]


@on(*NATIVE)
@pytest.mark.filterwarnings("error")
def test_auto_takes_the_native_back_end(target):
    q, k, v, *_ = target.inputs(SIZE)
    assert torch.equal(tw.attention(q, k, v), tw.attention(q, k, v, backend=target.backend))
    assert not torch.equal(tw.attention(q, k, v), tw.attention(q, k, v, backend="reference"))


@on(CPU.having(torch.float64), CUDA.having(torch.float64))
def test_auto_falls_back_with_one_warning(target, no_warnings_yet):
    inputs = target.inputs(SIZE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            results = differentiate(lambda q, k, v: tw.attention(q, k, v, return_lse=True), inputs)
    (message,) = (str(warning.message) for warning in caught if "tilewise" in str(warning.message))
    assert "reference" in message
    assert str(target.dtype).removeprefix("torch.") in message
    assert_accurate(results, inputs, only=["lse"])
    torch.testing.assert_close(results.out, tw.attention(*inputs[:3], backend="reference"))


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
    with pytest.raises(tw.UnsupportedError, match="cuda"):
        tw.attention(*CPU.inputs(SIZE)[:3])


def test_an_unknown_name_in_the_environment(monkeypatch):
    monkeypatch.setenv("TILEWISE_BACKEND", "fastest")
    with pytest.raises(ValueError, match=r"TILEWISE_BACKEND is 'fastest'.*'cpu'"):
        tw.attention(*CPU.inputs(SIZE)[:3])
