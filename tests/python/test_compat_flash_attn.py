"""tilewise.compat.flash_attn, against what flash-attn 2.8 documents."""

import math

import pytest
import torch
from support.arguments import cases, ints
from support.compat import (
    assert_matches,
    check,
    compiled,
    exact,
    grid,
    int32,
    joined,
    normal,
    plain,
    signature,
    starts,
    without_waiting,
)
from support.targets import CPU, CUDA, NATIVE, on

from tilewise.compat import flash_attn as fa

pytestmark = pytest.mark.any_family

EIGHT = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
PACKING = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {EIGHT}",
    "flash_attn_kvpacked_func": f"q, kv, {EIGHT}",
    "flash_attn_qkvpacked_func": f"qkv, {EIGHT}",
    "flash_attn_varlen_func": f"q, k, v, {PACKING}, {EIGHT}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {PACKING}, {EIGHT}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {EIGHT}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
    "apply_rotary_emb": "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, "
    "max_seqlen=None",
    "unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "pad_input": "hidden_states, indices, batch, seqlen",
}


def documented(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    (left, right), d = window_size, grid(q, k)[2]
    visible = ((d <= left) | (left == -1)) & ((-d <= right) | (right == -1)) & ((d >= 0) | (not causal))
    bias = None if alibi_slopes is None else -exact(alibi_slopes)[..., None, None] * d.abs()
    return plain(q, k, v, visible, softmax_scale, softcap, bias, empty_lse=math.inf)


def turned(x, cos, sin, positions, interleaved):
    """x [S, H, D]: each pair is a complex number, which its angle multiplies."""
    pairs = torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    z = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(exact(cos), exact(sin))[positions, None]
    return x.index_copy(-1, real, z.real).index_copy(-1, imaginary, z.imag)


def tables(target, positions, pairs):
    (angles,) = normal(target, (positions, pairs), seed=3)
    return (angles * 3).cos(), (angles * 3).sin()


def every_option(target, *slopes):
    slopes = normal(target.having(torch.float32), slopes, seed=4)[0].abs() / 10
    return {"softmax_scale": 0.2, "window_size": (40, 7), "softcap": 3.0, "alibi_slopes": slopes}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert signature(getattr(fa, name)) == SIGNATURES[name]


def check_batched(target, queries, keys, **options):
    tensors = normal(target, (2, queries, 4, 128), (2, keys, 2, 128), (2, keys, 2, 128))
    result = check(
        lambda *x: fa.flash_attn_func(*x, return_attn_probs=True, **options),
        lambda *x: documented(*x, **options),
        *tensors,
    )
    assert type(result) is tuple and len(result) == 3 and result[2] is None
    return result


@on(*NATIVE)
def test_rows_before_the_first_key_have_an_infinite_lse(target):
    out, lse, _ = check_batched(target, 203, 150, causal=True)
    assert not out[:, :53].any() and (lse[..., :53] == math.inf).all()


@on(*NATIVE)
def test_every_option_at_once(target):
    check_batched(target, 150, 203, **every_option(target, 2, 4))


@pytest.mark.parametrize(
    ("window_size", "causal"),
    [
        *((size, False) for size in [(-1, -1), (5, -1), (-1, 5), [-1, 0], (0, 2)]),
        ((5, -1), 1),
        ((-1, 5), 1),
        ((3, 9), 1),
    ],
)
def test_windows(window_size, causal):
    check_batched(CPU, 20, 31, window_size=window_size, causal=causal)


def test_the_scale_may_be_a_tensor():
    check_batched(CPU, 5, 9, softmax_scale=torch.tensor(0.25))


def test_stacked_forms():
    options = every_option(CPU, 4)
    q, kv, qkv = normal(CPU, (2, 50, 4, 16), (2, 60, 2, 2, 16), (2, 50, 3, 4, 16))
    of_q, of_k = ints(0, 50, 100), ints(0, 60, 120)

    def by_kv(q, kv):
        return documented(q, kv[:, :, 0], kv[:, :, 1], **options)

    def by_qkv(qkv):
        return documented(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], **options)

    def packed_kv(q, kv):
        return fa.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), kv.flatten(0, 1), of_q, of_k, 50, 60, **options)

    def packed_qkv(qkv):
        return fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), of_q, 50, **options)

    check(lambda *x: fa.flash_attn_kvpacked_func(*x, **options), by_kv, q, kv)
    check(lambda *x: fa.flash_attn_qkvpacked_func(*x, **options), by_qkv, qkv)
    check(lambda *x: packed_kv(*x).view_as(q), by_kv, q, kv)
    check(lambda *x: packed_qkv(*x).view_as(q), by_qkv, qkv)


