"""Gradients with float32 output, the compiler, and what a call's precision refuses."""

import itertools
import math

import pytest
import torch
from support.arguments import cases
from support.known_masks import Masks
from support.layouts import PackedMasks, Packing
from support.oracle import assert_accurate
from support.precision import (
    BF16,
    E4M3,
    FLOAT8,
    FP16,
    FP32,
    TABLE,
    USUAL,
    Expected,
    Stored,
    Types,
    assert_same_values,
    each_of,
)
from support.targets import CPU, CUDA, NATIVE, REFERENCE, Results, Size, differentiate, on
from support.term_oracle import assert_terms_accurate
from support.terms import random_terms, run_terms, usual_dim
from support.top_k import known_top_k, random_scores

import tilewise as tw
from tilewise import _terms

SIZE = Size(150, 203)
BESIDES_OUT = ("lse", "dq", "dk", "dv")
with_16_bits = on(REFERENCE.having(BF16), CPU.having(BF16), CPU.having(FP16), CUDA, CUDA.having(FP16))
with_bfloat16 = on(CPU.having(BF16), CUDA)


def with_wide_d_out(target, size, dim=None):
    dim = dim or usual_dim(target)
    return target.inputs(size, dim)._replace(d_out=target.having(FP32).inputs(size, dim).d_out)


def check_both_passes(target, results, inputs, masks, known):
    assert_accurate(results, inputs, known.visible, only=BESIDES_OUT)
    Expected(Stored(*inputs[:3], None, FP32, None), masks, known).check(target, results.out, results.lse)


@with_16_bits
@pytest.mark.parametrize("layout", ["batched", "packed"])
def test_gradients_with_float32_output(target, layout):
    device = target.device
    masks = (
        Masks(SIZE, device) if layout == "batched" else PackedMasks(Packing([140, 0, 5], [150, 9, 0], (3, 2)), device)
    )
    inputs, known = with_wide_d_out(target, masks.size), masks.causal()
    check_both_passes(
        target, target.given(**known.layout, out_dtype=FP32).run(inputs, known.mask), inputs, masks, known
    )


@with_bfloat16
@pytest.mark.parametrize("dim", [64, 96, 192, 20])
def test_gradients_at_other_head_dims_from_a_d_out_with_gaps(target, dim):
    masks = Masks(SIZE, target.device)
    inputs, known = with_wide_d_out(target, SIZE, dim), masks.causal()
    inputs = inputs._replace(d_out=inputs.d_out.repeat_interleave(2, dim=3)[..., ::2])
    check_both_passes(target, target.given(out_dtype=FP32).run(inputs, known.mask), inputs, masks, known)


@with_bfloat16
def test_gradients_of_terms_with_float32_output(target):
    masks = Masks(SIZE, target.device)
    inputs, terms, known = with_wide_d_out(target, SIZE), random_terms(target, masks), masks.causal()
    results = run_terms(target.given(out_dtype=FP32), inputs, terms, known)
    assert results.out.dtype == FP32
    assert_terms_accurate(results._replace(out=results.out.to(BF16)), inputs, terms, masks, known)


@with_bfloat16
@pytest.mark.any_family
def test_gradients_through_the_gather_with_float32_output(target):
    masks = Masks(Size(300, 560, batch=1), target.device)
    inputs, known = with_wide_d_out(target, masks.size), known_top_k(masks, random_scores(masks, 2), 40)
    check_both_passes(target, target.given(out_dtype=FP32).run(inputs, known.mask), inputs, masks, known)


@with_16_bits
def test_attention_backward_with_float32_output(target):
    masks = Masks(SIZE, target.device)
    inputs, known = with_wide_d_out(target, SIZE), masks.causal()
    out, lse = target.given(out_dtype=FP32).attend(*inputs[:3], known.mask)
    given = {"d_lse": inputs.d_lse, "mask": known.mask, "backend": target.backend}
    gradients = tw.attention_backward(inputs.d_out, *inputs[:3], out, lse, out_dtype=FP32, **given)
    check_both_passes(target, Results(out, lse, *gradients), inputs, masks, known)
    with pytest.raises(TypeError, match=r"d_out has dtype torch\.float32"):
        tw.attention_backward(inputs.d_out, *inputs[:3], out, lse, **given)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@on(CPU.having(BF16))
