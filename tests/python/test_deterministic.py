"""deterministic=True: the same bits at every run, and an output that does not depend on the batch."""

import pytest
import torch
from support.known_masks import KINDS, Masks, known_mask
from support.layouts import PackedMasks, Packing
from support.oracle import assert_accurate, check
from support.targets import CPU, CUDA, NATIVE, REFERENCE, WIDE_DIMS, Inputs, Results, Size, on, tokens_of
from support.visibility import assert_sees

import tilewise as tw

SIZE = Size(200, 333)
KINDS_ON_A_GPU = [
    "causal",
    "window",
    "blocks",
    "head_windows",
    "causal_documents",
    "ranges_and_blocks",
    "dense",
    "tree",
]


@pytest.fixture(autouse=True)
def several_threads():
    """One thread could only ever add in one order."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def assert_same_bits(first, second, names=Results._fields):
    pairs = zip(first, second, strict=True)
    counts = [(x.contiguous().view(torch.uint8) != y.contiguous().view(torch.uint8)).sum() for x, y in pairs]
    differing_bytes = dict(zip(names, torch.stack(counts).tolist(), strict=True))
    assert differing_bytes == dict.fromkeys(names, 0)


@on(CPU)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(target, kind):
    check(target.given(deterministic=True), target.inputs(SIZE), known_mask(kind, SIZE, target.device))


@on(REFERENCE, CUDA)
@pytest.mark.parametrize("kind", KINDS_ON_A_GPU)
def test_visibility(target, kind):
    assert_sees(target.given(deterministic=True), known_mask(kind, SIZE, target.device), SIZE)


def crowded(target):
    """On a GPU, 18 blocks or more add to a tile of dq, and there are more blocks than fit at once."""
    return Size(2200, 2200, 2, 16, 8) if target.backend == "cuda" else Size(300, 520, 1, 4, 1)


def batched(build):
    def problem(size, device):
        masks = Masks(size, device)
        return masks, build(masks)

    return problem


def packed(size, device):
    keys = [size.keys, 0, 77, size.keys // 2]
    masks = PackedMasks(Packing([size.queries, 5, 77, size.keys // 4], keys, (9, 9)), device, 0, *size[3:])
    return masks, masks.causal()


def sink_and_window(masks):
    sizes = tw.partition_windows(masks.size.keys, masks.size.kv_heads, near=masks.size.keys // 4, sink=64)
    return masks.head_windows(sizes.to(masks.device))


PROBLEMS = {
    "no_mask": batched(Masks.no_mask),
    "causal": batched(Masks.causal),
    "blocks": batched(KINDS["blocks"]),
    "documents": batched(KINDS["causal_documents"]),
    "sink_and_window": batched(sink_and_window),
    "packed": packed,
}


def assert_repeats(target, masks, known, *dims):
    inputs, target = target.inputs(masks.size, *dims), target.given(deterministic=True, **masks.layout)
    first = check(target, inputs, known)
    for _ in range(19):
        assert_same_bits(first, target.run(inputs, known.mask))


@pytest.mark.parametrize("problem", PROBLEMS)
def test_twenty_runs(target, problem):
    assert_repeats(target, *PROBLEMS[problem](crowded(target), target.device), 128 if target.backend == "cuda" else 32)


@on(CUDA)
@pytest.mark.parametrize(
    ("problem", "dims"),
    [*(("causal", dims) for dims in WIDE_DIMS), *((name, (256, 256)) for name in ("blocks", "documents", "packed"))],
    ids=str,
)
def test_twenty_runs_at_wide_head_dims(target, problem, dims):
    assert_repeats(target, *PROBLEMS[problem](crowded(target), target.device), *dims)


@on(CUDA)
@pytest.mark.parametrize("dim", [64, 128])
def test_twenty_runs_with_a_group_that_hopper_splits_by_heads(target, dim):
    assert_repeats(target, *PROBLEMS["causal"](Size(2100, 2100, 4, 10, 2), target.device), dim)


@on(CUDA)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("size", [Size(3000, 200, 1, 8, 1), Size(100, 9000, 1, 2, 1)], ids=str)
def test_twenty_runs_with_too_few_tiles_to_fill_the_gpu(target, size, dim):
    masks = Masks(size, target.device)
    assert_repeats(target, masks, masks.no_mask(), dim)


@on(CUDA)
@pytest.mark.parametrize("dim", [128, 256])
def test_twenty_runs_where_the_strips_that_share_queries_lie_far_apart(target, dim):
    masks = Masks(Size(384, 110 * 128, 2, 2, 1), target.device)
    keep = torch.zeros(1, 1, 3, 110, dtype=torch.bool, device=target.device)
    keep[0, 0, 0, [0, 33, 67, 109]] = keep[0, 0, 1, [1, 33]] = keep[0, 0, 2, 2] = True
    assert_repeats(target, masks, masks.blocks(keep), dim)


@on(*NATIVE)
@pytest.mark.any_family
def test_pytorchs_switch(target):
    inputs = target.inputs(crowded(target)._replace(batch=1))
    expected = target.given(deterministic=True).run(inputs)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [target.run(inputs) for _ in range(3)]
    finally:
        torch.use_deterministic_algorithms(False)
    for results in runs:
        assert_same_bits(expected, results)


@on(*NATIVE)
@pytest.mark.parametrize("mask", [None, tw.causal(), tw.window(700, 30)], ids=["no_mask", "causal", "window"])
@pytest.mark.parametrize(
    ("queries", "keys", "dims"),
    [
        *((*lengths, (128, 128)) for lengths in [(1, 3000), (130, 2100), (333, 333)]),
        *((130, 1100, dims) for dims in WIDE_DIMS),
    ],
    ids=str,
)
def test_a_sequence_gives_the_same_output_alone_batched_and_packed(target, queries, keys, dims, mask):
    target, names = target.given(deterministic=True), ("out", "lse")
    batch = target.inputs(Size(queries, keys, batch=40 if target.backend == "cuda" else 3, heads=2, kv_heads=1), *dims)
    sequence = Inputs(*(x[1:2] for x in batch))
    alone = target.attend(*sequence[:3], mask)
    assert_same_bits(alone, [x[1:2] for x in target.attend(*batch[:3], mask)], names)

    packing = Packing([37, queries, 200], [91, keys, 200], (3, 0))
    masks, (rows, columns) = PackedMasks(packing, target.device, heads=2, kv_heads=1), packing.tokens(1)
    among_others = target.inputs(masks.size, *dims, seed=1)
    for destination, source in zip(tokens_of(among_others, rows, columns), sequence, strict=True):
        destination.copy_(source)
    out, lse = target.given(**masks.layout).attend(*among_others[:3], mask)
    assert_same_bits(alone, (out[:, rows], lse[..., rows]), names)


@on(CUDA)
@pytest.mark.parametrize("dim", [128, 256])
def test_two_backward_passes_on_two_streams_at_once(target, dim):
    """Blocks that wait for their turn must not starve those of their own call, whatever else holds the GPU."""
    size = crowded(target)
    known = Masks(size, target.device).causal()
    problems = [target.inputs(size, dim, seed=seed) for seed in (1, 2)]
    outputs = [target.attend(*inputs[:3], known.mask) for inputs in problems]

    def backward(index):
        q, k, v, d_out, d_lse = problems[index]
        return tw.attention_backward(d_out, q, k, v, *outputs[index], d_lse=d_lse, mask=known.mask, deterministic=True)

    expected = [backward(0), backward(1)]
    assert_accurate(Results(*outputs[0], *expected[0]), problems[0], known.visible)

    # Both streams wait for this, so their work is all queued before any starts.
    torch.cuda._sleep(400_000_000)
    runs, streams = [], [torch.cuda.Stream(), torch.cuda.Stream()]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for index in [0, 1] * 4:
        with torch.cuda.stream(streams[index]):
            runs.append((index, backward(index)))
    torch.cuda.synchronize()
    for index, gradients in runs:
        assert_same_bits(expected[index], gradients, ("dq", "dk", "dv"))
