"""Few queries on the CPU, which splits their keys among threads and has its own products for few rows."""

import pytest
import torch

import tilewise as tw

KEYS = 2500


def inputs(heads, kv_heads=1, queries=1, keys=KEYS, dim=32):
    generator = torch.Generator().manual_seed(0)
    sizes = [(queries, heads), (keys, kv_heads), (keys, kv_heads)]
    return [torch.randn(1, *size, dim, generator=generator) for size in sizes]


@pytest.mark.parametrize("skip_threshold", [None, 100.0])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (6, 2), (40, 1)])
def test_the_number_of_threads_changes_no_bit(heads, kv_heads, skip_threshold):
    q, k, v = inputs(heads, kv_heads)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(tw.attention(q, k, v, skip_threshold=skip_threshold, return_lse=True, backend="cpu"))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert all(map(torch.equal, results[0], result))


def test_packing_changes_no_bit_where_only_a_stored_plan_is_exact():
    """The two bands meet in one tile, where neither alone rules out a visible key."""
    mask = tw.window(1100) | (tw.window(1700) & ~tw.window(1710))
    q, k, v = inputs(4)
    packing = {"cu_seqlens_q": torch.tensor([0, 1]), "cu_seqlens_k": torch.tensor([0, KEYS])}
    packed = tw.attention(q[0], k[0], v[0], mask=mask, backend="cpu", **packing)
    assert torch.equal(tw.attention(q, k, v, mask=mask, backend="cpu")[0], packed)


@pytest.mark.parametrize("heads", [2, 40])
@pytest.mark.parametrize("dominant", [0, KEYS - 1])
def test_every_part_skips_beside_a_dominant_key_and_reads_no_value_there(heads, dominant):
    q, k, v = inputs(heads)
    q[..., 0], k[:, dominant, :, 0] = 10, 30
    v[:, 128:2304] = torch.nan
    out = tw.attention(q, k, v, skip_threshold=0.01, backend="cpu")
    torch.testing.assert_close(out, v[:, dominant].expand_as(out))


@pytest.mark.parametrize("heads", [1, 3, 7, 40])
def test_both_passes_round_huge_logits_alike(heads):
    """Each row has one weight of 1, which a last bit of its score would turn into 0 or infinity."""
    q, k, v = inputs(heads, keys=300)
    v.requires_grad_()
    tw.attention(q, k, v, scale=1e10, backend="cpu").sum().backward()
    winners = (q[0, 0].double() @ k[0, :, 0].double().T).argmax(1)
    assert torch.equal(v.grad[0, :, 0, 0], winners.bincount(minlength=300).float())