@on(*NATIVE)
@pytest.mark.parametrize("is_paged", [False, True])
def test_packed_sequences(target, is_paged):
    queries, keys = [70, 0, 40, 9], [130, 5, 20, 0]
    packing = int32(target, starts(queries)), int32(target, starts(keys)), 70, 130
    table = int32(target, [[3, 1], [0, 0], [2, 0], [0, 0]]) if is_paged else None
    rows = (4, 128) if is_paged else (sum(keys),)

    def sequences(x):
        return (
            [x[row].flatten(0, 1)[:n] for row, n in zip(table.cpu(), keys, strict=True)] if is_paged else x.split(keys)
        )

    check(
        lambda *x: fa.flash_attn_varlen_func(*x, *packing, causal=True, return_attn_probs=True, block_table=table),
        lambda q, k, v: joined(
            documented(*own, causal=True) for own in zip(q.split(queries), sequences(k), sequences(v), strict=True)
        ),
        *normal(target, (sum(queries), 4, 128), (*rows, 2, 128), (*rows, 2, 128)),
        gradients=not is_paged,
    )


def test_dropout_follows_the_seed():
    def weights(seed):
        torch.manual_seed(seed)
        return fa.flash_attn_func(*torch.zeros(2, 1, 64, 1, 64), torch.eye(64)[None, :, None], 0.5) * 32

    assert weights(0).unique().tolist() == [0, 1] and weights(0).mean().item() == pytest.approx(0.5, abs=0.05)
    assert weights(0).equal(weights(0)) and not weights(0).equal(weights(1))


def test_training_compiles():
    def attend(q, k, v):
        return fa.flash_attn_func(q, k, v, causal=q.shape[1] > 1, window_size=(9, -1), return_attn_probs=True)

    tensors = normal(CPU, (2, 30, 4, 16), (2, 20, 2, 16), (2, 20, 2, 16))
    check(compiled(attend, dynamic=True), lambda *x: documented(*x, causal=True, window_size=(9, -1)), *tensors)


CAPACITY, LENGTHS = 192, [130, 17, 64]
CACHES = {
    "spare_entries": {},
    "batch_idx": {"cache_batch_idx": [4, 0, 2]},
    "leftpad": {"cache_leftpad": [70, 0, 64]},
    "batch_idx_and_leftpad": {"cache_batch_idx": [4, 0, 2], "cache_leftpad": [70, 0, 64]},
    "pages": {"block_table": [[8, 2, 5], [0, 7, 1], [3, 9, 4]]},
}


def check_step(target, layout, queries=1, new=1, pairs=0, interleaved=True, step=fa.flash_attn_with_kvcache, **options):
    """Every slot that the call must not read holds NaN."""
    slots = torch.arange(CAPACITY)
    if "block_table" in layout:
        shape, places = (10, 64), [(torch.tensor(row)[slots // 64], slots % 64) for row in layout["block_table"]]
    else:
        shape, places = (5, CAPACITY), [(slots * 0 + entry, slots) for entry in layout.get("cache_batch_idx", range(3))]
    q, k, v, old = normal(target, (3, queries, 4, 128), (3, new, 2, 128), (3, new, 2, 128), (2, *shape, 2, 128))
    cos, sin = tables(target, CAPACITY, pairs)
    advances = options.get("causal") or "window_size" in options

    before = torch.full(old.shape, math.nan, dtype=torch.float64)
    after, results = before.clone(), []
    for b, (length, first) in enumerate(zip(LENGTHS, layout.get("cache_leftpad", [0] * 3), strict=True)):
        held, written, seen = (
            (slice(None), places[b][0][part], places[b][1][part])
            for part in (slice(first, length), slice(length, length + new), slice(first, length + new))
        )
        before[held] = after[held] = exact(old)[held]
        own_k = turned(exact(k[b]), cos, sin, length + torch.arange(new), interleaved)
        after[written] = torch.stack([own_k, exact(v[b])])
        own_q = turned(exact(q[b]), cos, sin, length + torch.arange(queries) * bool(advances), interleaved)
        results.append(documented(own_q, *after[seen], **options))

    k_cache, v_cache, lengths = before[0].to(q), before[1].to(q), int32(target, LENGTHS)
    arguments = {name: int32(target, values) for name, values in layout.items()} | options
    arguments |= {"k": k, "v": v} if new else {}
    arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved} if pairs else {}
    with without_waiting(q):
        got = step(q, k_cache, v_cache, cache_seqlens=lengths, num_splits=3, return_softmax_lse=True, **arguments)
    for one, sequences in zip(got, zip(*results, strict=True), strict=True):
        assert_matches(one, torch.stack(sequences), q.dtype)
    caches = torch.stack([k_cache, v_cache])
    assert caches.isnan().cpu().equal(after.isnan()) and lengths.tolist() == LENGTHS
    assert_matches(caches.nan_to_num(), after.nan_to_num(), q.dtype)


@on(*NATIVE)
@pytest.mark.parametrize("layout", CACHES)
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_step_appends_turns_and_attends(target, layout, tokens):
    check_step(target, CACHES[layout], tokens, tokens, pairs=32, causal=True)


@pytest.mark.parametrize("layout", CACHES)
def test_a_step_without_new_keys(layout):
    check_step(CPU, CACHES[layout], queries=3, new=0, **every_option(CPU, 4))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (9, -1)}], ids=str)
