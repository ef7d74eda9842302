"""The score terms, alone and together, against float64.

Each set of terms is a GPU kernel of its own, so most cases switch on all of them, under a band.
"""

import math

import pytest
import torch
from support.known_masks import KINDS, Masks
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.targets import CPU, CUDA, NATIVE, REFERENCE, Inputs, Size, on
from support.term_oracle import assert_terms_accurate, check_terms
from support.terms import EVERY_TERM, TermResults, Terms, differentiate_terms, random_terms, run_terms, usual_dim

import tilewise as tw

SIZE = Size(150, 203)
PER_KEY = (None, 2, 1, None)
PACKING = Packing([130, 0, 5, 70, 1], [150, 9, 0, 40, 1], (3, 2))


def problem(target, masks=None, names=EVERY_TERM, dim=None, **options):
    masks = masks or Masks(SIZE, target.device)
    return target.inputs(masks.size, dim or usual_dim(target)), random_terms(target, masks, names, **options), masks


@pytest.mark.parametrize("name", EVERY_TERM)
def test_each_term_alone(target, name):
    inputs, terms, masks = problem(target, names=[name])
    check_terms(target, inputs, terms, masks, masks.window(140, 30))


@on(REFERENCE, REFERENCE.having(torch.bfloat16), CPU, CPU.having(torch.bfloat16), CPU.having(torch.float16), CUDA)
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=["own_dtype", "float32"])
def test_all_terms(target, dtype):
    inputs, terms, masks = problem(target, dtype=dtype)
    check_terms(target, inputs, terms, masks, masks.causal())


@on(REFERENCE.having(torch.float64))
@pytest.mark.parametrize("activation", ["logsigmoid", "identity"])
def test_float64_gradients_are_finite_differences(target, activation):
    inputs, terms, masks = problem(target, Masks(Size(5, 4), "cpu"), dim=3, bias_shape=(1, 2, None, None))

    def attend(q, k, v, *tensors):
        arguments = Terms(*tensors, activation, *terms[5:]).arguments
        return target.given(**arguments).attend(q, k, v, masks.causal().mask)

    assert torch.autograd.gradcheck(attend, [x.requires_grad_() for x in (*inputs[:3], *terms[:4])], fast_mode=True)


@pytest.mark.parametrize(
    "size",
    [Size(1, 1), Size(1, 300), Size(257, 3), Size(129, 127, 1, 6, 1), Size(300, 421, 1, 3, 3), Size(5, 2)],
    ids=str,
)
@on(*NATIVE)
def test_sizes(target, size):
    inputs, terms, masks = problem(target, Masks(size, target.device))
    check_terms(target, inputs, terms, masks, masks.causal())


@on(CUDA)
def test_more_strips_than_a_gpu_runs_at_once(target):
    inputs, terms, masks = problem(
        target, Masks(Size(700, 777, 9, 8, 2), target.device), bias_shape=(1, None, None, None)
    )
    check_terms(target, inputs, terms, masks, masks.causal())


@on(CUDA)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("names", [["bias"], ["bias", "alibi_slopes", "gate", "dropout"]], ids="-".join)
def test_terms_beside_which_hopper_takes_turns(target, names, dim):
    masks = Masks(Size(700, 777, 12, 8, 2), target.device)
    inputs, terms, masks = problem(target, masks, names, dim, bias_shape=PER_KEY)
    check_terms(target, inputs, terms, masks, masks.causal(), only=["q", "k", "v", "bias"])


@on(CUDA)
@pytest.mark.parametrize("name", ["bias", "softcap"])
def test_scores_far_below_zero_beside_a_term(target, name):
    """Hopper's bound on the scores is never below zero."""
    inputs, terms, masks = problem(target, Masks(Size(300, 900), target.device), [name], bias_shape=PER_KEY)
    inputs.q[..., 0], inputs.k[..., 0] = 16, torch.linspace(-30, -10, 900, device=target.device)[:, None]
    check_terms(target, inputs, terms._replace(softcap=terms.softcap and 50.0), masks, masks.causal())


