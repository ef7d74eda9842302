"""What surrounds a call in a training step: autocast, selective checkpointing and a CUDA graph."""

import copy
from functools import partial

import pytest
import torch
from support.known_masks import known_mask
from support.oracle import assert_accurate
from support.targets import CPU, CUDA, NATIVE, Size, differentiate, on
from support.terms import usual_dim
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tilewise as tw

pytestmark = [pytest.mark.any_family, pytest.mark.filterwarnings("error:tilewise")]

SIZE = Size(150, 203)


def widened(inputs, names):
    return inputs._replace(**{name: getattr(inputs, name).float() for name in names})


def check_autocast(target, names, prepare=lambda attend: attend):
    inputs = target.having(torch.bfloat16).inputs(SIZE, usual_dim(target))
    known = known_mask("causal_documents", SIZE, target.device)
    attend = prepare(lambda q, k, v: target.attend(q, k, v, tw.plan(known.mask, q, k)))
    results = differentiate(torch.autocast(target.device, torch.bfloat16)(attend), widened(inputs, names))
    assert all(getattr(results, f"d{name}").dtype == torch.float32 for name in names)
    results = results._replace(dq=results.dq.bfloat16(), dk=results.dk.bfloat16(), dv=results.dv.bfloat16())
    assert_accurate(results, inputs, known.visible)


@on(*NATIVE)
@pytest.mark.parametrize("names", ["q", "qk", "v"])
def test_mixed_dtypes_take_that_of_autocast(target, names):
    check_autocast(target, names)


@on(CUDA)
def test_float32_on_a_gpu_takes_the_dtype_of_autocast(target):
    check_autocast(target, "qkv")


def test_autocast_compiles():
    torch.compiler.reset()
    check_autocast(CPU, "qk", partial(torch.compile, fullgraph=True, backend="aot_eager"))


@on(*NATIVE)
@torch.no_grad()
def test_inference_under_autocast(target):
    inputs = target.having(torch.bfloat16).inputs(SIZE, usual_dim(target))
    mixed = widened(inputs, "q")[:3]
    with torch.autocast(target.device, torch.bfloat16):
        out = tw.attention(*mixed, mask=tw.causal())
    torch.testing.assert_close(out, tw.attention(*inputs[:3], mask=tw.causal()))
    with pytest.raises(TypeError, match="k has dtype"):
        tw.attention(*mixed)


@on(CPU)
def test_autocast_serves_terms_float8_caches_and_the_explicit_backward_pass(target):
    q, k, v, d_out, _ = target.inputs(SIZE, 32)
    bias, k8, v8 = torch.randn(1, 1, 1, SIZE.keys).bfloat16(), k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    halves = [x.bfloat16() for x in (d_out, q, k, v)]
    out, lse = tw.attention(*halves[1:], return_lse=True)
    with torch.autocast("cpu", torch.bfloat16):
        biased, over_float8 = tw.attention(q, k, v, bias=bias), tw.attention(q, k8, v8)
        gradients = tw.attention_backward(halves[0], q, k, halves[3], out, lse)
    torch.testing.assert_close(biased, tw.attention(q, k, v, bias=bias.float()))
    torch.testing.assert_close(over_float8, tw.attention(q.bfloat16(), k8, v8))
    torch.testing.assert_close(gradients, tw.attention_backward(*halves, out, lse))


def save_products(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


@on(*NATIVE)
@pytest.mark.parametrize("kind", ["selective", "compiled"])
def test_checkpointing_drops_the_same_weights_again(target, kind):
    inputs, attend = target.inputs(SIZE, usual_dim(target)), target.given(dropout=0.4).attend
    options = (
        {"context_fn": partial(create_selective_checkpoint_contexts, save_products)} if kind == "selective" else {}
    )

    def function(q, k, v):
        return checkpoint(attend, q, k, v, use_reentrant=False, **options)

    torch.compiler.reset()
    found = differentiate(
        torch.compile(function, fullgraph=True, backend="aot_eager") if kind == "compiled" else function, inputs
    )
    # Out is linear in v, so the two sides agree only if both passes dropped the same weights.
    through_out = (found.out.double() * inputs.d_out).sum(1).unflatten(1, (2, 2)).sum(2)
    torch.testing.assert_close((found.dv.double() * inputs.v).sum(1), through_out, rtol=0.02, atol=0.1)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out_of = torch.nn.Linear(64, 3 * 2 * 128), torch.nn.Linear(2 * 128, 64)

    def forward(self, x, ids):
        q, k, v = self.into(x).unflatten(2, (3, 2, 128)).unbind(2)
        plan = tw.plan(tw.documents(ids) & tw.causal(), q, k)
        return self.out_of(tw.attention(q.float(), k.float(), v, mask=plan).flatten(2))


@on(CUDA)
def test_a_graph_replays_a_whole_training_step(target):
    def batch(seed):
        x = torch.randn(2, 300, 64, generator=torch.Generator().manual_seed(seed))
        return x.to(target.device), torch.arange(300, device=target.device).expand(2, -1) // (5 + 70 * seed)

    def step(model, x, ids):
        with torch.autocast(target.device, torch.bfloat16, cache_enabled=False):
            loss = (model(x, ids).float() - x).square().mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()

    torch.manual_seed(0)
    first = Layer().to(target.device)
    eager, graphed = copy.deepcopy(first), copy.deepcopy(first)
    for seed in range(3):
        eager.zero_grad()
        step(eager, *batch(seed))

    graph, static = torch.cuda.CUDAGraph(), batch(0)
    with torch.cuda.graph(graph):
        step(graphed, *static)
    for seed in range(3):
        for destination, source in zip(static, batch(seed), strict=True):
            destination.copy_(source)
        graph.replay()

    for start, found, expected in zip(first.parameters(), graphed.parameters(), eager.parameters(), strict=True):
        assert (found - expected).norm() < 0.02 * (expected - start).norm()
