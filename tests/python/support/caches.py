"""Calls over a cache, described as a plain batch.

Tests and the oracle see q [B, Sq, H, D] and k [B, Sk, Hkv, D] on the CPU, of which each sequence uses the first
tokens. `Cache.call` packs the queries, deals the keys to pages, fills all that is unused with NaN, and moves the
tensors to the device.
"""

import itertools
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

import tilewise as tw
from support.known_masks import Masks, along
from support.targets import CPU, Inputs, Size
from support.term_oracle import assert_outputs_accurate, assert_terms_accurate
from support.terms import TermResults, Terms, run_terms, usual_dim
from support.visibility import assert_even_weights, forward_weights

NO_TERMS = Terms()
LAYOUT_NAMES = ("kv_lengths", "page_table", "cu_seqlens_q")

# How k and v [pages or B, slots, Hkv, D] lie in memory.
STRIDES = {
    "plain": lambda k, v: (k, v),
    "heads_first": lambda k, v: tuple(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)),
    "pages_interleaved": lambda k, v: torch.stack([k, v], 1).unbind(1),
    "heads_interleaved": lambda k, v: torch.stack([k, v], 3).unbind(3),
    "unaligned": lambda k, v: tuple(torch.cat([x[..., :1], x], 3)[..., 1:] for x in (k, v)),
    "v_in_k": lambda k, v: (k, k[..., : v.shape[3]]),
}


def moved(x, device):
    return x.to(device) if isinstance(x, Tensor | tw.Mask) else x


def captured(target, step):
    """A function that repeats `step`: on a GPU by replaying a graph, which no wait for the GPU would survive."""
    if target.device == "cpu":
        return step
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()

    def replay():
        graph.replay()
        return outputs

    return replay


@dataclass
class Call:
    q: Tensor
    k: Tensor
    v: Tensor
    arguments: dict

    def run(self, target):
        return tw.attention(
            self.q, self.k, self.v, return_lse=True, backend=target.backend, **self.arguments | target.arguments
        )

    def planned(self):
        layout = {name: x for name, x in self.arguments.items() if name in LAYOUT_NAMES}
        plan = tw.plan(self.arguments["mask"], self.q, self.k, **layout)
        return replace(self, arguments=self.arguments | {"mask": plan})


