"""A few tiny cases that cover the kernels' paths, and index values that try to lead them out of their tensors.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest -m sanitizer

Likewise with racecheck. Without PyTorch's cache each tensor is an allocation of its own, whose ends memcheck knows.
Inputs and expected results are made on the CPU, so that the tool has little else to watch.
"""

from dataclasses import replace

import pytest
import torch
from support.caches import Cache, check_gradients
from support.known_masks import KINDS, Masks
from support.layouts import PackedMasks, Packing
from support.oracle import assert_accurate
from support.precision import BF16, E4M3, E5M2, FP32, Stored, Types, assert_same_values, check, each_of
from support.targets import CPU, CUDA, Inputs, Results, Size, on
from support.term_oracle import assert_terms_accurate
from support.terms import TermResults, random_terms, run_terms
from support.top_k import known_top_k, random_scores

import tilewise as tw

pytestmark = [on(CUDA), pytest.mark.sanitizer]

PACKING = Packing([130, 0, 5, 70], [150, 9, 0, 70], (3, 2))
INT32, INT64 = torch.iinfo(torch.int32), torch.iinfo(torch.int64)


@pytest.fixture(autouse=True)
def unchecked_indices(monkeypatch):
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)


def packed(packing=PACKING):
    return PackedMasks(packing, "cpu", heads=2, kv_heads=1)


def check_on_the_gpu(target, masks, known, dim=128, **arguments):
    inputs = CPU.having(target.dtype).inputs(masks.size, dim)
    layout = {name: x.to(target.device) for name, x in known.layout.items()}
    mask = None if known.mask is None else known.mask.to(target.device)
    results = target.given(**layout, **arguments).run(Inputs(*(x.to(target.device) for x in inputs)), mask)
    assert_accurate(Results(*(x.cpu() for x in results)), inputs, known.visible)


def with_extremes(x, extremes):
    """Every third value is replaced."""
    x = x.to(torch.int64 if max(extremes) > INT32.max else torch.int32).clone()
    replaced = x.view(-1)[::3]
    replaced.copy_(torch.tensor(extremes).repeat(len(replaced))[: len(replaced)])
    return x


@pytest.mark.parametrize(
    ("size", "dim", "deterministic"),
    [
        (Size(128, 2048, 1, 1, 1), 128, False),
        (Size(2048, 128, 1, 1, 1), 64, False),
        (Size(260, 390, 1, 2, 1), 20, True),
        (Size(130, 1500, 1, 1, 1), 20, True),
        (Size(70, 1030, 1, 1, 1), 168, False),
        (Size(130, 200, 1, 2, 1), 256, True),
    ],
    ids=["split_keys", "split_queries", "deterministic", "reused_slots", "wide_band_at_168", "deterministic_at_256"],
)
def test_few_strips(target, size, dim, deterministic):
    masks = Masks(size, "cpu")
    check_on_the_gpu(target, masks, masks.window(2000, 2000), dim, deterministic=deterministic)


def test_packed_at_a_padded_head_dim(target):
    masks = packed()
    check_on_the_gpu(target, masks, masks.causal(), 88)


@pytest.mark.parametrize("dim", [128, 256])
def test_packed_and_deterministic(target, dim):
    masks = packed()
    check_on_the_gpu(target, masks, masks.causal(), dim, deterministic=True)


@pytest.mark.parametrize(
    ("cu_seqlens_q", "cu_seqlens_k", "clamped", "dim"),
    [
        (
            [7, -5, 140, 30, INT32.max],
            [-1, 60, INT32.min, 190, 9000],
            Packing([0, 140, 0, 60], [60, 0, 130, 10]),
            20,
        ),
        (
            [INT64.max, 131, INT64.min, 2**32 + 150, 0],
            [0, 70, 69, 2**40, -(2**32) + 100],
            Packing([131, 0, 69, 0], [70, 0, 130, 0], dtype=torch.int64),
            128,
        ),
    ],
    ids=["int32", "int64"],
)
def test_cu_seqlens_that_are_negative_fall_or_pass_the_end(target, cu_seqlens_q, cu_seqlens_k, clamped, dim):
    """They count as starting at 0, never falling, and stopping at the last token."""
    masks = packed(clamped)
    layout = {
        "cu_seqlens_q": torch.tensor(cu_seqlens_q, dtype=clamped.dtype),
        "cu_seqlens_k": torch.tensor(cu_seqlens_k, dtype=clamped.dtype),
    }
    check_on_the_gpu(target, masks, replace(masks.no_mask(), layout=layout), dim)


