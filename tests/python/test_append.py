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


@pytest.fixture
def no_kernels(monkeypatch):
    def refuse(*_):
        raise tw.UnsupportedError("no kernels")

    monkeypatch.setattr(_core, "append_kv", refuse)


@each_packing
@each_page_size
def test_a_device_without_kernels_indexes(no_kernels, counts, page_size):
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
@pytest.mark.parametrize("name", ["kv_lengths", "page_table", "cu_seqlens"])
def test_a_negated_view_of_integers(target, name):
    call = Append.of(target, [9, 0, 5, 1], 6)
    call._replace(**{name: torch._neg_view(-getattr(call, name))}).check()


@on(*NATIVE)
def test_v_may_be_a_view_of_k(target):
    call = Append.of(target, page_size=6, dims=(576, 512))
    call = call._replace(v_cache=call.k_cache[..., :512], v=call.k[..., :512])
    call.check()


# The caches and the new tokens, as views of two tensors. Sequence 0 writes from slot 1 on.
OVERLAPS = {
    "own_cache": lambda a, b: (a, b, a[:, :4], b[:, :4]),
    "other_cache": lambda a, b: (a, b, b[:, :4], a[:, :4]),
    "only_v": lambda a, b: (a, b, a[:, :4] + 1, b[:, :4]),
    "only_the_last_slot": lambda a, b: (a[:, :5], b[:, :5], b[:, 4:8], a[:, 4:8]),
    "v_in_k": lambda a, b: (a, a[..., :8], a[:, :4], a[:, :4, :, :8]),
}


def check_overlap(target, overlap, wrap=lambda append: append):
    def append(a, b, lengths):
        tw.append_kv(*OVERLAPS[overlap](a, b), lengths)

    a, b, *_ = Append.of(target, dims=(16, 16))
    lengths = torch.tensor([1, 0, 1, 1], device=target.device)
    call = Append(*OVERLAPS[overlap](a, b), lengths, None, None)
    expected = call.expected()
    wrap(append)(a, b, lengths)
    assert call.k_cache.cpu().equal(expected[0])
    assert call.v_cache.cpu().equal(expected[1])


@on(*NATIVE)
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_new_tokens_may_be_views_of_the_caches(target, overlap):
    check_overlap(target, overlap)


@on(*NATIVE)
@pytest.mark.parametrize("overlap", ["own_cache", "v_in_k"])
def test_they_may_in_a_compiled_call(target, overlap):
    torch.compiler.reset()
    check_overlap(target, overlap, torch.compile(fullgraph=True, backend="aot_eager"))


def test_they_may_on_a_device_without_kernels(no_kernels):
    check_overlap(CPU, "other_cache")


@on(*NATIVE)
def test_lengths_may_lie_in_a_slot_that_is_written(target):
    call = Append.of(target)
    lengths = call.k_cache[0, 0, 0].view(torch.int32)[:4].copy_(call.kv_lengths)
    expected = call.expected()
    tw.append_kv(*call._replace(kv_lengths=lengths))
    assert call.v_cache.cpu().equal(expected[1])


def test_tokens_apart_from_the_caches_are_not_copied(monkeypatch):
    call = Append.of(CPU, page_size=6)
    monkeypatch.setattr(Tensor, "clone", lambda _: pytest.fail("a tensor was copied"))
    tw.append_kv(*call._replace(v_cache=call.k_cache[..., :8], v=call.k[..., :8]))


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
        (PAGED._replace(v_cache=PAGED.v_cache.as_strided((16, 6, 2, 8), (80, 16, 8, 1))), ValueError, "v_cache folds"),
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


def sharing_a_page(target, lengths):
    """Page 1 of sequence 1 is page 0 of sequence 3."""
    call = Append.of(target, page_size=6)
    call.page_table[3, 0] = call.page_table[1, 1]
    return call._replace(kv_lengths=torch.tensor(lengths, device=target.device))


@on(*NATIVE)
def test_two_tokens_with_one_slot_are_named_before_any_is_written(target, monkeypatch):
    monkeypatch.setenv("TILEWISE_CHECK", str(int(target.device == "cuda")))
    call = sharing_a_page(target, [0, 7, 19, 3])
    before, page = call.k_cache.clone(), int(call.page_table[1, 1])
    with pytest.raises(ValueError, match=rf"page_table\[1, 1\] and page_table\[3, 0\] are both {page}, .* slot 3;"):
        tw.append_kv(*call)
    assert call.k_cache.equal(before)
    sharing_a_page(target, [0, 7, 19, 4]).check()


def test_a_sequence_that_lists_a_page_twice_may_meet_itself():
    call = Append.of(CPU, [9, 0, 5, 1], 6)
    call.page_table[0, 1] = call.page_table[0, 0]
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] and page_table\[0, 1\] are both .* slot 0;"):
        tw.append_kv(*call)


@on(CUDA)
def test_unchecked_each_element_of_that_slot_is_from_one_of_them(target, monkeypatch):
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)
    call = sharing_a_page(target, [0, 7, 19, 3])
    expected, page = call.expected()[0], int(call.page_table[1, 1])
    tw.append_kv(*call)
    slot = call.k_cache[page, 3]
    assert ((slot == call.k[1, 2]) | (slot == call.k[3, 0])).all()
    expected[page, 3] = slot.cpu()
    assert call.k_cache.cpu().equal(expected)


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
