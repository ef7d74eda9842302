"""tw.nn.DynamicMaskAttention, and its cache."""

import itertools
import math

import pytest
import torch
from support.known_masks import Masks
from support.targets import CPU, NATIVE, Size, on
from support.terms import usual_dim
from support.top_k import known_top_k
from torch.nn.functional import scaled_dot_product_attention, softplus

import tilewise as tw

pytestmark = pytest.mark.any_family

SIZE, BUDGET = Size(60, 60), 9


def layer_and_inputs(target):
    torch.manual_seed(0)
    layer = tw.nn.DynamicMaskAttention(2, usual_dim(target), BUDGET, device=target.device, dtype=target.dtype)
    torch.nn.init.uniform_(layer.A, 0.5, 2)
    return layer, *target.inputs(SIZE, usual_dim(target))[:3]


def assert_close(got, want):
    tolerance = 2e-2 if got.dtype.itemsize == 2 else 2e-5
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@on(CPU)
def test_it_is_the_formula_and_every_parameter_learns(target):
    layer, *qkv = layer_and_inputs(target)
    q, k, v = (x.requires_grad_() for x in qkv)
    scores = (layer.A * softplus(layer.proj(v.flatten(2)))).mT
    visible = known_top_k(Masks(SIZE, "cpu"), scores, BUDGET).visible
    bias = scores.repeat_interleave(2, dim=1)[:, :, None].masked_fill(~visible, -math.inf)
    plain = scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), bias, scale=0.3, enable_gqa=True)
    outs = layer(q, k, v, scale=0.3), plain.transpose(1, 2)
    assert_close(*outs)
    for got, want in zip(
        *(torch.autograd.grad(out.sin().sum(), [*qkv, *layer.parameters()]) for out in outs), strict=True
    ):
        assert want.any()
        assert_close(got, want)


@pytest.mark.parametrize(
    "cuts", [[0, *range(30, 61)], range(61), [0, 4, 25, 26, 60]], ids=["prompt", "singly", "pieces"]
)
@on(*NATIVE)
@torch.no_grad()
def test_decoding_gives_what_prefill_gave(target, cuts):
    layer, q, k, v = layer_and_inputs(target)
    v = v[:, torch.arange(60) % 7]  # a repeated token repeats its value, and so its score
    keep = torch.arange(60, device=target.device) >= torch.tensor([[0], [12]], device=target.device)
    cache, outs = tw.nn.DynamicMaskCache(), []
    for new in itertools.starmap(slice, itertools.pairwise(cuts)):
        outs.append(layer(q[:, new], k[:, new], v[:, new], keep=keep[:, new], cache=cache))
        assert (cache.length, cache.held[0].shape[1]) == (new.stop, min(new.stop, BUDGET))
    assert_close(torch.cat(outs, 1), layer(q, k, v, keep=keep))


@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
@on(*NATIVE)
@torch.no_grad()
def test_decoding_from_pages_gives_what_prefill_gave(target, packed):
    if target.device == "cuda" and not packed:
        pytest.skip("it differs only on the host, and would cost two more compiles")
    layer, q, k, v = layer_and_inputs(target)
    v = v[:, torch.arange(60) % 7]
    k_cache, v_cache = k.new_full((2, 8, 16, *k.shape[2:]), math.nan)
    scores = k.new_full((2, 2, 64), math.nan, dtype=torch.float32)
    table, outs = torch.tensor([[5, 0, 7, 2], [1, 6, 3, 4]], device=target.device), []
    for begin, end in itertools.pairwise([0, 25, 26, 30, *range(50, 61)]):
        new = [x[:, begin:end].flatten(0, int(packed)) for x in (q, k, v)]
        starts = torch.arange(3, device=target.device) * (end - begin) if packed else None
        lengths = torch.full((2,), begin, device=target.device)
        layer.append(k_cache, v_cache, scores, *new[1:], lengths, table, starts)
        layout = {"kv_lengths": lengths + (end - begin), "page_table": table, "cu_seqlens": starts}
        outs.append(layer(new[0], k_cache, v_cache, scores=scores, **layout).view_as(q[:, begin:end]))
    assert_close(torch.cat(outs, 1), layer(q, k, v))


