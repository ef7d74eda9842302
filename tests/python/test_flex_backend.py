"""What the one suite does not show of the flex back end: its blocks, its compiles, and what happens when they fail."""

import functools

import pytest
import torch
from support.allocations import LargestTensor
from support.known_masks import KINDS, Masks
from support.oracle import assert_accurate, check
from support.targets import FLEX, FLEX_ON_CPU, Size, differentiate, no_waiting, on
from support.terms import random_terms
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import tilewise as tw
from tilewise._layout import BATCHED, Shape
from tilewise._pieces import Piece
from tilewise.backends.flex import blocks, kernels

pytestmark = pytest.mark.any_family

SIZE = Size(150, 203)


def block_mask(mask, size):
    shape = Shape(size.batch, size.heads, size.kv_heads, size.queries, size.keys)
    (span,) = BATCHED.spans(shape)
    return blocks.block_mask(mask, Piece.whole(span, shape, ()), torch.device("cpu"), by_key_too=True)


def listed(counts, indices):
    """The (batch, head, row, column) of each block in the lists."""
    everywhere = torch.ones_like(counts).nonzero().tolist()
    return {(b, h, row, int(x)) for b, h, row in everywhere for x in indices[b, h, row, : counts[b, h, row]]}


@pytest.mark.parametrize("kind", ["causal", "prefix_lm", "head_windows", "dense"])
def test_the_blocks_are_those_that_pytorch_finds(monkeypatch, kind):
    monkeypatch.setattr(blocks, "_MOST_ELEMENTS", 1)
    size = Size(300, 530)
    masks = Masks(size, "cpu")
    known = KINDS[kind](masks)
    visible = known.visible
    padded = torch.nn.functional.pad(visible, (0, 110, 0, 84)).unflatten(3, (5, 128)).unflatten(2, (3, 128))
    count, found = padded.sum((3, 5)), block_mask(known.mask, size)
    assert found.kv_num_blocks.shape == (*visible.shape[:2], 3)
    for prefix, expected in (("", (count > 0) & (count < 128**2)), ("full_", count == 128**2)):
        for side, oriented in (("kv", expected), ("q", expected.mT)):
            lists = getattr(found, f"{prefix}{side}_num_blocks"), getattr(found, f"{prefix}{side}_indices")
            assert listed(*lists) == set(map(tuple, oriented.nonzero().tolist()))
            assert all(x.stride() == x.new_empty(x.shape).stride() for x in lists)


