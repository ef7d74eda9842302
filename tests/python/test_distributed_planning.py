"""How tokens are dealt to ranks and how their work is staged. No process group is needed."""

import itertools

import pytest
import torch
from support.known_masks import known_mask
from support.targets import Size

import tilewise as tw
from tilewise._layout import Shape
from tilewise.distributed._dealing import contiguous, deal
from tilewise.distributed._schedule import schedule
from tilewise.distributed._survey import Survey

RANKS, TILE = 8, 128


class Documents:
    """Causal attention within documents of random lengths, and its tiles counted from their bounds."""

    def __init__(self, length, count, seed=0):
        cuts = torch.randint(length, (count - 1,), generator=torch.Generator().manual_seed(seed)).sort().values
        ids = torch.bucketize(torch.arange(length), cuts, right=True)
        mask = tw.causal() if count == 1 else tw.causal() & tw.documents(ids[None])
        self.survey = Survey(mask, Shape(1, 1, 1, length, length))
        self.shards = deal(self.survey.work(), length, RANKS)
        # A row of tiles reaches from where its first query's document starts to the diagonal.
        self._first = torch.cat([cuts.new_zeros(1), cuts])[ids[::TILE]] // TILE

    def tiles(self, queries, keys=range(2**40)):
        rows = torch.arange(queries.start, queries.stop, TILE) // TILE
        ends = (rows + 1).clamp(max=-(-keys.stop // TILE))
        return int((ends - self._first[rows].clamp(min=keys.start // TILE)).clamp(min=0).sum())

    @property
    def busiest(self):
        loads = [sum(map(self.tiles, shard)) for shard in self.shards]
        return max(loads) * RANKS / sum(loads)


def schedules(survey, shards):
    return [schedule(survey, shards, rank, lambda *_: None, "cpu") for rank in range(len(shards))]


def blocks_of(stages):
    return [block for stage in stages for source in stage.sources for block in source.blocks]


def tokens_of(shard):
    return [token for run in shard for token in run]


@pytest.mark.parametrize("count", [1, 2, 4, 16, 64, 256])
@pytest.mark.parametrize("length", [8192, 10_000, 32_768, 131_072])
def test_the_busiest_of_8_ranks_has_at_most_a_tenth_more_than_the_mean(length, count):
    for seed in range(1 if count == 1 else 6):
        documents = Documents(length, count, seed)
        assert documents.busiest <= 1.1, seed
        lengths = [sum(map(len, shard)) for shard in documents.shards]
        assert max(lengths) - min(lengths) < 2 * TILE
        runs = sorted(itertools.chain(*documents.shards), key=lambda run: run.start)
        assert [0, *(run.stop for run in runs)] == [*(run.start for run in runs), length]


@pytest.mark.parametrize("count", [1, 16])
def test_a_million_tokens(count):
    documents = Documents(1_000_000, count)
    assert documents.busiest < 1.01
    assert sum(map(len, documents.shards)) <= 2 * RANKS
    assert len(blocks_of(schedule(documents.survey, documents.shards, 3, lambda *_: None, "cpu"))) <= 4 * RANKS


def test_a_causal_mask_is_dealt_in_a_zigzag():
    pieces = [range(start, start + 1024) for start in range(0, 16384, 1024)]
    zigzag = {frozenset([*pieces[rank], *pieces[-1 - rank]]) for rank in range(RANKS)}
    assert {frozenset(tokens_of(shard)) for shard in Documents(16384, 1).shards} == zigzag


@pytest.mark.parametrize("mask", [None, ~tw.window(None, None)], ids=["all", "nothing"])
def test_even_work_is_dealt_in_order(mask):
    assert deal(Survey(mask, Shape(1, 1, 1, 4096, 4096)).work(), 4096, 4) == contiguous([1024] * 4)


@pytest.mark.parametrize("count", [1, 2, 4, 16, 64])
def test_ranks_have_about_the_same_work_in_every_stage(count):
    """Even if each stage waited for its busiest rank."""
    documents = Documents(131_072, count)
    by_rank = schedules(documents.survey, documents.shards)
    work = torch.tensor(
        [[sum(documents.tiles(*block[:2]) for block in blocks_of([stage])) for stage in stages] for stages in by_rank]
    )
    assert work.sum() == documents.tiles(range(131_072))
    assert work.amax(0).sum() <= 1.15 * work.sum() / RANKS
    assert max(len(blocks_of(stages)) for stages in by_rank) <= 4 * RANKS


@pytest.mark.parametrize("lengths", [None, [700, 0, 1, 130, 669]], ids=["dealt", "contiguous"])
@pytest.mark.parametrize("kind", ["causal", "causal_documents", "prefix_lm", "not_window", "ranges_4", "blocks"])
def test_a_schedule(kind, lengths):
    """Calls cover each visible element once, and both ends of each parcel agree on it."""
    length, ranks = 1500, 5
    known = known_mask(kind, Size(length, length, batch=1, heads=1, kv_heads=1), "cpu")
    survey, visible = Survey(known.mask, Shape(1, 1, 1, length, length)), known.visible[0, 0]
    shards = deal(survey.work(), length, ranks) if lengths is None else contiguous(lengths)
    by_rank, room = schedules(survey, shards), max(len(tokens_of(shard)) for shard in shards)

    covered = torch.zeros(length, length, dtype=torch.int8)
    for queries, keys, *_ in blocks_of(itertools.chain(*by_rank)):
        covered[queries.start : queries.stop, keys.start : keys.stop] += 1
    assert covered.max() <= 1
    assert not (visible & (covered == 0)).any()

    for stages in zip(*by_rank, strict=True):
        sent = [(rank, x.peer, x.tokens.tolist()) for rank, stage in enumerate(stages) for x in stage.outgoing]
        received = [(x.peer, rank, x.tokens.tolist()) for rank, stage in enumerate(stages) for x in stage.incoming]
        assert sorted(sent) == sorted(received)
        assert len({parcel[:2] for parcel in sent}) == len(sent)
        for stage in stages:
            assert sum(len(x.tokens) for x in stage.incoming) <= room
            assert sum(len(x.tokens) for x in stage.outgoing) <= 2 * room
    assert not any(stages[end].incoming for stages in by_rank for end in (0, -1))
