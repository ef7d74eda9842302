"""Score terms for the tests: seeded ones, and both passes under them."""

from typing import NamedTuple

import torch
from torch import Tensor

import tilewise as tw
from support.features import support_table
from support.targets import Inputs

DIFFERENTIABLE = ("bias", "sinks", "alpha", "delta")
EVERY_TERM = ("bias", "softcap", "alibi_slopes", "sinks", "gate", "dropout")


class Terms(NamedTuple):
    bias: Tensor | None = None
    sinks: Tensor | None = None
    alpha: Tensor | None = None
    delta: Tensor | None = None
    activation: str = "logsigmoid"
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    dropout: float = 0.0
    dropout_seed: int | Tensor | None = None

    @property
    def arguments(self):
        arguments = self._asdict()
        gate = [arguments.pop(name) for name in ("alpha", "delta", "activation")]
        return arguments | {"gate": None if self.alpha is None else tw.Gate(*gate)}

    @property
    def differentiable(self):
        return {name: getattr(self, name) for name in DIFFERENTIABLE if getattr(self, name) is not None}

    def to(self, device):
        return Terms(*(x.to(device) if isinstance(x, Tensor) else x for x in self))


class TermResults(NamedTuple):
    out: Tensor
    lse: Tensor
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    d_bias: Tensor | None = None
    d_sinks: Tensor | None = None
    d_alpha: Tensor | None = None
    d_delta: Tensor | None = None

    @property
    def present(self):
        return {name: x for name, x in self._asdict().items() if x is not None}


def random_terms(target, masks, names=EVERY_TERM, bias_shape=None, dtype=None, seed=0) -> Terms:
    """Each is strong enough that leaving it out would show. A None in `bias_shape` is that axis at its full size."""
    if names == EVERY_TERM and not support_table()[target.backend]["dropout"]:
        names = [name for name in names if name != "dropout"]  # or hardly any test of terms would run
    size, generator = masks.size, torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(masks.device, dtype or target.dtype)

    full = size.batch, size.heads, size.queries, size.keys
    bias_shape = [whole if given is None else given for given, whole in zip(bias_shape or full, full, strict=True)]
    terms = {
        "bias": {"bias": normal(*bias_shape)},
        "softcap": {"softcap": 2.5},
        "alibi_slopes": {"alibi_slopes": normal(masks.per_sequence.batch, size.heads).abs() / 50},
        "sinks": {"sinks": normal(size.heads) + 3},
        "gate": {
            "alpha": normal(size.batch, size.queries, size.heads) * 2,
            "delta": normal(size.batch, size.keys, size.kv_heads) * 2,
        },
        "dropout": {"dropout": 0.25, "dropout_seed": 1234 + seed},
    }
    return Terms(**{field: value for name in names for field, value in terms[name].items()})


def usual_dim(target):
    """On a GPU, that of the kernels which most tests share. Elsewhere a small one saves time."""
    return 128 if target.device == "cuda" else 24


def differentiate_terms(attend, inputs: Inputs, terms: Terms, only=None) -> TermResults:
    """Both passes of attend(q, k, v, terms) -> (out, lse). If `only` names some tensors, the rest need no gradient."""
    tensors = dict(zip("qkv", inputs, strict=False)) | terms.differentiable
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if only is None or name in only}
    tensors |= leaves
    out, lse = attend(*(tensors.pop(name) for name in "qkv"), terms._replace(**tensors))
    used = [(y, dy) for y, dy in ((out, inputs.d_out), (lse, inputs.d_lse)) if dy is not None]
    outputs, d_outputs = zip(*used, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), d_outputs, materialize_grads=True)
    names = [f"d_{name}" if name in DIFFERENTIABLE else f"d{name}" for name in leaves]
    return TermResults(out.detach(), lse.detach(), **dict(zip(names, gradients, strict=True)))


def run_terms(target, inputs: Inputs, terms: Terms, known, scale=None, only=None) -> TermResults:
    def attend(q, k, v, terms):
        return target.given(**known.layout, **terms.arguments).attend(q, k, v, known.mask, scale)

    return differentiate_terms(attend, inputs, terms, only)
