"""tilewise.compat.flash_sparse_attn, against what flash-sparse-attn 2.0.6 documents."""

import inspect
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
    per_query_head,
    plain,
    signature,
    starts,
    without_waiting,
)
from support.targets import CPU, NATIVE, on
from torch.nn.functional import logsigmoid, pad

import tilewise as tw
from tilewise.compat import _sparse_call
from tilewise.compat import flash_sparse_attn as fsa

pytestmark = pytest.mark.any_family

KINDS = ["dense", "sparse", "gated"]
SCALES = "softmax_scale=None, query_scale=None, key_scale=None, value_scale=None, window_sizes=None"
SPLITS = "is_split_kv=False, is_split_qo=False, pack_gqa=False, num_splits=None"
LAST = "out=None, lse=None, is_autotune=True, tile_mn=None, skip_checks=False, return_lse=False"
# What stands before the scales, and what after is_quant.
FORMS = {
    "func": ("is_causal=False, ", f"{SPLITS}, page_table=None, seqused_k=None"),
    "varlen_func": (
        "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=False, ",
        f"{SPLITS}, seqused_q=None, seqused_k=None",
    ),
    "with_kvcache_func": ("", "num_splits=None, page_table=None, gather_kv_indices=None, seqused_k=None"),
    "varlen_with_kvcache_func": (
        "cu_seqlens_k, max_seqlen_k, ",
        "seqused_k=None, gather_kv_indices=None, num_splits=None",
    ),
}
WINDOWS = [[3, 20, 0, 10], [2, 30, 20, 5]]
# Too small to drop anything that a test would notice.
THRESHOLDS = {
    "dense": {},
    "sparse": {"softmax_threshold": 1e-9},
    "gated": {"softmax_threshold": 0, "gate_threshold": 1e-9},
}
# On a GPU the others would only compile more kernels.
each_kind = pytest.mark.parametrize(
    ("target", "kind"),
    [*((CPU, kind) for kind in KINDS), pytest.param(NATIVE[1], "gated", marks=pytest.mark.gpu)],
    ids=str,
    indirect=["target"],
)


def function_of(kind, form):
    return getattr(fsa, f"flash_{kind}_attn_{form}")


def tensors_of(target, kind, queries, keys):
    """`queries` and `keys` are the dims before the heads."""
    tensors = normal(target, (*queries, 4, 128), (*keys, 2, 128), (*keys, 2, 128), (*queries, 4), (*keys, 2))
    return [*tensors[:3], tensors[3] * 2, tensors[4] * 2] if kind == "gated" else tensors[:3]


def documented(q, k, v, alpha=None, delta=None, causal=False, windows=None, only=None, activation=logsigmoid):
    """For one sequence, with a scale of 0.1."""
    _, j, d = grid(q, k)
    visible = (d >= 0) | (not causal)
    if windows is not None:
        bands = [
            (j < sink) | (d < near) | ((d >= near + right) & (d < near + right + left))
            for sink, left, right, near in windows
        ]
        visible = torch.stack(bands) & (d >= 0)
    if only is not None:
        visible = visible & torch.isin(j, torch.tensor(only))
    gate = None if alpha is None else activation(alpha.T[:, :, None] * per_query_head(delta.T[:, None], q))
    return plain(q, k, v, visible, 0.1, gate=gate)


def cut(tensors, queries, keys):
    """Indexes q and alpha by `queries`, and the others by `keys`."""
    return [x[queries if place in (0, 3) else keys] for place, x in enumerate(tensors)]


def stacked(results):
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_signature(kind, form):
    tensors, thresholds = "query, key, value, ", "" if kind == "dense" else "softmax_threshold=None, "
    if kind == "gated":
        tensors += "alpha, delta, "
        thresholds += "gate_threshold=None, is_logsigmoid_gate=True, " + "is_adapt_gate=True, " * (
            "kvcache" not in form
        )
    before, after = FORMS[form]
    expected = f"{tensors}{before}{SCALES}, {thresholds}is_local=False, is_quant=False, {after}, {LAST}"
    assert signature(function_of(kind, form)) == expected


