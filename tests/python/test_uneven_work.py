"""Problems with too few tiles to fill a GPU, or a few very long strips of them, whose work is therefore split."""

import pytest
import torch
from support.known_masks import KINDS, Masks
from support.layouts import PackedMasks, Packing
from support.oracle import check
from support.targets import CPU, CUDA, WIDE_DIMS, Size, on
from support.visibility import assert_sees

import tilewise as tw

SIZES = {
    "one_query": Size(1, 9001, 1, 1, 1),
    "long_keys": Size(130, 6000, 1, 2, 1),
    "few_keys": Size(6000, 130, 1, 1, 1),
    "one_kv_head": Size(700, 260, 1, 12, 1),
}


def assert_right_in_both_modes(target, masks, known, *dims):
    for deterministic in (False, True):
        check(target.given(deterministic=deterministic), target.inputs(masks.size, *dims), known)
        assert_sees(target.given(deterministic=deterministic), known, masks.size, *dims)


@on(CUDA)
@pytest.mark.parametrize("kind", ["causal", "top_left", "blocks", "head_windows", "dense"])
@pytest.mark.parametrize("size", SIZES)
def test_few_tiles(target, size, kind):
    masks = Masks(SIZES[size], target.device)
    assert_right_in_both_modes(target, masks, KINDS[kind](masks))


@on(CUDA)
@pytest.mark.parametrize("dims", [(20, 20), (64, 64), (128, 128), *WIDE_DIMS], ids=str)
@pytest.mark.parametrize("size", ["long_keys", "few_keys"])
def test_few_tiles_without_a_mask(target, size, dims):
    masks = Masks(SIZES[size], target.device)
    assert_right_in_both_modes(target, masks, masks.no_mask(), *dims)


@on(CUDA)
@pytest.mark.parametrize("kind", ["causal", "no_mask"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(14, 2, 128), (8, 2, 128), (17, 1, 64)])
def test_long_strips_of_grouped_heads(target, heads, kv_heads, dim, kind):
    """Hopper splits a large group by heads, here unevenly. Without a mask, one strip goes ahead."""
    masks = Masks(Size(2100, 2200, 4, heads, kv_heads), target.device)
    assert_right_in_both_modes(target, masks, getattr(masks, kind)(), dim)


@on(CPU)
@pytest.mark.parametrize("size", SIZES)
def test_fewer_tiles_than_threads(target, size):
    masks, before = Masks(SIZES[size], target.device), torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        for deterministic in (False, True):
            check(target.given(deterministic=deterministic), target.inputs(masks.size, 16), KINDS["blocks"](masks))
    finally:
        torch.set_num_threads(before)


@on(CUDA)
@pytest.mark.parametrize("kept", [[], [0], [-1], [3, 4, 40]], ids=str)
@pytest.mark.parametrize("size", ["long_keys", "few_keys"])
def test_parts_that_get_no_tile(target, size, kept):
    masks = Masks(SIZES[size], target.device)
    keep = torch.zeros_like(masks.keep())
    along_the_strip = keep if size == "long_keys" else keep.mT
    for index in kept:
        along_the_strip[..., index] = True
    assert_right_in_both_modes(target, masks, masks.blocks(keep))


@on(CUDA)
@pytest.mark.parametrize("size", SIZES)
def test_few_tiles_of_a_stored_plan_at_head_dim_256(target, size):
    masks = Masks(SIZES[size], target.device)
    assert_right_in_both_modes(target, masks, KINDS["blocks"](masks), 256)


@on(CUDA)
@pytest.mark.parametrize("size", ["long_keys", "few_keys"])
@pytest.mark.parametrize("dim", [128, 256])
def test_a_window_that_leaves_most_parts_nothing(target, size, dim):
    masks = Masks(SIZES[size], target.device)
    assert_right_in_both_modes(target, masks, masks.window(40), dim)


@on(CUDA)
@pytest.mark.parametrize(
    "packing",
    [Packing([3, 100, 0, 1], [50, 5000, 700, 0], (2, 2)), Packing([50, 5000, 700, 0], [3, 100, 0, 1], (2, 2))],
    ids=["long_keys", "few_keys"],
)
def test_one_long_sequence_among_short_ones(target, packing):
    masks = PackedMasks(packing, target.device, heads=2, kv_heads=1)
    assert_right_in_both_modes(target, masks, masks.no_mask())


@on(CUDA)
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_a_sink_that_every_query_sees(target, kv_heads):
    masks = Masks(Size(8192, 8192, 1, kv_heads, kv_heads), target.device)
    sizes = tw.partition_windows(8192, 8, near=256, sink=64)[:kv_heads]
    assert_right_in_both_modes(target, masks, masks.head_windows(sizes.to(target.device)))
