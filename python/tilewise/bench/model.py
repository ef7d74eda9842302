"""A training step of a Llama-shaped model on packed documents, through Hugging Face Transformers."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewise.bench.case import Case
from tilewise.bench.comparing import with_ratios
from tilewise.bench.families import PACKABLE_FAMILIES, family
from tilewise.bench.job import Job, Measurement
from tilewise.bench.memory import peak_bytes
from tilewise.bench.passes import Outputs
from tilewise.bench.precision import DTYPES
from tilewise.bench.reference import WrongResultError
from tilewise.bench.results import Row
from tilewise.bench.timing import wall_times
from tilewise.bench.verdicts import not_timed

IMPLEMENTATIONS = {"tilewise": "tilewise", "sdpa": "sdpa", "flex": "flex_attention"}
_LAYERS = 4
# Relative to sdpa's, in 16 bits. A random model's loss hardly depends on its attention, but this gradient does.
_TOLERANCES = {"loss": 1e-3, "gradient": 0.1}
_SETTINGS = ("device", "dtype", "mask", "batch", "seq_len", "n_heads", "n_heads_kv", "d_head")


def _rows(cases: Sequence[Case], job: Job) -> Iterator[Row]:
    [case] = cases
    if conflict := _conflict(case, job):
        raise NotImplementedError(conflict)
    model, batch = _model(case), _batch(case)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    expected = _step(model, batch, "sdpa")

    rows: dict[str, Row] = {}
    steps: dict[str, Callable[[], Outputs]] = {}
    checks: dict[str, dict[str, float]] = {}
    for name in job.providers(case):
        try:
            if name == "flex":
                _compile_block_mask(model, batch)
            step = partial(_step, model, batch, IMPLEMENTATIONS[name])
            checks[name], steps[name] = _check(step(), expected), step
        except Exception as error:  # a peer may fail in any way, and the others still deserve their turn
            rows[name] = not_timed(case, "fwd_bwd", name, error)
    peaks = {name: weights + peak_bytes(step, case.device)[1] for name, step in steps.items()}
    for name, timing in wall_times(steps, case.device, job.turn_ms).items():
        rows[name] = Row(case, "fwd_bwd", name, checks[name] | timing._asdict() | {"peak_mb": peaks[name] / 1e6})
    return with_ratios([rows[name] for name in job.providers(case)], job.baseline)


def _conflict(case: Case, job: Job) -> str | None:
    for field in dataclasses.fields(case):
        if field.name not in _SETTINGS and getattr(case, field.name):
            return f"--{field.name.replace('_', '-')} is set; expected only flags that a model has a setting for"
    if case.mask not in PACKABLE_FAMILIES:
        return f"--mask is {case.mask}; expected one of {', '.join(PACKABLE_FAMILIES)}"
    if list(job.modes) != ["fwd_bwd"]:
        return f"--mode is {' '.join(job.modes)}; expected fwd_bwd"
    if not set(job.providers(case)) <= set(IMPLEMENTATIONS):
        return f"--only is {' '.join(job.providers(case))}; expected some of {', '.join(IMPLEMENTATIONS)}"
    return None


def _model(case: Case) -> Any:
    """With 32 heads on 8 of dim 128, its layers are those of Llama 3 8B, and it has 32,768 words."""
    import transformers  # late, because it is optional

    import tilewise.integrations.transformers  # noqa: F401

    width = case.n_heads * case.d_head
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=_LAYERS,
        num_attention_heads=case.n_heads,
        num_key_value_heads=case.kv_heads,
        max_position_embeddings=case.seq_len,
        initializer_range=width**-0.5,
    )
    torch.manual_seed(0)
    with torch.device(case.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[case.dtype]).train()


def _batch(case: Case) -> dict[str, Tensor]:
    lengths = family(case.mask, case.seq_len, case.device).lengths
    assert lengths is not None
    positions = torch.cat([torch.arange(length) for length in lengths.tolist()]).repeat(case.batch, 1)
    tokens = torch.randint(case.n_heads * case.d_head, positions.shape, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
    return {name: tensor.to(case.device) for name, tensor in batch.items()}


def _step(model: Any, batch: dict[str, Tensor], implementation: str) -> Outputs:
    model.config._attn_implementation = implementation
    try:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        return {"loss": loss.detach(), "gradient": model.model.layers[0].self_attn.q_proj.weight.grad}
    finally:
        model.zero_grad()


def _compile_block_mask(model: Any, batch: dict[str, Tensor]) -> None:
    """Inductor would unroll the mask's four sorts into kernels that take minutes to compile, at 16,384 tokens.

    Without persistent reductions it calls PyTorch's sort, and later steps reuse that code. FlexAttention's forward
    kernel does not depend on the setting, and its backward pass is compiled later, without it.
    """
    from torch._inductor import config  # late, because it takes a second

    # After a suite that gave FlexAttention other lengths, Dynamo would compile it for dynamic ones.
    torch.compiler.reset()
    model.config._attn_implementation = IMPLEMENTATIONS["flex"]
    with config.patch({"triton.persistent_reductions": False}):
        model(**batch, use_cache=False)


def _check(found: Outputs, expected: Outputs) -> dict[str, float]:
    errors = {name: float((found[name].float() - x).norm() / x.float().norm()) for name, x in expected.items()}
    for name, error in errors.items():
        if not error <= _TOLERANCES[name]:
            raise WrongResultError(f"the {name} differs from sdpa's by {error:.1e} of it")
    return {"loss": float(found["loss"]), "gradient_error": errors["gradient"]}


MODEL = Measurement(
    _rows,
    ("loss", "gradient_error", "ms", "spread", "speedup", "relative_time", "peak_mb"),
    "ms",
    f"Forward, loss and backward of {_LAYERS} layers, with the host's time. Peak MB includes weights.\n"
    "The loss, and the gradient of the first layer's query weights, are checked against sdpa's.",
    has_peers=True,
)
