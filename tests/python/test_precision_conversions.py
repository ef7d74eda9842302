"""The kernels' conversions from and to float8 against PyTorch's, and `quantize`."""

import math

import pytest
import torch
from support.arguments import cases
from support.precision import (
    BF16,
    E4M3,
    FP16,
    FP32,
    assert_same_values,
    each_float8,
    every_value,
    name_of,
    rounding_boundaries,
    saturated,
)
from support.targets import NATIVE, on
from support.terms import usual_dim

import tilewise as tw

each_query_count = pytest.mark.parametrize("queries", [1, 70])
each_query_type = pytest.mark.parametrize("q_dtype", [None, BF16, FP16], ids=["float8", "bfloat16", "float16"])
shared_code = pytest.mark.any_family


def attend_to_one_key(target, q, k, v, queries, **arguments):
    """The tensors are [B, heads, dim]. Every query of a head is the same."""
    q, k, v = (x[:, None].to(target.device) for x in (q, k, v))
    q = q.expand(-1, queries, -1, -1).contiguous()
    out, lse = target.given(**{"out_dtype": FP32} | arguments).attend(q, k, v, scale=1)
    return out.cpu(), lse.cpu()


@each_float8
@each_query_type
@each_query_count
def test_every_value_of_v_is_read(target, dtype, q_dtype, queries):
    v = every_value(dtype).view(2, 1, 128)
    out, _ = attend_to_one_key(target, torch.zeros_like(v, dtype=q_dtype), torch.zeros_like(v), v, queries)
    torch.testing.assert_close(out, v[:, None].float().expand_as(out), rtol=2**-21, atol=0, equal_nan=True)


@each_float8
@each_query_type
@each_query_count
def test_every_finite_value_of_q_and_k_is_read(target, dtype, q_dtype, queries):
    """Each is in another column, which a product with 1 picks."""
    values, dim = every_value(dtype).float().nan_to_num(0, 0, 0), usual_dim(target)
    ones = torch.eye(dim)[torch.arange(256) % dim][:, None]
    for q, k in ((ones * values[:, None, None], ones), (ones, ones * values[:, None, None])):
        _, lse = attend_to_one_key(target, q.to(q_dtype or dtype), k.to(dtype), ones.to(dtype), queries)
        torch.testing.assert_close(lse, values.view(-1, 1, 1).expand_as(lse), rtol=2**-20, atol=2**-18)


@each_float8
@each_query_count
def test_every_value_passes_to_float8_output(target, dtype, queries):
    v = every_value(dtype).view(2, 1, 128)
    out, _ = attend_to_one_key(target, torch.zeros_like(v), torch.zeros_like(v), v, queries, out_dtype=dtype)
    assert_same_values(out, saturated(v[:, None].float(), dtype).expand_as(out))


@each_float8
@each_query_count
def test_output_at_the_rounding_boundaries(target, dtype, queries):
    """A boundary is the descale of values 1 and -1."""
    boundaries = rounding_boundaries(dtype)[:, None]
    signs = torch.tensor([1.0, -1.0]).repeat(len(boundaries), 1, usual_dim(target) // 2)
    zeros, descale = torch.zeros_like(signs, dtype=dtype), (None, None, boundaries.to(target.device))
    out, _ = attend_to_one_key(target, zeros, zeros, signs.to(dtype), queries, descale=descale, out_dtype=dtype)
    assert_same_values(out, saturated(signs * boundaries[..., None], dtype)[:, None].expand_as(out))


def hard_values(source, dtype):
    if source != FP32:
        return every_value(source)
    boundaries = rounding_boundaries(dtype)
    x = torch.cat([boundaries, -boundaries, every_value(dtype).float(), torch.tensor([math.inf, -math.inf, 1e-45])])
    return torch.nn.functional.pad(x, (0, -len(x) % 64))


def appended(device, x, dtype, descale):
    tokens = x.view(1, -1, 2, 32).to(device)
    k_cache, v_cache = (torch.zeros_like(tokens, dtype=dtype) for _ in "kv")
    tw.append_kv(k_cache, v_cache, tokens, tokens, torch.zeros(1, dtype=torch.int32, device=device), descale=descale)
    assert_same_values(v_cache, k_cache)
    return k_cache.flatten()


@on(*NATIVE)
@each_float8
@pytest.mark.parametrize("source", [FP32, BF16, FP16], ids=name_of)
@pytest.mark.parametrize("descale", [1, 0.25, -0.37])
@shared_code
def test_append_and_quantize_round_as_pytorch_does(target, dtype, source, descale):
    x = hard_values(source, dtype)
    expected = saturated(x.float() / torch.tensor([descale]), dtype)
    assert_same_values(appended(target.device, x, dtype, (descale, descale)), expected)
    x8, returned = tw.quantize(x.to(target.device), dtype, descale)
    assert_same_values(x8, expected)
    assert_same_values(returned, torch.tensor([[descale]], dtype=FP32))


@on(*NATIVE)
@each_float8
@shared_code
def test_append_copies_every_byte_of_float8_tokens(target, dtype):
    x = every_value(dtype)
    assert appended(target.device, x, dtype, None).cpu().view(torch.uint8).equal(x.view(torch.uint8))


@on(*NATIVE)
@each_float8
@pytest.mark.parametrize("source", [FP32, BF16, FP16, torch.float64], ids=name_of)
@pytest.mark.parametrize("shape", [(), (7,), (2, 50, 4, 16)], ids=str)
@shared_code
def test_quantize_fills_the_range(target, dtype, source, shape):
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 30).to(source)
    x8, descale = (y.cpu() for y in tw.quantize(x.to(target.device), dtype))
    limits = torch.finfo(dtype)
    assert (x8.dtype, x8.shape, descale.dtype, descale.shape) == (dtype, shape, FP32, (1, 1))
    assert x8.float().abs().max() == limits.max
    scaled = x.double() / descale.item()
    assert ((x8.double() - scaled).abs() <= scaled.abs().clamp(min=limits.smallest_normal) * limits.eps / 2).all()