@pytest.mark.parametrize(("queries", "new"), [(5, 3), (2, 4)])
def test_queries_have_their_own_angles_only_under_a_mask(interleaved, options, queries, new):
    check_step(CPU, CACHES["leftpad"], queries, new, 64, interleaved, **options)


@pytest.mark.parametrize("layout", ["spare_entries", "batch_idx_and_leftpad"])
def test_a_step_compiles(layout):
    check_step(CPU, CACHES[layout], pairs=32, step=compiled(fa.flash_attn_with_kvcache, "aot_eager"), causal=True)


@pytest.mark.parametrize("length", [None, 0, 11])
def test_one_length_for_all(length):
    q, k, v = normal(CPU, (2, 3, 4, 16), (3, 20, 2, 16), (3, 20, 2, 16))
    out = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, cache_batch_idx=ints(2, 2), causal=True)
    assert_matches(out, documented(exact(q), *[exact(x)[[2, 2], :length] for x in (k, v)], causal=True)[0], q.dtype)


def test_a_model_need_not_turn_gradients_off_to_decode():
    x, caches = normal(CPU, (2, 1, 2, 16))[0].requires_grad_(), torch.zeros(2, 8, 2, 2, 16)
    out = fa.flash_attn_with_kvcache(x, caches[:, :, 0], caches[:, :, 1], x, 2 * x, cache_seqlens=0)
    assert not out.requires_grad and out.allclose(2 * x) and caches[:, :1, 0].equal(x)


@pytest.mark.gpu
def test_a_step_replays_in_a_graph():
    q, k, k_cache, v_cache = normal(CUDA, (3, 1, 4, 128), (3, 1, 2, 128), *[(5, CAPACITY, 2, 128)] * 2)
    lengths, entries, rotary = int32(CUDA, LENGTHS), int32(CUDA, [4, 0, 2]), tables(CUDA, CAPACITY, 32)

    def step():
        return fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, k, *rotary, lengths, entries, causal=True)

    first, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    lengths += 9
    graph.replay()
    assert_matches(out, exact(step()), out.dtype)
    assert not out.equal(first)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_apply_rotary_emb(interleaved, inplace):
    cos, sin = tables(CPU, 20, 4)

    def apply(x, **layout):
        x = x.clone()
        result = fa.apply_rotary_emb(x, cos, sin, interleaved, inplace, **layout)
        assert (result is x) == inplace
        return result

    def by_positions(*positions):
        return lambda x: turned(x.flatten(0, -3), cos, sin, torch.tensor(positions), interleaved).view_as(x)

    batched, packed = normal(CPU, (2, 3, 2, 12), (6, 2, 12))
    check(lambda x: apply(x, seqlen_offsets=17), by_positions(17, 18, 19, 17, 18, 19), batched)
    check(lambda x: apply(x, seqlen_offsets=ints(5, 0)), by_positions(5, 6, 7, 0, 1, 2), batched)
    layout = {"seqlen_offsets": ints(1, 9, 4), "cu_seqlens": ints(0, 2, 2, 5), "max_seqlen": 3}
    check(lambda x: apply(x, **layout), by_positions(1, 2, 4, 5, 6, 0), packed)


