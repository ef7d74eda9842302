"""Tensors whose memory is not simply their values."""

from collections.abc import Callable

from torch import Tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """A view in which each expanded axis has one element."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def copy_unexpanded(tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    """What was expanded stays so: that saves memory, and the size of a plan's analysis depends on it."""
    if 0 not in tensor.stride():
        return copy(tensor)
    return copy(unexpanded(tensor)).expand(tensor.shape)


def stored(tensor: Tensor) -> Tensor:
    """The core reads memory, and so refuses a view such as `z.conj().imag`, where that has the opposite sign."""
    return copy_unexpanded(tensor, Tensor.resolve_neg) if tensor.is_neg() else tensor


def stored_on_cpu(tensor: Tensor) -> Tensor:
    return stored(tensor.cpu())