@on(CUDA)
@pytest.mark.usefixtures("one_at_a_time")
def test_a_group_that_hopper_splits_by_heads(target):
    masks = Masks(Size(2100, 2200, 2, 14, 2), target.device)
    inputs, terms, masks = problem(target, masks, bias_shape=PER_KEY)
    check_terms(target, inputs, terms, masks, masks.window(2050, 30))


@on(REFERENCE, CPU, CUDA.having(torch.float16))
def test_an_identity_gate_and_a_bias_per_key_at_head_dim_64(target):
    inputs, terms, masks = problem(target, dim=64, bias_shape=PER_KEY)
    terms = terms._replace(activation="identity", alibi_slopes=terms.alibi_slopes[0])
    check_terms(target, inputs, terms, masks, masks.causal())


def test_a_mask_and_a_bias_at_head_dim_256(target):
    inputs, terms, masks = problem(target, dim=256)
    check_terms(target, inputs, terms, masks, KINDS["dense"](masks))


@on(CPU)
@pytest.mark.parametrize("kind", ["causal_documents", "ranges_and_blocks", "head_windows", "function", "not_window"])
def test_masks(target, kind):
    inputs, terms, masks = problem(target, Masks(SIZE._replace(batch=1), target.device))
    check_terms(target, inputs, terms, masks, KINDS[kind](masks).planned(inputs))


def test_strided_terms(target):
    """Each starts one element into its storage, and has its axes in reverse order and gaps between its elements."""

    def scattered(x):
        storage = x.new_full([2 * size + 1 for size in reversed(x.shape)], math.nan)
        return storage[(slice(1, None, 2),) * x.dim()].permute(*reversed(range(x.dim()))).copy_(x)

    inputs, terms, masks = problem(target)
    terms = Terms(*(scattered(x) if isinstance(x, torch.Tensor) else x for x in terms))
    check_terms(target, inputs, terms, masks, masks.causal())


@on(CPU)
def test_terms_that_are_negated_views(target):
    inputs, terms, masks = problem(target)
    terms = Terms(*(torch.complex(x, -x).conj().imag if isinstance(x, torch.Tensor) else x for x in terms))
    assert terms.bias.is_neg()
    check_terms(target, inputs, terms, masks, masks.causal())


@pytest.mark.parametrize("unused", ["d_out", "d_lse"])
def test_gradients_through_one_output(target, unused):
    inputs, terms, masks = problem(target)
    results = run_terms(target, inputs._replace(**{unused: None}), terms, masks.causal())
    zeroed = inputs._replace(**{unused: torch.zeros_like(getattr(inputs, unused))})
    assert_terms_accurate(results, zeroed, terms, masks, masks.causal())


@on(REFERENCE, CPU)
@pytest.mark.parametrize("only", ["q", "bias", "sinks", "alpha", "delta"])
def test_only_one_tensor_requires_a_gradient(target, only):
    inputs, terms, masks = problem(target, Masks(Size(70, 140), "cpu"))
    assert len(check_terms(target, inputs, terms, masks, masks.causal(), only=[only]).present) == 3


@on(CUDA)
def test_one_half_of_a_gate_requires_a_gradient(target):
    inputs, terms, masks = problem(target, names=["gate"])
    for only in ("alpha", "delta"):
        check_terms(target, inputs, terms, masks, masks.causal(), only=[only])


@on(CPU)
def test_no_gradient_is_computed_unasked(target, monkeypatch):
    backend, asked = tw.backends._BACKENDS["cpu"], []
    backward = backend.backward
    monkeypatch.setattr(backend, "backward", lambda *given: (asked.append(given[-1]), backward(*given)))
    inputs, terms, masks = problem(target, Masks(Size(9, 9), "cpu"))
    run_terms(target, inputs, terms, masks.causal(), only=["q", "sinks"])
    assert [gradient is not None for gradient in asked[0][3:]] == [False, True, False, False]