def test_float32_output_compiles_in_both_passes(target):
    masks, inputs = Masks(SIZE, "cpu"), with_wide_d_out(target, SIZE)
    attend = compiled(lambda q, k, v: tw.attention(q, k, v, out_dtype=FP32, return_lse=True))
    check_both_passes(target, differentiate(attend, inputs), inputs, masks, masks.no_mask())


@on(*NATIVE)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.any_family
def test_quantize_and_attention_compile(target, dynamic):
    def function(q, k, v, bias):
        (q8, of_q), (k8, _), (v8, of_v) = tw.quantize(q), tw.quantize(k, descale=0.02), tw.quantize(v)
        return tw.attention(q8, k8, v8, bias=bias, descale=(of_q, 0.02, of_v), out_dtype=E4M3, out_scale=of_v)

    arguments = *target.inputs(SIZE, usual_dim(target))[:3], torch.randn(1, 1, 1, 203).to(E4M3).to(target.device)
    assert_same_values(compiled(function, dynamic=dynamic)(*arguments), function(*arguments))


@each_of(USUAL)
@pytest.mark.parametrize("trained", ["q", "v", "sinks", "descale"])
@pytest.mark.any_family
def test_a_gradient_through_float8_is_refused(target, types, trained):
    stored = Stored.random(types, Masks(Size(3, 5), target.device), usual_dim(target))
    call = dict(zip("qkv", stored, strict=False)) | stored.arguments(target.device) | {"backend": target.backend}
    call["sinks"] = torch.zeros(4, device=target.device)
    (call["descale"][1] if trained == "descale" else call[trained]).requires_grad_()
    for backend in (target.backend, "auto"):
        with pytest.raises(tw.UnsupportedError, match=r"a gradient is needed, but .*float8.*torch\.no_grad"):
            tw.attention(**call | {"backend": backend})
    with torch.no_grad():
        out, lse = tw.attention(**call, return_lse=True)
    with pytest.raises(tw.UnsupportedError, match="float8"):
        tw.attention_backward(out, out=out, lse=lse, **call)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_quantize_does_not_hide_that_a_gradient_is_wanted(wrap):
    def function(x):
        x8, descale = tw.quantize(x)
        return tw.attention(x8, x8, x8, descale=(descale,) * 3)

    with pytest.raises(tw.UnsupportedError, match="float8"):
        wrap(function)(torch.randn(1, 5, 2, 8, requires_grad=True))


def test_every_other_combination_gets_the_list_of_valid_ones():
    dtypes, x = (FP32, BF16, FP16, *FLOAT8), torch.ones(1, 2, 1, 4)
    for q, k, v, out in itertools.product(dtypes, dtypes, dtypes, (*dtypes, torch.float64, torch.int8)):
        if k == v and Types(q, k, out) in TABLE:
            assert tw.attention(x.to(q), x.to(k), x.to(v), out_dtype=out).dtype == out
            continue
        with pytest.raises(TypeError, match=r"(?s)expected one of these combinations.*float32.*bfloat16.*float8_e5m2"):
            tw.attention(x.to(q), x.to(k), x.to(v), out_dtype=out)


def test_a_float8_bias_that_is_expanded_stays_a_view():
    bias = _terms._widened(torch.ones(1, 1, 1, 9, dtype=E4M3).expand(2, 4, 1000, 9))
    assert (bias.dtype, bias.shape, bias.untyped_storage().nbytes()) == (BF16, (2, 4, 1000, 9), 18)