class Cache(Masks):
    """A list of `queries` packs them, with `padding` more after the last sequence. `keys` is the key axis of masks and
    bias, and by default the capacity too."""

    def __init__(
        self,
        queries: int | list[int],
        lengths: list[int],
        page_size=None,
        *,
        heads=4,
        kv_heads=2,
        keys=None,
        capacity=None,
        padding=0,
        strides="plain",
        integers=torch.int32,
        seed=0,
    ):
        self.is_packed = isinstance(queries, list)
        self.query_counts = torch.tensor(queries if self.is_packed else [queries] * len(lengths))
        self.key_counts = torch.tensor(lengths)
        keys = keys or max(lengths) + 7
        super().__init__(Size(int(self.query_counts.max()), keys, len(lengths), heads, kv_heads), "cpu", seed)
        self.page_size, self.padding, self.strides, self.integers = page_size, padding, strides, integers
        self.capacity = math.ceil((capacity or keys) / (page_size or 1)) * (page_size or 1)

        self.layout = {"kv_lengths": self.key_counts.to(integers)}
        if self.is_packed:
            self.layout["cu_seqlens_q"] = torch.tensor([0, *itertools.accumulate(queries)], dtype=integers)
        self.d = self.i + along(0, self.key_counts - self.query_counts) - self.j
        self.is_padding = self.i >= along(0, self.query_counts)
        self.is_unused = self.j >= along(0, self.key_counts)
        self.same_sequence = ~self.is_padding & ~self.is_unused

    def documents(self, ids, key_ids=None):
        if key_ids is not None:
            return replace(super().documents(ids, key_ids), mask=tw.documents(self._packed(ids, 1), key_ids))
        own_key = (self.d + self.j)[..., :1].clamp(0, self.size.keys - 1)
        entry = self._entry_of(ids)
        return self._known(tw.documents(ids), ids[entry, own_key] == ids[entry, self.j])

    def dense(self, keep):
        return replace(super().dense(keep), mask=tw.dense(self._packed_if_per_query(keep)))

    def bounds(self, causal, n, batch=None, heads=None):
        x = super().bounds(causal, n, batch, heads)
        return x.minimum(along(0, self.query_counts) if len(x) > 1 else self.query_counts.min()).int()

    def function(self):
        """It may be asked about any position that the cache has room for."""
        table = self.bools(self.size.batch, self.size.heads, self.size.queries, max(self.size.keys, self.capacity))
        return lambda b, h, i, j: table.to(j.device)[b, h, i, j]

    def inputs(self, target, dim=None, value_dim=None, seed=0) -> Inputs:
        inputs = CPU.having(target.dtype).inputs(self.size, dim or usual_dim(target), value_dim, seed)
        return inputs._replace(v=inputs.k[..., : inputs.v.shape[3]]) if self.strides == "v_in_k" else inputs

    def spoiled(self, x, axis=1):
        """With NaN past each length along its key axis."""
        unused = self.is_unused[:, 0, 0]
        unused = unused if len(x) == len(unused) else unused.all(0, keepdim=True)
        unused = unused.view(len(x), *(-1 if a == axis else 1 for a in range(1, x.dim())))
        return torch.where(unused, x.new_full((), math.nan), x)  # float8 has no masked_fill

    def call(self, device, inputs, known, terms=NO_TERMS) -> Call:
        layout = dict(known.layout)
        if "kv_indices" in layout:
            layout["kv_indices"] = self._packed_if_per_query(layout["kv_indices"])
        if self.page_size:
            layout["page_table"] = self._page_table(known)

        def stored(x):
            return self._stored(x, layout.get("page_table"))

        if terms.bias is not None:
            bias = terms.bias if terms.bias.shape[3] == 1 else self.spoiled(terms.bias, 3)
            terms = terms._replace(bias=self._packed_if_per_query(bias))
        if terms.alpha is not None:
            terms = terms._replace(alpha=self._packed(terms.alpha, 1), delta=stored(terms.delta))
        q = self._packed(inputs.q, 1)[0] if self.is_packed else inputs.q
        k, v = STRIDES[self.strides](stored(inputs.k).to(device), stored(inputs.v).to(device))
        arguments = {name: moved(x, device) for name, x in (layout | {"mask": known.mask}).items()}
        return Call(q.to(device), k, v, arguments | terms.to(device).arguments)

    def as_batch(self, out, lse) -> TermResults:
        out, lse = out.cpu(), lse.cpu()
        if not self.is_packed:
            return TermResults(out, lse)
        is_real, total = ~self.is_padding[:, 0, :, 0], int(self.query_counts.sum())
        assert len(out) == lse.shape[1] == total + self.padding
        assert (out[total:] == 0).all()
        assert (lse[:, total:] == -math.inf).all()
        outs, lses = out.new_zeros(*is_real.shape, *out.shape[1:]), lse.new_full((*is_real.shape, len(lse)), -math.inf)
        outs[is_real], lses[is_real] = out[:total], lse.T[:total]
        return TermResults(outs, lses.mT)

    def attend(self, target, inputs, known, terms=NO_TERMS) -> TermResults:
        return self.as_batch(*self.call(target.device, inputs, known, terms).run(target))

    def assert_accurate(self, outputs, inputs, known, terms=NO_TERMS, scale=None):
        """`outputs` are those of a `Call`."""
        assert_outputs_accurate(self.as_batch(*outputs), inputs, terms, self, known, scale)

    def check(self, target, known, terms=NO_TERMS, inputs=None):
        inputs = inputs or self.inputs(target)
        outputs = self.call(target.device, inputs, known, terms).run(target)
        self.assert_accurate(outputs, inputs, known, terms, target.arguments.get("scale"))

    def assert_sees(self, target, known):
        """As `support.visibility` does, for the forward pass."""
        dims = {"cpu": (4, 256), "reference": (1, self.size.keys)}.get(target.backend, (128, 128))
        q, k, v, *_ = self.inputs(target, *dims)
        caller = SimpleNamespace(
            attend=lambda q, k, v, _: self.attend(target, Inputs(q, k, v, None, None), known),
        )
        assert_even_weights("forward", forward_weights(caller, None, self.size, torch.zeros_like(q), k, v), known)

    def _packed(self, x, axis):
        """[B|1, ..., Sq, ...] as one batch entry, if the queries are packed."""
        if not self.is_packed:
            return x
        tokens = x.expand(self.size.batch, *x.shape[1:]).movedim(axis, 1)[~self.is_padding[:, 0, :, 0]]
        padding = tokens.new_full((self.padding, *tokens.shape[1:]), math.nan if x.is_floating_point() else 0)
        if x.dim() == 4 and not x.is_floating_point() and x.dtype != torch.bool:
            padding.fill_(-1)  # indices, which must not repeat
        return torch.cat([tokens, padding])[None].movedim(1, axis).contiguous()

    def _packed_if_per_query(self, x):
        return x if x.shape[2] == 1 else self._packed(x, 2)

    def _by_page(self, x, filling):
        """[B, Sk, ...] as [B, pages, page_size, ...]. An unpaged sequence has one page."""
        slots = x.new_full((len(x), self.capacity, *x.shape[2:]), filling)
        slots[:, : self.size.keys] = x[:, : self.capacity]
        return slots.unflatten(1, (-1, self.page_size or self.capacity))

    def _page_table(self, known):
        """Shuffled, with -1 for what no query sees and nonsense past each length. Page 0 and the last stay unused."""
        is_seen = self._by_page(known.visible.flatten(1, 2).any(1), False).any(2)
        is_used = self._by_page(~self.is_unused[:, 0, 0], False).any(2)
        numbers = torch.randperm(is_seen.numel(), generator=self.generator).view(is_seen.shape) + 1
        nonsense = torch.tensor([0, -1, 2**31 - 1, -77])[numbers % 4]
        return torch.where(is_seen, numbers, torch.where(is_used, -1, nonsense)).to(self.integers)

    def _stored(self, x, table):
        pages = self._by_page(self.spoiled(x), math.nan)
        if table is None:
            return pages[:, 0]
        pool = x.new_full((table.numel() + 2, *pages.shape[2:]), math.nan)
        is_dealt = (table > 0) & (table <= table.numel())
        pool[table[is_dealt].long()] = pages[is_dealt]
        return pool


