"""How the two passes behave under PyTorch's autograd."""

import pytest
import torch
from support.known_masks import known_mask
from support.oracle import assert_accurate
from support.targets import REFERENCE, Results, Size, differentiate
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tilewise as tw

pytestmark = pytest.mark.any_family

SIZE = Size(150, 203)


def test_gradients_match_finite_differences():
    target, size = REFERENCE.having(torch.float64), Size(4, 6, batch=1)
    leaves = [x.requires_grad_() for x in target.inputs(size, 3, 2)[:3]]
    assert torch.autograd.gradcheck(lambda q, k, v: target.attend(q, k, v, tw.window(2), -0.7), leaves)


def test_out_comes_alone_by_default(target):
    q, k, v, *_ = target.inputs(SIZE)
    assert torch.equal(tw.attention(q, k, v, backend=target.backend), target.attend(q, k, v)[0])


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_only_one_input_requires_a_gradient(target, name):
    inputs = target.inputs(SIZE)
    leaf = getattr(inputs, name).clone().requires_grad_()
    outputs = target.attend(*inputs._replace(**{name: leaf})[:3])
    (gradient,) = torch.autograd.grad(outputs, leaf, inputs[3:])
    assert_accurate(Results(None, None, gradient, gradient, gradient), inputs, only=[f"d{name}"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(target, mode):
    inputs = target.inputs(SIZE)
    with mode():
        known = known_mask("causal_documents", SIZE, target.device).planned(inputs)
        out, lse = target.attend(*(x.detach().requires_grad_() for x in inputs[:3]), known.mask)
    assert not out.requires_grad
    assert_accurate(Results(out, lse, None, None, None), inputs, known.visible.clone(), only=["out", "lse"])


def test_activation_checkpointing(target):
    inputs, known = target.inputs(SIZE), known_mask("causal_documents", SIZE, target.device)
    results = differentiate(lambda *qkv: checkpoint(target.attend, *qkv, known.mask, use_reentrant=False), inputs)
    assert_accurate(results, inputs, known.visible)


def test_autocast_changes_nothing_that_kernels_serve(target):
    inputs = target.inputs(SIZE)
    with torch.autocast(target.device, torch.float16):
        results = target.run(inputs)
    assert_accurate(results, inputs)


def test_a_second_derivative_is_an_error(target):
    q, k, v, d_out, _ = target.inputs(SIZE)
    out, _ = target.attend(q.requires_grad_(), k, v)
    (dq,) = torch.autograd.grad(out, q, d_out, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (dq.sum() + q.sum()).backward()


def test_a_tangent_is_an_error(target):
    q, k, v, *_ = target.inputs(SIZE)
    with forward_ad.dual_level():
        target.attend(q, k, v)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            target.attend(q, k, forward_ad.make_dual(v, v))