def test_extreme_ranges_and_a_block_table_that_is_too_small(target):
    """A table's last row and column serve the blocks beyond them."""
    masks = packed()
    ranges = masks.column_ranges(with_extremes(masks.bounds(True, 2), [INT64.min, INT64.max, -1, 2**32]), True)
    small = masks.keep(24)[:, :, :2, :3].contiguous()
    extended = small[:, :, torch.arange(6).clamp(max=1)][..., torch.arange(7).clamp(max=2)]
    check_on_the_gpu(target, masks, ranges & replace(masks.blocks(extended, 24), mask=tw.blocks(small, 24)))


def test_extreme_head_windows(target):
    masks = Masks(Size(140, 200, 1, 4, 4), "cpu")
    low, high = INT32.min, INT32.max
    sizes = torch.tensor([[low, high, 20, 5], [3, high, high, high], [high, low, low, low], [9, 30, high, -1]])
    check_on_the_gpu(target, masks, masks.head_windows(sizes.int()))


def test_a_tree_that_is_too_small(target):
    """Whichever of its elements serves in place of a missing one is true, and the bytes around it are false."""
    masks = packed()
    guarded = torch.zeros(4, 140, 140, dtype=torch.bool, device=target.device)
    small = guarded[:, 1:10, 1:10].fill_(True)
    check_on_the_gpu(target, masks, replace(masks.no_mask(), mask=tw.tree(small)))


def test_dense(target):
    masks = packed()
    check_on_the_gpu(target, masks, KINDS["dense"](masks))


def test_documents_a_function_and_extreme_prefixes(target):
    masks = packed()
    known = masks.documents(masks.ids()) & masks.from_function(lambda b, h, i, j: (i + j) % 3 != h)
    check_on_the_gpu(target, masks, known | masks.prefix(torch.tensor([INT64.min, -1, 2**32, INT64.max])))


@pytest.mark.parametrize(
    ("is_packed", "bias_shape", "dim", "kind"),
    [(False, (1, 1, None, None), 128, "causal"), (True, (1, 1, 1, None), 128, "causal"), (False, None, 256, "dense")],
    ids=["shared_bias", "packed_with_a_bias_per_key", "dense_at_256"],
)
def test_all_score_terms(target, is_packed, bias_shape, dim, kind):
    masks = packed() if is_packed else Masks(Size(131, 203 if dim == 256 else 328, 1, 2, 1), "cpu")  # 328 suits TMA
    inputs, terms = CPU.having(target.dtype).inputs(masks.size, dim), random_terms(target, masks, bias_shape=bias_shape)
    known, device = KINDS[kind](masks), target.device
    moved = replace(known, mask=known.mask.to(device), layout={name: x.to(device) for name, x in known.layout.items()})
    results = run_terms(target, Inputs(*(x.to(device) for x in inputs)), terms.to(device), moved)
    assert_terms_accurate(TermResults(*(x.cpu() for x in results)), inputs, terms, masks, known)


def test_gathered_top_k(target):
    masks = packed(Packing([300, 0, 5], [400, 9, 130], (3, 2)))
    check_on_the_gpu(target, masks, known_top_k(masks, random_scores(masks, 1), 40))


def mixed_chunks(page_size, **others):
    return Cache([2, 70, 0, 1], [700, 150, 9, 33], page_size, padding=2, **others)


@pytest.mark.parametrize("page_size", [None, 3, 16])
def test_a_cache_under_chunks_and_split_keys(target, page_size):
    cache = mixed_chunks(page_size, keys=700)
    cache.check(target, cache.window(600))


def test_gradients_with_lengths(target):
    cache = Cache(2, [700, 0, 33], keys=700)
    check_gradients(target, cache, cache.causal())


def test_all_score_terms_over_pages(target):
    cache = Cache(3, [500, 2], 24, keys=500)
    cache.check(target, cache.causal(), random_terms(target, cache))


def test_latent_attention(target):
    cache = Cache(1, [200, 5], 16, heads=16, kv_heads=1, strides="v_in_k")
    cache.check(target, cache.causal(), inputs=cache.inputs(target, 576, 512))


@pytest.mark.parametrize("page_size", [None, 16])
def test_lengths_that_are_negative_or_pass_the_capacity(target, page_size):
    cache = Cache([2, 70, 1, 40], [160, 160, 0, 0], page_size, keys=160)
    cache.layout["kv_lengths"] = torch.tensor([161, INT64.max, INT64.min + 9, -1])
    cache.check(target, cache.causal())


