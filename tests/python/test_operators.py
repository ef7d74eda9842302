"""torch.library.opcheck, on the arguments that real calls give each operator."""

import pytest
import torch
from support.targets import NATIVE, Size, on
from support.terms import usual_dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tilewise as tw

pytestmark = pytest.mark.any_family

SIZE = Size(20, 33)


def integers(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def plain(q, k, v):
    tw.attention(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), mask=tw.causal())


def with_terms(q, k, v):
    bias, sinks = k[:, None, None, :, 0, 0].float().requires_grad_(), q[0, 0, :, 0].float().requires_grad_()
    tw.attention(q.requires_grad_(), k, v, bias=bias, sinks=sinks, softcap=5.0, dropout=0.25, dropout_seed=1)


def backward(q, k, v):
    tw.attention_backward(q, q, k, v, q, q[..., 0].float().transpose(1, 2) + 9, mask=tw.causal())


def planned_lengths(q, k, v):
    plan = tw.plan(tw.causal(), q, k, kv_lengths=integers([25, 33], q))
    tw.attention(q, k, v, mask=plan, kv_lengths=integers([25, 33], q))


def top_k(q, k, v):
    tw.attention(q, k, v, mask=tw.top_k(k[..., 0].float().transpose(1, 2), 5))


def top_k_over_a_cache(q, k, v):
    mask = tw.top_k(k[..., 0].float().transpose(1, 2), 5)
    tw.attention(q[:, :2], k, v, mask=mask, kv_lengths=integers([25, 33], q))


def append(q, k, v):
    tw.append_kv(k, v, k[:, :3] + 1, v[:, :3] + 1, integers([7, 30], q))


CALLS = [
    ("attention", plain),
    ("attention", with_terms),
    ("attention_backward", backward),
    ("same_lengths", planned_lengths),
    ("top_k_ranges", top_k),
    ("top_k_indices", top_k_over_a_cache),
    ("append_kv", append),
]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.arguments[func] = args
        return func(*args, **(kwargs or {}))


@on(*NATIVE)
@pytest.mark.parametrize(("name", "call"), CALLS, ids=[call.__name__ for _, call in CALLS])
def test_opcheck(target, name, call):
    operator, inputs = getattr(torch.ops.tilewise, name).default, target.inputs(SIZE, usual_dim(target))[:3]
    with Recorder() as recorder:
        make_fx(call)(*inputs)  # only a traced call uses the operators
    # A GPU's gradients vary in their last bits.
    tolerances = {"rtol": 0.02, "atol": 0.02} if target.device == "cuda" else {}
    assert set(torch.library.opcheck(operator, recorder.arguments[operator], **tolerances).values()) == {"SUCCESS"}


def test_every_operator_is_checked():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tilewise::")}
    assert names == {f"tilewise::{name}" for name, _ in CALLS}