@each_kind
def test_batched(target, kind):
    lengths = [203, 100]
    options = {"seqused_k": int32(target, lengths), "return_lse": True, "pack_gqa": True, **THRESHOLDS[kind]}
    _, lse = check(
        lambda *x: function_of(kind, "func")(*x, True, 0.1, **options),
        lambda *x: stacked(documented(*cut(x, b, (b, slice(n))), causal=True) for b, n in enumerate(lengths)),
        *tensors_of(target, kind, (2, 150), (2, 203)),
    )
    assert not lse.requires_grad


@pytest.mark.parametrize("kind", KINDS)
def test_pages_under_windows(kind):
    table, attend = ints([3, 0], [1, 2]), function_of(kind, "func")
    options = {"page_table": table, "window_sizes": ints(*WINDOWS), "softmax_scale": 0.1, **THRESHOLDS[kind]}

    def oracle(*x):
        sequences = ([y.flatten(0, 1) for y in cut(x, [b], table[b])] for b in range(2))
        return stacked(documented(*own, windows=WINDOWS) for own in sequences)

    check(lambda *x: attend(*x, **options), oracle, *tensors_of(CPU, kind, (2, 20), (4, 64)), gradients=False)


QUERIES, KEYS = [70, 9, 40], [130, 30, 50]


def check_packed(target, kind, used_q, used_k, wrap=lambda function: function):
    attend, of_q, of_k = wrap(function_of(kind, "varlen_func")), starts(QUERIES), starts(KEYS)
    packing = int32(target, of_q), int32(target, of_k), 70, 130
    options = {"seqused_q": used_q and int32(target, used_q), "seqused_k": used_k and int32(target, used_k)}

    def sequence(x, b):
        queries, keys = (used_q or QUERIES)[b], (used_k or KEYS)[b]
        out, lse = documented(*cut(x, slice(of_q[b], of_q[b] + queries), slice(of_k[b], of_k[b] + keys)), causal=True)
        return pad(out, (0, 0, 0, 0, 0, QUERIES[b] - queries)), pad(lse, (0, QUERIES[b] - queries), value=-math.inf)

    tensors = tensors_of(target, kind, (sum(QUERIES),), (sum(KEYS),))
    for x in tensors[1:3]:
        x[(used_k or KEYS)[0] : KEYS[0]] = math.nan
    check(
        lambda *x: attend(*x, *packing, True, 0.1, return_lse=True, **options, **THRESHOLDS[kind]),
        lambda *x: joined(sequence(x, b) for b in range(3)),
        *tensors,
    )


@each_kind
def test_packed_with_unused_tokens(target, kind):
    check_packed(target, kind, [60, 9, 0], [101, 4, 50])


@pytest.mark.parametrize(("used_q", "used_k"), [(None, None), ([60, 9, 0], None), (None, [101, 0, 50])])
def test_packed(used_q, used_k):
    check_packed(CPU, "dense", used_q, used_k)


def test_it_compiles():
    check_packed(CPU, "gated", None, [101, 0, 50], compiled)


