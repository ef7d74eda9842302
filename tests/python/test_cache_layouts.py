"""Lengths, pages and packed queries, in any size and strides.

On a GPU up to 32 queries run a kernel that all families share, and more run the family's own. The first is compiled
for each number of rows, group x queries, so most cases keep that within 16.
"""

import math

import pytest
import torch
from support.caches import STRIDES, Cache
from support.targets import CPU, CUDA, EVERY_KERNEL, NATIVE, REFERENCE, on

import tilewise as tw

paged_or_not = pytest.mark.parametrize("page_size", [None, 16], ids=["unpaged", "paged"])
few_or_many = pytest.mark.parametrize("queries", [2, 150], ids=["few", "many"])


@pytest.mark.any_family
def test_nan_beyond_the_lengths(target):
    cache = Cache(1, [32, 64, 96, 48], keys=128)
    cache.check(target, cache.no_mask())


@pytest.mark.any_family
def test_nan_in_the_tail_of_a_page(target):
    cache = Cache(1, [13], page_size=4, keys=16)
    cache.check(target, cache.causal())


@paged_or_not
@pytest.mark.any_family
def test_a_request_without_queries_or_keys(target, page_size):
    cache = Cache([1, 0, 1], [3, 0, 5], page_size, heads=9, kv_heads=3)
    cache.check(target, cache.causal())


@paged_or_not
@pytest.mark.parametrize("queries", [1, 2, 5, 32, 33, 300])
def test_any_number_of_queries(target, queries, page_size):
    """Some sequences have fewer keys than queries."""
    cache = Cache(queries, [421, 0, 1, 128, 305], page_size)
    cache.check(target, cache.causal())
    cache.assert_sees(target, cache.no_mask())


@paged_or_not
@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
def test_chunks_and_single_tokens_in_one_call(target, page_size, integers):
    queries, lengths = [1, 300, 0, 2, 33, 5, 32, 1], [700, 391, 50, 2, 33, 257, 129, 0]
    cache = Cache(queries, lengths, page_size, padding=37 if integers == torch.int32 else 0, integers=integers)
    cache.check(target, cache.causal())
    cache.assert_sees(target, cache.window(140, 3))


@on(*NATIVE)
def test_many_packed_requests(target):
    queries = [40 if request % 50 == 7 else request % 3 for request in range(150)]
    cache = Cache(queries, [40 + request * 37 % 100 for request in range(150)], 16, padding=1)
    cache.check(target, cache.causal())


@on(*NATIVE)
@few_or_many
@pytest.mark.parametrize("page_size", [1, 3, 8, 16, 24, 64, 256])
def test_any_page_size(target, page_size, queries):
    cache = Cache(queries, [530, 151, 256], page_size, integers=torch.int64 if page_size % 3 == 0 else torch.int32)
    cache.check(target, cache.causal())
    cache.assert_sees(target, cache.window(100))  # the earlier pages are numbered -1


@few_or_many
def test_pages_without_lengths(target, queries):
    cache = Cache(queries, [240, 240], 24, keys=240)
    del cache.layout["kv_lengths"]
    cache.check(target, cache.causal())


@few_or_many
def test_sequences_share_their_first_pages(target, queries):
    cache = Cache(queries, [300, 170, 200], 16)
    inputs, known = cache.inputs(target), cache.causal()
    for x in (inputs.k, inputs.v):
        x[1:, :160] = x[0, :160]
    call = cache.call(target.device, inputs, known)
    table = call.arguments["page_table"]
    table[1:, :10] = table[0, :10].clone()
    cache.assert_accurate(call.run(target), inputs, known)


@on(*NATIVE)
@paged_or_not
@few_or_many
@pytest.mark.parametrize("strides", [name for name in STRIDES if name != "plain"])
def test_any_strides_of_the_cache(target, strides, queries, page_size):
    cache = Cache(queries, [300, 171], page_size, strides=strides)
    cache.check(target, cache.causal())


@few_or_many
def test_any_strides_of_the_queries_and_the_tables(target, queries):
    cache = Cache(queries, [300, 171, 200], 16)
    inputs, known = cache.inputs(target), cache.causal()
    call = cache.call(target.device, inputs, known)
    call.q = call.q.transpose(1, 2).contiguous().transpose(1, 2)
    call.arguments["page_table"] = call.arguments["page_table"].T.contiguous().T
    call.arguments["kv_lengths"] = call.arguments["kv_lengths"].repeat_interleave(3)[::3]
    cache.assert_accurate(call.run(target), inputs, known)


@on(*NATIVE)
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("group", [1, 3, 4, 8, 17, 48, 71, 128])
def test_any_group(target, group, queries):
    cache = Cache(queries, [330, 70], 16, heads=2 * group)
    cache.check(target, cache.causal())


@on(*NATIVE)
@few_or_many
@pytest.mark.parametrize(("dim", "value_dim"), [(20, 20), (64, 64), (96, 96), (192, 128), (256, 256)])
def test_any_head_dim(target, dim, value_dim, queries):
    cache = Cache(queries, [610, 171], 16)
    cache.check(target, cache.causal(), inputs=cache.inputs(target, dim, value_dim))


@on(*NATIVE)
def test_the_most_rows_at_head_dim_256(target):
    cache = Cache(20, [610, 171], heads=8, kv_heads=1)
    cache.check(target, cache.causal(), inputs=cache.inputs(target, 256))


