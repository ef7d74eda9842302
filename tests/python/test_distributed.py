"""tw.distributed on real ranks. Functions whose names start with `on_rank` run in them."""

import contextlib
import math
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.known_masks import KINDS, Known, Masks
from support.oracle import assert_accurate
from support.targets import CPU, CUDA, Inputs, Size, Target, no_waiting
from support.term_oracle import assert_terms_accurate
from support.terms import EVERY_TERM, TermResults, Terms, differentiate_terms, random_terms, usual_dim
from support.top_k import known_top_k, random_documents, random_scores
from support.worlds import World
from torch.utils.checkpoint import checkpoint

import tilewise as tw
from tilewise import _operators
from tilewise.distributed import Partition, attention

pytestmark = pytest.mark.any_family


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with World(2, tmp_path_factory) as world:
        yield world


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with World(4, tmp_path_factory) as world:
        yield world


@pytest.fixture(params=["two", "four"])
def world(request):
    return request.getfixturevalue(request.param)


def top_k(masks):
    return known_top_k(masks, random_scores(masks, masks.size.kv_heads), 40)


def sparse_function(masks):
    return masks.from_function(lambda b, h, i, j: (j // 128 % 2 == 0) & (j <= i + 50 * h) & (i >= 100 * b))


# test_slices.py has the other kinds, which differ from these in nothing that ranks do.
_KINDS = "causal window prefix_lm causal_documents documents_with_keys ranges_and_blocks head_windows dense tree"
MASKS = {kind: KINDS[kind] for kind in _KINDS.split()} | {
    "none": lambda masks: masks.no_mask(),
    "nothing": lambda masks: ~masks.window(None, None),
    "top_k": top_k,
    "top_k_or_window": lambda masks: top_k(masks) | masks.window(30),
    "not_top_k": lambda masks: ~top_k(masks) & masks.causal(),
    "top_k_of_documents": lambda masks: known_top_k(masks, random_scores(masks, 1), 2, False, random_documents(masks)),
    "top_2": lambda masks: known_top_k(masks, random_scores(masks, 1), 2),
    "sinks_and_window": lambda masks: (masks.prefix(4) | masks.window(60)) & masks.causal(),
    "sparse_function": sparse_function,
    "block_mask": lambda masks: masks.block_mask(lambda b, h, i, j: (i - j).abs() < 200, shared=True),
}


class Case(NamedTuple):
    """Every rank builds the whole of it from seeds."""

    kind: str = "causal_documents"
    size: Size = Size(600, 600, batch=2, heads=2, kv_heads=1)
    terms: tuple = ()
    bias_shape: tuple | None = None
    target: Target = CPU
    shard_lengths: list | None = None
    members: list | None = None  # of a subgroup

    def build(self) -> tuple[Masks, Known, Inputs, Terms]:
        masks, dim = Masks(self.size, self.target.device), usual_dim(self.target)
        inputs = self.target.inputs(self.size, dim, dim if self.target.device == "cuda" else 8)
        terms = random_terms(self.target, masks, self.terms, self.bias_shape) if self.terms else Terms()
        return masks, MASKS[self.kind](masks), inputs, terms


def has_rows(bias):
    return bias.shape[2] != 1


def on_rank_run(case):
    """The rank's positions, and its results."""
    group = None if case.members is None else dist.new_group(case.members)
    if case.members is not None and dist.get_rank() not in case.members:
        return None
    _, known, inputs, terms = case.build()
    sizes = {"batch": case.size.batch, "heads": case.size.heads, "kv_heads": case.size.kv_heads}
    where = {"shard_lengths": case.shard_lengths, "group": group, "device": case.target.device}
    partition = Partition(known.mask, case.size.keys, **sizes, **where)
    inputs = Inputs(*map(partition.shard, inputs, (1, 1, 1, 1, 2)))
    if terms.alpha is not None:
        terms = terms._replace(alpha=partition.shard(terms.alpha), delta=partition.shard(terms.delta))
    if terms.bias is not None and has_rows(terms.bias):
        terms = terms._replace(bias=partition.shard(terms.bias, 2))

    def attend(q, k, v, terms):
        more = {"return_lse": True, "backend": case.target.backend, **case.target.arguments}
        return attention(q, k, v, partition, **terms.arguments, **more)

    results = differentiate_terms(attend, inputs, terms)
    return partition.positions.cpu(), {name: x.cpu() for name, x in results.present.items()}


def joined(found, case, terms):
    positions, parts = zip(*filter(None, found), strict=True)
    positions, order = torch.cat(positions).sort()
    assert positions.tolist() == list(range(case.size.keys))

    def join(name):
        shards = [part[name] for part in parts]
        if name == "d_sinks" or (name == "d_bias" and not has_rows(terms.bias)):
            return torch.stack(shards).sum(0)
        dim = 2 if name in ("lse", "d_bias") else 1
        return torch.cat(shards, dim).index_select(dim, order)

    return TermResults(**{name: join(name).to(case.target.device) for name in parts[0]})


def check(world, case):
    found = world.run(on_rank_run, case)
    masks, known, inputs, terms = case.build()
    results = joined(found, case, terms)
    if case.terms:
        assert_terms_accurate(results, inputs, terms, masks, known, case.target.arguments.get("scale"), stages=2)
    else:
        assert_accurate(results, inputs, known.visible, stages=2)
    return results


@pytest.mark.parametrize("kind", MASKS)
def test_every_mask(four, kind):
    check(four, Case(kind))


@pytest.mark.parametrize("kind", ["causal", "head_windows", "top_k"])
def test_two_ranks_and_grouped_heads(two, kind):
    check(two, Case(kind, Size(700, 700, batch=1, heads=4, kv_heads=2)))


def test_every_term_at_once(world):
    check(world, Case(terms=EVERY_TERM, target=CPU.given(scale=0.3)))


@pytest.mark.parametrize("term", ["sinks", "gate"])
@pytest.mark.parametrize("kind", ["nothing", "sparse_function"])
def test_terms_where_rows_see_nothing_and_keys_are_left_out(two, kind, term):
    check(two, Case(kind, terms=(term,), shard_lengths=[400, 200]))


@pytest.mark.parametrize("shape", [(None, None, 1, None), (1, 1, None, 1), (1, None, 1, 1)], ids=str)
def test_a_bias_that_broadcasts(four, shape):
    check(four, Case("top_k", terms=("bias",), bias_shape=shape))


@pytest.mark.parametrize("lengths", [[150] * 4, [0, 599, 1, 0], [129, 300, 43, 128]], ids=str)
def test_contiguous_shards(four, lengths):
    check(four, Case(terms=("bias", "alibi_slopes", "gate"), shard_lengths=lengths))


@pytest.mark.parametrize("length", [1, 130])
def test_ranks_without_tokens(four, length):
    check(four, Case("causal", Size(length, length), EVERY_TERM))


def test_a_subgroup_numbers_its_own_ranks(four):
    check(four, Case(members=[1, 3]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits(four, dtype):
    check(four, Case("none", target=CPU.having(dtype)))


def test_the_reference_in_float64(two):
    case = Case(size=Size(300, 300), target=Target("reference", torch.float64))
    _, known, inputs, terms = case.build()
    whole = case.target.run(inputs, known.mask)
    torch.testing.assert_close(joined(two.run(on_rank_run, case), case, terms)[:5], whole, rtol=0, atol=1e-13)


def test_the_output_is_rounded_once(four):
    case = Case("none", target=CPU.having(torch.bfloat16))
    narrow, wide = (
        joined(four.run(on_rank_run, case._replace(target=target)), case, Terms()).out
        for target in (case.target, case.target.given(out_dtype=torch.float32))
    )
    assert narrow.equal(wide.bfloat16())
    whole = tw.attention(*case.build()[2][:3], out_dtype=torch.float32)
    torch.testing.assert_close(wide, whole, rtol=0, atol=1e-5)


def test_deterministic(four):
    case = Case(terms=EVERY_TERM, target=CPU.given(deterministic=True))
    torch.testing.assert_close(four.run(on_rank_run, case), four.run(on_rank_run, case), rtol=0, atol=0)


def on_rank_skip_small_weights():
    """The second tile of keys has all the values, and 1.4 times the weight that may be dropped."""
    length, threshold = 1024, 0.2
    partition = Partition(None, length, shard_lengths=[256, 768])
    q, k, v = torch.ones(1, length, 1, 1), torch.zeros(1, length, 1, 1), torch.zeros(1, length, 1, 1)
    k[:, 128:256], k[:, 256:], v[:, 128:256] = math.log(1.5 * threshold * 128 / length), -100, 1
    shards = [partition.shard(x) for x in (q, k, v)]
    exact, skipping = (attention(*shards, partition, skip_threshold=t)[:, :128] for t in (None, threshold))
    torch.testing.assert_close(skipping, exact)
    assert not attention(*shards, partition, skip_threshold=10 * threshold)[:, :128].any()


def test_a_threshold_goes_by_the_whole_length(two):
    two.run(on_rank_skip_small_weights)


def shards_of(partition, heads=2, dim=8, dtype=torch.float32):
    whole = CPU.having(dtype).inputs(Size(partition.length, partition.length, 1, heads, heads), dim)
    return [partition.shard(x).requires_grad_() for x in whole[:3]]


def on_rank_checkpoint():
    partition = Partition(tw.causal(), 512)
    (q, k, v), gradients = shards_of(partition), []

    def layers(q, k, v):
        return attention(attention(q, k, v, partition, dropout=0.3), k, v, partition, dropout=0.3)

    for reentrant in (None, False, True):
        torch.manual_seed(dist.get_rank())
        q.grad = k.grad = v.grad = None
        (
            layers(q, k, v) if reentrant is None else checkpoint(layers, q, k, v, use_reentrant=reentrant)
        ).sum().backward()
        gradients.append([q.grad, k.grad, v.grad])
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2, rtol=0, atol=0)


def test_dropout_under_activation_checkpointing(two):
    two.run(on_rank_checkpoint)


def on_rank_compile():
    partition = Partition(tw.causal(), 300)
    q, k, v = shards_of(partition)

    def layer(q):
        return attention(q * 2, k, v, partition, scale=0.1) + 1

    outs = layer(q), torch.compile(layer, backend="eager")(q)
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.sum(), (q, k))) for out in outs])


