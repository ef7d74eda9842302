"""torch.compile(fullgraph=True), forward and backward."""

import pytest
import torch
from support.known_masks import KINDS, Masks, known_mask
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.oracle import assert_accurate
from support.targets import CPU, NATIVE, REFERENCE, Size, differentiate, on
from support.term_oracle import assert_terms_accurate
from support.terms import differentiate_terms, random_terms, usual_dim
from torch._dynamo.testing import CompileCounterWithBackend

import tilewise as tw

pytestmark = pytest.mark.any_family

SIZE = Size(150, 203)

# How to build each of KINDS from its tensors. A function's mask has to be planned outside the graph.
BUILDERS = {
    "causal": tw.causal,
    "top_left": lambda: tw.causal("top_left"),
    "window": lambda: tw.window(150, 20),
    "prefix": lambda: tw.prefix(SIZE.keys // 2),
    "prefix_per_batch": tw.prefix,
    "documents": tw.documents,
    "documents_with_keys": tw.documents,
    "causal_ranges_1": lambda x: tw.column_ranges(x, True),
    "causal_ranges_2": lambda x: tw.column_ranges(x, True),
    "ranges_2": lambda x: tw.column_ranges(x, False),
    "ranges_4": lambda x: tw.column_ranges(x, False),
    "blocks": tw.blocks,
    "head_windows": tw.head_windows,
    "dense": tw.dense,
    "tree": tw.tree,
    "causal_documents": lambda ids: tw.documents(ids) & tw.causal(),
    "ranges_and_blocks": lambda x, keep: tw.column_ranges(x, True) & tw.blocks(keep, (128, 128)),
    "prefix_lm": lambda n: tw.causal() | tw.prefix(n),
    "not_window": lambda: tw.window(150, 20).invert(),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    """By default this traces both passes as Inductor would, and skips only its slow generation of code."""
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def check_compiled(function, inputs, visible, *arguments, scale=None):
    assert_accurate(differentiate(lambda q, k, v: function(q, k, v, *arguments), inputs), inputs, visible, scale)


@pytest.mark.parametrize("unused", ["d_out", "d_lse"])
@on(REFERENCE, CPU)
def test_no_mask(target, unused):
    check_compiled(compiled(target.attend), target.inputs(SIZE, 32, 16)._replace(**{unused: None}), None)


@on(CPU)
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_mask_built_outside(target, kind):
    known = known_mask(kind, SIZE, target.device)
    check_compiled(compiled(target.attend), target.inputs(SIZE, 32), known.visible, known.mask)


@on(CPU)
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_mask_built_inside(target, kind):
    known, build = known_mask(kind, SIZE, target.device), BUILDERS[kind]
    function = compiled(lambda q, k, v, *tensors: target.attend(q, k, v, build(*tensors)))
    check_compiled(function, target.inputs(SIZE, 32), known.visible, *known.mask.tensors)


@on(*NATIVE)
@pytest.mark.lengthy
def test_a_plan_made_outside_serves_one_graph_for_any_values(target):
    counter = CompileCounterWithBackend("aot_eager")
    inputs, function = target.inputs(SIZE), compiled(target.attend, counter)
    for seed in range(2):
        known = known_mask("ranges_and_blocks", SIZE, target.device, seed).planned(inputs)
        check_compiled(function, inputs, known.visible, known.mask)
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_plan_made_inside(dynamic):
    target = CPU  # not the fixture, whose poisoned allocator the compiler cannot trace
    known = known_mask("causal_documents", SIZE, target.device)
    function = compiled(lambda q, k, v, mask: target.attend(q, k, v, tw.plan(mask, q, k)), dynamic=dynamic)
    check_compiled(function, target.inputs(SIZE, 32), known.visible, known.mask)


@on(CPU)
def test_scales_and_windows_that_change(target):
    inputs, masks = target.inputs(SIZE, 32), Masks(SIZE, target.device)
    function = compiled(lambda q, k, v, left, scale: target.attend(q, k, v, tw.window(left), scale))
    for left, scale in [(10, 0.1), (20, 0.2), (30, -0.3)]:
        check_compiled(function, inputs, masks.window(left).visible, left, scale, scale=scale)


@on(CPU)
@pytest.mark.parametrize("planned", [False, True], ids=["plain", "planned"])
def test_dynamic_lengths_need_one_graph(target, planned):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(target.attend, counter, dynamic=True)
    for length in (196, 256, 257):
        size = Size(length, length)
        inputs, known = target.inputs(size, 32), known_mask("causal_documents", size, target.device)
        check_compiled(function, inputs, known.visible, known.planned(inputs).mask if planned else known.mask)
    assert counter.frame_count == 1


@on(*NATIVE)
@pytest.mark.lengthy
def test_inductor_matches_eager_as_lengths_change(target):
    def attend(q, k, v, ids):
        return target.attend(q, k, v, tw.documents(ids) & tw.causal())

    function = compiled(attend, "inductor")
    for length in (196, 256, 257):
        size = Size(length, length)
        inputs, known = target.inputs(size), known_mask("causal_documents", size, target.device)
        check_compiled(function, inputs, known.visible, *known.mask.tensors)


@on(CPU)
def test_changing_a_mask_between_the_passes_is_an_error(target):
    q, k, v, d_out, _ = target.inputs(SIZE, 32)
    ids = Masks(SIZE, target.device).ids()
    out, _ = compiled(target.attend)(q.requires_grad_(), k, v, tw.documents(ids))
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(d_out)


@on(*NATIVE)
@pytest.mark.lengthy
def test_a_function_planned_outside(target):
    inputs, known = target.inputs(SIZE), known_mask("function", SIZE, target.device)
    check_compiled(compiled(target.attend), inputs, known.visible, known.planned(inputs).mask)


@on(CPU)
def test_a_bool_tensor_as_the_mask(target):
    masks = Masks(SIZE, target.device)
    inputs, keep = target.inputs(SIZE, 32), masks.elements()
    check_compiled(compiled(target.attend), inputs, masks.dense(keep).visible, keep)
    function = compiled(lambda q, k, v: target.attend(q, k, v, tw.causal() & keep))
    check_compiled(function, inputs, (masks.causal() & masks.dense(keep)).visible)


def attend_with(target):
    def attend(q, k, v, mask, arguments):
        if "cu_seqlens_q" not in arguments:
            return tw.attention(q, k, v, mask=mask, return_lse=True, backend=target.backend, **arguments)
        out, lse = tw.attention(q[0], k[0], v[0], mask=mask, return_lse=True, backend=target.backend, **arguments)
        return out[None], lse[None]

    return attend


@on(*NATIVE)
@pytest.mark.parametrize("planned", [False, True], ids=["plain", "planned"])
@pytest.mark.lengthy
def test_packed_lengths_that_change_need_one_graph(target, planned):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(attend_with(target), counter, dynamic=True)
    # The compiler takes sizes that are equal in the first call to stay equal, so there no two are.
    for packing in (Packing([100, 0, 50, 1], [130, 7, 66, 1]), Packing([3, 140], [3, 150], (5, 0))):
        masks = PackedMasks(packing, target.device)
        inputs, known = target.inputs(masks.size), KINDS["causal_documents"](masks)
        check_compiled(
            function, inputs, known.visible, (known.planned(inputs) if planned else known).mask, masks.layout
        )
    assert counter.frame_count == 1


@on(CPU)
@pytest.mark.parametrize("kind", ["head_windows", "dense", "tree", "blocks"])
def test_packed_and_deterministic(target, kind):
    masks = PackedMasks(Packing([100, 0, 50], [130, 7, 66], (2, 3)), target.device)
    known, arguments = KINDS[kind](masks), {"deterministic": True, **masks.layout}
    check_compiled(compiled(attend_with(target)), target.inputs(masks.size, 32), known.visible, known.mask, arguments)


@on(*NATIVE)
@pytest.mark.lengthy
def test_offsets_that_change(target):
    inputs, function = target.inputs(SIZE), compiled(attend_with(target))
    for offsets in [(0, 0), (200, 31), (90, 120)]:
        known = KINDS["causal_documents"](SlicedMasks(SIZE, *offsets, 400, target.device))
        check_compiled(function, inputs, known.visible, known.mask, known.layout)


@on(CPU)
def test_merge(target):
    def attend(q, k, v):
        first, second = target.attend(q, k, v, tw.causal()), target.attend(q, k, v, tw.causal().invert())
        return tw.merge([first[0], second[0]], [first[1], second[1]])

    check_compiled(compiled(attend), target.inputs(SIZE, 32), None)


def affordable_backend(target):
    """Seeds and counts make Inductor generate code, which for the CPU takes a slow C++ compile."""
    return "inductor" if target.device == "cuda" else "aot_eager"


@on(*NATIVE)
def test_score_terms_and_counts(target):
    masks, counts, eager_counts = Masks(SIZE, target.device), tw.TileCounts(), tw.TileCounts()
    inputs, terms = target.inputs(SIZE, usual_dim(target)), random_terms(target, masks)

    def attend(q, k, v, terms, counts=counts):
        return target.given(**terms.arguments, skip_threshold=1e-9, tile_counts=counts).attend(q, k, v, tw.causal())

    function = compiled(attend, affordable_backend(target))
    for only in (None, ["bias", "sinks", "delta"]):
        assert_terms_accurate(differentiate_terms(function, inputs, terms, only), inputs, terms, masks, masks.causal())
        attend(*inputs[:3], terms, eager_counts)
    assert counts.softmax == eager_counts.softmax != (0, 0)


@on(*NATIVE)
def test_dropout_draws_a_seed_at_each_call(target):
    inputs = target.inputs(SIZE, usual_dim(target))
    function = compiled(target.given(dropout=0.4).attend, affordable_backend(target))
    torch.manual_seed(1)
    first, second = differentiate(function, inputs), differentiate(function, inputs)
    torch.manual_seed(1)
    assert differentiate(function, inputs).out.equal(first.out)
    assert not second.out.equal(first.out)
    # Out is linear in v, so the two sides agree only if both passes dropped the same weights.
    through_out = (first.out.double() * inputs.d_out).sum(1).unflatten(1, (2, 2)).sum(2)
    torch.testing.assert_close((first.dv.double() * inputs.v).sum(1), through_out, rtol=0.02, atol=0.1)