@on(REFERENCE.having(torch.bfloat16), *EVERY_KERNEL)
@few_or_many
def test_any_dtype(target, queries):
    cache = Cache(queries, [610, 171], 16)
    cache.check(target, cache.causal())


@on(*NATIVE)
@paged_or_not
@pytest.mark.any_family
def test_one_long_sequence_among_short_ones(target, page_size):
    cache = Cache(1, [100, 3, 9001, 0, 640, 65], page_size)
    cache.check(target, cache.causal())


@on(*NATIVE)
@pytest.mark.any_family
def test_each_key_of_a_split_sequence_counts_once(target):
    cache = Cache(3, [2500, 70], 16)
    cache.assert_sees(target, cache.causal())


@on(*NATIVE)
@pytest.mark.parametrize("scale", [0.0, -0.3, 40.0])
@pytest.mark.any_family
def test_parts_merge_at_any_scale(target, scale):
    """At 40 one part has all the weight. The products are exact, or their errors would be scaled too."""
    cache = Cache(2, [3000, 70], 16)
    inputs = cache.inputs(target)
    cache.check(
        target.given(scale=scale), cache.causal(), inputs=inputs._replace(q=inputs.q.round(), k=inputs.k.round())
    )


@on(*NATIVE)
@paged_or_not
@few_or_many
def test_nan_in_one_sequence_stays_there(target, queries, page_size):
    cache = Cache(queries, [300, 1100, 171], page_size)
    inputs, known = cache.inputs(target), cache.causal()
    clean = cache.attend(target.given(deterministic=True), inputs, known)
    inputs.k[1, 7] = inputs.v[1, 900] = math.nan
    dirty = cache.attend(target.given(deterministic=True), inputs, known)
    assert dirty.out[1].isnan().all()
    assert dirty.out[::2].equal(clean.out[::2])


@pytest.mark.parametrize(
    ("batch", "queries", "pages", "width"),
    [(0, 1, 5, 2), (2, 0, 5, 2), (2, 1, 0, 2), (2, 1, 5, 0), (2, 40, 0, 2), (2, 40, 5, 0)],
    ids=["no_batch", "no_queries", "no_pages", "no_room", "no_pages_for_many", "no_room_for_many"],
)
def test_empty_sizes(target, batch, queries, pages, width):
    def ones(*shape, dtype=target.dtype):
        return torch.ones(shape, dtype=dtype, device=target.device)

    q, lengths = ones(batch, queries, 4, 128), ones(batch, dtype=torch.int32) * 0
    pool, slots = ones(pages, 16, 2, 128), ones(batch, width * 16, 2, 128)
    for k, table in ((pool, -ones(batch, width, dtype=torch.int32)), (slots, None)):
        out, lse = target.given(kv_lengths=lengths, page_table=table).attend(q, k, k, tw.causal())
        assert out.equal(torch.zeros_like(q))
        assert lse.equal(-math.inf * ones(batch, 4, queries, dtype=torch.float32))


@paged_or_not
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.any_family
def test_no_request_has_a_query(target, page_size, padding):
    cache = Cache([0, 0], [40, 0], page_size, padding=padding)
    assert cache.attend(target, cache.inputs(target), cache.causal()).out.shape[:2] == (2, 0)


def huge_storage(target):
    return torch.empty(2**31 + 2**22, dtype=target.dtype, device=target.device)


@on(CPU.having(torch.bfloat16), CUDA)
@paged_or_not
@few_or_many
@pytest.mark.usefixtures("one_at_a_time")
def test_a_cache_of_over_2_to_the_31_elements(target, queries, page_size):
    cache = Cache(queries, [300, 171, 400], page_size, strides="v_in_k")
    inputs, known = cache.inputs(target, 128), cache.causal()
    call = cache.call(target.device, inputs, known)
    if page_size:
        pool, table = huge_storage(target).view(-1, *call.k.shape[1:]), call.arguments["page_table"]
        pool[-len(call.k) :] = call.k
        table += (table > 0) * (table < len(call.k)) * (len(pool) - len(call.k))
        call.k = call.v = pool
    else:
        call.k = call.v = huge_storage(target).as_strided(call.k.shape, (2**30, *call.k.stride()[1:])).copy_(call.k)
    cache.assert_accurate(call.run(target), inputs, known)


@on(CPU.having(torch.bfloat16), CUDA)
@pytest.mark.parametrize("indexed", [False, True], ids=["window", "indices"])
@pytest.mark.usefixtures("one_at_a_time")
@pytest.mark.any_family
def test_a_sequence_of_over_2_to_the_31_elements(target, indexed):
    cache = Cache(1, [1000], heads=16, kv_heads=8, strides="v_in_k")
    inputs, known = cache.inputs(target, 128), cache.window(300)
    if indexed:
        known = cache.indexed(cache.no_mask(), torch.arange(5, 1000, 7).view(1, 1, 1, -1))
    call = cache.call(target.device, inputs, known)
    keys = huge_storage(target).view(1, -1, 8, 128)
    keys[:, -cache.capacity :] = call.k
    for name in call.arguments.keys() & {"kv_lengths", "kv_indices"}:
        call.arguments[name] = call.arguments[name] + keys.shape[1] - cache.capacity
    call.k = call.v = keys
    cache.assert_accurate(call.run(target), inputs, known)
