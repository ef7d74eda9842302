"""Each combination of types under each layout, mask and term, and the factors that go with float8."""

import itertools
import math

import pytest
import torch
from support.caches import Cache
from support.known_masks import KINDS, Masks
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.precision import (
    ALL_FLOAT8,
    BF16,
    E4M3,
    E5M2,
    FLOAT8_CACHE,
    FP16,
    FP32,
    TABLE,
    USUAL,
    WIDE_OUTPUT,
    Expected,
    Stored,
    Types,
    attend,
    check,
    each_of,
    name_of,
)
from support.targets import CPU, CUDA, NATIVE, REFERENCE, Size, on
from support.terms import random_terms, usual_dim
from support.top_k import known_top_k, random_scores

import tilewise as tw
from tilewise import _gather

DIMS = (64, 96, 128, 192)
FORMS = ("batched-full", "batched-causal", "packed-full", "packed-causal")
SIZE = Size(150, 333)
PACKING = Packing([140, 0, 5, 70], [270, 9, 0, 50], (3, 2))

each_usual = each_of(USUAL)


@pytest.fixture(params=["prefill", "decode"])
def masks(request, target):
    """Few queries and many have kernels of their own."""
    if request.param == "decode":
        return Cache(3, [700 if target.device == "cuda" else 150, 131, 2], 16)
    return Masks(SIZE if target.device == "cuda" else Size(40, 150), "cpu")


def check_form(target, types, dim, form):
    """On the CPU they are many, and therefore small."""
    if "packed" in form:
        masks = PackedMasks(PACKING if target.device == "cuda" else Packing([20, 0, 5], [40, 9, 3], (3, 2)), "cpu")
    else:
        masks = Masks(SIZE if target.device == "cuda" else Size(20, 131), "cpu")
    check(target, Stored.random(types, masks, dim), masks, masks.causal() if "causal" in form else masks.no_mask())


def gpu_forms(chosen):
    """Each costs a compile. The forms take turns, so that a float8 type meets all four at a head dim in each turn."""
    cases = itertools.product(*map(enumerate, ([*WIDE_OUTPUT, *ALL_FLOAT8, *FLOAT8_CACHE], DIMS, FORMS)))
    kept = [(types, dim, form) for (a, types), (b, dim), (c, form) in cases if chosen(types, (a + b + c) % 4)]
    return pytest.mark.parametrize(("types", "dim", "form"), kept, ids=str)


@on(CPU)
@each_of(TABLE)
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("form", FORMS)
def test_the_table(target, types, dim, form):
    check_form(target, types, dim, form)


@on(REFERENCE)
@each_of(TABLE)
@pytest.mark.parametrize("form", ["batched-full", "packed-causal"])
def test_the_table_in_the_reference(target, types, form):
    check_form(target, types, 64, form)


@on(CUDA)
@gpu_forms(lambda types, turn: turn == 0)
def test_the_table_in_each_family(target, types, dim, form):
    check_form(target, types, dim, form)


@on(CUDA)
@gpu_forms(lambda types, turn: turn != 0 if types in WIDE_OUTPUT else turn == 2 and types in ALL_FLOAT8)
@pytest.mark.any_family
def test_more_of_the_table_in_the_best_family(target, types, dim, form):
    check_form(target, types, dim, form)


@on(*NATIVE)
@each_usual
@pytest.mark.parametrize(("dim", "value_dim"), [(256, 256), (192, 128), (40, 24), (7, 33)])
def test_other_head_dims(target, types, dim, value_dim):
    masks = Masks(Size(150, 333, batch=1), "cpu")
    check(target, Stored.random(types, masks, dim, value_dim), masks, masks.causal())


@on(CUDA)
@each_of([Types(E4M3, E4M3, BF16), Types(BF16, E4M3, BF16), Types(BF16, BF16, FP32)])
@pytest.mark.parametrize(("dim", "keys"), [(64, 2100), (128, 8300), (256, 1100)])
def test_wide_bands_and_split_strips(target, types, dim, keys):
    """Long rows may have tiles of their own, and a few of them are split."""
    for size in (Size(200, keys, 1, 2, 1), Size(48, keys, 9, 16, 2)):
        masks = Masks(size, target.device)
        check(target, Stored.random(types, masks, dim), masks, masks.causal())


