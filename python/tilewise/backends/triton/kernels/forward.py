"""The forward pass. A program owns a strip of queries, and streams the tiles of k and v that they see."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.backends.triton.kernels.arguments import DISGUISE, Lists, Rows, Table, Terms, Value, Work
from tilewise.backends.triton.kernels.scores import scores_of
from tilewise.backends.triton.kernels.strips import (
    Strip,
    Tokens,
    Visits,
    at_queries,
    entry_of,
    find_set,
    hide,
    load_rows,
    read_strip,
    read_visits,
    steps,
    store_rows,
    take_work,
    tokens_of,
)


class Softmax(NamedTuple):
    """Of the keys so far, with weights relative to the largest."""

    largest: Value
    total: Value
    sums: Value  # of the weighted values


@triton.jit
def _visit(
    softmax: Softmax,
    queries: Value,
    k: Tokens,
    v: Tokens,
    terms: Terms,
    strip: Strip,
    head: Value,
    visits: Visits,
    PARTIAL: tl.constexpr,
    V: tl.constexpr,
) -> Softmax:
    largest, total, sums = softmax
    i = strip.first + tl.arange(0, V.owned)[:, None]
    tiles = visits.tiles + visits.full if PARTIAL else visits.tiles
    # Reading each tile's number a step ahead leaves all stages of the pipeline to k and v.
    tile = tl.load(tiles)
    for step in steps(visits.partial if PARTIAL else visits.full):
        first, tile = tile * V.visited, tl.load(tiles + step + 1)
        keys = load_rows(k, first, V.visited, V.dim, V.width, PARTIAL)
        products = tl.dot(queries, keys.T, input_precision=V.precision)
        scores, _ = scores_of(products, terms, strip, head, i, first + tl.arange(0, V.visited)[None, :], PARTIAL, V)
        if PARTIAL:
            scores = hide(scores, visits, step, V)

        earlier, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        pivot = tl.where(largest == -float("inf"), 0.0, largest)
        # Scaling before the subtraction would save an instruction, and leave huge logits no correct digit.
        weights = tl.exp2((scores - pivot[:, None]) * terms.log2_unit)
        rescale = tl.exp2((earlier - pivot) * terms.log2_unit)
        total = total * rescale + tl.sum(weights, 1)
        values = load_rows(v, first, V.visited, V.value_dim, V.value_width, PARTIAL)
        sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None], input_precision=V.precision)
    return Softmax(largest, total, sums)


@triton.jit
def _log_add(a: Value, b: Value) -> Value:
    # Equal infinities have no difference.
    return tl.maximum(a, b) + tl.log(1 + tl.where(a == b, 1.0, tl.exp(-tl.abs(a - b))))


@triton.jit
def attend(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse: Table,
    normalizers: Table,
    sinks: Table,
    terms: Terms,
    lists: Lists,
    work: Work,
    V: tl.constexpr,
) -> None:
    batch, head, rank = take_work(work)
    strips = find_set(lists, work, batch, head)
    strip, visits = read_strip(strips, rank, batch, V), read_visits(lists, strips, rank, V)
    kv_head = head // (work.group >> DISGUISE)
    keys = tokens_of(k, strip.key_batch, kv_head, strip.first_key, strip.keys, V.vector)
    values = tokens_of(v, strip.key_batch, kv_head, strip.first_key, strip.keys, V.vector)
    queries = load_rows(
        tokens_of(q, batch, head, strip.first_query, strip.queries, V.vector),
        strip.first,
        V.owned,
        V.dim,
        V.width,
        True,
    )

    softmax = Softmax(
        tl.full([V.owned], -float("inf"), tl.float32),
        tl.full([V.owned], 0, tl.float32),
        tl.full([V.owned, V.value_width], 0, tl.float32),
    )
    # Without these tests, a path around a loop would set the sums amid a product, and make all products wait.
    if visits.full > 0:
        softmax = _visit(softmax, queries, keys, values, terms, strip, head, visits, False, V)
    if visits.partial > 0:
        softmax = _visit(softmax, queries, keys, values, terms, strip, head, visits, True, V)

    is_blind = softmax.total == 0
    pivot, remainder = tl.where(is_blind, 0.0, softmax.largest), tl.log(softmax.total)
    factor = tl.where(is_blind, 0.0, 1 / softmax.total)
    log_sum = pivot * terms.unit + remainder
    if sinks is not None:
        sink = tl.where(strip.is_padding, -float("inf"), tl.load(entry_of(sinks, batch, head)).to(tl.float32))
        joined = _log_add(remainder, sink - pivot * terms.unit)
        factor *= tl.where(joined == remainder, 1.0, tl.exp(remainder - joined))
        log_sum, remainder = _log_add(log_sum, sink), joined

    rows = tokens_of(out, batch, head, strip.first_query, strip.queries, V.vector)
    store_rows(rows, strip.first, softmax.sums * factor[:, None], V.value_dim)
    i = strip.first + tl.arange(0, V.owned)
    tl.store(at_queries(lse, strip, head, i), log_sum, i < strip.queries)
    pairs = at_queries(normalizers, strip, head, i)
    tl.store(pairs, pivot, i < strip.queries)
    tl.store(pairs + 1, remainder, i < strip.queries)
