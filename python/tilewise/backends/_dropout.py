"""Which weights dropout keeps: the arithmetic of src/scores/, bit for bit, in int64 tensors that wrap around."""

import math

from torch import Tensor

_WORD = 0xFFFFFFFF


def _signed(bits: int) -> int:
    return bits - (1 << 64)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, as if unsigned."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _split_mix(state: Tensor, step: Tensor) -> Tensor:
    x = state + (step + 1) * _signed(0x9E3779B97F4A7C15)
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def kept(probability: float, seed: Tensor, sequence: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Bools in the shape to which the tensors broadcast."""
    of_slice = _split_mix(_split_mix(seed, sequence), head)
    of_query, of_key = _shifted(_split_mix(of_slice, 2 * i), 32), _shifted(_split_mix(of_slice, 2 * j + 1), 32)
    x = ((of_query ^ of_key) * 0x7FEB352D) & _WORD
    return (((x ^ (x >> 15)) * 0x846CA68B) & _WORD) >= int(math.ldexp(probability, 32))