@on(CUDA)
@pytest.mark.parametrize(("dim", "value_dim"), [(96, 96), (192, 192), (192, 128)])
@pytest.mark.any_family
def test_the_other_wide_tiles_of_float8(target, dim, value_dim):
    masks = Masks(Size(500, 2100, 2, 4, 2), target.device)
    check(target, Stored.random(USUAL[0], masks, dim, value_dim), masks, masks.causal())


@on(*NATIVE)
@each_of(WIDE_OUTPUT)
def test_float32_output_is_never_rounded_to_16_bits(target, types, masks):
    """Equal weights suffer no rounding, so only that of float32 sums is left."""
    stored, known = Stored.random(types, masks, usual_dim(target)), masks.causal()
    stored = stored._replace(q=torch.zeros_like(stored.q), v=stored.v + 3)
    out, _ = attend(target, stored, masks, known)
    torch.testing.assert_close(out.cpu().double(), Expected(stored, masks, known).out, rtol=2**-16, atol=0)


@each_of([Types(E4M3, E4M3, BF16), Types(E5M2, E5M2, BF16), Types(BF16, E4M3, BF16), Types(FP16, E5M2, FP16)])
def test_the_defaults_are_the_first_output_type_and_factors_of_one(target, types):
    masks = Masks(SIZE, "cpu")
    q, k, v = (
        x.to(dtype) for x, dtype in zip(CPU.inputs(SIZE, usual_dim(target)), types[:2] + types[1:2], strict=False)
    )
    outputs = target.attend(*(x.to(target.device) for x in (q, k, v)), tw.causal())
    Expected(Stored(q, k, v, None, types.out, None), masks, masks.causal()).check(target, *outputs)


# Each changes a factor [B, Hkv] into another kind of factor.
FACTORS = {
    "number": lambda x: float(x[0, 0]),
    "one_element": lambda x: x[:1, :1],
    "per_sequence": lambda x: x[:, :1],
    "per_head": lambda x: x[:1],
    "transposed": lambda x: x.T.contiguous().T,
    "negative_number": lambda x: -float(x[0, 0]),
    "both_signs": lambda x: x * torch.tensor([1, -1]),
}


@each_of([Types(E4M3, E4M3, E4M3), USUAL[1]])
@pytest.mark.parametrize(("kind", "scale"), [*((kind, None) for kind in FACTORS), ("both_signs", -0.1)])
def test_kinds_of_factor(target, types, masks, kind, scale):
    stored = Stored.random(types, masks, usual_dim(target))
    of_q, of_k, of_v = stored.descale
    of_q = 1.25 if of_q is None else of_q  # 16-bit queries may have one too
    out_scale = None if stored.out_scale is None else FACTORS[kind](stored.out_scale)
    stored = stored._replace(descale=(of_q, FACTORS[kind](of_k), FACTORS[kind](of_v)), out_scale=out_scale)
    check(target, stored, masks, masks.causal(), scale=scale)


@each_usual
@pytest.mark.parametrize("zero", [0, torch.tensor([[0.0, 1.0]])], ids=["number", "one_head"])
@pytest.mark.parametrize("owner", range(3), ids=list("qkv"))
def test_a_descale_of_zero_leaves_hidden_keys_hidden(target, types, masks, owner, zero):
    stored = Stored.random(types, masks, usual_dim(target))
    descale = list(stored.descale)
    descale[owner] = zero * descale[owner] if torch.is_tensor(zero) and descale[owner] is not None else zero
    check(target, stored._replace(descale=tuple(descale)), masks, masks.causal())


@each_of([Types(E4M3, E4M3, E4M3), Types(E5M2, E5M2, E5M2)])
def test_float8_output_saturates(target, types, masks):
    largest = torch.finfo(types.out).max
    stored, known = Stored.random(types, masks, usual_dim(target))._replace(out_scale=0.1 / largest), masks.causal()
    out, lse = attend(target, stored, masks, known)
    Expected(stored, masks, known).check(target, out, lse)
    assert min((out.float() == largest).float().mean(), (out.float() == -largest).float().mean()) > 0.1


