"""The reference works in pieces, so it needs no room for a score matrix."""

import pytest
import torch
from support.allocations import LargestTensor
from support.known_masks import KINDS, Masks
from support.layouts import PackedMasks, Packing, SlicedMasks
from support.oracle import check
from support.targets import CUDA, REFERENCE, Size, Target
from support.term_oracle import check_terms
from support.terms import random_terms

import tilewise as tw

SIZE, DIM = Size(21, 30, heads=6, kv_heads=2), 2
LAYOUTS = {
    "batched": lambda: Masks(SIZE, "cpu"),
    "packed": lambda: PackedMasks(Packing([21, 0, 3], [30, 4, 9], (2, 1)), "cpu"),
    "sliced": lambda: SlicedMasks(SIZE, 17, 5, 50, "cpu"),
}
# Elements. A head takes 30 * (21 + 4), with its k and v.
BUDGETS = {"rows": 300, "part_of_a_group": 1600, "groups": 3100, "batch_entries": 4600}


@pytest.fixture
def budget(monkeypatch, poisoned_memory):
    return lambda name: monkeypatch.setattr("tilewise.backends.reference._PIECE_ON_CPU", BUDGETS[name])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_mask(budget, kind):
    budget("rows")
    masks = LAYOUTS["batched" if kind == "tree" else "sliced"]()
    check(REFERENCE, REFERENCE.inputs(SIZE, DIM), KINDS[kind](masks))


@pytest.mark.parametrize("bias_shape", [None, (1, 2, 1, None)], ids=["whole", "shared"])
@pytest.mark.parametrize(("layout", "cut"), [*(("batched", cut) for cut in BUDGETS), ("packed", "rows")])
def test_all_terms(budget, layout, cut, bias_shape):
    budget(cut)
    masks = LAYOUTS[layout]()
    terms = random_terms(REFERENCE, masks, bias_shape=bias_shape)
    check_terms(REFERENCE, REFERENCE.inputs(masks.size, DIM), terms, masks, KINDS["causal_ranges_2"](masks))


@pytest.mark.parametrize("cut", BUDGETS)
def test_pages_indices_and_descales(budget, cut):
    budget(cut)
    q, k, v, *_ = REFERENCE.having(torch.bfloat16).inputs(SIZE, DIM)
    k, v = (x.view(12, 5, 2, DIM).to(torch.float8_e4m3fn) for x in (k, v))
    arguments = {
        "page_table": torch.arange(12).flip(0).view(2, 6),
        "kv_lengths": torch.tensor([30, 22]),
        "kv_indices": Masks(SIZE, "cpu").indices(2, 2, SIZE.queries, 9),
        "descale": (None, torch.tensor([[1.0, 2.0], [3.0, 0.5]]), torch.tensor([[0.25, 4.0]])),
        "out_dtype": torch.float32,
    }
    torch.testing.assert_close(*(tw.attention(q, k, v, **arguments, backend=name) for name in ("reference", "cpu")))


@pytest.mark.parametrize("size", [Size(3000, 3000, 1, 1, 1), Size(500, 500, 6, 6, 2)], ids=str)
def test_no_tensor_has_the_size_of_the_scores(size):
    inputs = REFERENCE.inputs(size, DIM)
    with LargestTensor() as largest:
        REFERENCE.run(inputs, tw.causal())
    assert inputs.q.nbytes < largest.bytes <= 16 << 20  # the scores would take 36 MB


@pytest.mark.gpu
@pytest.mark.any_family
def test_peak_on_a_gpu():
    """The scores would take 8 GiB."""
    target = Target("reference", torch.float32, CUDA.device)
    inputs = target.inputs(Size(32768, 32768, 1, 2, 1), 16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = target.run(inputs, tw.causal())
    assert torch.cuda.max_memory_allocated() - before < 3 << 29
    torch.testing.assert_close(results.out[:, 0], inputs.v[:, 0].expand(1, 2, 16))