@on(*NATIVE)
@pytest.mark.parametrize(
    ("x", "x8", "descale"),
    [
        ([], [], 1),
        ([0, 0], [0, 0], 1),
        ([math.inf, -math.inf, math.nan], [448, -448, math.nan], 1),
        ([math.nan, -896, math.inf, 2], [math.nan, -448, 448, 1], 2),
        ([2**-130, 0], [2**-4, 0], 2**-126),
        ([-448 * 2.0**119, 2.0**119], [-448, 1], 2.0**119),
    ],
    ids=["empty", "zeros", "nothing_finite", "some_finite", "subnormal", "huge"],
)
@shared_code
def test_quantize_of_unusual_values(target, x, x8, descale):
    got, got_descale = tw.quantize(torch.tensor(x, dtype=FP32, device=target.device))
    assert_same_values(got, torch.tensor(x8).to(E4M3))
    assert got_descale.item() == pytest.approx(descale, rel=2**-22, abs=0)


@pytest.mark.parametrize("shape", [(2, 2), (1, 2), (2, 1), (1, 4)], ids=str)
def test_quantize_with_a_descale_for_each_sequence_and_head(shape):
    x, descale = torch.randn(2, 5, 4, 8), torch.rand(shape) / 100 + 0.001
    by_head = descale.repeat_interleave(4 // shape[1], dim=1)[:, None, :, None]
    x8, returned = tw.quantize(x, descale=descale)
    assert returned is descale
    assert_same_values(x8, saturated(x / by_head, E4M3))
    assert_same_values(tw.quantize(x[0], descale=descale[:1])[0], x8[0])


@cases(
    ({"x": [1.0]}, TypeError, "quantize: x is of type list"),
    ({"x": torch.ones(2, dtype=torch.int32)}, TypeError, "quantize: x is a torch.int32 tensor"),
    ({"x": torch.ones(2, dtype=E4M3)}, TypeError, "quantize: x is a torch.float8_e4m3fn tensor"),
    ({"dtype": torch.float8_e4m3fnuz}, TypeError, "expected torch.float8_e4m3fn or torch.float8_e5m2"),
    ({"descale": 0}, ValueError, "descale is 0.0"),
    ({"descale": math.nan}, ValueError, "descale is nan"),
    ({"descale": 1e39}, ValueError, r"descale is 1e\+39"),
    ({"descale": "1"}, TypeError, "descale is of type str"),
    ({"descale": torch.ones(1, 1, dtype=BF16)}, TypeError, "descale is a torch.bfloat16 tensor"),
    ({"descale": torch.ones(1)}, ValueError, r"descale has shape \[1\]"),
    ({"descale": torch.ones(3, 1)}, ValueError, r"descale has shape \[3, 1\]"),
    ({"descale": torch.ones(1, 3)}, ValueError, r"descale has shape \[1, 3\]"),
    ({"descale": torch.ones(1, 1, device="meta")}, ValueError, "descale is on meta"),
    ({"descale": torch.zeros(1, 1)}, ValueError, r"descale\[0, 0\] is 0"),
)
def test_bad_arguments_of_quantize(bad, error, message):
    with pytest.raises(error, match=message):
        tw.quantize(**{"x": torch.ones(2, 5, 4, 8)} | bad)