@on(CPU)
@pytest.mark.parametrize("kind", KINDS)
def test_every_mask(target, kind):
    masks = Masks(Size(140, 170), "cpu")
    check(target, USUAL[0], masks, KINDS[kind](masks))


@on(CUDA)
@each_usual
@pytest.mark.parametrize("kind", ["window", "causal_documents", "ranges_and_blocks", "head_windows", "dense"])
def test_masks_on_a_gpu(target, types, kind):
    masks = Masks(Size(300, 421), "cpu")
    check(target, types, masks, KINDS[kind](masks))


@each_usual
def test_slices(target, types):
    masks = SlicedMasks(Size(150, 200), 170, 90, 400, "cpu")
    check(target, types, masks, masks.causal())


@on(*NATIVE)
@each_usual
@pytest.mark.parametrize("planned_for", ["these_types", "bfloat16"])
def test_a_plan(target, types, planned_for):
    masks = Masks(Size(300, 421), "cpu")
    stored, known = Stored.random(types, masks, usual_dim(target)), KINDS["causal_documents"](masks)
    q, k, v = (x.to(target.device) for x in stored[:3])
    plan = tw.plan(
        known.mask.to(target.device), *((q, k) if planned_for == "these_types" else (q.to(BF16), k.to(BF16)))
    )
    Expected(stored, masks, known).check(target, *target.given(**stored.arguments(target.device)).attend(q, k, v, plan))


@each_usual
@pytest.mark.parametrize("bias_shape", [None, (1, 2, 1, None)], ids=["per_element", "per_key"])
def test_all_score_terms(target, types, masks, bias_shape):
    check(target, types, masks, masks.causal(), random_terms(target, masks, bias_shape=bias_shape, dtype=BF16))


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, E4M3, E5M2], ids=name_of)
def test_the_dtypes_of_terms_beside_float8_queries(target, dtype):
    masks = Masks(Size(150, 328), "cpu")  # 328 suits TMA
    terms = random_terms(target, masks, ("bias", "sinks", "gate"), dtype=FP32)
    terms = terms._replace(**{name: x.to(dtype) for name, x in terms.differentiable.items()})
    check(target, USUAL[0], masks, masks.causal(), terms)


@on(*NATIVE)
@each_usual
def test_skip_threshold_judges_the_real_scores(target, types, masks):
    """The stored products lie so far apart that, with the descales left out, it would drop most tiles."""
    check(target.given(skip_threshold=1e-8), types, masks, masks.causal())


@each_usual
@pytest.mark.parametrize("entries", [1, 2, 4])
@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
def test_gathered_keys_keep_their_factors(target, types, entries, is_packed, monkeypatch):
    monkeypatch.setattr(_gather, "_TILE", 16)
    monkeypatch.setattr(_gather, "_LEAST_CHUNK", 16)
    masks = (
        PackedMasks(Packing([40, 0, 5, 33], [70, 9, 0, 50], (3, 2)), "cpu") if is_packed else Masks(Size(50, 70), "cpu")
    )
    gathered, rewrite = [], _gather._Gather.__init__
    monkeypatch.setattr(_gather._Gather, "__init__", lambda *arguments: gathered.append(rewrite(*arguments)))
    check(target, types, masks, known_top_k(masks, random_scores(masks, entries), 9))
    assert gathered


@on(*NATIVE)
@each_usual
@pytest.mark.parametrize("size", [Size(0, 5), Size(5, 0), Size(5, 5, batch=0)], ids=str)
def test_sizes_of_zero(target, types, size):
    masks = Masks(size, "cpu")
    out, lse = attend(target, Stored.random(types, masks, usual_dim(target)), masks, masks.causal())
    assert out.cpu().equal(torch.zeros(size.batch, size.queries, size.heads, usual_dim(target)))
    assert (lse == -math.inf).all()
