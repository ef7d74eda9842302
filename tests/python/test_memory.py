"""Nothing has the size Sq x Sk: a long row of documents needs little beyond inputs, outputs and per-row sums."""

import pytest
import torch
from support.known_masks import Known, Masks
from support.oracle import assert_accurate
from support.targets import CPU, CUDA, Inputs, Results, Size, on
from support.terms import Terms, run_terms, usual_dim

import tilewise as tw

TOKENS = 262_144
LIMIT = 64_000_000


def causal_documents(length, device):
    """The last document has its full length, and no tile starts where it does."""
    return tw.documents(torch.arange(TOKENS, device=device).flip(0)[None] // length) & tw.causal()


def assert_last_document_is_accurate(results, inputs, length):
    def tail(x):
        return x[:, -length:] if x.dim() == 4 else x[..., -length:]

    causal = Masks(Size(length, length), inputs.q.device).causal()
    assert_accurate(Results(*map(tail, results)), Inputs(*map(tail, inputs)), causal.visible)


def sums_of_backward(q):
    """Bytes of the float32 sum of dq, and of four floats a row."""
    return 4 * q.numel() + 16 * q[..., 0].numel()


@pytest.fixture
def workspaces(monkeypatch, poisoned_memory):
    """The size of each workspace that is allocated."""
    sizes, new_empty = [], torch.Tensor.new_empty

    def recording(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        if tensor.dtype == torch.uint8:
            sizes.append(tensor.numel())
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", recording)
    return sizes


@on(CPU)
def test_workspace_on_the_cpu(target, workspaces):
    inputs = target.inputs(Size(TOKENS, TOKENS, batch=1, heads=1, kv_heads=1), 64)
    results = target.run(inputs, causal_documents(200, target.device))
    forward, backward = workspaces
    assert forward < LIMIT
    assert backward < LIMIT + sums_of_backward(inputs.q)
    assert_last_document_is_accurate(results, inputs, 200)


def with_peak(work):
    """The result of `work`, and the most GPU memory that it held beyond that result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = work()
    return result, torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in result)


@on(CUDA)
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_peak_on_the_gpu(target, kv_heads):
    inputs = target.inputs(Size(TOKENS, TOKENS, batch=1, heads=4, kv_heads=kv_heads))
    leaves, mask = [x.detach().requires_grad_() for x in inputs[:3]], causal_documents(3000, target.device)
    outputs, forward = with_peak(lambda: target.attend(*leaves, mask))
    gradients, backward = with_peak(lambda: torch.autograd.grad(outputs, leaves, inputs[3:]))
    assert forward < LIMIT + 2 * inputs.d_lse.nbytes  # the normalizers
    assert backward < LIMIT + sums_of_backward(inputs.q)
    assert_last_document_is_accurate(Results(*(x.detach() for x in outputs), *gradients), inputs, 3000)


@on(CPU, CUDA)
@pytest.mark.parametrize(
    ("size", "shape"),
    [(Size(4096, 4096, 1, 2, 1), (1, 1, 1, 4096)), (Size(512, 512, 8, 8, 1), (1, 1, 512, 512))],
    ids=["per_key", "shared"],
)
def test_a_bias_and_its_gradient_are_not_expanded(target, workspaces, size, shape):
    inputs = target.inputs(size, usual_dim(target))
    known = Known(tw.window(16), visible=None)
    target.run(inputs, known.mask)
    run_terms(target, inputs, Terms(bias=inputs.q.new_zeros(shape)), known)
    plain_forward, plain_backward, forward, backward = workspaces
    # Expanded in float32, it would take 16 times as much.
    limit = size.batch * size.heads * size.queries * size.keys // 4
    assert forward - plain_forward < limit
    assert backward - plain_backward < limit