@pytest.mark.parametrize("indexed", [False, True], ids=["all", "indexed"])
def test_keys_whose_page_is_out_of_range_are_zeros(target, indexed):
    cache = mixed_chunks(16, integers=torch.int64)
    inputs, known = cache.inputs(target), cache.causal()
    if indexed:
        known = cache.indexed(known, with_extremes(cache.indices(4, 2, 1, 90), [INT64.min, INT64.max, 2**32 + 1, 707]))
    for x in (inputs.k, inputs.v):
        x[:, torch.arange(cache.size.keys) // 16 % 3 == 0] = 0
    call = cache.call(target.device, inputs, known)
    table = call.arguments["page_table"].cpu()  # its width is a multiple of 3
    call.arguments["page_table"] = with_extremes(table, [len(call.k), -1, 2**32, INT64.min]).to(target.device)
    cache.assert_accurate(call.run(target), inputs, known)


def test_scouting_among_indices_beside_padding_rows(target):
    """With this many indices, `skip_threshold` first scouts for large weights. The padding belongs to no sequence."""
    cache = Cache([2, 5, 0, 1], [700, 150, 9, 600], 16, keys=700, padding=3)
    cache.check(target.given(skip_threshold=1e-6), cache.indexed(cache.causal(), cache.indices(4, 2, 1, 520)))


def test_repeated_indices(target):
    """However often the only key counts, the output is its value."""
    cache = Cache(2, [300, 33], 16)
    inputs, indices = cache.inputs(target), torch.full((2, 1, 1, 200), 7, dtype=torch.int32)
    out = cache.attend(target, inputs, cache.indexed(cache.no_mask(), indices)).out
    torch.testing.assert_close(out, inputs.v[:, 7:8].repeat_interleave(2, dim=2).expand_as(out))


@pytest.mark.parametrize("paged", [False, True], ids=["unpaged", "paged"])
def test_appending_leaves_out_the_tokens_without_a_slot(target, paged):
    new = CPU.having(target.dtype).inputs(Size(1, 3, batch=4)).k
    expected = new.new_zeros(4, 8, 2, 128)
    caches = [expected.to(target.device, copy=True) for _ in "kv"]
    if paged:
        lengths, table = [7, 6, 15, INT32.max], [[2, 4], [-1, 0], [INT32.max, 1], [3, 3]]
        expected[2, 7], expected[0, 0], expected[1, 7] = new[0, 0], new[1, 2], new[2, 0]
    else:
        lengths, table = [7, 2, 8, INT32.max], None
        expected[0, 7], expected[1, 2:5] = new[0, 0], new[1]
    tables = (None if x is None else torch.tensor(x, dtype=torch.int32, device=target.device) for x in (lengths, table))
    tw.append_kv(*caches, new.to(target.device), new.to(target.device), *tables)
    assert all(cache.cpu().equal(expected) for cache in caches)


@pytest.mark.parametrize(("types", "dim"), [(Types(E4M3, E4M3, E4M3), 128), (Types(E5M2, E5M2, FP32), 88)], ids=str)
def test_packed_float8(target, types, dim):
    masks = packed()
    check(target, Stored.random(types, masks, dim), masks, masks.causal())


@each_of([Types(BF16, E4M3, FP32), Types(E4M3, E4M3, BF16)])
def test_a_float8_cache_under_chunks_and_split_keys(target, types):
    cache = mixed_chunks(3, keys=700)
    check(target, types, cache, cache.window(600))


def test_gradients_with_float32_output(target):
    masks = packed()
    inputs, known = CPU.having(target.dtype).inputs(masks.size), masks.causal()
    inputs = inputs._replace(d_out=inputs.d_out.float())
    layout = {name: x.to(target.device) for name, x in known.layout.items()}
    results = target.given(**layout, out_dtype=FP32).run(Inputs(*(x.to(target.device) for x in inputs)), known.mask)
    assert_accurate(Results(results.out.cpu().to(target.dtype), *(x.cpu() for x in results[1:])), inputs, known.visible)


def test_appending_to_float8_leaves_out_the_tokens_without_a_slot(target):
    new = CPU.having(target.dtype).inputs(Size(1, 3), 40).k
    expected, lengths = torch.zeros(2, 8, 2, 40, dtype=E4M3), torch.tensor([7, INT32.max], device=target.device)
    caches, descale = [expected.to(target.device, copy=True) for _ in "kv"], torch.full((2, 2), 0.25).to(target.device)
    expected[0, 7] = (new[0, 0] * 4).to(E4M3)
    tw.append_kv(*caches, new.to(target.device), new.to(target.device), lengths, descale=(descale, 0.25))
    for cache in caches:
        assert_same_values(cache, expected)
