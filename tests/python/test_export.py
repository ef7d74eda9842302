"""torch.export, with dynamic shapes, saved and loaded again."""

import io

import pytest
import torch
from support.known_masks import known_mask
from support.oracle import assert_accurate
from support.targets import CPU, NATIVE, Size, differentiate, on
from support.terms import usual_dim
from torch.export import Dim

import tilewise as tw

pytestmark = [pytest.mark.any_family, pytest.mark.parametrize("strict", [False, True], ids=["non_strict", "strict"])]

BATCH, QUERIES, KEYS, SEQUENCES = Dim("batch"), Dim("queries"), Dim("keys"), Dim("sequences")
TOKENS = [{0: BATCH, 1: QUERIES}, {0: BATCH, 1: KEYS}, {0: BATCH, 1: KEYS}]
EXAMPLE, OTHER = Size(20, 33), Size(150, 203, batch=3)


def exported(function, arguments, shapes, strict):
    class Module(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    torch.compiler.reset()
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(), arguments, dynamic_shapes=(tuple(shapes),), strict=strict), file)
    file.seek(0)
    return torch.export.load(file).module()


@on(*NATIVE)
def test_both_passes_at_other_sizes(target, strict):
    def attend(q, k, v, ids):
        return target.attend(q, k, v, tw.documents(ids) & tw.causal())

    example, known = (known_mask("causal_documents", size, target.device) for size in (EXAMPLE, OTHER))
    arguments = *target.inputs(EXAMPLE, usual_dim(target))[:3], *example.mask.tensors
    program = exported(attend, arguments, [*TOKENS, {0: BATCH, 1: KEYS}], strict)
    inputs = target.inputs(OTHER, usual_dim(target))
    assert_accurate(differentiate(lambda *qkv: program(*qkv, *known.mask.tensors), inputs), inputs, known.visible)


def check_like_eager(function, arguments_for, shapes, strict):
    program = exported(function, arguments_for(EXAMPLE), shapes, strict)
    found, expected = arguments_for(OTHER), arguments_for(OTHER)
    torch.testing.assert_close((program(*found), found), (function(*expected), expected))


def test_terms_and_a_window_that_follows_the_shape(strict):
    def attend(q, k, v):
        terms = {"bias": k[:, None, None, :, 0, 0], "sinks": q[0, 0, :, 0], "softcap": 5.0}
        mask = tw.window(q.shape[1] // 2) | tw.prefix(k.shape[1] // 4)
        return tw.attention(q, k, v, mask=mask, dropout=0.25, dropout_seed=1, scale=q.shape[3] ** -0.6, **terms)

    check_like_eager(attend, lambda size: CPU.inputs(size, 16)[:3], TOKENS, strict)


def test_packed_sequences_with_a_plan(strict):
    def attend(q, k, v, starts):
        return tw.attention(q, k, v, mask=tw.plan(tw.causal(), q, k, cu_seqlens_q=starts, cu_seqlens_k=starts))

    def arguments_for(size):
        q, k, v = (x[0, : size.queries].clone() for x in CPU.inputs(size, 16)[:3])
        return q, k, v, torch.arange(0, size.queries, 7)

    check_like_eager(attend, arguments_for, [{0: QUERIES}] * 3 + [{0: SEQUENCES}], strict)


def test_a_step_that_appends_to_a_cache(strict):
    def step(q, k_cache, v_cache, lengths):
        tw.append_kv(k_cache, v_cache, q[:, :1, :2], q[:, :1, 2:], lengths)
        return tw.attention(q[:, :1], k_cache, v_cache, kv_lengths=lengths + 1, mask=tw.causal())

    def arguments_for(size):
        return *CPU.inputs(size, 16)[:3], torch.arange(size.batch) * 9

    check_like_eager(step, arguments_for, [*TOKENS, {0: BATCH}], strict)


def test_top_k(strict):
    def attend(q, k, v):
        return tw.attention(q, k, v, mask=tw.top_k(k[..., 0].transpose(1, 2), k.shape[1] // 4))

    check_like_eager(attend, lambda size: CPU.inputs(size, 16)[:3], TOKENS, strict)
