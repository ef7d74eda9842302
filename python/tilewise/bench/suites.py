"""The presets behind the published figures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewise.bench.case import Case
from tilewise.bench.errors import ERRORS
from tilewise.bench.families import DENSE_FAMILIES, SPARSE_FAMILIES
from tilewise.bench.job import Measurement, Partner, Providers
from tilewise.bench.memory import MEMORY
from tilewise.bench.model import IMPLEMENTATIONS, MODEL
from tilewise.bench.planning import PLANNING
from tilewise.bench.precision import FLOAT8_DTYPES
from tilewise.bench.providers import default_providers
from tilewise.bench.serving import SERVING
from tilewise.bench.speed import SPEED, VARIANTS
from tilewise.bench.startup import STARTUP
from tilewise.bench.terms import THRESHOLD_NAMES
from tilewise.bench.tuning import TUNING


class Suite(NamedTuple):
    summary: str
    measurement: Measurement
    cases: Sequence[Case]
    only: Providers | None = None
    partner: Partner = lambda case: case
    modes: Sequence[str] = ("fwd", "bwd")
    turn_ms: float | None = None


_GPU = Case(device="cuda", dtype="bf16", mask="causal", batch=2, seq_len=16384, n_heads=16, d_head=128)
_CPU = Case(device="cpu", dtype="fp32", mask="causal", batch=1, seq_len=4096, n_heads=8, d_head=64)

_STEP = replace(_GPU, step="plain", batch=16, seq_len=32768, n_heads=32, n_heads_kv=8)
_SHORT_STEP = replace(_STEP, batch=8, seq_len=1024, page_size=16)
_MLA_STEP = replace(_STEP, step="mla", batch=128, seq_len=4096, n_heads_kv=1, d_head=576, d_value=512, page_size=64)
_DECODE_SHAPES = ((1, 131072), (8, 32768), (64, 4096), (256, 1024))

DEFAULT_CASES = {"cuda": _GPU, "cpu": _CPU}

_ALONE = ("tilewise",)


def _dense_cases(dim: int, lengths: Sequence[int] = (4096, 16384), **settings: Any) -> list[Case]:
    """Each has about 32,768 tokens, and by default 2,048 channels."""
    case = replace(replace(_GPU, n_heads=2048 // dim, d_head=dim), **settings)
    return [
        replace(case, mask=mask, batch=round(32768 / length), seq_len=length)
        for length in lengths
        for mask in DENSE_FAMILIES
    ]


def _combinations(device: str) -> list[Case]:
    """Every combination of types that has kernels there."""
    case, halves = replace(_GPU, device=device, mask="full", batch=1, seq_len=2048, n_heads=4), ("bf16", "fp16")
    types: list[tuple[str, str | None, str]] = [("fp32", None, "fp32")] if device == "cpu" else []
    types += [(q, None, out) for q in halves for out in (q, "fp32")]
    types += [(q, None, out) for q in FLOAT8_DTYPES for out in (*halves, "fp32", q)]
    types += [(q, kv, out) for kv in FLOAT8_DTYPES for q in halves for out in (q, "fp32")]
    return [replace(case, dtype=q, kv_dtype=kv, out_dtype=out) for q, kv, out in types]


def _in_bf16(case: Case) -> Case:
    return replace(case, dtype="bf16", kv_dtype=None, out_dtype=None)


def _contiguous(case: Case) -> Case:
    return case if case.eager else replace(case, page_size=None)


def _plain_step(case: Case) -> Case:
    """Decoding one query, or for a long chunk the call without a cache."""
    if case.step in ("mla", "append", "mixed"):
        return case
    if case.step in ("plain", "uncached") and case.queries > 1:
        return replace(case, step="uncached", page_size=None)
    return replace(case, step="plain", seq_len_q=None, page_size=None, deterministic=False)


SUITES = {
    "dense": Suite(
        "full and causal attention on a GPU, with ragged lengths and grouped heads, beside cuDNN and flash-attn",
        SPEED,
        [
            *(case for dim in (64, 128, 256) for case in _dense_cases(dim, (1024, 4096, 16384))),
            *_dense_cases(128, [8192], n_heads=32, n_heads_kv=8),
            *_dense_cases(128, [1000, 12345]),
            *_dense_cases(64, [4100]),
            *_dense_cases(128, [4100], n_heads=32, n_heads_kv=4),
        ],
        ("tilewise", "cudnn", "fa3", "fa4"),
        turn_ms=20,
    ),
    "head_dims": Suite(
        "head dims 256, 96, 192, and 192 with values of 128 on a GPU, beside cuDNN",
        SPEED,
        [
            *_dense_cases(256),
            replace(_GPU, d_head=96),
            replace(_GPU, d_head=192),
            replace(_GPU, d_head=192, d_value=128),
        ],
        ("tilewise", "cudnn"),
    ),
    "sm80": Suite(
        "full and causal attention with the sm80 kernels, beside FlashAttention-2",
        SPEED,
        [replace(case, cuda_kernels="sm80") for dim in (128, 64) for case in _dense_cases(dim)],
        ("tilewise", "flash"),
    ),
    "masks": Suite(
        "every mask family on a GPU, beside FlexAttention",
        SPEED,
        [replace(_GPU, mask=mask) for mask in (*DENSE_FAMILIES, *SPARSE_FAMILIES)],
        lambda case: tuple(name for name in default_providers(case) if name != "cudnn"),
    ),
    "triton": Suite(
        "the Triton back end under every mask family, beside FlexAttention",
        SPEED,
        [replace(_GPU, mask=mask) for mask in (*DENSE_FAMILIES, *SPARSE_FAMILIES)],
        ("triton", "flex"),
    ),
    "blocks": Suite(
        "random block masks beside full attention, and column ranges with and without an all-ones block mask",
        VARIANTS,
        [
            *(replace(_GPU, mask=f"blocks_{share}pct") for share in (10, 25, 50)),
            *(replace(_GPU, mask=mask, all_blocks=True) for mask in ("shared_question", "random_eviction")),
        ],
        _ALONE,
        lambda case: replace(case, all_blocks=False) if case.all_blocks else replace(case, mask="full", packed=False),
    ),
    "packed": Suite(
        "packed sequences, beside the same work as a document mask",
        VARIANTS,
        [replace(_GPU, mask=mask, packed=True) for mask in ("causal_document", "short_documents")],
        _ALONE,
        lambda case: replace(case, packed=False),
    ),
    "planning": Suite(
        "the time to plan a causal document mask",
        PLANNING,
        [replace(_GPU, mask="causal_document", seq_len=length) for length in (16384, 131072)],
        _ALONE,
    ),
    "deterministic": Suite(
        "the deterministic backward pass, beside the ordinary one",
        VARIANTS,
        [
            *(replace(_GPU, mask=mask, deterministic=True) for mask in (*DENSE_FAMILIES, *SPARSE_FAMILIES)),
            replace(_GPU, n_heads=32, n_heads_kv=8, deterministic=True),
            replace(_GPU, mask="documents_2048", batch=1, seq_len=1 << 20, n_heads=8, deterministic=True),
        ],
        _ALONE,
        lambda case: replace(case, deterministic=False),
        modes=("bwd",),
    ),
    "long": Suite(
        "a million tokens under a window and under documents, beside an eighth of that length",
        VARIANTS,
        [replace(_GPU, mask=mask, batch=1, seq_len=1 << 20, n_heads=8) for mask in ("window_1024", "documents_2048")],
        _ALONE,
        lambda case: replace(case, seq_len=-(-case.seq_len // 8)),
    ),
    "balance": Suite(
        "tiles of very uneven cost, and too few tiles to fill a GPU, beside cuDNN where it applies",
        SPEED,
        [
            replace(_GPU, mask="sink_window", batch=1, n_heads=32, n_heads_kv=8),
            replace(_GPU, mask="sink_window", batch=1, n_heads=8, n_heads_kv=1),
            replace(_GPU, mask="head_windows", batch=1, n_heads=32, n_heads_kv=8),
            replace(_GPU, mask="full", batch=1, n_heads=4, seq_len_q=128, seq_len=65536),
            replace(_GPU, mask="full", batch=1, n_heads=4, seq_len_q=65536, seq_len=128),
        ],
        ("tilewise", "cudnn"),
    ),
    "dynamic": Suite(
        "Dynamic Mask Attention that keeps a 16th of the keys, selection included, beside dense causal attention",
        VARIANTS,
        [replace(_GPU, batch=1, seq_len=32768, n_heads=32, n_heads_kv=8)],
        lambda case: _ALONE if case.term else ("tilewise", "cudnn"),
        lambda case: replace(case, term="dynamic"),
    ),
    "bias": Suite(
        "a trained bias for each head, query and key, beside PyTorch's memory-efficient kernel",
        SPEED,
        [replace(_GPU, mask="full", batch=4, seq_len=4096, term="trained_bias")],
    ),
    "terms": Suite(
        "each score term beside none, and softcap, ALiBi and a gate beside FlexAttention",
        VARIANTS,
        [
            *(replace(_GPU, term=term) for term in ("trained_sinks", "dropout")),
            *(
                replace(_GPU, mask=mask, term=term)
                for mask in DENSE_FAMILIES
                for term in ("key_bias", "trained_key_bias", "softcap", "alibi", "gate", "trained_gate")
            ),
        ],
        lambda case: default_providers(case) if case.term else _ALONE,
        lambda case: replace(case, term=None, exact=False),
    ),
    "thresholds": Suite(
        "thresholds that skip three quarters of the tiles, or none, beside the same calls without them",
        VARIANTS,
        [replace(_GPU, mask=mask, term=term) for mask in DENSE_FAMILIES for term in THRESHOLD_NAMES],
        _ALONE,
        lambda case: replace(case, exact=True),
    ),
    "decode": Suite(
        "one query over contiguous and paged caches on a GPU, beside cuDNN and FlashAttention-2",
        SERVING,
        [
            *(
                replace(_STEP, batch=batch, seq_len=length, page_size=page_size)
                for batch, length in _DECODE_SHAPES
                for page_size in (16, 1)
            ),
            replace(_STEP, step="uneven", batch=64, seq_len=131072, page_size=16),
            *(replace(_STEP, step=step, batch=8, seq_len=524288) for step in ("indices", "head_indices")),
            *(replace(_SHORT_STEP, step=step, eager=True) for step in ("plain", "window", "append")),
        ],
        partner=_contiguous,
        modes=("fwd",),
    ),
    "decode_features": Suite(
        "masks, score terms, other shapes and prefill over a cache on a GPU, beside the plain call",
        SERVING,
        [
            *(replace(_STEP, step=step) for step in ("window", "head_windows", "blocks", "top_k")),
            replace(_STEP, step="tree", seq_len_q=8),
            *(replace(_STEP, step=step) for step in ("terms", "skip_most")),
            replace(_STEP, deterministic=True),
            replace(_STEP, step="packed", page_size=16),
            replace(_STEP, batch=64, seq_len=4096, step="packed", page_size=16),
            replace(_STEP, batch=64, seq_len=4096, step="mixed", seq_len_q=2048, page_size=16),
            *(replace(_MLA_STEP, n_heads=heads) for heads in (16, 128)),
            replace(_STEP, batch=2, n_heads_kv=32),
            replace(_STEP, batch=64, n_heads_kv=1),
            replace(_SHORT_STEP, step="append", batch=256),
            replace(_SHORT_STEP, step="append", seq_len=8192, seq_len_q=8192),
            *(replace(_STEP, batch=2, seq_len=16384, seq_len_q=4096, page_size=size) for size in (None, 256, 16, 1)),
            replace(_SHORT_STEP, step="top_k", seq_len=32768, page_size=None, eager=True),
        ],
        _ALONE,
        lambda case: case if case.eager else _plain_step(case),
        modes=("fwd",),
    ),
    "fp8": Suite(
        "the forward pass in float8, and with float32 output, beside bfloat16 and flash-attn 3 on a GPU",
        VARIANTS,
        [
            *(replace(case, dtype="e4m3") for dim in (128, 256, 64) for case in _dense_cases(dim)[2:]),
            *(replace(case, out_dtype="fp32") for dim in (128, 64) for case in _dense_cases(dim)[:2]),
        ],
        lambda case: ("tilewise", "fa3") if case.has_float8 else _ALONE,
        _in_bf16,
        modes=("fwd",),
    ),
    "fp8_decode": Suite(
        "decoding and long chunks over a float8 cache, beside a bfloat16 cache on a GPU",
        SERVING,
        [
            *(
                replace(_STEP, kv_dtype="e4m3", batch=batch, seq_len=length, page_size=page_size)
                for page_size in (None, 16)
                for batch, length in _DECODE_SHAPES
            ),
            *(
                replace(case, batch=2, seq_len=16384, seq_len_q=4096, page_size=16)
                for case in (replace(_STEP, dtype="e4m3"), replace(_STEP, kv_dtype="e4m3"))
            ),
            *(replace(_SHORT_STEP, kv_dtype="e4m3", step=step, eager=True) for step in ("plain", "append")),
        ],
        _ALONE,
        _in_bf16,
        modes=("fwd",),
    ),
    "errors": Suite(
        "the error of each combination of types on a GPU", ERRORS, _combinations("cuda"), _ALONE, modes=("fwd",)
    ),
    "cpu_errors": Suite(
        "the error of each combination of types on the CPU",
        ERRORS,
        _combinations("cpu"),
        _ALONE,
        modes=("fwd",),
    ),
    "cpu_decode": Suite(
        "one query over contiguous and paged caches on the CPU, beside PyTorch",
        SERVING,
        [
            replace(_STEP, device="cpu", dtype=dtype, batch=batch, seq_len=32768 // batch, page_size=16)
            for dtype in ("fp32", "bf16")
            for batch in (1, 8, 64)
        ],
        partner=_contiguous,
        modes=("fwd",),
    ),
    "cpu": Suite(
        "full and causal attention and eight packed documents on the CPU, in fp32 and bf16, beside PyTorch",
        SPEED,
        [
            replace(_CPU, dtype=dtype, mask=mask, seq_len=length, d_head=dim)
            for dtype in ("fp32", "bf16")
            for mask, length in (("full", 2048), ("causal", 2048), ("causal", 4096), ("causal_document", 4096))
            for dim in (64, 128)
        ],
    ),
    "tuning": Suite(
        "what tw.tune takes, and what it gains",
        TUNING,
        [
            _GPU,
            replace(_GPU, mask="short_documents"),
            replace(_GPU, mask="window_1024", d_head=64),
            replace(_GPU, batch=1, seq_len=2048, n_heads=4),
            replace(_GPU, mask="causal_document", cuda_kernels="sm80"),
            replace(_STEP, batch=256, seq_len=1024, page_size=16),
            _SHORT_STEP,
        ],
        _ALONE,
    ),
    "model": Suite(
        "a training step of a Llama on packed documents, through Transformers, beside its sdpa and flex_attention",
        MODEL,
        [replace(_GPU, mask="causal_document", batch=1, n_heads=32, n_heads_kv=8)],
        tuple(IMPLEMENTATIONS),
        modes=("fwd_bwd",),
    ),
    "startup": Suite(
        "the time of tilewise's first calls, with an empty cache and with a warm one",
        STARTUP,
        [replace(_GPU, mask="causal_document")],
        _ALONE,
    ),
    "memory": Suite(
        "tilewise's working memory on a very long row of documents",
        MEMORY,
        [replace(_GPU, mask="causal_document", batch=1, seq_len=262144)],
        _ALONE,
    ),
}