def test_a_compiled_function_calls_it_between_its_graphs(two):
    two.run(on_rank_compile)


def on_rank_shard_and_unshard(device="cpu"):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    for length in (0, 200, 1100):
        partition = Partition(tw.causal(), length, device=device)
        assert partition.positions.tolist() == [token for run in partition.ranges[rank] for token in run]
        for dtype in (torch.int16, torch.bool, torch.bfloat16):
            x = (torch.arange(3 * length, device=device).view(3, length) % 7).to(dtype)
            assert partition.shard(x).equal(x[:, partition.positions])
            assert partition.unshard(partition.shard(x)).equal(x)
            assert partition.unshard(partition.shard(x.T, -2), -2).equal(x.T)
        own = partition.positions.float().requires_grad_()
        (partition.unshard(own, 0).square() * (rank + 1)).sum().backward()
        assert own.grad.equal(own * ranks * (ranks + 1))


def test_shard_and_unshard(world):
    world.run(on_rank_shard_and_unshard)


def on_rank_unshard_one_strided_element():
    partition = Partition(None, 2, shard_lengths=[1, 1])
    return partition.unshard(partition.shard(torch.tensor([[1, 2], [3, 4]]), 0)[:, 1], 0).tolist()


def test_a_message_of_one_strided_element(two):
    assert two.run(on_rank_unshard_one_strided_element) == [[2, 4]] * 2


