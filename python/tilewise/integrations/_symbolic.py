"""Finds the tilewise mask that one of Transformers' own mask functions stands for, by calling it on symbols.

Those functions are nested closures over (batch, head, query, key). Reading the closures would depend on their names,
and `torch.compile` cannot trace it. The symbols have only the operators that the functions use: any other one raises.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import tilewise as tw


class Tokens(NamedTuple):
    """The positions of a layer's queries, or of its keys. A static cache keeps the first one in a tensor."""

    first: int | Tensor
    length: int
    device: torch.device

    def positions(self) -> Tensor:
        return (torch.arange(self.length, device=self.device) + self.first)[None]

    def columns(self, table: Tensor) -> Tensor:
        if isinstance(self.first, Tensor):
            return table[:, self.positions()[0]]
        is_whole = self.first == 0 and self.length == table.shape[1]
        return table if is_whole else table[:, self.first : self.first + self.length]


class Visible:
    """-right <= d <= left and `rest`, where d is a query's position less a key's. None is no limit.

    Attributes:
        has_inner_band: whether `rest` depends on d too.
        needs_documents: whether d was taken from position ids, which give the true distance only within a document.
        has_documents: whether it keeps each query to the keys that have its own id.
    """

    device = None

    def __init__(self, left: int | None = None, right: int | None = None, rest: tw.Mask | None = None) -> None:
        self.left, self.right, self.rest = left, right, rest
        self.has_inner_band = self.needs_documents = self.has_documents = False

    @property
    def has_band(self) -> bool:
        return self.has_inner_band or self.left is not None or self.right is not None

    @property
    def is_causal(self) -> bool:
        return self.right is not None and self.right <= 0

    def mask(self) -> tw.Mask | None:
        if self.left is None and self.right is None:
            return self.rest
        if self.left is not None and self.right is not None and self.left + self.right < 0:
            return tw.prefix(0)  # a model without windows may still make a mask for one of size 0
        band = tw.causal() if self.left is None and self.right == 0 else tw.window(self.left, self.right)
        return both(band, self.rest)

    def to(self, device: None) -> Visible:
        return self

    def __and__(self, other: Visible) -> Visible:
        result = Visible(_least(self.left, other.left), _least(self.right, other.right), both(self.rest, other.rest))
        result.has_inner_band = self.has_inner_band or other.has_inner_band
        result.has_documents = self.has_documents or other.has_documents
        result.needs_documents = (self.needs_documents or other.needs_documents) and not result.has_documents
        return result

    def __or__(self, other: Visible) -> Visible:
        first, second = self.mask(), other.mask()
        if first is None or second is None:
            return Visible()
        result = Visible(rest=first | second)
        result.has_inner_band = self.has_band or other.has_band
        result.needs_documents = self.needs_documents or other.needs_documents
        return result


def both(first: tw.Mask | None, second: tw.Mask | None) -> tw.Mask | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def _least(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)


class _Nothing:
    """What a chain of `|` starts from."""

    device = None

    def __or__(self, other: Visible) -> Visible:
        return other


class _Batch:
    pass


class _Value:
    """An integer for each query, or for each key: `shift` plus its entry of `table` or, with none, its position."""

    def __init__(
        self, tokens: Tokens, of_queries: bool, table: Tensor | None = None, shift: int = 0, is_computed: bool = False
    ) -> None:
        self.tokens, self.of_queries, self.table, self.shift = tokens, of_queries, table, shift
        self.is_computed = is_computed

    @property
    def is_position(self) -> bool:
        return self.table is None and self.shift == 0

    def values(self) -> Tensor:
        values = self.tokens.positions() if self.table is None else self.table
        return values + self.shift if self.shift else values

    def new_ones(self, size: tuple[()], dtype: torch.dtype) -> Visible:
        return Visible()

    def new_zeros(self, size: tuple[()], dtype: torch.dtype) -> _Nothing:
        return _Nothing()

    def __sub__(self, other: int | Tensor | _Value) -> _Value | _Distance:
        if isinstance(other, _Value):
            return _Distance(self, other)
        if isinstance(other, Tensor):
            return _Value(self.tokens, self.of_queries, self.values() - other, is_computed=True)
        return _Value(self.tokens, self.of_queries, self.table, self.shift - other, self.is_computed)

    def __floordiv__(self, size: int) -> _Value:
        return _Value(self.tokens, self.of_queries, self.values() // size, is_computed=True)

    def __le__(self, query: _Value) -> Visible:
        return _Distance(query, self).within(None, 0)

    def __gt__(self, query: _Value) -> Visible:
        return _Distance(query, self).within(-1, None)

    def __ge__(self, least: int) -> Visible:
        if not (self.of_queries and isinstance(least, int)):
            raise TypeError("only a query's value has a lower bound")
        if self.is_position and least <= 0:
            return Visible()
        return Visible(rest=tw.dense((self.values() >= least)[:, None, :, None]))

    def __eq__(self, other: _Value) -> Visible:  # type: ignore[override]
        if self.of_queries == other.of_queries:
            raise TypeError("both values are of one side")
        of_queries, of_keys = (self.values(), other.values()) if self.of_queries else (other.values(), self.values())
        result = Visible(rest=tw.documents(of_queries, None if of_keys is of_queries else of_keys))
        result.has_documents = not self.is_computed
        return result


class _Distance:
    def __init__(self, query: _Value, key: _Value) -> None:
        if not query.of_queries or key.of_queries or query.is_computed or key.is_computed:
            raise TypeError("this is not a query's position less a key's")
        self._query, self._key = query, key

    def within(self, left: int | None, right: int | None) -> Visible:
        shift = self._query.shift - self._key.shift
        result = Visible(None if left is None else left - shift, None if right is None else right + shift)
        result.needs_documents = self._query.table is not None or self._key.table is not None
        return result

    def __abs__(self) -> _Magnitude:
        return _Magnitude(self)


class _Magnitude:
    def __init__(self, distance: _Distance) -> None:
        self._distance = distance

    def __le__(self, most: int) -> Visible:
        return self._distance.within(most, most)


class _Lookups(TorchFunctionMode):
    """Lets symbols index a tensor, as `table[batch]` and `table[batch, position]`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args
            if isinstance(index, _Batch) and table.dim() == 1:
                return table[:, None]
            if isinstance(index, tuple) and isinstance(index[0], _Batch) and table.dim() == 2:
                _, token = index
                if not token.is_position:
                    raise TypeError("only a position is an index")
                return _Value(token.tokens, token.of_queries, token.tokens.columns(table))
        return func(*args, **(kwargs or {}))


def recognize(function: Callable[..., Any], queries: Tokens, keys: Tokens) -> Visible | None:
    """What `function` leaves visible, or None if it does something else than is known here."""
    try:
        with _Lookups():
            result = function(_Batch(), None, _Value(queries, True), _Value(keys, False))
    except (TypeError, AttributeError, IndexError, ValueError):
        return None
    return result if isinstance(result, Visible) and not result.needs_documents else None
