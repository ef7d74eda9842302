"""Which strip a program runs, the tiles that it visits, and where their tokens lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.backends.triton.kernels.arguments import DISGUISE, Lists, Rows, Table, Value, Work

# The members of ListedStrip in src/mask/tile_lists.h.
_ID, _TILE, _QUERIES, _KEYS, _FIRST_QUERY, _FIRST_KEY, _SEQUENCE, _KEY_ENTRY = map(tl.constexpr, range(8))
_IS_PADDING, _FIRST_TILE, _FULL, _PARTIAL, _FIRST_BITMAP, _RANK_OF_ID, _MEMBERS = map(tl.constexpr, range(8, 15))
_MINUS_INFINITY_BITS = tl.constexpr(-1 << 23)


def _interpreted_range(count: tl.tensor) -> range:
    """Triton 3.6's interpreter makes an int of a scalar in a way that NumPy 2.4 refuses."""
    return range(count.handle.data.item())


steps = _interpreted_range if triton.knobs.runtime.interpret else tl.range


class Strip(NamedTuple):
    """Positions count from its sequence's first tokens."""

    first: Value  # the position of its first token
    queries: Value
    keys: Value
    first_query: Value
    first_key: Value
    batch: Value
    key_batch: Value
    sequence: Value
    is_padding: Value


class Visits(NamedTuple):
    """The full tiles come first."""

    tiles: Value
    full: Value
    partial: Value
    bitmaps: Value


class Tokens(NamedTuple):
    """The rows of one sequence and head."""

    data: Value
    stride: Value
    count: Value


@triton.jit
def take_work(work: Work) -> tuple[Value, Value, Value]:
    """This program's batch entry, head, and rank among their strips.

    Each head's longest strip starts first, since a sink makes it an outlier. The others follow cohort by cohort.
    """
    heads = (work.heads >> DISGUISE).to(tl.int32)
    all_heads = (work.batches >> DISGUISE).to(tl.int32) * heads
    index, rank = tl.program_id(0), tl.full([], 0, tl.int32)
    if index >= all_heads:
        index -= all_heads
        others, cohort = (work.strips >> DISGUISE).to(tl.int32) - 1, (work.cohort >> DISGUISE).to(tl.int32)
        first = index // (cohort * others) * cohort
        size = tl.minimum(cohort, all_heads - first)
        rank = 1 + (index - first * others) // size
        index = first + (index - first * others) % size
    batch = (work.first_batch >> DISGUISE) + index // heads
    head = (work.first_head >> DISGUISE) + index % heads * (work.head_step >> DISGUISE)
    return batch.to(tl.int64), head.to(tl.int32), rank


@triton.jit
def find_set(lists: Lists, work: Work, batch: Value, head: Value) -> Value:
    index = batch * (lists.sets_per_batch >> DISGUISE) + head // (lists.heads_per_set >> DISGUISE)
    return lists.strips + index * (work.strips >> DISGUISE) * _MEMBERS


@triton.jit
def read_strip(strips: Value, rank: Value, batch: Value, V: tl.constexpr) -> Strip:
    listed = strips + rank * _MEMBERS
    return Strip(
        tl.load(listed + _TILE).to(tl.int32) * V.owned,
        tl.load(listed + _QUERIES).to(tl.int32),
        tl.load(listed + _KEYS).to(tl.int32),
        tl.load(listed + _FIRST_QUERY),
        tl.load(listed + _FIRST_KEY),
        batch,
        batch + tl.load(listed + _KEY_ENTRY),
        batch + tl.load(listed + _SEQUENCE),
        tl.load(listed + _IS_PADDING) != 0,
    )


@triton.jit
def rank_in(other_strips: Value, strips: Value, rank: Value) -> Value:
    """Where another set has the strip with the same tokens."""
    if other_strips.to(tl.int64) != strips.to(tl.int64):
        rank = tl.load(other_strips + tl.load(strips + rank * _MEMBERS + _ID) * _MEMBERS + _RANK_OF_ID).to(tl.int32)
    return rank


@triton.jit
def read_visits(lists: Lists, strips: Value, rank: Value, V: tl.constexpr) -> Visits:
    listed = strips + rank * _MEMBERS
    return Visits(
        lists.tiles + tl.load(listed + _FIRST_TILE),
        tl.load(listed + _FULL).to(tl.int32),
        tl.load(listed + _PARTIAL).to(tl.int32),
        lists.bitmaps + tl.load(listed + _FIRST_BITMAP) * (V.words * V.owned),
    )


@triton.jit
def hide(scores: Value, visits: Visits, step: Value, V: tl.constexpr) -> Value:
    """Applies the bits of a partial tile. Each row has a word for every 32 columns."""
    words = visits.bitmaps + tl.cast(step, tl.int64) * (V.words * V.owned) + tl.arange(0, V.owned)
    columns = tl.arange(0, V.visited)[None, :]
    word = tl.load(words)[:, None]
    for index in tl.static_range(1, tl.constexpr(V.words)):
        word = tl.where(columns >> 5 == index, tl.load(words + index * V.owned)[:, None], word)
    # This takes fewer instructions than the compiler makes of a condition for each element.
    keep = word << (~columns & 31) >> 31
    return (scores.to(tl.int32, bitcast=True) & keep | ~keep & _MINUS_INFINITY_BITS).to(tl.float32, bitcast=True)


@triton.jit
def tokens_of(rows: Rows, batch: Value, head: Value, first: Value, count: Value, VECTOR: tl.constexpr) -> Tokens:
    stride = (rows.token >> DISGUISE).to(tl.int64)
    vectors = batch * (rows.batch >> DISGUISE) + head.to(tl.int64) * (rows.head >> DISGUISE) + first * stride
    return Tokens(rows.data + vectors * VECTOR, stride * VECTOR, count)


@triton.jit
def load_rows(
    tokens: Tokens, first: Value, ROWS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, BOUNDED: tl.constexpr
) -> Value:
    """[ROWS, WIDTH], with zeros past DIM and, if BOUNDED, past the last token."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    pointers = tokens.data + first * tokens.stride + (rows * tokens.stride + columns)
    if BOUNDED:
        values = tl.load(pointers, (rows < tokens.count - first) & (columns < DIM), 0.0)
    elif DIM < WIDTH:
        values = tl.load(pointers, columns < DIM, 0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def store_rows(tokens: Tokens, first: Value, values: Value, DIM: tl.constexpr) -> None:
    rows, columns = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    pointers = tokens.data + first * tokens.stride + (rows * tokens.stride + columns)
    tl.store(pointers, values, (rows < tokens.count - first) & (columns < DIM))


@triton.jit
def entry_of(table: Table, batch: Value, head: Value) -> Value:
    entry = head // (table.heads_per_entry >> DISGUISE)
    return table.data + batch * (table.batch >> DISGUISE) + entry.to(tl.int64) * (table.entry >> DISGUISE)


@triton.jit
def at_queries(table: Table, strip: Strip, head: Value, i: Value) -> Value:
    """Pointers into a table without keys. Over a cache, one for packed queries has one batch entry, as q has."""
    return entry_of(table, strip.key_batch, head) + (strip.first_query + i) * (table.query >> DISGUISE)


@triton.jit
def at_keys(table: Table, strip: Strip, head: Value, j: Value) -> Value:
    return entry_of(table, strip.key_batch, head) + (strip.first_key + j) * (table.key >> DISGUISE)
