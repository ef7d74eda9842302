"""The support table in docs/backends.md, and what each of its rows means."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import tilewise as tw

_PAGE = Path(__file__).parents[3] / "docs" / "backends.md"
_LENGTH = 8


class Feature(NamedTuple):
    example: Callable  # of a target: all arguments of a call that has this feature, and no other that anyone refuses
    is_in: Callable  # of the Call that a back end is asked about


def _call(target, dtype=None, dim=32, gradient=False, **arguments):
    q, k, v = (
        torch.ones(2, _LENGTH, heads, dim, device=target.device).to(dtype or target.dtype) for heads in (4, 2, 2)
    )
    return {"q": q.requires_grad_(gradient), "k": k, "v": v, **arguments}


def _integers(target, values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def _gate(target, **settings):
    return tw.Gate(*(torch.ones(2, _LENGTH, heads, device=target.device) for heads in (4, 2)), **settings)


def _packed(target):
    starts = _integers(target, [0, 3, _LENGTH])
    tensors = {name: x[0] for name, x in _call(target, gradient=True).items()}
    return tensors | {"cu_seqlens_q": starts, "cu_seqlens_k": starts}


def _terms(target):
    bias, sinks = (torch.ones(shape, device=target.device, requires_grad=True) for shape in ((1, 4, 1, _LENGTH), 4))
    return _call(target, bias=bias, softcap=9.0, alibi_slopes=sinks.detach(), sinks=sinks, gate=_gate(target))


def _dtypes(*dtypes):
    return Feature(lambda target: _call(target, dtypes[0]), lambda call: call.k.dtype in dtypes)


def _widest(call):
    return max(call.q.shape[3], call.v.shape[3])


def _is_beyond_latent(call):
    return call.q.shape[3] > 576 or call.v.shape[3] > 512


FEATURES = {
    "bf16 and fp16": _dtypes(torch.bfloat16, torch.float16),
    "fp32": _dtypes(torch.float32),
    "fp64": _dtypes(torch.float64),
    "fp8": _dtypes(torch.float8_e4m3fn, torch.float8_e5m2),
    "fp32 output from 16 bits": Feature(
        lambda target: _call(target, torch.bfloat16, out_dtype=torch.float32),
        lambda call: call.q.dtype.itemsize == 2 and call.precision.out_dtype == torch.float32,
    ),
    "head dims from 1 to 256": Feature(
        lambda target: _call(target, dim=256, gradient=True), lambda call: _widest(call) <= 256
    ),
    "`D` to 576 and `Dv` to 512, without gradients": Feature(
        lambda target: _call(target, dim=257),
        lambda call: _widest(call) > 256 and not (call.needs_backward or _is_beyond_latent(call)),
    ),
    "other head dims": Feature(
        lambda target: _call(target, dim=257, gradient=True),
        lambda call: _is_beyond_latent(call) or (_widest(call) > 256 and call.needs_backward),
    ),
    "every mask": Feature(
        lambda target: _call(
            target, gradient=True, mask=tw.causal() & tw.documents(_integers(target, [[0] * _LENGTH]))
        ),
        lambda call: call.mask is not None,
    ),
    "packed sequences": Feature(_packed, lambda call: len(call.layout.cu_seqlens) == 2),
    "slices": Feature(lambda target: _call(target, gradient=True, q_offset=3), lambda call: bool(call.layout.offsets)),
    "`kv_lengths`": Feature(
        lambda target: _call(target, gradient=True, kv_lengths=_integers(target, [3, 5])),
        lambda call: call.layout.kv_lengths is not None,
    ),
    "`page_table`": Feature(
        lambda target: _call(target, page_table=_integers(target, [[1], [0]])),
        lambda call: call.layout.page_table is not None,
    ),
    "`kv_indices`": Feature(
        lambda target: _call(target, gradient=True, kv_indices=_integers(target, [[[[1, 4]]]])),
        lambda call: call.layout.kv_indices is not None,
    ),
    "bias, softcap, ALiBi, sinks and gates": Feature(
        _terms, lambda call: any(term is not None for term in (*call.terms[:5], call.terms.softcap))
    ),
    "`skip_threshold`": Feature(
        lambda target: _call(target, skip_threshold=0.1), lambda call: call.terms.skip_threshold is not None
    ),
    "a gate's threshold": Feature(
        lambda target: _call(target, gate=_gate(target, threshold=0.1)),
        lambda call: call.terms.gate_threshold is not None,
    ),
    "dropout": Feature(lambda target: _call(target, dropout=0.1), lambda call: call.terms.dropout > 0),
    "`deterministic`": Feature(
        lambda target: _call(target, gradient=True, deterministic=True), lambda call: call.deterministic
    ),
}


@functools.cache
def support_table():
    """{back end: {feature: whether it is served}}"""
    section = _PAGE.read_text().split("## What each serves")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    header, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        name.strip("`"): {row[0]: {"yes": True, "no": False}[row[column]] for row in rows}
        for column, name in enumerate(header[1:], start=1)
    }


def documented_refusals(backend, call):
    """The features of the call that the table denies to this back end."""
    return [
        name for name, is_served in support_table()[backend].items() if not is_served and FEATURES[name].is_in(call)
    ]
