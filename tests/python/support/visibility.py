"""Reads off exactly which keys each query saw, since a tolerance would miss one wrong key.

With q = 0 every visible key has the same positive weight. One-hot values then copy the weights into the output, and
a one-hot gradient of the output copies them into dv.
"""

import itertools

import torch

from support.targets import Size


def _one_hot(like, first):
    """Shaped like [B, S, H, D]: token `first + c` has a 1 in channel c."""
    tokens, channels = (torch.arange(like.shape[axis], device=like.device) for axis in (1, 3))
    return (tokens[:, None, None] == first + channels).to(like.dtype).expand_as(like).contiguous()


def forward_weights(target, mask, size, q, k, v):
    outs = [target.attend(q, k, _one_hot(v, first), mask)[0] for first in range(0, size.keys, v.shape[3])]
    return torch.cat(outs, dim=3)[..., : size.keys].transpose(1, 2)


def backward_weights(target, mask, size, q, k, v):
    dim, group = v.shape[3], size.heads // size.kv_heads
    v = torch.zeros_like(v, requires_grad=True)
    out, _ = target.attend(q, k, v, mask)
    weights = q.new_zeros(size.batch, size.heads, size.queries + dim, size.keys)
    # The heads of a group add into one dv, so they take turns.
    for member, first in itertools.product(range(group), range(0, size.queries, dim)):
        d_out = torch.zeros_like(out)
        d_out[:, :, member::group] = _one_hot(out[:, :, member::group], first)
        (dv,) = torch.autograd.grad(out, v, d_out, retain_graph=True)
        weights[:, member::group, first : first + dim] = dv.permute(0, 2, 3, 1)
    return weights[:, :, : size.queries]


def assert_even_weights(name, weights, known):
    visible = known.visible.expand_as(weights)
    expected = visible / visible.sum(-1, keepdim=True).clamp(min=1)
    # The bound is relative, so a hidden key's weight must be exactly 0.
    wrong = (~((weights - expected).abs() <= 0.02 * expected)).nonzero()
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{name}: {len(wrong)} wrong weights under {known.mask}, from [b, h, i, j] = {list(first)} "
            f"({weights[first]:.3g}, expected {expected[first]:.3g}) to {wrong[-1].tolist()}"
        )


def assert_sees(target, known, size: Size, dim=128, value_dim=None):
    if target.backend == "reference":  # it has no tiles and takes any head dim, so one call can read every weight
        dim, value_dim = 1, max(size.queries, size.keys, 1)
    q, k, v, *_ = target.inputs(size, dim, value_dim)
    for name, read in (("forward", forward_weights), ("backward", backward_weights)):
        weights = read(target.given(**known.layout), known.mask, size, torch.zeros_like(q), k, v)
        assert_even_weights(name, weights, known)