def on_rank_with_mask():
    ids = torch.arange(1000)[None] // 300
    whole, mask = CPU.inputs(Size(1000, 1000, 1, 2, 2), 8)[:3], tw.causal() & tw.documents(ids)
    expected = tw.attention(*whole, mask=mask), tw.attention(*whole, mask=tw.window(9, 9))
    partition = Partition(tw.plan(mask, *whole[:2]), 1000)
    local = partition.with_mask(tw.window(9, 9))
    ids.zero_()  # the partition is a snapshot
    assert local.ranges == partition.ranges
    assert (sum(partition.work), sum(local.work)) == (20, 22)
    for layer, out in zip((partition, local), expected, strict=True):
        torch.testing.assert_close(attention(*shards_of(partition), layer), partition.shard(out))


def test_layers_with_other_masks_share_the_shards(four):
    four.run(on_rank_with_mask)


@contextlib.contextmanager
def watching():
    """Records, in order, each batch that is posted, each wait for it, and each kernel call."""
    events, post = [], dist.batch_isend_irecv

    def posted(operations):
        received = [x.tensor.view(torch.float32) for x in operations if x.op is dist.irecv]
        events.append(("post", received))
        requests = post(operations)
        return [mock.Mock(wait=lambda: events.append(("wait", [request.wait() for request in requests])))]

    def computing(name):
        kernel = getattr(_operators, name)
        return mock.patch.object(_operators, name, lambda *x: events.append(("compute", name)) or kernel(*x))

    with mock.patch.object(dist, "batch_isend_irecv", posted), computing("forward"), computing("backward"):
        yield events


