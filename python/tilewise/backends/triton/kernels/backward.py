"""The backward pass, in two kernels that each recompute the weights, so that every sum has one owner.

`differentiate_queries` comes first, and leaves each row's terms for `differentiate_keys`. The sums for the gradients
of terms are float32 [B, H, Sq, 1] or [B, H, 1, Sk], or None if they are not wanted.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.backends.triton.kernels.arguments import DISGUISE, Lists, Rows, Table, Terms, Value, Work
from tilewise.backends.triton.kernels.scores import LOG2_E, at_elements, scores_of
from tilewise.backends.triton.kernels.strips import (
    Strip,
    Tokens,
    Visits,
    at_keys,
    at_queries,
    find_set,
    hide,
    load_rows,
    rank_in,
    read_strip,
    read_visits,
    steps,
    store_rows,
    take_work,
    tokens_of,
)


class RowTerms(NamedTuple):
    pivot: Value
    offset: Value  # the remainder in base 2, or +inf if the row sees no key
    mean: Value  # d_out . out - d_lse


class QuerySums(NamedTuple):
    dq: Value
    d_bias: Value
    d_alpha: Value


class KeySums(NamedTuple):
    dk: Value
    dv: Value
    d_bias: Value
    d_delta: Value


@triton.jit
def _visit_keys(
    sums: QuerySums,
    queries: Value,
    d_out: Value,
    row: RowTerms,
    k: Tokens,
    v: Tokens,
    d_elements: Table,
    terms: Terms,
    strip: Strip,
    head: Value,
    visits: Visits,
    PARTIAL: tl.constexpr,
    V: tl.constexpr,
) -> QuerySums:
    dq, d_bias, d_alpha = sums
    i = strip.first + tl.arange(0, V.owned)[:, None]
    tiles = visits.tiles + visits.full if PARTIAL else visits.tiles
    tile = tl.load(tiles)
    for step in steps(visits.partial if PARTIAL else visits.full):
        first, tile = tile * V.visited, tl.load(tiles + step + 1)
        j = first + tl.arange(0, V.visited)[None, :]
        keys = load_rows(k, first, V.visited, V.dim, V.width, PARTIAL)
        values = load_rows(v, first, V.visited, V.value_dim, V.value_width, PARTIAL)
        products = tl.dot(queries, keys.T, input_precision=V.precision)
        d_weights = tl.dot(d_out, values.T, input_precision=V.precision)
        scores, slopes = scores_of(products, terms, strip, head, i, j, PARTIAL, V)
        if PARTIAL:
            scores = hide(scores, visits, step, V)

        weights = tl.exp2((scores - row.pivot[:, None]) * terms.log2_unit - row.offset[:, None])
        d_scores = weights * (d_weights - row.mean[:, None])
        dq = tl.dot((d_scores * slopes.by_product).to(keys.dtype), keys, dq, input_precision=V.precision)
        d_bias += tl.sum(d_scores, 1)
        d_alpha += tl.sum(d_scores * slopes.by_alpha, 1)
        if d_elements is not None:
            exists = (i < strip.queries) & (j < strip.keys) if PARTIAL else i < strip.queries
            pointers = at_elements(d_elements, strip, head, i, j, V.d_bias_vector)
            if V.shares_d_bias:
                tl.atomic_add(pointers, d_scores, exists, sem="relaxed")
            else:
                tl.store(pointers, d_scores, exists)
    return QuerySums(dq, d_bias, d_alpha)


@triton.jit
def differentiate_queries(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    d_out: Rows,
    normalizers: Table,
    d_lse: Table,
    row_terms: Rows,
    dq: Rows,
    d_bias: Table,
    d_alpha: Table,
    d_elements: Table,
    terms: Terms,
    lists: Lists,
    work: Work,
    V: tl.constexpr,
) -> None:
    """`d_elements` is the gradient of a bias for each element, and starts as zeros."""
    batch, head, rank = take_work(work)
    strips = find_set(lists, work, batch, head)
    strip, visits = read_strip(strips, rank, batch, V), read_visits(lists, strips, rank, V)
    kv_head = head // (work.group >> DISGUISE)
    keys = tokens_of(k, strip.key_batch, kv_head, strip.first_key, strip.keys, V.vector)
    values = tokens_of(v, strip.key_batch, kv_head, strip.first_key, strip.keys, V.vector)
    own = tokens_of(q, batch, head, strip.first_query, strip.queries, V.vector)
    queries = load_rows(own, strip.first, V.owned, V.dim, V.width, True)
    own = tokens_of(d_out, batch, head, strip.first_query, strip.queries, V.vector)
    d_outs = load_rows(own, strip.first, V.owned, V.value_dim, V.value_width, True)
    own = tokens_of(out, batch, head, strip.first_query, strip.queries, V.vector)
    outs = load_rows(own, strip.first, V.owned, V.value_dim, V.value_width, True)

    i = strip.first + tl.arange(0, V.owned)
    exists = i < strip.queries
    pairs = at_queries(normalizers, strip, head, i)
    pivot, remainder = tl.load(pairs, exists, 0.0), tl.load(pairs + 1, exists, -float("inf"))
    mean = tl.sum(d_outs.to(tl.float32) * outs.to(tl.float32), 1)
    if d_lse is not None:
        mean -= tl.load(at_queries(d_lse, strip, head, i), exists, 0.0)
    is_blind = remainder == -float("inf")
    row = RowTerms(pivot, tl.where(is_blind, float("inf"), remainder * LOG2_E), tl.where(is_blind, 0.0, mean))
    own = tokens_of(row_terms, batch, head, strip.first_query, strip.queries, 4)
    for term in tl.static_range(3):
        tl.store(own.data + i * own.stride + term, row[term], exists)

    zeros = tl.full([V.owned], 0, tl.float32)
    sums = QuerySums(tl.full([V.owned, V.width], 0, tl.float32), zeros, zeros)
    if visits.full > 0:
        sums = _visit_keys(sums, queries, d_outs, row, keys, values, d_elements, terms, strip, head, visits, False, V)
    if visits.partial > 0:
        sums = _visit_keys(sums, queries, d_outs, row, keys, values, d_elements, terms, strip, head, visits, True, V)

    own = tokens_of(dq, batch, head, strip.first_query, strip.queries, V.vector)
    store_rows(own, strip.first, sums.dq * terms.scale, V.dim)
    if d_bias is not None:
        tl.store(at_queries(d_bias, strip, head, i), sums.d_bias, exists)
    if d_alpha is not None:
        tl.store(at_queries(d_alpha, strip, head, i), sums.d_alpha * terms.scale, exists)


@triton.jit
def _load_row_terms(
    rows: Tokens, first: Value, BOUNDED: tl.constexpr, CACHE: tl.constexpr, V: tl.constexpr
) -> RowTerms:
    """They are stored four floats a row, since only a load of that size is shared out among the threads."""
    index = tl.arange(0, V.visited)[:, None]
    pointers = rows.data + first.to(tl.int64) * 4 + (index * 4 + tl.arange(0, 4)[None, :])
    if BOUNDED:
        values = tl.load(pointers, index < rows.count - first, 0.0, cache_modifier=CACHE)
    else:
        values = tl.load(pointers, cache_modifier=CACHE)
    even, odd = tl.split(values.reshape(V.visited, 2, 2))
    pivot, mean = tl.split(even)
    return RowTerms(pivot, tl.split(odd)[0], mean)


@triton.jit
def _visit_queries(
    sums: KeySums,
    keys: Value,
    values: Value,
    q: Tokens,
    d_out: Tokens,
    row_terms: Tokens,
    terms: Terms,
    strip: Strip,
    head: Value,
    visits: Visits,
    PARTIAL: tl.constexpr,
    V: tl.constexpr,
) -> KeySums:
    """Its tiles have keys for rows, so that the weights need no transposing."""
    dk, dv, d_bias, d_delta = sums
    j = strip.first + tl.arange(0, V.owned)[:, None]
    tiles = visits.tiles + visits.full if PARTIAL else visits.tiles
    tile = tl.load(tiles)
    for step in steps(visits.partial if PARTIAL else visits.full):
        first, tile = tile * V.visited, tl.load(tiles + step + 1)
        i = first + tl.arange(0, V.visited)
        queries = load_rows(q, first, V.visited, V.dim, V.width, PARTIAL)
        products = tl.dot(keys, queries.T, input_precision=V.precision)
        scores, slopes = scores_of(products, terms, strip, head, i[None, :], j, PARTIAL, V)
        if PARTIAL:
            scores = hide(scores, visits, step, V)

        row = _load_row_terms(row_terms, first, PARTIAL, "", V)
        weights = tl.exp2((scores - row.pivot[None, :]) * terms.log2_unit - row.offset[None, :])
        d_outs = load_rows(d_out, first, V.visited, V.value_dim, V.value_width, PARTIAL)
        dv = tl.dot(weights.to(d_outs.dtype), d_outs, dv, input_precision=V.precision)
        d_weights = tl.dot(values, d_outs.T, input_precision=V.precision)
        # A second load, which its hint keeps apart from the first, frees the registers of the means until now.
        row = _load_row_terms(row_terms, first, PARTIAL, ".ca", V)
        d_scores = weights * (d_weights - row.mean[None, :])
        dk = tl.dot((d_scores * slopes.by_product).to(queries.dtype), queries, dk, input_precision=V.precision)
        d_bias += tl.sum(d_scores, 1)
        d_delta += tl.sum(d_scores * slopes.by_delta, 1)
    return KeySums(dk, dv, d_bias, d_delta)


@triton.jit
def differentiate_keys(
    q: Rows,
    k: Rows,
    v: Rows,
    d_out: Rows,
    row_terms: Rows,
    dk: Rows,
    dv: Rows,
    d_bias: Table,
    d_delta: Table,
    terms: Terms,
    lists: Lists,
    work: Work,
    V: tl.constexpr,
) -> None:
    """A program serves all query heads of its group, of which `work` names the first."""
    batch, first_head, rank = take_work(work)
    group = (work.group >> DISGUISE).to(tl.int32)
    kv_head = first_head // group
    strips = find_set(lists, work, batch, first_head)
    strip = read_strip(strips, rank, batch, V)
    own = tokens_of(k, batch, kv_head, strip.first_key, strip.keys, V.vector)
    keys = load_rows(own, strip.first, V.owned, V.dim, V.width, True)
    own = tokens_of(v, batch, kv_head, strip.first_key, strip.keys, V.vector)
    values = load_rows(own, strip.first, V.owned, V.value_dim, V.value_width, True)

    j = strip.first + tl.arange(0, V.owned)
    zeros = tl.full([V.owned], 0, tl.float32)
    dk_sum, dv_sum = tl.full([V.owned, V.width], 0, tl.float32), tl.full([V.owned, V.value_width], 0, tl.float32)
    for member in steps(group):
        head = first_head + member
        own_strips = find_set(lists, work, batch, head)
        visits = read_visits(lists, own_strips, rank_in(own_strips, strips, rank), V)
        queries = tokens_of(q, batch, head, strip.first_query, strip.queries, V.vector)
        d_outs = tokens_of(d_out, batch, head, strip.first_query, strip.queries, V.vector)
        rows = tokens_of(row_terms, batch, head, strip.first_query, strip.queries, 4)
        sums = KeySums(dk_sum, dv_sum, zeros, zeros)
        if visits.full > 0:
            sums = _visit_queries(sums, keys, values, queries, d_outs, rows, terms, strip, head, visits, False, V)
        if visits.partial > 0:
            sums = _visit_queries(sums, keys, values, queries, d_outs, rows, terms, strip, head, visits, True, V)
        dk_sum, dv_sum = sums.dk, sums.dv
        if d_bias is not None:
            tl.store(at_keys(d_bias, strip, head, j), sums.d_bias, j < strip.keys)
        if d_delta is not None:
            tl.store(at_keys(d_delta, strip, head, j), sums.d_delta * terms.scale, j < strip.keys)

    store_rows(
        tokens_of(dk, batch, kv_head, strip.first_key, strip.keys, V.vector), strip.first, dk_sum * terms.scale, V.dim
    )
    store_rows(tokens_of(dv, batch, kv_head, strip.first_key, strip.keys, V.vector), strip.first, dv_sum, V.value_dim)