@on(CPU)
def test_padding_documents_and_packing_leave_a_sequence_as_if_alone(target):
    layer, q, k, v = layer_and_inputs(target)
    alone, is_own = layer(q[:, 25:], k[:, 25:], v[:, 25:]), (torch.arange(60) >= 25).expand(2, 60)
    assert_close(layer(q, k, v, keep=is_own)[:, 25:], alone)
    assert_close(layer(q, k, v, documents=is_own.int())[:, 25:], alone)
    assert_close(layer(q[0], k[0], v[0], cu_seqlens=torch.tensor([0, 25, 60]))[25:], alone[0])


@on(CPU)
def test_it_compiles_and_runs_under_autocast(target):
    torch.compiler.reset()
    layer, *qkv = layer_and_inputs(target)
    outs = [attend(*qkv) for attend in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sum(), layer.proj.weight)[0] for out in outs))
    halves = [x.bfloat16() for x in qkv]
    with torch.autocast("cpu"):
        mixed = layer(*halves)
    assert mixed.equal(layer(*halves))


@on(CPU)
def test_bad_arguments_leave_the_cache_as_it_was(target):
    layer, q, k, v = layer_and_inputs(target)
    cache = tw.nn.DynamicMaskCache()
    layer(q, k, v, cache=cache)
    held = cache.held
    for changes, error, message in [
        ({"v": v[..., :5]}, ValueError, r"v has shape \[2, 60, 2, 5\]; expected \[B, Sk, 2, 24\]"),
        ({"v": v.long()}, TypeError, "v is a torch.int64 tensor; expected floats"),
        ({"k": k[:1]}, ValueError, r"k, to follow the cache, has shape \[1, 60, 2, 24\]; expected \[2, 60, 2, 24\]"),
        ({"k": k[:, :5], "v": v[:, :5]}, ValueError, "q has 60 tokens and k 5"),
        ({"q": q[..., :5]}, ValueError, "k has shape"),
        ({"keep": torch.ones(2, 60)}, TypeError, "keep has dtype torch.float32; expected torch.bool"),
        ({"documents": torch.ones(2, 60).int()}, ValueError, "cache is given with documents"),
        ({"kv_lengths": torch.tensor([5, 5])}, ValueError, "expected one kind of cache"),
        ({"kv_lengths": torch.tensor([5, 5]), "cache": None}, ValueError, "scores is None with kv_lengths"),
        ({"scores": torch.ones(2, 60), "cache": None}, ValueError, r"scores has shape \[2, 60\]; expected \[B, 2"),
        ({"cache": {}}, TypeError, "cache is of type dict"),
    ]:
        with pytest.raises(error, match=message):
            layer(**{"q": q, "k": k, "v": v, "cache": cache} | changes)
    assert (cache.length, cache.held is held) == (60, True)
    with pytest.raises(ValueError, match="budget is 0; expected 1 or more"):
        tw.nn.DynamicMaskAttention(2, 8, 0)


def test_training_scores_may_exceed_the_range_of_float16():
    layer, v = tw.nn.DynamicMaskAttention(1, 1, BUDGET, dtype=torch.float16), torch.full((1, 1, 1, 1), 2.0**14).half()
    layer.load_state_dict({"A": torch.tensor([8.0]), "proj.weight": torch.ones(1, 1), "proj.bias": torch.zeros(1)})
    assert layer.scores(v).item() == 2.0**17


def test_importing_everything_leaves_torch_nn_in_place():
    names = {"nn": torch.nn}
    exec("from tilewise import *", names)
    assert names["nn"] is torch.nn