def on_rank_receive(kind, lengths):
    """The chunks whose keys arrive, each of which holds its position, and those that the rank's queries see."""
    known = MASKS[kind](Masks(Size(2048, 2048, 1, 1, 1), "cpu"))
    partition = Partition(known.mask, 2048, shard_lengths=lengths)
    x = partition.positions.float().view(1, -1, 1, 1)
    with watching() as events:
        attention(x, x, x, partition)
    arrived = [key for name, tensors in events if name == "post" for tensor in tensors for key in tensor.tolist()]
    seen = known.visible[0, 0, partition.positions].view(-1, 16, 128).any(2).any(0).repeat_interleave(128)
    seen[partition.positions] = False
    assert sorted(arrived) == seen.nonzero().flatten().repeat_interleave(2).tolist()  # as k and as v
    return len(arrived) // 2


@pytest.mark.parametrize("lengths", [None, [512] * 4], ids=["dealt", "contiguous"])
@pytest.mark.parametrize("kind", ["causal", "causal_documents", "sinks_and_window", "sparse_function", "top_2"])
def test_a_rank_receives_just_the_chunks_that_it_sees(four, kind, lengths):
    assert 0 < sum(four.run(on_rank_receive, kind, lengths)) < 4 * 1536


def on_rank_order_of_events():
    partition = Partition(tw.causal(), 2048)
    with watching() as forward:
        out = attention(*shards_of(partition), partition)
    with watching() as backward:
        out.sum().backward()
    return ["".join(name[0] for name, _ in events) for events in (forward, backward)]


def test_every_transfer_is_posted_before_a_computation_and_awaited_after_it(four):
    for forward, backward in four.run(on_rank_order_of_events):
        assert re.fullmatch("(pc+w){3}c+", forward)
        assert re.fullmatch("(pc+w){5}", backward)


def on_rank_most_held():
    """Of all that has been received, in shards of k and v: at most in each pass, and between the passes."""
    partition, alive, post = Partition(None, 2048), weakref.WeakSet(), dist.batch_isend_irecv
    (q, k, v), most = shards_of(partition), [0]

    def held():
        return sum(storage.nbytes() for storage in alive) / (k.nbytes + v.nbytes)

    def posted(operations):
        alive.update(x.tensor.untyped_storage() for x in operations if x.op is dist.irecv)
        most[-1] = max(most[-1], held())
        return post(operations)

    with mock.patch.object(dist, "batch_isend_irecv", posted):
        out = attention(q, k, v, partition)
        most += [held(), 0]
        out.sum().backward()
    return most


def test_a_rank_holds_the_keys_of_two_stages_and_saves_none(four):
    for forward, between, backward in four.run(on_rank_most_held):
        assert 1 < forward <= 2
        assert between == 0
        assert forward <= backward <= 3  # with the gradients of its own keys


def call(partition, change=lambda *tensors: tensors, **arguments):
    return attention(*change(*shards_of(partition)), partition, **arguments)


def documents(boundary):
    return tw.documents((torch.arange(512)[None] >= boundary).long())


def backward_in_order(_, order):
    outs = call(Partition(tw.causal(), 512)), call(Partition(tw.causal(), 512))
    outs[order].sum().backward()


def changed_before_backward(partition, is_odd):
    out = call(partition)
    (out.add_(1) if is_odd else out).sum().backward()


