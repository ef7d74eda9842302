"""Serving step by step: appending, captured graphs, and results that do not depend on the other requests."""

import itertools

import pytest
import torch
from support.caches import NO_TERMS, Cache, captured
from support.known_masks import Masks
from support.targets import CPU, NATIVE, Inputs, Size, on
from support.term_oracle import assert_outputs_accurate
from support.terms import TermResults, usual_dim

import tilewise as tw

paged_or_not = pytest.mark.parametrize("page_size", [None, 16], ids=["unpaged", "paged"])


@paged_or_not
@pytest.mark.parametrize("kind", ["window", "head_windows"])
@pytest.mark.any_family
def test_decode_equals_prefill(target, kind, page_size):
    chunks = [1, 58, 1, 1, 2, 1, 1, 7, 1, 50, 5, 1]
    masks, device = Masks(Size(sum(chunks), sum(chunks)), "cpu"), target.device
    known = masks.window(70) if kind == "window" else masks.head_windows(tw.partition_windows(129, 2, 20, 4))
    inputs = CPU.having(target.dtype).inputs(masks.size, usual_dim(target))

    room = (18, page_size) if page_size else (2, 144)
    k_cache, v_cache = torch.full((2, *room, 2, usual_dim(target)), torch.nan, dtype=target.dtype, device=device)
    table = torch.randperm(18, generator=masks.generator).view(2, 9).to(device) if page_size else None
    lengths, mask, steps = torch.zeros(2, dtype=torch.int32, device=device), known.mask.to(device), []
    for q, k, v in zip(*(x.to(device).split(chunks, 1) for x in inputs[:3]), strict=True):
        tw.append_kv(k_cache, v_cache, k, v, lengths, table)
        lengths += k.shape[1]
        steps.append(target.given(kv_lengths=lengths, page_table=table).attend(q, k_cache, v_cache, mask))
    outs, lses = zip(*steps, strict=True)
    assert_outputs_accurate(
        TermResults(torch.cat(outs, 1).cpu(), torch.cat(lses, 2).cpu()), inputs, NO_TERMS, masks, known
    )


class Step:
    """A call whose cache still lacks the keys of its queries."""

    def __init__(self, target, cache, known, seed):
        self.cache, self.known, self.inputs = cache, known, cache.inputs(target, seed=seed)
        is_new = torch.arange(cache.size.keys) >= (cache.key_counts - cache.query_counts)[:, None]
        is_new &= ~cache.is_unused[:, 0, 0]
        old = (x.masked_fill(is_new[..., None, None], torch.nan) for x in self.inputs[1:3])
        self.call = cache.call(target.device, Inputs(self.inputs.q, *old, None, None), known)
        shape = (-1,) if cache.is_packed else (cache.size.batch, -1)
        self.new = [x[is_new].unflatten(0, shape).to(target.device) for x in self.inputs[1:3]]
        self.old_lengths = (cache.key_counts - cache.query_counts).to(target.device)

    @property
    def tensors(self):
        call = self.call
        tables = [x for x in call.arguments.values() if isinstance(x, torch.Tensor)]
        return [call.q, call.k, call.v, *self.new, self.old_lengths, *tables, *call.arguments["mask"].tensors]

    def run(self, target):
        table, origins = map(self.call.arguments.get, ("page_table", "cu_seqlens_q"))
        tw.append_kv(self.call.k, self.call.v, *self.new, self.old_lengths, table, origins)
        return self.call.run(target)


def with_indices(cache):
    """The newest key is listed, since it needs a page."""
    indices, newest = cache.indices(3, 2, 1, 300), cache.key_counts.view(-1, 1, 1, 1).int() - 1
    indices = torch.cat([indices.masked_fill(indices == newest, -1), newest.expand(-1, 2, 1, 1)], 3)
    return cache.indexed(cache.causal(), indices)


LENGTHS = [[200, 300, 141], [2500, 150, 140], [161, 1000, 2048], [140, 140, 140]]
# The queries of each step, the page size and the mask.
GRAPHS = {
    "unpaged": ([1] * 4, None, lambda m: m.causal()),
    "documents": ([3] * 4, 16, lambda m: m.documents(m.ids()) & m.causal()),
    "head_windows": ([1] * 4, 16, lambda m: m.head_windows(m.window_sizes() + 1)),
    "indices": ([1] * 4, 16, with_indices),
    "chunks": ([140] * 4, 16, lambda m: m.causal()),
    "packed": ([[1, 140, 1], [2, 0, 140], [32, 33, 77], [140, 1, 1]], 16, lambda m: m.causal()),
}


@on(*NATIVE)
@pytest.mark.parametrize("kind", GRAPHS)
def test_a_step_replays_as_its_tensors_change(target, kind):
    queries, page_size, known_mask = GRAPHS[kind]
    steps = []
    for seed, lengths in enumerate(LENGTHS):
        cache = Cache(queries[seed], lengths, page_size, keys=2560, seed=seed)
        steps.append(Step(target, cache, known_mask(cache), seed))
    first, *others = steps
    replay = captured(target, lambda: first.run(target))
    for step in others:
        for destination, source in zip(first.tensors, step.tensors, strict=True):
            destination.copy_(source)
        step.cache.assert_accurate(replay(), step.inputs, step.known)


@on(*NATIVE)
@pytest.mark.parametrize("queries", [1, 5, 40])
def test_a_request_has_the_same_bits_alone_and_among_others(target, queries):
    target, length = target.given(deterministic=True), 5000
    alone = Cache(queries, [length], keys=length)
    own = alone.inputs(target)
    expected = alone.attend(target, own, alone.causal())
    alone.check(target, alone.causal(), inputs=own)

    lengths = [100, 1300, length, 40]
    for others, page_size in itertools.product([queries, [2, 33, queries, 0]], [None, 16]):
        cache = Cache(others, lengths, page_size, capacity=length + 2000)
        inputs = cache.inputs(target, seed=1)
        inputs.q[2, :queries], inputs.k[2, :length], inputs.v[2, :length] = own.q[0], own.k[0], own.v[0]
        out, lse, *_ = cache.attend(target, inputs, cache.causal())
        assert out[2, :queries].equal(expected.out[0]), (others, page_size)
        assert lse[2, :, :queries].equal(expected.lse[0]), (others, page_size)