@on(REFERENCE, CPU)
def test_a_negated_view_as_a_descale(target):
    stored = Stored.random(USUAL[1], Masks(Size(3, 5), "cpu"), 8)
    _, of_k, of_v = stored.descale
    negated = torch.complex(of_v, -of_v).conj().imag
    assert negated.is_neg()
    outs = [target.given(descale=(None, of_k, factor)).attend(*stored[:3])[0] for factor in (negated, of_v)]
    assert_same_values(*outs)


X8, X16 = (torch.ones(2, 3, 2, 8, dtype=dtype) for dtype in (E4M3, BF16))


@cases(
    ({"descale": 0.5}, TypeError, r"descale is of type float; expected \(q, k, v\)"),
    ({"descale": torch.ones(3)}, TypeError, "descale is a torch.float32 tensor"),
    ({"descale": (1, 1)}, ValueError, "descale has 2 entries"),
    ({"descale": ()}, ValueError, "descale has 0 entries"),
    ({"descale": (1, "1", 1)}, TypeError, "descale: k is of type str"),
    ({"descale": (True, 1, 1)}, TypeError, "descale: q is of type bool"),
    ({"descale": (1, 1, math.nan)}, ValueError, "descale: v is nan"),
    ({"descale": (1, 1e39, 1)}, ValueError, r"descale: k is 1e\+39"),
    ({"descale": (torch.ones(2, 2, dtype=BF16), 1, 1)}, TypeError, "descale: q has dtype bfloat16"),
    ({"descale": (1, torch.ones(3, 2), 1)}, ValueError, r"descale: k has shape \[3, 2\]"),
    ({"descale": (1, torch.ones(()), 1)}, ValueError, r"descale: k has shape \[\]"),
    ({"descale": (1, 1, torch.ones(1, 1, device="meta"))}, ValueError, "descale: v is on"),
    ({"descale": (1, torch.tensor([[1, math.inf]]), 1)}, ValueError, r"descale: k\[0, 1\] is inf"),
    ({"q": X16, "k": X16, "v": X16, "descale": (None, 2, None)}, ValueError, "descale is given, but"),
    ({"out_dtype": "float32"}, TypeError, "out_dtype is of type str"),
    ({"out_dtype": torch.complex64}, TypeError, "out_dtype has dtype torch.complex64"),
    ({"out_scale": 2}, ValueError, "out_scale is given, but"),
    ({"out_dtype": E4M3, "out_scale": 0}, ValueError, "out_scale is 0"),
    ({"out_dtype": E4M3, "out_scale": [1]}, TypeError, "out_scale is of type list"),
    ({"q": X16, "sinks": torch.ones(2, dtype=E4M3)}, TypeError, "sinks has dtype float8_e4m3fn"),
)
def test_bad_arguments(bad, error, message):
    with pytest.raises(error, match=message):
        tw.attention(**{"q": X8, "k": X8, "v": X8} | bad)


@cases(
    ({"descale": None}, ValueError, "descale is absent"),
    ({"descale": (1, None)}, ValueError, "since v has dtype bfloat16"),
    ({"descale": (1, 1, 1)}, ValueError, r"descale has 3 entries; expected \(k, v\)"),
    ({"descale": (0, 1)}, ValueError, "descale: k is 0"),
    ({"descale": (1, torch.ones(2, 3))}, ValueError, r"descale: v has shape \[2, 3\]"),
    ({"descale": (torch.ones(1, 1, requires_grad=True), 1)}, ValueError, "descale: k requires a gradient"),
    ({"k": X8, "v": X8}, ValueError, "descale is given, but k has its cache's dtype"),
)
def test_bad_arguments_of_append_kv(bad, error, message):
    call = {"k_cache": X8.clone(), "v_cache": X8.clone(), "k": X16, "v": X16, "kv_lengths": torch.tensor([0, 0])}
    with pytest.raises(error, match=message):
        tw.append_kv(**call | {"descale": (1, 1)} | bad)