def test_finding_the_blocks_takes_no_tensor_of_the_size_of_the_mask():
    size = Size(8192, 8192, batch=2, heads=64)
    mask = tw.causal() & tw.documents(torch.arange(2 * 8192).view(2, -1) // 1000)
    with LargestTensor() as largest:
        block_mask(mask, size)
    assert 0 < largest.bytes <= 32 << 20  # its batch entries alone would take 128 MiB


@pytest.fixture
def compiled_by(monkeypatch):
    """Sends calls on the CPU through the compiler, as if they were on a GPU, but to the given compiler back end."""

    def route(backend):
        torch.compiler.reset()
        monkeypatch.setattr(kernels, "run", kernels._run_compiled)
        monkeypatch.setattr(kernels, "_failures", {})
        monkeypatch.setattr(kernels, "_compiled", functools.cache(kernels._compiled.__wrapped__))
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
        return backend

    return route


def test_every_leaf_and_term_traces_and_other_sizes_compile_nothing(compiled_by):
    counter = compiled_by(CompileCounter())
    for seed, size in enumerate([Size(130, 200, 2), Size(140, 140, 3), Size(256, 384, 2)]):
        masks = Masks(size, "cpu", seed)
        leaves = {kind: KINDS[kind](masks).mask for kind in KINDS}
        mask = leaves["ranges_and_blocks"] | (leaves["documents"] & leaves["window"] & leaves["prefix"])
        mask |= leaves["function"] & ~leaves["head_windows"] & leaves["prefix_per_batch"]
        mask |= leaves["dense"] & leaves["tree"]
        arguments = random_terms(FLEX_ON_CPU, masks).arguments | {"mask": mask, "softcap": 2.0 + seed}
        q, k, v, *_ = FLEX_ON_CPU.inputs(size, 8, 24)
        results = (tw.attention(q, k, v, **arguments, return_lse=True, backend=name) for name in ("flex", "cpu"))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        assert counter.frame_count == 2  # sinks take a second pass, with a score_mod of its own


def test_its_first_call_may_come_from_a_compiled_graph(compiled_by, monkeypatch):
    # PyTorch refuses gradients on the CPU only for its own kernels' sake.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    counter = compiled_by(CompileCounterWithBackend("aot_eager"))
    inputs = FLEX_ON_CPU.inputs(SIZE, 16)
    attend = torch.compile(FLEX_ON_CPU.attend, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_accurate(differentiate(attend, inputs), inputs, None)
        assert counter.frame_count == 2  # one for each pass


@on(FLEX)
@pytest.mark.lengthy
def test_its_first_call_may_come_from_inductor_s_graph(target):
    torch.compiler.reset()
    inputs, attend = target.inputs(SIZE, 32, 16), torch.compile(target.attend, fullgraph=True)
    assert_accurate(differentiate(attend, inputs), inputs, None)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_accurate(differentiate(attend, inputs), inputs, None)


def decode(target, lengths):
    """Over slices of a cache, and with kv_lengths."""
    q, k, v, *_ = target.inputs(Size(1, 600, batch=1))
    for length in lengths:
        expected = tw.attention(q, k[:, :length], v[:, :length], mask=tw.window(200), backend="reference")
        cached = target.given(kv_lengths=torch.tensor([length], device=q.device)).attend(q, k, v, tw.window(200))
        sliced = target.attend(q, k[:, :length], v[:, :length], tw.window(200))
        torch.testing.assert_close([cached[0], sliced[0]], [expected, expected], rtol=0.02, atol=0.02)


def test_a_growing_decode_loop_compiles_once(compiled_by):
    counter = compiled_by(CompileCounter())
    decode(FLEX_ON_CPU, [254, 255, 256, 257, 600])
    assert counter.frame_count == 1


@on(FLEX)
def test_a_growing_decode_loop_compiles_once_on_a_gpu(target):
    decode(target, [254])
    with torch.compiler.set_stance("fail_on_recompile"):
        decode(target, [255, 256, 257, 600])


def test_a_failed_compile_is_tried_with_small_tiles_and_then_is_a_refusal_for_good(compiled_by):
    attempts = []

    def failing(graph, _):
        attempts.append("BLOCK_M" in graph.code)
        raise RuntimeError("no C compiler")

    compiled_by(failing)
    for _ in range(2):
        with pytest.raises(tw.UnsupportedError, match=r"does not compile.*no C compiler"):
            FLEX_ON_CPU.attend(*FLEX_ON_CPU.inputs(SIZE, 16)[:3])
    assert attempts == [False, True]


def test_it_never_runs_uncompiled(compiled_by):
    compiled_by("eager")
    with torch.compiler.set_stance("force_eager"), pytest.raises(tw.UnsupportedError, match="turned off"):
        FLEX_ON_CPU.attend(*FLEX_ON_CPU.inputs(SIZE, 16)[:3])


def test_a_dispatch_mode_is_refused_and_leaves_later_calls_alone(compiled_by):
    compiled_by("eager")
    q, k, v, *_ = FLEX_ON_CPU.inputs(SIZE, 16)
    with FlopCounterMode(display=False), pytest.raises(tw.UnsupportedError, match="turned off"):
        FLEX_ON_CPU.attend(q, k, v)
    torch.testing.assert_close(FLEX_ON_CPU.attend(q, k, v)[0], tw.attention(q, k, v, backend="cpu"))


@on(FLEX_ON_CPU, FLEX)
def test_gradients_in_inference_mode(target):
    known = KINDS["causal_documents"](Masks(SIZE, target.device))
    expected = check(target, target.inputs(SIZE), known)
    with torch.inference_mode():
        q, k, v, d_out, d_lse = target.inputs(SIZE)
        mask = tw.documents(known.mask.tensors[0].clone()) & tw.causal()
        out, lse = target.attend(q, k, v, mask)
        found = tw.attention_backward(d_out, q, k, v, out, lse, d_lse=d_lse, mask=mask, backend="flex")
    assert_accurate(expected._replace(dq=found[0], dk=found[1], dv=found[2]), target.inputs(SIZE), known.visible)


@on(FLEX.having(torch.float32))
@pytest.mark.lengthy
def test_float32_is_exact_where_pytorch_may_use_tf32(target, monkeypatch):
    inputs, known = target.inputs(SIZE, 64), Masks(SIZE, target.device).causal()
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        results = target.run(inputs, known.mask)
    assert_accurate(results, inputs, known.visible)


@on(FLEX.having(torch.float32), FLEX.having(torch.float16))
@pytest.mark.lengthy
def test_wide_values_beside_narrow_keys(target):
    check(target, target.inputs(SIZE, 8, 256), Masks(SIZE, target.device).causal())


@on(FLEX)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_captures_what_has_been_compiled(target):
    q, k, v, *_ = target.inputs(SIZE)
    attend = functools.partial(target.attend, q, k, v, tw.causal(), scale=0.077)  # which no other test compiles
    with pytest.raises(tw.UnsupportedError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        attend()
    attend()
    with no_waiting():
        attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = attend()
    q.neg_()
    graph.replay()
    torch.testing.assert_close(captured, attend())
