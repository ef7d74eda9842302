"""A training step of a Llama-shaped model on packed documents, through Hugging Face Transformers."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewise.bench.case import Case
from tilewise.bench.families import PACKABLE_FAMILIES, family
from tilewise.bench.job import Job
from tilewise.bench.memory import peak_bytes
from tilewise.bench.passes import Results
from tilewise.bench.precision import DTYPES
from tilewise.bench.reference import WrongResultError
from tilewise.bench.report import Table, reason
from tilewise.bench.timing import median_wall_milliseconds_in_turns

IMPLEMENTATIONS = {"tilewise": "tilewise", "sdpa": "sdpa", "flex": "flex_attention"}
_LAYERS = 4
# Relative to sdpa's, in 16 bits. A random model's loss hardly depends on its attention, but this gradient does.
_TOLERANCES = {"loss": 1e-3, "gradient": 0.1}
_SETTINGS = ("device", "dtype", "mask", "batch", "seq_len", "n_heads", "n_heads_kv", "d_head")


def measure_model(job: Job) -> bool:
    print(f"Forward, loss and backward of {_LAYERS} layers, with the host's time. Peak MB includes weights.")
    print("The loss, and the gradient of the first layer's query weights, are checked against sdpa's.")
    table = Table("provider", "loss", "gradient error", "ms", "time", "peak MB", "more MB")
    verdicts = [_compare(case, job, table) for case in job.cases]
    return all(verdicts)


def _compare(case: Case, job: Job, table: Table) -> bool:
    if conflict := _conflict(case, job):
        table.row(case, "", f"FAILED: {conflict}")
        return False
    model, batch = _model(case), _batch(case)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    expected = _step(model, batch, "sdpa")

    passed = True
    steps: dict[str, Callable[[], Results]] = {}
    checks: dict[str, tuple[str, str]] = {}
    for name in job.providers(case):
        try:
            step = partial(_step, model, batch, IMPLEMENTATIONS[name])
            checks[name], steps[name] = _check(step(), expected), step
        except Exception as error:  # a peer may fail in any way, and the others still deserve their turn
            passed &= name != "tilewise"
            table.row(case, "fwd_bwd", name, f"{'FAILED' if name == 'tilewise' else 'skipped'}: {reason(error)}")
    peaks = {name: weights + peak_bytes(step, case.device)[1] for name, step in steps.items()}
    times = median_wall_milliseconds_in_turns(steps, case.device)
    for name, ms in times.items():
        first = next(iter(times))
        memory = f"{peaks[name] / 1e6:.2f}", f"{(peaks[name] - peaks[first]) / 1e6:+.2f}"
        table.row(case, "fwd_bwd", name, *checks[name], f"{ms:.1f}", f"{ms / times[first]:.3f}x", *memory)
    return passed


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


def _step(model: Any, batch: dict[str, Tensor], implementation: str) -> Results:
    model.config._attn_implementation = implementation
    try:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        return {"loss": loss.detach(), "gradient": model.model.layers[0].self_attn.q_proj.weight.grad}
    finally:
        model.zero_grad()


def _check(found: Results, expected: Results) -> tuple[str, str]:
    """The cells for the loss and for the gradient's error."""
    errors = {name: float((found[name].float() - x).norm() / x.float().norm()) for name, x in expected.items()}
    for name, error in errors.items():
        if not error <= _TOLERANCES[name]:
            raise WrongResultError(f"the {name} differs from sdpa's by {error:.1e} of it")
    return f"{float(found['loss']):.4f}", f"{errors['gradient']:.1e}"
