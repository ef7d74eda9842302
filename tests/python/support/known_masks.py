"""Masks paired with what they must leave visible."""

import math
import random
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import tilewise as tw
from support.targets import Size

_LEAVES = ["band", "prefix", "documents", "blocks", "ranges", "causal_ranges", "head_windows", "bools", "function"]


@dataclass(frozen=True)
class Known:
    mask: tw.Mask
    visible: Tensor  # bools [B|1, H|1, Sq, Sk]
    layout: dict = field(default_factory=dict)  # the arguments that say how the sequences lie in the tensors
    same_sequence: Tensor | bool = True  # no mask shows more than this

    def __and__(self, other):
        return replace(self, mask=self.mask & other.mask, visible=self.visible & other.visible)

    def __or__(self, other):
        return replace(self, mask=self.mask | other.mask, visible=self.visible | other.visible)

    def __invert__(self):
        return replace(self, mask=~self.mask, visible=~self.visible & self.same_sequence)

    def planned(self, inputs):
        q, k = (x[0] if "cu_seqlens_q" in self.layout else x for x in inputs[:2])
        return replace(self, mask=tw.plan(self.mask, q, k, **self.layout))


def along(axis, values):
    """A vector as one axis of [B, H, Sq, Sk]."""
    return values.view([-1 if index == axis else 1 for index in range(4)])