# Each takes a causal partition of 512 tokens, and whether this is the odd rank out. Then what all ranks must say.
MISTAKES = {
    "head dim": (lambda p, odd: attention(*shards_of(p, dim=8 + odd), p), r"q is \[1, S_rank, 2, 8\].* on rank 0"),
    "kv heads": (lambda p, odd: call(p, lambda q, k, v: (q, k[:, :, odd:], v[:, :, odd:])), "k is .* on rank 1"),
    "dtype": (lambda p, odd: attention(*shards_of(p, dtype=torch.half if odd else torch.float), p), "float16"),
    "tokens": (lambda p, odd: call(p, lambda *x: [y[:, odd:] for y in x]), "expected this rank's shard"),
    "no tensor": (lambda p, odd: call(p, lambda q, k, v: (q, k, None if odd else v)), "v is of type NoneType"),
    "gradient": (lambda p, odd: call(p, lambda q, k, v: (q, k.detach() if odd else k, v)), "what needs a gradient"),
    "no_grad": (lambda p, odd: torch.set_grad_enabled(not odd)(call)(p), "what needs a gradient"),
    "scale": (lambda p, odd: call(p, scale=1.0 + odd), "scale is 1.0 on rank 0 and 2.0 on rank 1"),
    "bad softcap": (lambda p, odd: call(p, softcap=-1 if odd else 1), "softcap is -1"),
    "sinks": (lambda p, odd: call(p, sinks=torch.zeros(2) if odd else None), "sinks is None on rank 0"),
    "seed": (lambda p, odd: call(p, dropout=0.5, dropout_seed=odd), "dropout_seed is 0 on rank 0"),
    "keyword": (lambda p, odd: call(p, **{"causal": True} if odd else {}), "unexpected keyword argument 'causal'"),
    "back end": (lambda p, odd: call(p, backend="cuda" if odd else "cpu"), "the cuda back end does not serve"),
    "partition": (lambda p, odd: call([p, p.with_mask(None)][odd]), "partition is one with the hash"),
    "call": (lambda p, odd: p.unshard(p.positions, 0) if odd else call(p), "Partition.unshard on rank 1"),
    "order": (backward_in_order, "the number of the forward call"),
    "no backward": (lambda p, odd: [call(p), call(p)] if odd else call(p).sum().backward(), "the call is the back"),
    "in place": (changed_before_backward, "modified by an inplace operation"),
    "unshard": (lambda p, odd: p.unshard(torch.zeros(1 + odd, len(p.positions))), r"x is \[1, S_rank\]"),
    "length": (lambda p, odd: Partition(None, 512 + odd), "length is 512 on rank 0 and 513 on rank 1"),
    "mask": (lambda p, odd: Partition(tw.window(5 + odd), 512), "mask is 'window' with the hash"),
    "mask's values": (lambda p, odd: p.with_mask(documents(70 + odd)), "mask is 'documents'"),
    "function": (lambda p, odd: p.with_mask(tw.from_function(lambda b, h, i, j: i > j + odd)), "mask is 'function'"),
    "scores": (lambda p, odd: p.with_mask(tw.top_k(torch.eye(512)[None, None, odd], 1)), "mask is 'top_k'"),
    "no mask": (lambda p, odd: Partition("causal" if odd else None, 512), "mask is of type str"),
    "shards": (lambda p, odd: Partition(None, 9, shard_lengths=[odd, 9 - odd, 0, 0]), "shard_lengths is"),
}


def on_rank_mistake(name):
    partition, (mistake, message) = Partition(tw.causal(), 512), MISTAKES[name]
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake(partition, int(dist.get_rank() == 1))
    whole = CPU.inputs(Size(512, 512, 1, 2, 2), 8)[:3]
    torch.testing.assert_close(call(partition), partition.shard(tw.attention(*whole, mask=tw.causal())))


@pytest.mark.parametrize("name", MISTAKES)
def test_one_ranks_mistake_is_an_error_on_all_and_they_can_go_on(four, name):
    four.run(on_rank_mistake, name)


def on_rank_refusals():
    partition, x = Partition(tw.causal(), 512), torch.zeros(1, 512, 2, 8)
    by_head = tw.from_function(lambda b, h, i, j: i >= j + h)

    def second_derivative():
        q, k, v = shards_of(partition)
        torch.autograd.grad(attention(q, k, v, partition).sum(), q, create_graph=True)

    for error, message, action in [
        (tw.UnsupportedError, "takes no mask: .*with_mask", lambda: call(partition, mask=tw.causal())),
        (tw.UnsupportedError, "takes no cu_seqlens_q: .*documents", lambda: call(partition, cu_seqlens_q=x)),
        (tw.UnsupportedError, "float8", lambda: call(partition, lambda *xs: [y.to(torch.float8_e5m2) for y in xs])),
        (NotImplementedError, "no second derivative", second_derivative),
        (ValueError, r"bias has shape .* 512\|1\]", lambda: call(partition, bias=torch.zeros(1, 1, 256, 256))),
        (ValueError, "planned for heads = 1", lambda: call(Partition(by_head, 512))),
        (
            ValueError,
            r"documents: ids has shape \[3, 512\]",
            lambda: Partition(tw.documents(torch.ones(3, 512).int()), 512),
        ),
        (ValueError, "documents: ids", lambda: call(Partition(tw.documents(torch.ones(3, 512).int()), 512, batch=3))),
        (ValueError, "tree: keep has shape", lambda: Partition(tw.tree(torch.ones(1, 1, 1).bool()), 512)),
        (ValueError, "one layout only", lambda: Partition(tw.plan(by_head, x, x), 512)),
        (ValueError, "expected a divisor of heads", lambda: Partition(None, 512, heads=4, kv_heads=3)),
        (ValueError, "2 lengths whose sum is 512", lambda: Partition(None, 512, shard_lengths=[500, 13])),
        (ValueError, "the whole sequence, 512 tokens, along dim 2", lambda: partition.shard(x, 2)),
        (TypeError, "group is of type str", lambda: Partition(None, 512, group="world")),
        (TypeError, "partition is of type Mask", lambda: attention(x, x, x, tw.causal())),
    ]:
        with pytest.raises(error, match=message):
            action()


