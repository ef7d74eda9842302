"""Tiny random Transformers models, and their comparison with the same weights under eager attention."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

transformers = pytest.importorskip("transformers")

import tilewise.integrations.transformers  # noqa: E402, F401

WORDS = 64
WINDOW = 4
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large enough for attention to matter
    "pad_token_id": 0,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": 16, "bos_token_id": None, "eos_token_id": None}
_WINDOWED = {**_DECODER, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SETTINGS = {
    "llama": _DECODER,
    "qwen3": _DECODER,
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9, "tie_word_embeddings": False},
    # Every expert serves every token, so that rounding cannot change the routing.
    "gpt_oss": {**_WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {**_DECODER, "attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 48},
    "bert": {**_SIZES, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "modernbert": {**_SIZES, "local_attention": 6, "global_attn_every_n_layers": 2},
    "t5": {
        "vocab_size": WORDS,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "dropout_rate": 0,
    },
    "bloom": {"vocab_size": WORDS, "hidden_size": 32, "n_layer": 1, "n_head": 4},
}
_HEADS = {"bert": "MaskedLM", "modernbert": "MaskedLM", "t5": "Seq2SeqLM"}


def tiny(kind, target, implementation="tilewise", **settings):
    """The weights depend on the kind alone, and bfloat16 holds them exactly."""
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_SETTINGS[kind]) | settings)
    torch.manual_seed(0)
    build = getattr(transformers, f"AutoModelFor{_HEADS.get(kind, 'CausalLM')}").from_config
    model = build(config, attn_implementation=implementation, experts_implementation="eager")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(target.dtype)
    return model.to(target.device)


def random_tokens(target, *shape):
    return torch.randint(1, WORDS, shape, generator=torch.Generator().manual_seed(1)).to(target.device)


def logits_and_gradients(model, forward):
    """`forward(model)` returns the logits that count."""
    logits = forward(model).float()
    d_logits = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    logits.backward(d_logits.to(logits.device))
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    named = {name: x.grad for name, x in model.named_parameters() if "sinks" in name or "attention_bias" in name}
    model.zero_grad()
    return {"logits": logits.detach(), "gradients": torch.cat(gradients), **named}


def assert_like_eager(kind, target, found, measure, **settings):
    """`measure(model)` gives what `found` has. In 16 bits, eager attention's own error sets the tolerance."""
    exact = measure(tiny(kind, target.having(torch.float32), "eager", **settings))
    plain = exact if target.dtype == torch.float32 else measure(tiny(kind, target, "eager", **settings))
    assert found.keys() == exact.keys()
    for name, expected in exact.items():
        ours, theirs = (float((x[name].float() - expected).norm() / expected.norm()) for x in (found, plain))
        assert ours <= 3 * theirs + max(1e-4, 2 * torch.finfo(target.dtype).eps), name


def assert_trains_like_eager(kind, target, forward, eager_forward=None, **settings):
    found = logits_and_gradients(tiny(kind, target, **settings), forward)
    assert_like_eager(
        kind, target, found, lambda model: logits_and_gradients(model, eager_forward or forward), **settings
    )


class LargestTensor(TorchDispatchMode):
    """Counts the elements of the largest result of any operator that is at least a matrix."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.dim() > 1]
        self.elements = max([self.elements, *sizes])
        return result