@each_kind
@pytest.mark.parametrize("layout", ["batched", "paged", "packed"])
@pytest.mark.parametrize("sparsity", ["windows", "gather"])
def test_decoding(target, kind, layout, sparsity):
    lengths, chosen, table = [128, 0, 77], [[5, 127, -1, 64], [-1] * 4, [76, -1, -1, 0]], [[4, 0], [2, 3], [1, 5]]
    tensors = tensors_of(target, kind, (3,), {"batched": (3, 128), "paged": (6, 64), "packed": (384,)}[layout])
    options = {"seqused_k": int32(target, lengths), "softmax_scale": 0.1, "return_lse": True, **THRESHOLDS[kind]}
    options |= (
        {"window_sizes": int32(target, WINDOWS)}
        if sparsity == "windows"
        else {"gather_kv_indices": int32(target, chosen)}
    )
    options |= {"page_table": int32(target, table)} if layout == "paged" else {}
    packing = (int32(target, [0, 128, 256, 384]), 128) if layout == "packed" else ()
    attend = function_of(kind, "varlen_with_kvcache_func" if packing else "with_kvcache_func")

    def sequence(x, b):
        j = torch.arange(lengths[b])
        keys = {"batched": (b, j), "paged": (torch.tensor(table[b])[j // 64], j % 64), "packed": 128 * b + j}[layout]
        out, lse = documented(
            *cut(x, [b], keys), **({"windows": WINDOWS} if sparsity == "windows" else {"only": chosen[b]})
        )
        return out[0], lse[:, 0]

    check(
        lambda *x: attend(*x, *packing, **options),
        lambda *x: stacked(sequence(x, b) for b in range(3)),
        *tensors,
        gradients=False,
    )


def test_packed_decoding_without_used_lengths_or_no_grad():
    q, k, v = tensors_of(CPU, "dense", (2,), (30,))
    out = fsa.flash_dense_attn_varlen_with_kvcache_func(
        q.requires_grad_(), k, v, ints(0, 21, 30), torch.tensor(21), 0.1
    )
    parts = zip(exact(q).split(1), exact(k).split(21), exact(v).split(21), strict=True)
    assert_matches(out, joined(documented(*x) for x in parts)[0], q.dtype)
    assert not out.requires_grad


def test_a_linear_gate():
    check(
        lambda *x: fsa.flash_gated_attn_func(*[y[None] for y in x], False, 0.1, is_logsigmoid_gate=False)[0],
        lambda *x: documented(*x, activation=lambda product: product),
        *tensors_of(CPU, "gated", (20,), (30,)),
    )


def arguments_of(monkeypatch, function, *arguments, **options):
    """What reaches `tw.attention`."""
    seen = {}
    monkeypatch.setattr(_sparse_call, "attention", lambda *x, **named: seen.update(named) or tw.attention(*x, **named))
    function(*arguments, **options)
    return seen


@pytest.mark.parametrize(
    ("given", "skip", "gate"),
    [
        ({}, 1.0, 1 / 30),
        ({"softmax_threshold": 0.5, "gate_threshold": 0.25}, 0.5, 0.25),
        ({"softmax_threshold": 0.0, "gate_threshold": 0.0}, None, None),
        ({"softmax_threshold": 4.0, "gate_threshold": 4.0}, 4.0, 1.0),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_thresholds(monkeypatch, form, given, skip, gate):
    packing = {"cu_seqlens_q": ints(0, 2, 3), "cu_seqlens_k": ints(0, 30, 40), "max_seqlen_q": 2, "max_seqlen_k": 30}
    queries = {"func": (2, 3), "varlen_func": (3,)}.get(form, (2,))
    for kind in KINDS:
        function, tensors = (
            function_of(kind, form),
            tensors_of(CPU, kind, queries, (40,) if "varlen" in form else (2, 30)),
        )
        options = {name: x for name, x in (packing | given).items() if name in inspect.signature(function).parameters}
        seen = arguments_of(monkeypatch, function, *tensors, **options)
        assert seen.get("skip_threshold") == (None if kind == "dense" else skip)
        assert seen["gate"].threshold == gate if kind == "gated" else "gate" not in seen


@on(*NATIVE)
@pytest.mark.parametrize("keys", [500, 1050, 3001])
def test_is_local_shares_the_past_among_the_heads(target, keys, monkeypatch):
    q, k = normal(target, (1, 3, 128), (1, keys, 3, 128))
    with without_waiting(q):
        seen = arguments_of(monkeypatch, fsa.flash_dense_attn_with_kvcache_func, q, k, k, is_local=True)
    assert seen["mask"].tensors[0].tolist() == tw.partition_windows(keys, 3).tolist()


@on(*NATIVE)
@pytest.mark.parametrize("quantized", [0, 2, 3], ids=["none", "k_and_v", "all"])
def test_float8(target, quantized):
    """Small integers times a power of two are exact in float8, also once 4 is scaled to its largest value."""
    whole = [(x * 2).round().clamp(-2, 2) * 2 for x in tensors_of(target, "dense", (2, 8), (2, 300))]
    tensors, scales = [x / 4 for x in whole], {}
    for place, name in list(enumerate(["query_scale", "key_scale", "value_scale"]))[3 - quantized :]:
        tensors[place] = (whole[place] * 2**place).to(torch.float8_e4m3fn)
        scales[name] = torch.tensor([0.25 / 2**place], dtype=torch.bfloat16, device=target.device)
    with without_waiting(tensors[0]):
        out = fsa.flash_dense_attn_func(*tensors, True, 0.1, is_quant=True, **scales)
    assert out.dtype == torch.bfloat16
    want = stacked(documented(*[exact(x[b]) / 4 for x in whole], causal=True) for b in range(2))[0]
    # A GPU may round the weights to float8 too.
    torch.testing.assert_close(exact(out), want, rtol=0, atol=0.1 * want.abs().max())


def test_buffers_serve_step_after_step():
    tensors, out, lse = tensors_of(CPU, "dense", (1, 20), (1, 30)), torch.empty(1, 20, 4, 128), torch.empty(1, 4, 20)

    def attend(*x):
        return fsa.flash_dense_attn_func(*x, softmax_scale=0.1, out=out, lse=lse, return_lse=True)

    for _ in range(2):
        results = check(attend, lambda *x: stacked([documented(*cut(x, 0, 0))]), *tensors)
        assert results[0].data_ptr() == out.data_ptr() and results[1] is lse
    assert attend(*tensors)[0] is out


X, ONE = torch.zeros(1, 4, 1, 16), torch.ones(1)
X8 = X.to(torch.float8_e5m2)


@cases(
    (lambda: fsa.flash_dense_attn_func(X, X, X, key_scale=ONE), ValueError, "expected is_quant=True"),
    (lambda: fsa.flash_dense_attn_func(X8, X8, X8, is_quant=True), TypeError, "query_scale is of type NoneType"),
    (lambda: fsa.flash_dense_attn_func(X, X, X, is_quant=True, key_scale=ONE), TypeError, "since key_scale is given"),
    (lambda: fsa.flash_dense_attn_func(X8, X, X, is_quant=True, query_scale=X), ValueError, "expected one element"),
    (
        lambda: fsa.flash_dense_attn_func(X.clone().requires_grad_(), X, X, is_quant=True),
        tw.UnsupportedError,
        "gradient",
    ),
    (lambda: fsa.flash_dense_attn_func(X, X, X, out=X.expand(2, -1, -1, -1)), ValueError, "out has shape"),
    (lambda: fsa.flash_sparse_attn_func(X, X, X, softmax_threshold=-1), ValueError, "softmax_threshold is -1"),
    (lambda: fsa.flash_dense_attn_with_kvcache_func(X, X, X), ValueError, r"expected \[B, H, D\]"),
    (
        lambda: fsa.flash_dense_attn_with_kvcache_func(X[:, 0], X, X, is_local=True, gather_kv_indices=ints([0])),
        ValueError,
        "gather_kv_indices is given with window_sizes or is_local",
    ),
    (
        lambda: fsa.flash_dense_attn_varlen_func(*[X[0]] * 3, *[ints(0, 2, 4)] * 2, 2, 2, seqused_k=ints(1)),
        ValueError,
        r"seqused_k has shape \[1\]",
    ),
)
def test_bad_arguments(bad, error, message):
    with pytest.raises(error, match=message):
        bad()