def check_gradients(target, masks, known, terms=NO_TERMS, dim=None) -> TermResults:
    """Both passes, for any `Masks` on the CPU. A `Cache` must be an unpaged batch, whose capacity is its key axis."""
    inputs = given = CPU.having(target.dtype).inputs(masks.size, dim or usual_dim(target))
    given_terms, device = terms, target.device
    if isinstance(masks, Cache):
        given = inputs._replace(k=masks.spoiled(inputs.k), v=masks.spoiled(inputs.v))
        given_terms = terms._replace(
            bias=None if terms.bias is None else masks.spoiled(terms.bias, 3),
            delta=None if terms.delta is None else masks.spoiled(terms.delta),
        )
    layout = {name: x.to(device) for name, x in known.layout.items()}
    there = replace(known, mask=moved(known.mask, device), layout=layout)
    results = run_terms(target, Inputs(*(x.to(device) for x in given)), given_terms.to(device), there)
    results = TermResults(*(moved(x, "cpu") for x in results))
    assert_terms_accurate(results, inputs, terms, masks, known)

    is_unseen = ~known.visible.flatten(1, 2).any(1).expand(masks.size.batch, -1)
    for name in ("dk", "dv", "d_delta"):
        assert name not in results.present or not getattr(results, name)[is_unseen].any(), name
    return results
