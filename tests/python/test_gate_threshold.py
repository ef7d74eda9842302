"""A gate's threshold drops only what its bound allows, drops it in both passes, and never loads it."""

import math

import pytest
import torch
from support.layouts import PackedMasks, Packing
from support.targets import CPU, CUDA, Inputs, Size, on
from torch.nn.functional import logsigmoid, max_pool2d, one_hot

import tilewise as tw

BLOCK = 128
SIZE = Size(400, 600)


def drifting_gate(size, device, activation="logsigmoid", threshold=0.5):
    """Each block of tokens has its own level, of either sign. No weight is small enough to underflow."""
    generator = torch.Generator().manual_seed(1)

    def drifting(tokens, heads, reach):
        levels = torch.rand(size.batch, -(-tokens // BLOCK), heads, generator=generator) * 2 - 1
        noise = torch.rand(size.batch, tokens, heads, generator=generator) / 10
        return ((levels.repeat_interleave(BLOCK, 1)[:, :tokens] + noise) * reach).to(device)

    return tw.Gate(drifting(size.queries, size.heads, 2), drifting(size.keys, size.kv_heads, 8), activation, threshold)


def key_bias(gate):
    """Hides a few keys, and gives them the gates that would raise the floor most."""
    bias = torch.zeros_like(gate.delta)
    bias[:, 5::97] = -math.inf
    gate.delta[:, 5::194], gate.delta[:, 102::194] = 500, -500
    return bias.mT[:, :, None]


def scaled_gates(gate, scale):
    alpha, delta = gate.alpha.mT.double(), gate.delta.mT.double()
    product = alpha[..., None] * delta.repeat_interleave(alpha.shape[1] // delta.shape[1], 1)[:, :, None]
    return scale * (product if gate.activation == "identity" else logsigmoid(product))


def kept_elements(target, size, mask, scale, query_blocks, key_blocks):
    """Bools [B, H, Sq, Sk] from each pass: whether a query got weight from a key's block, and a key from a query's."""
    q, k, *_ = (torch.zeros_like(x) for x in target.inputs(size))
    group = size.heads // size.kv_heads
    channels = query_blocks[:, None] * group + torch.arange(size.heads, device=q.device) % group
    v, d_out = one_hot(key_blocks[:, None], 128).to(q).expand_as(k), one_hot(channels, 128).to(q).expand_as(q)
    results = target.run(Inputs(q, k, v.contiguous(), d_out.contiguous(), None), mask, scale)
    dv = results.dv.repeat_interleave(group, 2).permute(0, 2, 3, 1)
    backward = dv[:, torch.arange(size.heads, device=q.device)[:, None], channels.T]
    return results.out.transpose(1, 2)[..., key_blocks] > 0, backward > 0


def check(target, size, mask, visible, gate, scale=1.0, positions=None):
    """Returns the counts, and the elements kept."""
    bias, counts = key_bias(gate), tw.TileCounts()
    i, j = positions or (torch.arange(n, device=target.device) for n in size[:2])
    target = target.given(gate=gate, bias=bias, tile_counts=counts)
    forward, backward = kept_elements(target, size, mask, scale, i // BLOCK, j // BLOCK)
    visible = visible & (bias == 0).repeat_interleave(size.heads // size.kv_heads, 1)
    assert (forward & visible).equal(backward & visible)

    gates = scaled_gates(gate, scale).masked_fill(~visible, -math.inf)
    may_drop = gates < gates.amax(-1, keepdim=True) + math.log(gate.threshold)
    dropped = visible & ~forward
    assert not (dropped & ~may_drop).any()
    assert dropped.any() == (counts.gate.skipped > 0)
    return counts, forward & visible


@on(CPU, CUDA)
@pytest.mark.parametrize("left", [None, 250], ids=["causal", "window_without_full_blocks"])
def test_the_bound_holds_and_the_counts_are_true(target, left):
    mask = tw.window(left)
    visible = mask.to_dense(SIZE.batch, SIZE.heads, *SIZE[:2]).to(target.device)
    counts, kept = check(target, SIZE, mask, visible, drifting_gate(SIZE, target.device))
    tested, left_over = (int(max_pool2d(x.float(), BLOCK, ceil_mode=True).sum()) for x in (visible, kept))
    assert counts.gate == (tested, tested - left_over)
    assert counts.gate.share > 0.05
    assert counts.softmax == (0, 0)


@on(CPU)
@pytest.mark.parametrize("scale", [0.7, -0.7, 0.0])
@pytest.mark.parametrize("activation", ["logsigmoid", "identity"])
def test_any_scale_and_activation(target, activation, scale):
    size = SIZE._replace(queries=200)
    counts, _ = check(target, size, None, True, drifting_gate(size, "cpu", activation, 1.0), scale)
    assert (counts.gate.skipped > 0) == (scale != 0)


@on(CPU, CUDA)
def test_blocks_start_at_each_packed_sequence(target):
    masks = PackedMasks(Packing([70, 0, 400, 300], [70, 9, 450, 400], padding=(5, 7)), target.device)
    gate = drifting_gate(masks.size, target.device, threshold=1.0)
    visible, positions = masks.same_sequence & (masks.d >= 0), (masks.i.flatten(), masks.j.flatten())
    counts, _ = check(target.given(**masks.layout), masks.size, tw.causal(), visible, gate, positions=positions)
    assert counts.gate.skipped > 0


@on(CPU, CUDA)
def test_a_slice_has_its_own_floor(target):
    i, j = (torch.arange(n, device=target.device) for n in SIZE[:2])
    gate, visible = drifting_gate(SIZE, target.device), i[:, None] + 1000 >= j + 777
    counts, _ = check(target.given(q_offset=1000, k_offset=777), SIZE, tw.causal(), visible, gate)
    assert counts.gate.skipped > 0


@on(CPU)
@pytest.mark.parametrize("kind", ["planned", "32 leaves"])
def test_other_forms_of_a_mask_drop_the_same(target, kind):
    inputs, mask = target.inputs(SIZE, 16), tw.causal()
    for _ in range(31):
        mask = tw.causal() & mask
    other = tw.plan(tw.causal(), inputs.q, inputs.k) if kind == "planned" else mask
    counts = tw.TileCounts()
    target = target.given(gate=drifting_gate(SIZE, "cpu"))
    expected = target.run(inputs, tw.causal(), 1.0)
    assert all(map(torch.equal, target.given(tile_counts=counts).run(inputs, other, 1.0), expected))
    assert counts.gate.skipped > 0


def closed_gate(size, device, closed: slice):
    alpha = torch.ones(size.batch, size.queries, size.heads, device=device)
    delta = torch.ones(size.batch, size.keys, size.kv_heads, device=device)
    delta[:, closed] = -1000
    return tw.Gate(alpha, delta, threshold=0.01)


@on(CPU, CUDA)
def test_dropped_tiles_are_never_loaded(target):
    # So many keys that a GPU would otherwise choose tiles wider than a block.
    size, closed = Size(200, 8320, 1, 2, 1), slice(BLOCK, 8064)
    inputs, bias = target.inputs(size), torch.zeros(1, 1, 1, size.keys, device=target.device)
    target = target.given(gate=closed_gate(size, target.device, closed), bias=bias)
    clean = target.run(inputs, tw.causal())
    inputs.k[:, closed] = inputs.v[:, closed] = math.nan
    results = target.run(inputs, tw.causal())
    torch.testing.assert_close(results, clean)
    assert not results.dk[:, closed].any()
    assert not results.dv[:, closed].any()


@on(CPU)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("spoiled", ["alpha", "delta"])
def test_a_block_with_a_gate_that_is_not_finite_is_kept(target, spoiled, value):
    size, counts = Size(2 * BLOCK, 3 * BLOCK, 1, 1, 1), tw.TileCounts()
    gate = closed_gate(size, "cpu", slice(BLOCK, None))
    getattr(gate, spoiled)[0, 200] = value
    target.given(gate=gate, tile_counts=counts).attend(*target.inputs(size, 16)[:3])
    assert counts.gate == (6, 2)


@on(CPU)
def test_a_bias_for_each_element_turns_the_threshold_off(target):
    inputs, counts, gate = target.inputs(SIZE, 16), tw.TileCounts(), drifting_gate(SIZE, "cpu")
    target = target.given(bias=torch.randn(1, 1, *SIZE[:2]), tile_counts=counts)
    exact = target.given(gate=gate._replace(threshold=None)).run(inputs)
    assert all(map(torch.equal, target.given(gate=gate).run(inputs), exact))
    assert counts.gate == (0, 0)


@on(CPU, CUDA)
@pytest.mark.parametrize("size", [Size(0, 5), Size(5, 0), Size(5, 5, batch=0)], ids=str)
def test_empty_calls(target, size):
    counts, bias = tw.TileCounts(), torch.zeros(1, 1, 1, size.keys, device=target.device)
    target = target.given(gate=closed_gate(size, target.device, slice(0)), bias=bias, tile_counts=counts)
    results = target.run(target.inputs(size), tw.causal())
    assert not any(x.any() for x in (results.out, *results[2:]))
    assert counts.gate == (0, 0)