def test_padding():
    x, mask = torch.arange(1.0, 9).view(2, 4, 1).requires_grad_(), ints([0, 1, 1, 0], [1, 1, 1, 0])
    tokens, indices, cu_seqlens, longest, used = fa.unpad_input(x, mask, ints([0, 0, 0, 0], [0, 0, 0, 1]))
    assert tokens.flatten().tolist() == [2, 3, 5, 6, 7, 8] and indices.tolist() == [1, 2, 4, 5, 6, 7]
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 2, 6], 4, [2, 3])
    assert cu_seqlens.dtype == used.dtype == torch.int32

    padded = fa.pad_input(*fa.unpad_input(x, mask.bool())[:2], 2, 4)
    assert padded.equal(x * mask[..., None]) and torch.autograd.grad(padded.sum(), x)[0][..., 0].equal(mask.float())

    tokens, _, cu_seqlens, longest = fa.unpad_input_for_concatenated_sequences(x, ints([1, 2, 0, 0], [2, 0, 0, 0]))
    assert (tokens.flatten().tolist(), cu_seqlens.tolist(), longest) == ([1, 2, 3, 5, 6], [0, 1, 3, 5], 2)


X, TABLE = torch.zeros(2, 3, 2, 8), torch.zeros(6, 4)


def step(*arguments, **named):
    return fa.flash_attn_with_kvcache(X, *torch.zeros(2, 2, 6, 2, 8), *arguments, **named)


@cases(
    (lambda: fa.flash_attn_func(X, X, X, window_size=4), TypeError, "window_size is of type int"),
    (lambda: fa.flash_attn_func(X, X, X, window_size=(None, 0)), TypeError, r"window_size\[0\] is of type NoneType"),
    (lambda: fa.flash_attn_func(X, X, X, 0.0, None, 0.125), TypeError, "causal is of type float"),
    (lambda: fa.flash_attn_func(X, X, X, softcap=math.nan), ValueError, "softcap is nan"),
    (lambda: fa.flash_attn_qkvpacked_func(torch.zeros(1, 4, 2, 3, 8)), ValueError, r"expected \[B, S, 3, H, D\]"),
    (lambda: step(X, None, cache_seqlens=0), TypeError, "v is of type NoneType"),
    (lambda: step(X[:1], X, TABLE, TABLE, 0), ValueError, "expected a batch of 2"),
    (lambda: step(X, X), ValueError, "cache_seqlens is None"),
    (lambda: step(X, X, cache_seqlens=4), ValueError, "cache_seqlens is 4; expected 0 to 3"),
    (lambda: step(X, X, cache_seqlens=ints(0, 4)), ValueError, r"kv_lengths\[1\]"),
    (lambda: step(cache_seqlens=ints(1)), ValueError, r"cache_seqlens has shape \[1\]"),
    (lambda: step(cache_leftpad=torch.ones(2)), TypeError, "cache_leftpad is a torch.float32 tensor"),
    (lambda: step(cache_batch_idx=ints(0, 2)), ValueError, r"page_table\[1, 0\] is 2"),
    (lambda: step(cache_batch_idx=ints(0, 1), block_table=ints([0], [1])), ValueError, "is given with block_table"),
    (lambda: step(None, None, TABLE, TABLE), ValueError, "given without k and v"),
    (lambda: step(X, X, TABLE, None, 0), TypeError, "rotary_sin is of type NoneType"),
    (lambda: step(X, X, TABLE[:5], TABLE[:5], 0), ValueError, "at least 6 positions"),
    (lambda: fa.apply_rotary_emb(X[..., :6], TABLE, TABLE), ValueError, "at most 3 columns"),
    (lambda: fa.apply_rotary_emb(X, TABLE, TABLE, seqlen_offsets=4), ValueError, "at least 7 positions"),
    (lambda: fa.unpad_input(X, torch.ones(3, 2)), ValueError, r"attention_mask has shape \[3, 2\]"),
)
def test_bad_arguments(bad, error, message):
    with pytest.raises(error, match=message):
        bad()
