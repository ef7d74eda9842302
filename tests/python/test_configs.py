"""Every configuration that the tuner may store gives right results, on other inputs than it was tuned on."""

import itertools

import pytest
import torch
from support import precision
from support.caches import Cache
from support.known_masks import KINDS, Masks
from support.layouts import PackedMasks, Packing
from support.oracle import check
from support.targets import CUDA, NATIVE, WIDE_DIMS, Size, on
from support.term_oracle import check_terms
from support.terms import random_terms, usual_dim
from support.visibility import assert_sees

import tilewise as tw
from tilewise._config import BUILT_IN, Trial

pytestmark = pytest.mark.lengthy

SIZE = Size(400, 450, batch=1)


@pytest.fixture
def each_config(target, monkeypatch):
    """Runs the loop's body with the first candidate of each pass, then with the second, and so on.

    Splits change no kernel, so each tile runs only with the most that it has, and the built-in one with all.
    """
    backend, rank, counts = tw.backends.named(target.backend), 0, [0]

    def forced(run, backward):
        def with_candidate(call, *arguments):
            by_tile = {c._replace(splits=0) if c.tile_keys else c: c for c in backend.candidates(call, backward)}
            counts.append(len(by_tile))
            run(call, *arguments, Trial([*by_tile.values(), BUILT_IN][min(rank, len(by_tile))]))

        return with_candidate

    def ranks():
        nonlocal rank
        for rank in itertools.count():
            if rank and rank >= max(counts):
                break
            yield rank
        assert max(counts) > 0

    monkeypatch.setattr(backend, "forward", forced(backend.forward, False))
    monkeypatch.setattr(backend, "backward", forced(backend.backward, True))
    monkeypatch.setattr("tilewise.functional.attend_directly", lambda *_: None)
    return ranks()


@on(*NATIVE)
@pytest.mark.parametrize("kind", ["window", "ranges_and_blocks"])
def test_masks(target, each_config, kind):
    known, inputs = KINDS[kind](Masks(SIZE, target.device)), target.inputs(SIZE, usual_dim(target))
    for _ in each_config:
        assert_sees(target, known, SIZE)
        check(target, inputs, known)


@on(CUDA)
@pytest.mark.parametrize("dims", [(64, 64), *WIDE_DIMS], ids=str)
def test_head_dims_packed(target, each_config, dims):
    masks = PackedMasks(Packing([0, 400, 1, 200, 7], [3, 400, 70, 390, 7], (20, 5)), target.device)
    known = KINDS["causal_documents"](masks)
    for _ in each_config:
        assert_sees(target, known, masks.size, *dims)
        check(target, target.inputs(masks.size, *dims), known)


@on(*NATIVE)
def test_terms_packed(target, each_config):
    masks = PackedMasks(Packing([150, 1, 70], [150, 70, 140], (20, 5)), target.device)
    inputs, terms = target.inputs(masks.size, usual_dim(target)), random_terms(target, masks)
    for _ in each_config:
        check_terms(target, inputs, terms, masks, masks.causal())


@on(*NATIVE)
@pytest.mark.parametrize("queries", [2, [1, 300, 2]], ids=["decode", "mixed"])
def test_pages(target, each_config, queries):
    cache = Cache(queries, [1100, 300, 9], page_size=16)
    for _ in each_config:
        cache.check(target, cache.causal())


@on(CUDA)
def test_float8(target, each_config):
    masks = Masks(SIZE, "cpu")
    types = precision.Types(torch.float8_e4m3fn, torch.float8_e4m3fn, torch.bfloat16)
    for _ in each_config:
        precision.check(target, types, masks, masks.causal())
