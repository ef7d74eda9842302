"""tilewise.compat.flashmask, against what Paddle documents."""

import pytest
import torch
from support.arguments import cases, ints
from support.compat import check, compiled, grid, normal, plain, signature
from support.targets import CPU, NATIVE, on

from tilewise.compat.flashmask import flashmask_attention

pytestmark = pytest.mark.any_family

S = 300


def row_indices(causal, n, heads=2):
    """The first two bound rows below each key's diagonal, and the others rows above it."""
    generator, j = torch.Generator().manual_seed(0), torch.arange(S)[:, None]
    shares = torch.rand(2, 2, heads, S, 2, generator=generator).sort().values
    below, above = j + (shares[0] * (S + 1 - j)).int(), (shares[1] * (j + 1)).int()
    return (below[..., :n] if causal else torch.cat([below[..., : n // 2], above[..., : n // 2]], -1)).int()


def visible_by(indices, causal):
    visible = torch.ones(S, S, dtype=torch.bool).repeat(*indices.shape[:2], 1, 1)
    for b, h, j in torch.ones(indices.shape[:3]).nonzero().tolist():
        column, x = visible[b, h, :, j], indices[b, h, j].tolist()
        if causal:
            hidden = [(0, j), (x[0], x[1] if len(x) == 2 else S)]
        else:
            hidden = [(x[0], S), (0, x[1])] if len(x) == 2 else [x[:2], x[2:]]
        for start, end in hidden:
            column[start:end] = False
    return visible


def check_mask(target, visible, *indices, function=flashmask_attention, **options):
    dim = 128 if target.device == "cuda" else 16
    result = check(
        lambda *x: function(*x, *indices, return_softmax_lse=True, **options),
        lambda *x: plain(*x, visible, options.get("softmax_scale")),
        *normal(target, (2, S, 4, dim), (2, S, 2, dim), (2, S, 2, dim)),
    )
    assert type(result) is list and len(result) == 2


def by_blocks(heads):
    keep = torch.rand(2, heads, 3, 3, generator=torch.Generator().manual_seed(1)) < 0.6
    return keep.int(), keep.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :S, :S]


def test_signature():
    assert signature(flashmask_attention) == (
        "query, key, value, startend_row_indices=None, *, dropout=0.0, causal=False, window_size=None, "
        "return_softmax_lse=False, return_seed_offset=False, fixed_seed_offset=None, rng_name='', training=True, "
        "name=None, softmax_scale=None, block_mask=None"
    )


@pytest.mark.parametrize(("causal", "n", "heads"), [(True, 1, 1), (True, 2, 2), (False, 2, 4), (False, 4, 1)])
def test_row_indices(causal, n, heads):
    indices = row_indices(causal, n, heads)
    check_mask(CPU, visible_by(indices, causal), indices, causal=causal, softmax_scale=0.3)


@on(*NATIVE)
def test_a_block_mask_with_row_indices(target):
    indices, (keep, kept) = row_indices(True, 1), by_blocks(2)
    visible = visible_by(indices, True) & kept
    check_mask(target, visible, indices.to(target.device), causal=True, block_mask=keep.to(target.device))


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_mask_alone(causal):
    keep, kept = by_blocks(4)
    check_mask(CPU, kept.tril() if causal else kept, causal=causal, block_mask=keep)


@pytest.mark.parametrize(
    ("size", "causal", "left", "right"),
    [
        (None, False, S, S),
        (None, True, S, 0),
        (5, False, 5, 5),
        (5, True, 5, 0),
        ((0, 9), False, 0, 9),
        ((7, -1), True, 7, 0),
    ],
)
def test_windows(size, causal, left, right):
    i, j, _ = grid(*torch.empty(2, S, 1, 1))
    check_mask(CPU, (i - left <= j) & (j <= i + right), window_size=size, causal=causal)


def test_row_indices_may_lie_outside_the_matrix():
    i, j, _ = grid(*torch.empty(2, S, 1, 1))
    indices = torch.stack([j + 6, j - 9], -1).int().expand(2, 1, S, 2)
    check_mask(CPU, (i - 5 <= j) & (j <= i + 9), indices)


def test_it_compiles():
    indices, (keep, kept) = row_indices(False, 4, 1), by_blocks(1)
    check_mask(CPU, visible_by(indices, False) & kept, indices, function=compiled(flashmask_attention), block_mask=keep)


def test_dropout_and_its_seed():
    def weights(**options):
        return flashmask_attention(
            *torch.zeros(2, 1, 64, 1, 64), 32 * torch.eye(64)[None, :, None], dropout=0.5, **options
        )

    first, lse, seed_offset = weights(return_softmax_lse=True, return_seed_offset=True)
    assert first.unique().tolist() == [0, 1] and lse.shape == (1, 1, 64)
    assert weights(fixed_seed_offset=seed_offset).equal(first)
    for other in (None, seed_offset + ints(1, 0), seed_offset + ints(0, 1), seed_offset + ints(1, -1)):
        assert not weights(fixed_seed_offset=other).equal(first)
    assert (weights(training=False, rng_name="local", name="layer") == 0.5).all()


X = torch.zeros(1, 4, 1, 8)


@cases(
    ({"window_size": -1}, ValueError, "window_size is -1"),
    ({"window_size": (1, 2, 3)}, ValueError, r"expected an int or \(left, right\)"),
    ({"startend_row_indices": torch.zeros(1, 1, 4, 1).int()}, ValueError, "not causal"),
    ({"startend_row_indices": X}, TypeError, "startend_row_indices is a torch.float32 tensor"),
    ({"block_mask": [[1]]}, TypeError, "block_mask is of type list"),
    ({"dropout": 0.1, "rng_name": "local"}, ValueError, "rng_name is 'local'"),
    ({"fixed_seed_offset": ints(1)}, ValueError, r"fixed_seed_offset has shape \[1\]"),
)
def test_bad_arguments(bad, error, message):
    with pytest.raises(error, match=message):
        flashmask_attention(X, X, X, **bad)
