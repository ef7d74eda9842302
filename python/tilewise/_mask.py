"""The Mask type: how masks combine, and what else may stand for one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from tilewise import _core, _predicates
from tilewise._arguments import require_count, require_device, require_tensor, wrong_type
from tilewise._layout import BATCHED, EXTENT_INTS, Layout, Shape
from tilewise._pieces import Piece
from tilewise._pins import Pin
from tilewise._views import copy_unexpanded, stored, stored_on_cpu

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskMod: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
MaskLike: TypeAlias = "Mask | Tensor | BlockMask"

# The word "plan" takes one tensor, then an extent and the tile shapes of both passes.
_PLAN_INTS = EXTENT_INTS + 4
_OPERATORS = {"__and__": "&", "bitwise_and": "&", "__or__": "|", "bitwise_or": "|"}


class Mask:
    """Combine masks with `&`, `|` and `~`. A mask reads its tensors anew at each call.

    It is a postfix program whose words take their operands, in order, from `tensors` and `ints`: the three things
    that can cross a PyTorch operator. Build one with `causal`, `window` and the like.
    """

    def __init__(
        self, program: str, tensors: tuple[Tensor, ...] = (), ints: tuple[int, ...] = (), pins: tuple[Pin, ...] = ()
    ) -> None:
        self.program = program
        self.tensors = tensors
        self.ints = ints
        self._pins = pins

    def __and__(self, other: MaskLike) -> Mask:
        return _apply("&", self, require_mask("the right side of &", other))

    def __rand__(self, other: MaskLike) -> Mask:
        return _apply("&", require_mask("the left side of &", other), self)

    def __or__(self, other: MaskLike) -> Mask:
        return _apply("|", self, require_mask("the right side of |", other))

    def __ror__(self, other: MaskLike) -> Mask:
        return _apply("|", require_mask("the left side of |", other), self)

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: tuple[Any, ...] = (), kwargs: object = None) -> Any:
        """`torch.compile` hands any operator beside a tensor to PyTorch, which hands it back here."""
        name = getattr(func, "__name__", "")
        if name not in _OPERATORS or kwargs:
            return NotImplemented
        operator = _OPERATORS[name]
        return _apply(operator, *[require_mask(f"one side of {operator}", side) for side in args])

    def __invert__(self) -> Mask:
        return self.invert()

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value; combine masks with &, | and ~, not with `and`, `or` and `not`")

    def __repr__(self) -> str:
        shapes = [list(tensor.shape) for tensor in self.tensors]
        return f"{type(self).__name__}({self.program!r}, tensors={shapes}, ints={list(self.ints)})"

    def invert(self) -> Mask:
        """The same as `~mask`, which `torch.compile` cannot trace."""
        return _apply("~", self)

    def to(self, device: torch.device | str) -> Mask:
        """The same mask with its tensors on `device`. A plan becomes a plain mask, and keeps its layout."""
        device = require_device("to: device", device)
        return self._unplanned()._copied(lambda tensor: tensor.to(device))

    def to_dense(self, B: int, H: int, Sq: int, Sk: int, device: torch.device | str | None = None) -> Tensor:
        """The bool tensor [B, H, Sq, Sk], by default on the device of the mask's tensors. This waits for a GPU.

        A plan gives it for its own layout: the slice, packed sequences as one batch entry, or a cache of capacity Sk.
        """
        sizes = {"B": B, "H": H, "Sq": Sq, "Sk": Sk}
        B, H, Sq, Sk = (require_count(f"to_dense: {name}", size) for name, size in sizes.items())
        if device is None:
            device = self.tensors[0].device if self.tensors else torch.get_default_device()
        dense = torch.zeros(B, H, Sq, Sk, dtype=torch.bool, device=require_device("to_dense: device", device))
        shape, layout = Shape(B, H, H, Sq, Sk), self._layout_for(BATCHED).on_cpu()
        if layout.is_cached:
            shape = shape._replace(pages=layout.sequences(shape), page_size=Sk)
        # Only a call knows Hkv, so here any divisor of H may stand for it.
        mask = self.to(device)._evaluated(shape._replace(kv_heads=0), layout, dense.device)
        _core.HostMask(mask._on_cpu(), shape, layout).check(imply_kv_heads=True)
        for span in layout.spans(shape):
            visible = _predicates.visible(mask, Piece.whole(span, shape, layout.offsets), dense.device)
            span.entries(dense)[:, :, span.queries, span.keys] = visible
        return dense

    def _unplanned(self) -> Mask:
        """Without the analysis that a plan appends, which holds only for the whole mask on its own device."""
        if not self.program.endswith(" plan"):
            return self
        return Mask(self.program.removesuffix(" plan"), self.tensors[:-1], self.ints[:-_PLAN_INTS], self._pins)

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Mask:
        tensors = tuple([copy_unexpanded(tensor, copy) for tensor in self.tensors])
        return Mask(self.program, tensors, self.ints, tuple([pin.copied(copy) for pin in self._pins]))

    def _stored(self) -> Mask:
        return self._copied(stored) if any(tensor.is_neg() for tensor in self.tensors) else self

    def _on_cpu(self) -> Mask:
        return self._unplanned()._copied(stored_on_cpu)

    def _layout_for(self, given: Layout) -> Layout:
        """The layout of a call that was given this one."""
        for pin in self._pins:
            given = pin.layout_for(given)
        return given

    def _evaluated(self, shape: Shape, layout: Layout, device: torch.device) -> Mask:
        """As the core can read it: with bits in place of each function, and ranges in place of scores."""
        for pin in self._pins:
            pin.check(shape)
        return self

    def _as_indices(self, shape: Shape, layout: Layout, device: torch.device) -> tuple[Tensor, Mask | None] | None:
        """Over a cache: the same mask as `kv_indices` and what remains of it, if that is possible and pays."""
        return None


class Deferred(Mask):
    """A mask with a Python function or a top-k in it. Its program only describes it, until a call evaluates it."""


class _DeferredOperation(Deferred):
    def __init__(self, operator: str, *operands: Mask) -> None:
        joined = _join(operator, *operands)
        super().__init__(joined.program, joined.tensors, joined.ints, joined._pins)
        self._operator, self._operands = operator, operands

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Mask:
        return _DeferredOperation(self._operator, *(operand._copied(copy) for operand in self._operands))

    def _evaluated(self, shape: Shape, layout: Layout, device: torch.device) -> Mask:
        return _join(self._operator, *[operand._evaluated(shape, layout, device) for operand in self._operands])

    def _as_indices(self, shape: Shape, layout: Layout, device: torch.device) -> tuple[Tensor, Mask | None] | None:
        if self._operator == "&":
            for operand, other in (self._operands, self._operands[::-1]):
                if (found := operand._as_indices(shape, layout, device)) is not None:
                    indices, rest = found
                    return indices, other if rest is None else _apply("&", rest, other)
        return None


def _apply(operator: str, *operands: Mask) -> Mask:
    plain = [operand._unplanned() for operand in operands]
    if isinstance(plain[0], Deferred) or isinstance(plain[-1], Deferred):
        return _DeferredOperation(operator, *plain)
    return _join(operator, *plain)


def _join(operator: str, left: Mask, right: Mask | None = None) -> Mask:
    if right is None:
        return Mask(f"{left.program} {operator}", left.tensors, left.ints, left._pins)
    program = f"{left.program} {right.program} {operator}"
    return Mask(program, left.tensors + right.tensors, left.ints + right.ints, left._pins + right._pins)


def require_mask(name: str, value: object) -> Mask:
    if isinstance(value, Mask):
        return value
    if isinstance(value, Tensor):
        return _require_dense(name, require_tensor(name, value))
    # Whoever has a BlockMask has imported its module.
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    if flex is not None and isinstance(value, flex.BlockMask):
        from tilewise._mask_mods import FlexMask  # late, because it imports the compiler

        return FlexMask.of(value)
    if callable(value):
        raise wrong_type(name, value, "a mask; for a mask_mod, pass tw.from_function(f)")
    raise wrong_type(name, value, "a tilewise mask such as tw.causal(), a bool tensor or a FlexAttention BlockMask")


def _require_dense(name: str, keep: Tensor) -> Mask:
    if keep.dtype != torch.bool:
        advice = (
            "for an additive mask, pass `mask == 0`, or pass it as `bias`"
            if keep.is_floating_point()
            else "pass `mask != 0`"
        )
        raise wrong_type(name, keep, f"a bool tensor, True where a key is visible ({advice}), or a tilewise mask")
    if keep.dim() != 4:
        raise ValueError(
            f"{name} has shape {list(keep.shape)}; expected [B|1, H|Hkv|1, Sq|1, Sk|1]: "
            "pass mask[:, None, None, :] for padding [B, Sk], or mask[None, None] for [Sq, Sk]"
        )
    return Mask("dense", (keep,))