class Masks:
    """Builds `Known` masks for one size, and seeded tensors for them that give empty, full and partial tiles.

    The classes of `support.layouts` do the same for packed sequences and slices, by changing these attributes.
    """

    def __init__(self, size: Size, device, seed=0):
        self.size, self.device, self.random = size, device, random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.layout, self.same_sequence = {}, True
        self.is_padding = along(2, torch.zeros(size.queries, dtype=torch.bool, device=device))
        # The sizes of tensors with an entry per token, and of those with an entry per sequence.
        self.per_token = self.per_sequence = size
        self.b, self.h, self.i, self.j = (
            along(axis, torch.arange(count, device=device))
            for axis, count in enumerate((size.batch, size.heads, size.queries, size.keys))
        )
        self.d = self.i + size.keys - size.queries - self.j
        # In tensors with an entry per token: where each query is, each key, and the key at each query's distance 0.
        self.rows, self.columns = self.i.flatten(), self.j.flatten()
        self.own_columns = self.rows + size.keys - size.queries
        self.highest_bound = torch.tensor(size.queries)  # of column ranges; [Sk, 1] if keys differ in it

    def _known(self, mask, visible):
        visible = visible.expand(-1, -1, self.size.queries, self.size.keys) & self.same_sequence
        return Known(mask, visible, self.layout, self.same_sequence)

    def no_mask(self):
        return self._known(None, torch.ones_like(self.d, dtype=torch.bool))

    def causal(self):
        return self._known(tw.causal(), self.d >= 0)

    def top_left(self):
        return self._known(tw.causal("top_left"), self.j <= self.i)

    def window(self, left, right=0):
        lowest, highest = -math.inf if right is None else -right, math.inf if left is None else left
        return self._known(tw.window(left, right), (lowest <= self.d) & (self.d <= highest))

    def prefix(self, n):
        limit = n.long()[self._entry_of(n)] if isinstance(n, Tensor) else n
        return self._known(tw.prefix(n), self.j < limit)

    def documents(self, ids, key_ids=None):
        of_keys = (ids if key_ids is None else key_ids)[:, self.columns]
        of_queries = ids[:, self.own_columns if key_ids is None else self.rows]
        return self._known(tw.documents(ids, key_ids), of_queries[:, None, :, None] == of_keys[:, None, None, :])

    def column_ranges(self, x, causal):
        def rows(begin, end):
            return (begin <= self.i) & (self.i < end)

        match causal, x[:, :, None, self.columns].long().unbind(4):
            case True, [x0]:
                hidden = (self.d < 0) | (x0 <= self.i)
            case True, [x0, x1]:
                hidden = (self.d < 0) | rows(x0, x1)
            case False, [x0, x1]:
                hidden = (x0 <= self.i) | rows(0, x1)
            case False, [x0, x1, x2, x3]:
                hidden = rows(x0, x1) | rows(x2, x3)
        return self._known(tw.column_ranges(x, causal), self._by_query_head(~hidden))

    def blocks(self, keep, size=128):
        rows, columns = size if isinstance(size, tuple) else (size, size)
        heads = along(1, torch.arange(keep.shape[1], device=self.device))
        kept = keep.ne(0)[self._entry_of(keep), heads, self.i // rows, self.j // columns]
        return self._known(tw.blocks(keep, size), self._by_query_head(kept))

    def head_windows(self, sizes):
        # The limit changes nothing that is visible, and keeps the sums below from overflowing.
        sink, width, gap, near = (along(1, column) for column in sizes.long().clamp(0, 2**40).unbind(1))
        distant = (near + gap <= self.d) & (self.d < near + gap + width)
        visible = (self.d >= 0) & ((self.j < sink) | (self.d < near) | distant)
        return self._known(tw.head_windows(sizes), self._by_query_head(visible))

    def dense(self, keep):
        whole = keep.expand(-1, -1, self.per_token.queries, self.per_token.keys)
        return self._known(tw.dense(keep), self._by_query_head(whole[:, :, self.rows][..., self.columns]))

    def tree(self, keep):
        node = self.i - self.d  # which of the last Sq keys; negative for the earlier ones
        kept = keep[self._entry_of(keep), self.i, node.clamp(0, keep.shape[2] - 1)]
        return self._known(tw.tree(keep), (node < 0) | kept)

    def from_function(self, f):
        return self._known(tw.from_function(f), f(self.b, self.h, self.i, self.j))

    def block_mask(self, f, size=128, shared=False):
        """FlexAttention's; a shared one serves every batch entry and head."""
        entries = (None, None) if shared else (self.size.batch, self.size.heads)
        mask = create_block_mask(f, *entries, self.size.queries, self.size.keys, self.device, BLOCK_SIZE=size)
        return self._known(mask, f(self.b, self.h, self.i, self.j))

    def indexed(self, known, indices):
        """`known`, limited to the keys that `kv_indices` list."""
        keys, (_, entries, rows, _) = self.per_sequence.keys, indices.shape
        columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
        listed = indices.new_zeros(*indices.shape[:3], keys + 1, dtype=torch.bool).scatter(3, columns, True)
        heads, row = (along(axis, torch.arange(n, device=self.device)) for axis, n in ((1, entries), (2, rows)))
        visible = known.visible & self._by_query_head(listed[self._entry_of(indices), heads, row, self.j])
        return replace(known, visible=visible, layout=known.layout | {"kv_indices": indices})

    def _entry_of(self, tensor):
        return self.b if len(tensor) > 1 else along(0, self.b.new_zeros(1))

    def _by_query_head(self, visible):
        entries, heads = visible.shape[1], self.size.heads
        return visible if entries == 1 else visible[:, [head * entries // heads for head in range(heads)]]

    def _integers(self, below, *shape):
        return torch.randint(below, shape, generator=self.generator)

    def _runs(self, rows, length, count):
        """[rows, length]: to which of `count` runs of random lengths each position belongs."""
        return (self._integers(length + 1, rows, 1, count - 1) <= torch.arange(length)[:, None]).sum(-1)

    def lengths(self, batch=None):
        return self._integers(self.per_sequence.keys + 1, batch or self.per_sequence.batch).to(self.device)

    def ids(self, length=None, batch=None, count=4):
        return self._runs(batch or self.size.batch, length or self.per_token.keys, count).to(self.device)

    def query_ids(self, batch=None):
        return self.ids(self.per_token.queries, batch)

    def bounds(self, causal, n, batch=None, heads=None):
        """Runs of keys share their rows, except for a few keys that have rows of their own."""
        batch, heads, runs = batch or self.size.batch, heads or self.size.kv_heads, 4
        rows, keys, choices = batch * heads, self.per_token.keys, self.per_token.queries + 1
        x = self._integers(choices, rows, runs, n).gather(1, self._runs(rows, keys, runs)[..., None].expand(-1, -1, n))
        x = torch.where(self._integers(200, rows, keys, 1) == 0, self._integers(choices, rows, keys, n), x)
        x = (x % (self.highest_bound + 1)).sort(descending=not causal and n == 2).values
        return x.view(batch, heads, keys, n).to(self.device, torch.int32)

    def keep(self, size=128, batch=None, heads=None):
        rows, columns = size if isinstance(size, tuple) else (size, size)
        blocks = -(-self.per_sequence.queries // rows), -(-self.per_sequence.keys // columns)
        entries = batch or self.per_sequence.batch, heads or self.size.heads
        return (self._integers(5, *entries, *blocks) < 3).to(self.device)

    def window_sizes(self):
        return self._integers(self.per_sequence.keys // 3 + 2, self.size.kv_heads, 4).to(self.device, torch.int32)

    def bools(self, *shape):
        """Over the last two axes, each patch of 150 x 150 is all false, all true, or noise."""
        patches = self._integers(3, *shape[:-2], *(-(-side // 150) for side in shape[-2:]))
        kind = patches[..., torch.arange(shape[-2]) // 150, :][..., torch.arange(shape[-1]) // 150]
        return torch.where(kind == 2, self._integers(2, *shape), kind).bool().to(self.device)

    def elements(self, batch=None, heads=None):
        entries = batch or self.size.batch, heads or self.size.kv_heads
        return self.bools(*entries, self.per_token.queries, self.per_token.keys)

    def branches(self, batch=None):
        return self.bools(batch or self.per_sequence.batch, self.per_sequence.queries, self.per_sequence.queries)

    def indices(self, batch, heads, queries, count):
        """Distinct and in any order. Some are -1, and others out of range on either side."""
        spare = count // 8 + 2
        choices = max(self.per_sequence.keys, count) + 2 * spare
        drawn = torch.rand(batch, heads, queries, choices, generator=self.generator).argsort(3)[..., :count] - spare
        return drawn.masked_fill(self._integers(10, *drawn.shape) == 0, -1).to(self.device, torch.int32)

    def function(self):
        """It reads a table that has no entry to spare, so it fails if it is asked about a position that is not one."""
        sequences = self.per_sequence
        table = self.bools(sequences.batch, self.size.heads, sequences.queries, sequences.keys)
        return lambda b, h, i, j: table[b, h, i, j]

    def any_leaf(self, kind):
        choose = self.random.choice
        batch, sequences = choose([1, self.size.batch]), choose([1, self.per_sequence.batch])
        heads = choose([1, self.size.kv_heads, self.size.heads])
        if kind == "band":
            return choose([self.causal(), self.top_left(), self.window(choose([0, 40, 200]), choose([0, 70, None]))])
        if kind == "prefix":
            return self.prefix(self.lengths(sequences))
        if kind == "documents":
            return self.documents(self.query_ids(batch), self.ids())
        if kind == "blocks":
            size = choose([7, 64, 128, (200, 48)])
            return self.blocks(self.keep(size, sequences, heads), size)
        if kind == "head_windows":
            return self.head_windows(self.window_sizes())
        if kind == "function":
            return self.from_function(self.function())
        if kind == "bools":
            is_tree = "q_offset" not in self.layout and choose([False, True])
            return self.tree(self.branches(sequences)) if is_tree else self.dense(self.elements(batch, heads))
        causal = kind == "causal_ranges"
        return self.column_ranges(self.bounds(causal, choose([1, 2] if causal else [2, 4]), batch, heads), causal)

    def any_expression(self, structure: random.Random, leaves):
        """`structure` alone chooses the operators and the kinds of leaf, and thereby the GPU kernel."""
        if leaves == 1:
            known = self.any_leaf(structure.choice(_LEAVES))
        else:
            split = structure.randrange(1, leaves)
            left, right = self.any_expression(structure, split), self.any_expression(structure, leaves - split)
            known = left & right if structure.random() < 0.5 else left | right
        return ~known if structure.random() < 0.25 else known


# Each kind of mask and the usual combinations, for a size with Sq <= Sk.
KINDS = {
    "causal": lambda m: m.causal(),
    "top_left": lambda m: m.top_left(),
    "window": lambda m: m.window(150, 20),
    "prefix": lambda m: m.prefix(m.per_sequence.keys // 2),
    "prefix_per_batch": lambda m: m.prefix(m.lengths()),
    "documents": lambda m: m.documents(m.ids()),
    "documents_with_keys": lambda m: m.documents(m.query_ids(), m.ids()),
    "causal_ranges_1": lambda m: m.column_ranges(m.bounds(True, 1), True),
    "causal_ranges_2": lambda m: m.column_ranges(m.bounds(True, 2), True),
    "ranges_2": lambda m: m.column_ranges(m.bounds(False, 2), False),
    "ranges_4": lambda m: m.column_ranges(m.bounds(False, 4), False),
    "blocks": lambda m: m.blocks(m.keep()),
    "head_windows": lambda m: m.head_windows(m.window_sizes()),
    "dense": lambda m: m.dense(m.elements()),
    "tree": lambda m: m.tree(m.branches()),
    "function": lambda m: m.from_function(m.function()),
    "causal_documents": lambda m: m.documents(m.ids()) & m.causal(),
    "ranges_and_blocks": lambda m: m.column_ranges(m.bounds(True, 2), True) & m.blocks(m.keep()),
    "prefix_lm": lambda m: m.causal() | m.prefix(m.lengths()),
    "not_window": lambda m: ~m.window(150, 20),
}


def known_mask(kind, size: Size, device, seed=0) -> Known:
    return KINDS[kind](Masks(size, device, seed))