@on(CPU)
@pytest.mark.parametrize("name", ["bias", "sinks", "alpha", "delta", "alibi_slopes", "dropout_seed"])
def test_changing_a_term_between_the_passes_is_an_error(target, name):
    inputs, terms, _ = problem(target, Masks(Size(9, 9), "cpu"))
    terms = terms._replace(dropout_seed=torch.tensor([7]))
    out, _ = target.given(**terms.arguments).attend(inputs.q.requires_grad_(), inputs.k, inputs.v)
    getattr(terms, name).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(inputs.d_out)


@on(CPU)
def test_a_term_has_no_second_derivative(target):
    inputs, terms, _ = problem(target, Masks(Size(9, 9), "cpu"), ["bias"])
    out, _ = target.given(bias=terms.bias.requires_grad_()).attend(*inputs[:3])
    (d_bias,) = torch.autograd.grad(out, terms.bias, inputs.d_out, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        d_bias.sum().backward()


@pytest.mark.parametrize("scale", [0.0, -0.11])
@pytest.mark.parametrize("names", [EVERY_TERM, ["sinks"]], ids=["all", "sinks"])
def test_scales(target, scale, names):
    inputs, terms, masks = problem(target, names=names)
    check_terms(target, inputs, terms, masks, masks.causal(), scale)


def test_the_cap_comes_before_the_bias(target):
    """A bias far above the cap still decides."""
    inputs, terms, masks = problem(target)
    terms = terms._replace(dropout=2.0**-32)  # drops nothing, and needs no other GPU kernel
    terms.bias[..., 7] += 40
    out = check_terms(target, inputs, terms, masks, masks.causal()).out
    torch.testing.assert_close(out, inputs.v[:, 7:8].repeat_interleave(2, dim=2).expand_as(out))


def test_gates_far_from_zero(target):
    """Log-sigmoid must neither overflow nor lose its slope."""
    inputs, terms, masks = problem(target, names=["gate"])
    check_terms(target, inputs, terms._replace(alpha=terms.alpha * 64), masks, masks.causal())


def test_rows_without_keys_have_the_sink_for_lse(target):
    inputs, terms, masks = problem(target, Masks(Size(300, 40), target.device), ["sinks"])
    terms.sinks[1] = -math.inf
    results = check_terms(target, inputs, terms, masks, masks.causal())
    torch.testing.assert_close(results.lse[..., :260], terms.sinks.float()[:, None].expand(2, -1, 260))
    assert not results.out[:, :260].any()
    assert not results.dq[:, :260].any()


@pytest.mark.parametrize("logit", [2.0**36, -(2.0**36)], ids=["above", "below"])
def test_huge_logits_beside_sinks(target, logit):
    """All logits are equal. Head 0's sink is one more of them, 1's is far below, 2's far above, and 3's is 0."""
    size, dim = Size(150, 203, batch=1), usual_dim(target)
    inputs = target.inputs(size, dim)
    q, k = torch.zeros_like(inputs.q), torch.zeros_like(inputs.k)
    q[..., 0], k[..., 0] = 2.0**18, logit / 2**18
    terms = Terms(sinks=torch.tensor([logit, -1e30, 1e30, 0], device=target.device))
    inputs = inputs._replace(q=q, k=k, v=torch.ones_like(inputs.v))
    results = run_terms(target, inputs, terms, Masks(size, target.device).window(None, None), scale=1.0)

    shares = torch.tensor([203 / 204, 1, 0, float(logit > 0)], device=target.device)
    torch.testing.assert_close(results.out, shares[:, None].to(target.dtype).expand_as(results.out))
    torch.testing.assert_close(results.lse, terms.sinks.clamp(min=logit)[:, None].expand_as(results.lse))
    dv = (inputs.d_out.float() * shares[:, None] / 203).sum(1, keepdim=True).unflatten(2, (2, 2)).sum(3)
    torch.testing.assert_close(results.dv.float(), dv.expand_as(results.dv), rtol=0.02, atol=2e-3)
    assert all(x.isfinite().all() for x in results.present.values())


@pytest.mark.parametrize(
    "size", [Size(5, 7, batch=0), Size(0, 7), Size(5, 0), Size(0, 0), Size(5, 7, heads=0, kv_heads=0)], ids=str
)
@pytest.mark.parametrize("bias_shape", [None, (1, 1, 1, 1)], ids=["whole", "one"])
def test_empty_sizes(target, size, bias_shape):
    inputs, terms, masks = problem(target, Masks(size, target.device), bias_shape=bias_shape)
    results = run_terms(target, inputs, terms, masks.causal()).present
    torch.testing.assert_close(results.pop("lse"), terms.sinks.float()[:, None].expand_as(inputs.d_lse))
    torch.testing.assert_close(results.pop("d_sinks"), inputs.d_lse.sum((0, 2)).to(target.dtype))
    assert [name for name, x in results.items() if x.any()] == []


@pytest.mark.parametrize("bias_shape", [None, PER_KEY, (1, 1, 1, 1)], ids=["whole", "per_key", "one"])
def test_packed(target, bias_shape):
    inputs, terms, masks = problem(target, PackedMasks(PACKING, target.device), bias_shape=bias_shape)
    results = check_terms(target, inputs, terms, masks, masks.causal())
    assert (results.lse[..., -3:] == -math.inf).all()
    assert not results.d_alpha[:, -3:].any()
    assert not results.d_delta[:, -2:].any()


@on(CPU)
def test_packed_with_a_bias_per_query_and_documents(target):
    inputs, terms, masks = problem(target, PackedMasks(PACKING, "cpu"), bias_shape=(1, 1, None, 1))
    check_terms(target, inputs, terms, masks, KINDS["documents_with_keys"](masks))


@pytest.mark.parametrize("bias_shape", [None, PER_KEY], ids=["whole", "per_key"])
@pytest.mark.parametrize("sequence", [0, 3])
def test_nan_in_every_other_sequence(target, sequence, bias_shape):
    inputs, terms, masks = problem(target, PackedMasks(PACKING, target.device), bias_shape=bias_shape)
    known, (queries, keys) = masks.window(None, None), PACKING.tokens(sequence)
    everything = slice(None)
    own = dict.fromkeys(["q", "d_out", "alpha", "out", "dq", "d_alpha"], (0, queries))
    own |= dict.fromkeys(["k", "v", "delta", "dk", "dv", "d_delta"], (0, keys))
    own |= dict.fromkeys(["lse", "d_lse"], (..., queries))
    own |= dict.fromkeys(["bias", "d_bias"], (..., everything if bias_shape else queries, keys))
    own["alibi_slopes"] = sequence

    def poisoned(tensors):
        changed = {name: torch.full_like(x, math.nan) for name, x in tensors._asdict().items() if name in own}
        for name, x in changed.items():
            x[own[name]] = getattr(tensors, name)[own[name]]
        return tensors._replace(**changed)

    clean, results = (
        run_terms(target, inputs, terms, known),
        run_terms(target, poisoned(inputs), poisoned(terms), known),
    )
    for name in own.keys() & results._fields:
        got, want = (getattr(x, name)[own[name]] for x in (results, clean))
        torch.testing.assert_close(got, want, rtol=0.01, atol=1e-4, msg=name)  # sums may come in another order


@on(CPU)
def test_a_packed_gate_may_lack_the_batch_dim(target):
    inputs, terms, masks = problem(target, PackedMasks(PACKING, "cpu"), ["gate"])
    results = run_terms(target, inputs, terms._replace(alpha=terms.alpha[0], delta=terms.delta[0]), masks.causal())
    results = results._replace(d_alpha=results.d_alpha[None], d_delta=results.d_delta[None])
    assert_terms_accurate(results, inputs, terms, masks, masks.causal())


@pytest.mark.parametrize(("q_offset", "k_offset"), [(301, 170), (0, 77)])
def test_slices(target, q_offset, k_offset):
    inputs, terms, masks = problem(target, SlicedMasks(SIZE, q_offset, k_offset, 500, target.device))
    check_terms(target, inputs, terms, masks, masks.window(200, 40))


HALVES = slice(0, 90), slice(90, None)


def half_of(terms, keys):
    """Only the first has the sinks."""
    terms = terms._replace(bias=terms.bias[..., keys], delta=terms.delta[:, keys])
    return terms._replace(sinks=terms.sinks - math.inf) if keys.start else terms


def merged_halves(target, q, k, v, terms):
    parts = []
    for keys in HALVES:
        arguments = half_of(terms, keys).arguments | {"q_offset": SIZE.keys - SIZE.queries, "k_offset": keys.start}
        parts.append(target.given(**arguments).attend(q, k[:, keys], v[:, keys], tw.causal()))
    return tw.merge(*zip(*parts, strict=True))


def whole_problem(target):
    return problem(target, SlicedMasks(SIZE, SIZE.keys - SIZE.queries, 0, SIZE.keys, target.device))


def test_merged_slices_give_the_whole(target):
    inputs, terms, masks = whole_problem(target)
    results = differentiate_terms(lambda *given: merged_halves(target, *given), inputs, terms)
    assert_terms_accurate(results, inputs, terms, masks, masks.causal(), stages=3)


def test_attention_backward_over_merged_slices(target):
    inputs, terms, masks = whole_problem(target)
    q, k, v, d_out, d_lse = inputs
    out, lse = merged_halves(target, q, k, v, terms)

    def backward(keys):
        arguments = half_of(terms, keys).arguments | {"q_offset": SIZE.keys - SIZE.queries, "k_offset": keys.start}
        arguments |= {"d_lse": d_lse, "mask": tw.causal(), "backend": target.backend}
        return tw.attention_backward(d_out, q, k[:, keys], v[:, keys], out, lse, **arguments)

    dq, dk, dv, d_bias, d_sinks, d_alpha, d_delta = zip(*map(backward, HALVES), strict=True)
    joined = sum(dq), torch.cat(dk, 1), torch.cat(dv, 1), torch.cat(d_bias, 3), sum(d_sinks), sum(d_alpha)
    results = TermResults(out, lse, *joined, torch.cat(d_delta, 1))
    assert_terms_accurate(results, inputs, terms, masks, masks.causal(), stages=3)


@on(REFERENCE, CPU)
def test_attention_backward_returns_packed_gradients_in_the_shapes_given(target):
    inputs, terms, masks = problem(target, PackedMasks(PACKING, "cpu"))
    arguments = terms._replace(alpha=terms.alpha[0]).arguments | masks.layout | {"backend": target.backend}
    q, k, v, d_out, d_lse = Inputs(*(x[0] for x in inputs))
    out, lse = tw.attention(q, k, v, **arguments, return_lse=True)
    dq, dk, dv, d_bias, d_sinks, d_alpha, d_delta = tw.attention_backward(
        d_out, q, k, v, out, lse, d_lse=d_lse, **arguments
    )
    results = TermResults(*(x[None] for x in (out, lse, dq, dk, dv)), d_bias, d_sinks, d_alpha[None], d_delta)
    assert_terms_accurate(results, inputs, terms, masks, masks.no_mask(), stages=2)


@on(*NATIVE)
@pytest.mark.parametrize(
    "bias_shape", [(1, 1, None, None), (None, 2, None, None), (1, 1, 1, None)], ids=["shared", "grouped", "per_key"]
)
def test_deterministic_gradients_have_the_same_bits(target, bias_shape):
    on_gpu, threads = target.device == "cuda", torch.get_num_threads()
    size = Size(700, 901, 3, 8, 2) if on_gpu else Size(140, 270)
    inputs, terms, masks = problem(target, Masks(size, target.device), bias_shape=bias_shape, dtype=torch.float32)
    target = target.given(deterministic=True)
    first = check_terms(target, inputs, terms, masks, masks.causal())
    try:
        for run in range(10 if on_gpu else 2):
            torch.set_num_threads(2 + run % 2)
            again = run_terms(target, inputs, terms, masks.causal())
            assert [name for name, x in again.present.items() if not x.equal(getattr(first, name))] == []
    finally:
        torch.set_num_threads(threads)