def test_what_is_refused(two):
    two.run(on_rank_refusals)


def on_rank_destroy_the_group():
    x = torch.randn(1, 128, 1, 16, requires_grad=True)
    group = dist.new_group()
    partition = Partition(tw.causal(), 256, group=group)
    out = attention(x, x, x, partition)
    dist.barrier()
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    assert group() is None
    for call in (out.sum().backward, lambda: attention(x, x, x, partition), lambda: partition.unshard(x)):
        with pytest.raises(ValueError, match="process group was destroyed"):
            call()


def test_a_partition_lets_its_group_be_destroyed(two):
    """Otherwise gloo's threads run until Python exits, and now and then abort it."""
    two.run(on_rank_destroy_the_group)


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        Partition(tw.causal(), 512)


GPU_SIZE = Size(1500, 1500, batch=2, heads=4, kv_heads=2)


def on_rank_without_waiting():
    """With a back end for the CPU in the group, neither pass waits for the GPU."""
    partition = Partition(tw.causal(), 1500)
    q, k, v = (partition.shard(x).requires_grad_() for x in CUDA.inputs(GPU_SIZE)[:3])
    attention(q, k, v, partition).sum().backward()
    with no_waiting():
        attention(q, k, v, partition).sum().backward()


def on_rank_send_to_itself():
    """The one transfer that NCCL can make on one GPU."""
    peers = Partition(None, 1)._peers
    sent = [torch.arange(n, device=device).to(torch.int16) for n, device in ((7, "cuda"), (3000, "cuda"))]
    received = [torch.zeros_like(x) for x in sent]
    peers.post([(0, sent)], [(0, received)]).wait()
    assert all(map(torch.equal, sent, received))


@pytest.mark.gpu
@pytest.mark.lengthy
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_one_rank_with_nccl(tmp_path_factory, backend):
    with World(1, tmp_path_factory, backend, uses_gpu=True) as world:
        check(world, Case("causal", GPU_SIZE, target=CUDA))
        world.run(on_rank_shard_and_unshard, "cuda")
        if backend != "nccl":
            world.run(on_rank_without_waiting)
        world.run(on_rank_send_to_itself)


@pytest.mark.gpu
@pytest.mark.lengthy
def test_three_ranks_that_share_a_gpu(tmp_path_factory):
    with World(3, tmp_path_factory, uses_gpu=True) as world:
        check(world, Case("causal", GPU_SIZE, target=CUDA))
        check(world, Case("causal", GPU_SIZE, target=CUDA, shard_lengths=[1099, 0, 401]))
        check(world, Case("causal_documents", GPU_SIZE, EVERY_TERM, (1, None, 1, None), CUDA))
        check(world, Case("sparse_function", GPU_SIZE, target=CUDA, shard_lengths=[500] * 3))
        check(world, Case("top_k", GPU_SIZE, target=CUDA.given(deterministic=True)))
        world.run(on_rank_shard_and_unshard, "cuda")


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
def test_the_example_under_torchrun(ranks, device):
    example = Path(__file__).parents[2] / "examples" / "context_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    command = [*torchrun, f"--nproc-per-node={ranks}", example]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert process.returncode == 0, process.stderr
    assert re.match(f"4,096 tokens on {ranks} ranks, .* on {device}", process.stdout.splitlines()[-ranks - 2])
    assert "gradients agree" in process.stdout
