"""Checks of Python types. Shapes, dtypes, devices and values are the core's to check."""

import numbers
import operator

import torch
from torch import Tensor

from tilewise import _core

# Farther than any two positions lie apart.
UNBOUNDED = 1 << 40


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    given = f"a {value.dtype} tensor" if isinstance(value, Tensor) else f"of type {type(value).__name__}"
    return TypeError(f"{name} is {given}; expected {expected}")


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected an ordinary one")
    return value


def require_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, value, "True or False")
    return value


def require_int(name: str, value: object, expected: str = "an int") -> int:
    if isinstance(value, bool | Tensor):
        raise wrong_type(name, value, expected)
    if isinstance(value, int | torch.SymInt):  # the index of a symbol would fix an exported size
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise wrong_type(name, value, expected) from None


def require_number(name: str, value: object, expected: str = "a number") -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)):
        raise wrong_type(name, value, expected)
    return float(value)


def require_position(name: str, value: object, expected: str = "an int") -> int:
    """An int, clipped so that the core can hold it."""
    return clipped(require_int(name, value, expected))


def clipped(position: int) -> int:
    """A symbol is a size, which needs no clipping and would take it as a constraint."""
    return max(-UNBOUNDED, min(position, UNBOUNDED)) if isinstance(position, int) else position


def require_count(name: str, value: object, least: int = 0) -> int:
    count = require_int(name, value)
    if count < least:
        raise ValueError(f"{name} is {count}; expected {least} or more")
    return count


def require_device(name: str, value: object) -> torch.device:
    if isinstance(value, bool) or not isinstance(value, torch.device | str | int):
        raise wrong_type(name, value, "a device")
    try:
        return torch.device(value)
    except RuntimeError as error:
        raise ValueError(f"{name} is {value!r}; expected a device, such as 'cpu' or 'cuda:0'") from error


def require_like(name: str, value: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For tensors that the core may never see."""
    tensor = require_tensor(name, value)
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected it on {device}")
    return tensor


def is_switched_on(variable: str) -> bool:
    setting = _core.setting(variable)
    if setting not in ("", "0", "1"):
        raise ValueError(f"{variable} is {setting!r}; expected 0 or 1")
    return setting == "1"


def checks_gpu_indices() -> bool:
    return is_switched_on("TILEWISE_CHECK")
