"""append_kv: where tokens land, what it refuses, and what autograd learns of it."""

import itertools
from typing import NamedTuple

import pytest
import torch
from support.targets import CPU, CUDA, NATIVE, on
from torch import Tensor

import tilewise as tw
from tilewise import _core

pytestmark = pytest.mark.any_family

LENGTHS, CAPACITY = [0, 7, 19, 4], 24


class Append(NamedTuple):
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    kv_lengths: Tensor
    page_table: Tensor | None
    cu_seqlens: Tensor | None

    @staticmethod
    def of(target, counts=3, page_size=None, dims=(16, 8)):
        """A list of `counts` packs the tokens, with two more after the last sequence."""
        generator, batch = torch.Generator().manual_seed(0), len(LENGTHS)
        is_packed = isinstance(counts, list)
        rows = (batch * CAPACITY // page_size, page_size) if page_size else (batch, CAPACITY)
        tokens = (sum(counts) + 2,) if is_packed else (batch, counts)
        values = [torch.randn(*x, 2, dim, generator=generator).to(target.dtype) for x in (rows, tokens) for dim in dims]
        table = torch.randperm(rows[0], generator=generator).view(batch, -1).int() if page_size else None
        starts = torch.tensor([0, *itertools.accumulate(counts)]) if is_packed else None
        return Append(
            *(x if x is None else x.to(target.device) for x in (*values, torch.tensor(LENGTHS), table, starts))
        )

    def expected(self):
        """The two caches afterwards, token by token. One without a slot is left out."""
        k_cache, v_cache, k, v, lengths, table, starts = (x if x is None else x.cpu().clone() for x in self)
        for b, length in enumerate(lengths.tolist()):
            tokens = [(b, i) for i in range(k.shape[1])] if starts is None else range(starts[b], starts[b + 1])
            for position, token in zip(range(length, CAPACITY), tokens, strict=False):
                index, slot = divmod(position, k_cache.shape[1])
                page = b if table is None else table[b, index]
                if 0 <= page < len(k_cache):
                    k_cache[page, slot], v_cache[page, slot] = k[token], v[token]
        return k_cache, v_cache

    def check(self, append=tw.append_kv):
        expected, lengths = self.expected(), self.kv_lengths.clone()
        assert append(*self) is None
        assert self.k_cache.cpu().equal(expected[0])
        assert self.v_cache.cpu().equal(expected[1])
        assert self.kv_lengths.equal(lengths)


each_packing = pytest.mark.parametrize("counts", [0, 5, [9, 0, 5, 1]], ids=str)
each_page_size = pytest.mark.parametrize("page_size", [None, 1, 6])


@on(CPU, CPU.having(torch.float64), CUDA, CUDA.having(torch.float32))
@each_packing
@each_page_size
def test_tokens_land_in_their_slots_and_nowhere_else(target, counts, page_size):
    Append.of(target, counts, page_size).check()


@each_packing
@each_page_size
def test_a_device_without_kernels_indexes(monkeypatch, counts, page_size):
    def refuse(*_):
        raise tw.UnsupportedError("no kernels")

    monkeypatch.setattr(_core, "append_kv", refuse)
    call = Append.of(CPU, counts, page_size)
    call.check()
    with pytest.raises(ValueError, match=r"kv_lengths\[0\] is 25"):
        tw.append_kv(*call._replace(kv_lengths=call.kv_lengths + 25))


def test_meta_tensors_are_checked():
    call = Append(*(x.to("meta") for x in Append.of(CPU, [1, 1, 1, 1], 6)))
    tw.append_kv(*call)
    with pytest.raises(ValueError, match="v has shape"):
        tw.append_kv(*call._replace(v=call.k))


@on(*NATIVE)
def test_any_strides(target):
    call = Append.of(target, page_size=6, dims=(7, 5))
    Append(*(x if x is None else torch.stack([x, x], -1)[..., 1] for x in call)).check()


def test_a_negated_view_of_new_tokens():
    call = Append.of(CPU)
    call._replace(k=torch.complex(call.k, call.k).conj().imag).check()


@on(*NATIVE)
def test_v_may_be_a_view_of_k(target):
    call = Append.of(target, page_size=6, dims=(576, 512))
    call = call._replace(v_cache=call.k_cache[..., :512], v=call.k[..., :512])
    call.check()


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_autograd_notices_that_a_saved_cache_changed(name):
    call = Append.of(CPU)
    loss = (getattr(call, name) * torch.ones((), requires_grad=True)).sum()
    tw.append_kv(*call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["k_cache", "v_cache", "k", "v"])
def test_a_tensor_that_needs_a_gradient_is_refused(name):
    call = Append.of(CPU)
    getattr(call, name).requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
        tw.append_kv(*call)
    with torch.no_grad():
        call.check()


def test_inference_mode():
    with torch.inference_mode():
        Append.of(CPU).check()


PAGED, PACKED = Append.of(CPU, 3, 6), Append.of(CPU, [9, 0, 5, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (PAGED._replace(k_cache=None), TypeError, "k_cache is of type NoneType"),
        (PAGED._replace(kv_lengths=LENGTHS), TypeError, "kv_lengths is of type list"),
        (PAGED._replace(kv_lengths=PAGED.kv_lengths.float()), TypeError, "kv_lengths has dtype float32"),
        (PAGED._replace(kv_lengths=PAGED.kv_lengths[:3]), ValueError, r"kv_lengths has shape \[3\]"),
        (PAGED._replace(kv_lengths=PAGED.kv_lengths.to("meta")), ValueError, "kv_lengths is on"),
        (PAGED._replace(page_table=PAGED.page_table[0]), ValueError, r"page_table has shape \[4\]"),
        (PAGED._replace(page_table=None), ValueError, "or a page_table"),
        (PAGED._replace(k=PAGED.k.half()), TypeError, "k has dtype float16; expected float32"),
        (PAGED._replace(k=PAGED.k[:, 0]), ValueError, r"k has shape \[4, 2, 16\]"),
        (PAGED._replace(v=PAGED.v[:, :2]), ValueError, r"v has shape \[4, 2, 2, 8\]"),
        (PAGED._replace(v_cache=PAGED.v_cache[:5]), ValueError, r"v_cache has shape \[5, 6, 2, 8\]"),
        (PAGED._replace(k_cache=PAGED.k_cache[:1].expand(16, -1, -1, -1)), ValueError, "k_cache is expanded"),
        (PAGED._replace(k_cache=PAGED.k_cache.cfloat().conj().imag), ValueError, "a negated view"),
        (PACKED._replace(k=PACKED.k[None]), ValueError, r"k has shape \[1, 17, 2, 16\]"),
        (PACKED._replace(cu_seqlens=PACKED.cu_seqlens.float()), TypeError, "cu_seqlens has dtype float32"),
        (PACKED._replace(cu_seqlens=PACKED.cu_seqlens * 2), ValueError, r"cu_seqlens\[1\] is 18"),
    ],
    ids=lambda value: value.replace("\\", "") if isinstance(value, str) else "",
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        tw.append_kv(*call)


SLOTLESS = [
    ("kv_lengths", (2,), 22),
    ("kv_lengths", (1,), 2**40),
    ("page_table", (1, 1), -1),
    ("page_table", (3, 1), 16),
]


@on(*NATIVE)
@pytest.mark.parametrize(("name", "index", "value"), [*SLOTLESS, ("kv_lengths", (0,), -1)], ids=str)
def test_a_token_without_a_slot_is_named_before_any_is_written(target, monkeypatch, name, index, value):
    monkeypatch.setenv("TILEWISE_CHECK", str(int(target.device == "cuda")))
    call = Append.of(target, page_size=6)
    getattr(call, name)[index] = value
    before = call.k_cache.clone()
    with pytest.raises(ValueError, match=rf"{name}\[{', '.join(map(str, index))}\] is {value};"):
        tw.append_kv(*call)
    assert call.k_cache.equal(before)


@on(CUDA)
@pytest.mark.parametrize(("name", "index", "value"), SLOTLESS, ids=str)
def test_unchecked_it_is_left_out(target, monkeypatch, name, index, value):
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)
    call = Append.of(target, page_size=6)
    getattr(call, name)[index] = value
    call.check()


@on(*NATIVE)
@pytest.mark.parametrize("shares_memory", [False, True], ids=["apart", "v_in_k"])
def test_compiled(target, shares_memory):
    def append(k_cache, v_cache, k, v, *layout):
        if shares_memory:
            v_cache, v = k_cache[..., :8], k[..., :8]
        tw.append_kv(k_cache, v_cache, k, v, *layout)

    torch.compiler.reset()
    call = Append.of(target, [9, 0, 5, 1], 6)
    if shares_memory:
        call = call._replace(v_cache=call.k_cache[..., :8], v=call.k[..., :8])
    call.check(torch.compile(append, fullgraph=True, backend="aot_eager"))
