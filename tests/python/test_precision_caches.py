"""Float8 caches: reading them, appending to them, and a prefill over one. Unused slots hold NaN throughout."""

import math

import pytest
import torch
from support.caches import STRIDES, Cache, captured
from support.known_masks import KINDS
from support.precision import (
    ALL_FLOAT8,
    BF16,
    E4M3,
    E5M2,
    FLOAT8_CACHE,
    FP16,
    FP32,
    USUAL,
    WIDE_OUTPUT,
    Expected,
    Stored,
    Types,
    assert_same_values,
    check,
    each_float8,
    each_of,
    name_of,
    saturated,
)
from support.targets import CPU, CUDA, NATIVE, Size, no_waiting, on
from support.terms import usual_dim
from support.top_k import known_top_k, random_scores

import tilewise as tw
from tilewise import _core, functional

each_usual = each_of(USUAL)
each_page_size = pytest.mark.parametrize("page_size", [None, 1, 16, 24], ids=lambda size: f"pages_{size}")
shared_code = pytest.mark.any_family


@each_of([*WIDE_OUTPUT, *ALL_FLOAT8, *FLOAT8_CACHE])
@shared_code
def test_decode_with_each_combination(target, types):
    cache = Cache(1, [2100 if target.device == "cuda" else 300, 131, 0, 1], 16)
    check(target, types, cache, cache.causal())


@on(*NATIVE)
@each_of([Types(BF16, E4M3, BF16), Types(FP16, E5M2, FP16)])
@pytest.mark.parametrize("dim", [64, 96, 192, 256, 40, 7])
def test_decode_at_other_head_dims(target, types, dim):
    cache = Cache(2, [700, 131])
    check(target, Stored.random(types, cache, dim), cache, cache.causal())


@on(*NATIVE)
@each_usual
@each_page_size
@pytest.mark.parametrize("queries", [1, 7, 150, [2, 140, 0]], ids=str)
def test_steps_and_long_chunks(target, types, page_size, queries):
    cache = Cache(queries, [270, 151, 9], page_size, padding=2 * isinstance(queries, list))
    check(target, types, cache, cache.causal())


@on(*NATIVE)
@pytest.mark.parametrize("group", [1, 3, 8, 71])
@shared_code
def test_any_group(target, group):
    cache = Cache(1, [500, 131], 16, heads=2 * group)
    check(target, USUAL[1], cache, cache.causal())


@on(*NATIVE)
@each_usual
@pytest.mark.parametrize("strides", [name for name in STRIDES if name not in ("plain", "v_in_k")])
@pytest.mark.parametrize("queries", [1, 150])
@shared_code
def test_strides(target, types, strides, queries):
    cache = Cache(queries, [300, 151], 16, strides=strides)
    check(target, types, cache, cache.causal())


@each_usual
@pytest.mark.parametrize("page_size", [None, 3], ids=["unpaged", "paged"])
@pytest.mark.parametrize(("queries", "rows"), [(1, 1), (5, 5), (150, 1)])
@shared_code
def test_indices(target, types, page_size, queries, rows):
    cache = Cache(queries, [400, 151], page_size)
    check(target, types, cache, cache.indexed(cache.causal(), cache.indices(2, 2, rows, 77)))


@pytest.mark.parametrize("kind", ["window", "head_windows", "tree", "top_k"])
@shared_code
def test_masks(target, kind):
    cache = Cache(7, [400, 131], 16)
    known = known_top_k(cache, random_scores(cache, 2), 40) if kind == "top_k" else KINDS[kind](cache)
    check(target, USUAL[1], cache, known)


@on(*NATIVE)
@each_usual
def test_latent_attention(target, types):
    cache = Cache(1, [200, 5], 16, heads=16, kv_heads=1, strides="v_in_k")
    stored = Stored.random(types, cache, 576)
    check(target, stored._replace(v=stored.k[..., :512]), cache, cache.causal())


