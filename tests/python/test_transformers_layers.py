"""The two functions that are registered with Transformers, called as a model calls them."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from support.models import transformers
from support.targets import CPU, NATIVE, Size, on

import tilewise as tw
from tilewise.integrations.transformers import attention_forward, layer_mask

pytestmark = pytest.mark.any_family

hf = transformers.masking_utils
KEYS = 140


def functions(device):
    """Each with whether it must be recognized."""
    position = torch.arange(KEYS + 20, device=device).expand(2, -1)
    documents = (position + torch.tensor([[0], [9]], device=device)) // 50
    images = torch.where(position % 30 < 12, position // 30, -1)
    causal, packed = hf.causal_mask_function, hf.packed_sequence_mask_function(documents)
    return {
        "full": (hf.bidirectional_mask_function, True),
        "causal": (causal, True),
        "window": (hf.sliding_window_causal_mask_function(4), True),
        "empty_window": (hf.sliding_window_causal_mask_function(0), True),
        "two_sided": (hf.sliding_window_bidirectional_mask_function(3), True),
        "chunks": (hf.chunked_causal_mask_function(8, torch.tensor([0, 3], device=device)), True),
        "images_in_documents": (hf.and_masks(hf.or_masks(causal, hf.blockwise_overlay(images)), packed), True),
        "dilated": (hf.and_masks(causal, lambda b, h, i, j: (i - j) % 3 == 0), False),
        "prefix": (hf.or_masks(causal, lambda b, h, i, j: documents[b, j] < 1), False),
        "by_head": (hf.and_masks(causal, lambda b, h, i, j: j % 2 == h), False),
        "by_position_ids": (lambda b, h, i, j: (position % 50)[b, j] <= (position % 50)[b, i], False),
    }


# Queries, the first one's position, the first key's, and whether the first of those is in a tensor.
PLACES = {
    "whole": (KEYS, 0, 0, False),
    "step": (1, KEYS + 9, 10, False),
    "chunk": (5, KEYS + 5, 10, False),
    "spare_slots": (5, 60, 0, False),
    "static_step": (1, 60, 0, True),
    "static_chunk": (5, 60, 0, True),
    "beyond_the_keys": (5, KEYS + 3, 0, False),
}


def visible_keys(target, mask, queries):
    """With q = 0 and one-hot values, the output shows which keys have weight."""
    q, k = (torch.zeros(2, 2, n, 8, dtype=target.dtype, device=target.device) for n in (queries, KEYS))
    v = torch.eye(KEYS, dtype=target.dtype, device=target.device).expand(2, 2, -1, -1)
    return attention_forward(None, q, k, v, mask)[0].transpose(1, 2) > 0


def check_function(target, name, place, is_padded):
    function, _ = functions(target.device)[name]
    queries, first_query, first_key, in_tensor = PLACES[place]
    offset = torch.tensor(first_query, device=target.device) if in_tensor else first_query
    keep = (torch.arange(2 * (KEYS - 3), device=target.device) % 7 > 0).view(2, -1) if is_padded else None
    arguments = {"batch_size": 2, "q_length": queries, "kv_length": KEYS, "q_offset": offset, "kv_offset": first_key}
    arguments |= {"mask_function": function, "attention_mask": keep, "device": target.device}
    expected = hf.sdpa_mask(**arguments, allow_is_causal_skip=False)
    mask = layer_mask(**arguments)
    offset += queries  # as a static cache does, in place, before the layer attends
    assert visible_keys(target, mask, queries).equal(expected.expand(-1, 2, -1, -1))


@on(CPU)
@pytest.mark.parametrize("name", functions("cpu"))
def test_a_function_hides_what_it_does_for_sdpa(target, name):
    for place in PLACES:
        for is_padded in (False, True):
            check_function(target, name, place, is_padded)


@on(*NATIVE)
def test_an_unknown_function_over_a_static_cache(target):
    check_function(target, "prefix", "static_chunk", is_padded=True)


@on(CPU)
@pytest.mark.parametrize("name", functions("cpu"))
def test_only_unknown_functions_are_evaluated_everywhere(target, name, monkeypatch):
    calls, from_function = [], tw.from_function
    monkeypatch.setattr(tw, "from_function", lambda f: calls.append(f) or from_function(f))
    check_function(target, name, "whole", is_padded=True)
    assert len(calls) == (not functions("cpu")[name][1])


@on(CPU)
def test_an_overlay_compiles(target):
    torch.compiler.reset()
    function, _ = functions("cpu")["dilated"]

    @torch.compile(fullgraph=True, backend="eager")
    def attend(x):
        return attention_forward(None, x, x, x, layer_mask(2, 9, 9, mask_function=function, use_vmap=True))[0]

    x = torch.randn(2, 2, 9, 8)
    keep = hf.sdpa_mask(2, 9, 9, mask_function=function, allow_is_causal_skip=False)
    torch.testing.assert_close(
        attend(x), torch.nn.functional.scaled_dot_product_attention(x, x, x, keep).transpose(1, 2)
    )


def attend(module, inputs, mask=None, **keywords):
    return attention_forward(module, *(x.transpose(1, 2) for x in inputs[:3]), mask, **keywords)[0]


def plain_attention(inputs, keep, sinks=None):
    q, k, v = (x.transpose(1, 2).double() for x in inputs[:3])
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~keep, -torch.inf)
    weights = scores.softmax(-1) if sinks is None else torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (weights @ v).transpose(1, 2).float()


@pytest.mark.parametrize(
    ("attributes", "keywords", "left", "right"),
    [
        ({}, {}, 99, 99),
        ({"is_causal": True}, {}, 99, 0),
        ({"is_causal": True}, {"is_causal": False}, 99, 99),
        ({"is_causal": False}, {"is_causal": True, "sliding_window": 4}, 3, 0),
        ({}, {"sliding_window": 4}, 3, 3),
        ({}, {"sliding_window": (4, 2)}, 4, 2),
    ],
)
def test_a_layer_without_a_mask(attributes, keywords, left, right):
    inputs = CPU.inputs(Size(12, 12, kv_heads=4), 8)
    distance = torch.arange(12)[:, None] - torch.arange(12)
    expected = plain_attention(inputs, (distance <= left) & (-distance <= right))
    torch.testing.assert_close(attend(SimpleNamespace(**attributes), inputs, **keywords), expected)


@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, 1, 10, dtype=torch.bool), torch.zeros(6, 10)])
def test_packed_cross_attention_with_a_sink_for_each_query(mask):
    inputs, sinks = CPU.inputs(Size(6, 10, kv_heads=4), 8), torch.randn(2, 4, 6, 1)
    lengths = {"cu_seq_lens_q": torch.tensor([0, 2, 6, 12]), "cu_seq_lens_k": torch.tensor([0, 7, 10, 20])}
    keep = torch.ones(2, 1, 6, 10, dtype=torch.bool)
    keep[0, :, :2, 7:] = keep[0, :, 2:, :7] = False
    torch.testing.assert_close(attend(None, inputs, mask, sinks=sinks, **lengths), plain_attention(inputs, keep, sinks))


def test_learned_queries_serve_the_whole_batch():
    inputs = CPU.inputs(Size(6, 10, kv_heads=4), 8)
    inputs = inputs._replace(q=inputs.q[:1])
    torch.testing.assert_close(attend(None, inputs), plain_attention(inputs, torch.tensor(True)))


def test_a_mask_for_other_tokens_is_an_error():
    inputs, ends = CPU.inputs(Size(6, 10), 8), torch.tensor([0, 12])
    with pytest.raises(ValueError, match="made for 6 queries and 6 keys; expected the layer's 6 and 10"):
        attend(None, inputs, layer_mask(2, 6, 6))
    with pytest.raises(ValueError, match="cu_seq_lens_q is given with a cache"):
        attend(None, inputs, layer_mask(2, 6, 10, q_offset=4), cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    with pytest.raises(tw.UnsupportedError, match="does not support indices"):
        attend(None, inputs, indices=torch.zeros(2, 6, 1, dtype=torch.long))


def test_an_old_release_is_named_at_import(monkeypatch):
    monkeypatch.setattr(hf, "sdpa_mask", lambda batch_size, cache_position, kv_length: None)
    with pytest.raises(ImportError, match=r"expected 5\.17"):
        runpy.run_path(tw.integrations._layer_mask.__file__)