@on(*NATIVE)
@each_of([*USUAL, Types(E4M3, E4M3, E4M3), WIDE_OUTPUT[0]])
@pytest.mark.parametrize("factors", ["tensors", "numbers"])
@shared_code
def test_inference_takes_the_shortcut_to_the_same_bits(target, monkeypatch, types, factors):
    for name in ("TILEWISE_CHECK", "TILEWISE_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    cache = Cache(1, [300, 131], 16)
    stored = Stored.random(types, cache, usual_dim(target))
    if factors == "numbers" and stored.descale:
        stored = stored._replace(descale=(None, 0.01, 2))
    call = cache.call(target.device, stored, cache.causal())
    target = target.given(**stored.arguments(target.device))
    with monkeypatch.context() as patch:
        patch.setattr(functional, "attend_directly", lambda *_: None)
        expected = call.run(target)
    monkeypatch.delattr(functional, "attend")
    for got, wanted in zip(call.run(target), expected, strict=True):
        assert_same_values(got, wanted)


def check_append(device, dtype, source, page_size, counts, append=tw.append_kv):
    """A list of `counts` packs the tokens. Some values saturate, and the descales have both signs."""
    lengths, capacity, is_packed = [0, 7, 14], 24, isinstance(counts, list)
    new = CPU.having(source).inputs(Size(1, 5, batch=3), 32, 9)[1:3]
    descales = torch.tensor([[0.003, -0.7], [1, 0.1], [3e-5, 11]]), 0.3
    expected = [torch.ones(3, capacity, *x.shape[2:]).to(dtype) for x in new]
    table = torch.randperm(3 * capacity // (page_size or 1), generator=torch.Generator().manual_seed(0)).view(3, -1)

    def laid_out(x):
        return (x.flatten(0, 1).unflatten(0, (-1, page_size))[table.flatten().argsort()] if page_size else x).clone()

    caches, counts = [laid_out(x).to(device) for x in expected], counts if is_packed else [counts] * 3
    for x, into, descale in zip(new, expected, descales, strict=True):
        rounded = saturated(x.float() / torch.as_tensor(descale).expand(3, 2)[:, None, :, None], dtype)
        for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            into[b, length : length + count] = rounded[b, :count]
    if is_packed:
        new = [torch.cat([x[b, :count] for b, count in enumerate(counts)]) for x in new]

    append(
        *caches,
        *(x.to(device) for x in (*new, torch.tensor(lengths))),
        table.to(device) if page_size else None,
        torch.tensor([0, *counts]).cumsum(0).to(device) if is_packed else None,
        descale=(descales[0].to(device), descales[1]),
    )
    for cache, wanted in zip(caches, expected, strict=True):
        assert_same_values(cache, laid_out(wanted))


each_packing = pytest.mark.parametrize("counts", [5, [4, 0, 5]], ids=["batched", "packed"])


@on(*NATIVE)
@each_float8
@pytest.mark.parametrize("source", [FP32, BF16, FP16], ids=name_of)
@pytest.mark.parametrize("page_size", [None, 6])
@each_packing
@shared_code
def test_append_quantizes(target, dtype, source, page_size, counts):
    check_append(target.device, dtype, source, page_size, counts)


@each_packing
def test_a_device_without_kernels_quantizes_too(monkeypatch, counts):
    def refuse(*_):
        raise tw.UnsupportedError("no kernels")

    monkeypatch.setattr(_core, "append_kv", refuse)
    check_append("cpu", E4M3, BF16, 6, counts)


def test_append_compiles():
    torch.compiler.reset()
    check_append("cpu", E4M3, BF16, 6, 5, torch.compile(tw.append_kv, fullgraph=True, backend="aot_eager"))


@on(*NATIVE)
@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@shared_code
def test_a_captured_step_reads_its_tensors_anew(target, monkeypatch, queries):
    """All three descales come from `quantize` within the step, and change from one replay to the next."""
    monkeypatch.delenv("TILEWISE_CHECK", raising=False)
    cache, dim = Cache(queries, [queries] * 2, keys=queries), usual_dim(target)
    q, k, v, *_ = target.having(BF16).inputs(cache.size, dim)
    k_cache, v_cache = torch.full((2, 2, 160, 2, dim), math.nan).to(E4M3).to(target.device)
    before, after = (torch.full((2,), length, device=target.device) for length in (0, queries))

    def step():
        (q8, _, _), descale = zip(*map(tw.quantize, (q, k, v)), strict=True)
        tw.append_kv(k_cache, v_cache, k, v, before, descale=descale[1:])
        given = {"kv_lengths": after, "descale": descale, "out_dtype": FP32}
        return target.given(**given).attend(q8, k_cache, v_cache, tw.causal())

    if target.device == "cuda":
        with no_waiting():
            step()
    replay = captured(target, step)
    for gains in ((1, 1, 1), (4, 0.5, 100)):
        for x, gain in zip((q, k, v), gains, strict=True):
            x *= gain
        tensors, descale = zip(*map(tw.quantize, (q, k, v)), strict=True)
        stored = Stored(*(x.cpu() for x in tensors), tuple(x.cpu() for x in descale), FP32, None)
        Expected(stored, cache, cache.causal()).check(target, *replay())


@pytest.mark.parametrize("kv", [BF16, E4M3], ids=name_of)
@pytest.mark.parametrize("page_size", [None, 16], ids=["unpaged", "paged"])
def test_a_prefix_and_new_keys_merge_into_one_rounding(target, kv, page_size):
    """The recipe of docs/precision.md. Powers of two as descales let one bfloat16 call hold the same real values."""
    lengths, count, device = [260, 0, 31], 140, target.device
    prefix, whole = Cache(count, lengths, page_size), Cache(count, [length + count for length in lengths])
    stored = Stored.random(Types(BF16, kv, FP32), prefix, usual_dim(target))
    stored = stored._replace(descale=stored.descale and (None, 2**-5, 2**-4))
    new_k, new_v = CPU.having(BF16).inputs(Size(count, count, batch=3), usual_dim(target), seed=1)[1:3]

    parts = (
        prefix.call(device, stored, prefix.no_mask()).run(target.given(**stored.arguments(device))),
        target.given(out_dtype=FP32).attend(*(x.to(device) for x in (stored.q, new_k, new_v)), tw.causal()),
    )
    out, lse = tw.merge(*zip(*parts, strict=True))

    def joined(old, new, descale):
        x = torch.cat([old.to(BF16) * descale, new], 1)
        for b, length in enumerate(lengths):
            x[b, length : length + count] = new[b]
        return x

    k, v = map(joined, stored[1:3], (new_k, new_v), (stored.descale or (1, 1, 1))[1:])
    for dtype in (FP32, BF16):
        Expected(Stored(stored.q, k, v, None, dtype, None), whole, whole.causal()).check(target, out.to(dtype), lse)


@on(CPU)
def test_dynamic_mask_attention_decodes_from_float8(target):
    layer, (q, k, v, *_) = tw.nn.DynamicMaskAttention(2, 16, budget=9), target.having(BF16).inputs(Size(1, 30), 16)
    (k8, of_k), (v8, of_v) = tw.quantize(k), tw.quantize(v)
    k_cache, v_cache, scores = *torch.zeros(2, 2, 40, 2, 16, dtype=E4M3), torch.zeros(2, 2, 40)
    with torch.no_grad():
        layer.append(k_cache, v_cache, scores, k, v, torch.tensor([0, 0]), descale=(of_k, of_v))
        given = {"scores": scores, "kv_lengths": torch.tensor([30, 30])}
        out = layer(q, k_cache, v_cache, **given, descale=(None, of_k, of_v), out_dtype=FP32)
        expected = layer(q.float(), k8.float() * of_k, v8.float() * of_v, scores=layer.scores(v))
        with pytest.raises(TypeError, match="before quantizing"):
            layer(q, k8, v8)
    torch.testing.assert_close(out, expected)


@on(CUDA)
@shared_code
def test_factors_on_a_gpu_are_checked_when_asked(target, monkeypatch):
    monkeypatch.setenv("TILEWISE_CHECK", "1")
    q, k, v, *_ = target.inputs(Size(1, 4))
    bad, lengths = torch.tensor([[1, math.inf]], device="cuda"), torch.zeros(2, dtype=torch.int32, device="cuda")
    with pytest.raises(ValueError, match=r"descale: v\[0, 1\] is inf"):
        tw.attention(q, k.to(E4M3), v.to(E4M3), descale=(None, 1, bad))
    with pytest.raises(ValueError, match=r"descale: k\[0, 1\] is inf"):
        tw.append_kv(k.to(E4M3), v.to(E4M3), k, v, lengths, descale=(bad, 1))
