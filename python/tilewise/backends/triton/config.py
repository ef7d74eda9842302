"""The tiles, warps and stages of a pass. No length plays a part, so none costs a compile or changes a bit.

Both sides of a tile are powers of two from 16. Backward, a Config has the tile of dK and dV, and dQ has it mirrored.
"""

from typing import NamedTuple

import torch

from tilewise._call import Call
from tilewise._config import Config
from tilewise.backends.triton.lists import Tile, words_of
from tilewise.backends.triton.machine import IS_INTERPRETED, Machine, machine_of

_LEAST_WIDTH = 16  # that tl.dot takes
_MOST_CANDIDATES = 12
# For each of 32 lanes of a warp.
_MOST_SUMS = 192
_MOST_FLOAT32_PRODUCTS = 2048


class _Loop(NamedTuple):
    owned: int  # the tokens of a strip
    visited: int  # and of each tile that it visits
    warps: int
    stages: int


def _loops(*loops: tuple[int, int, int, int]) -> list[_Loop]:
    return [_Loop(*loop) for loop in loops]


# Best first, as timed on an H100 at head dim 128. The first that fits is the built-in one.
_SMALL = _loops((32, 32, 4, 2), (32, 16, 4, 2), (16, 32, 4, 2), (16, 16, 4, 2), (32, 16, 4, 1), (16, 16, 4, 1))
_FORWARD = _loops(
    *((64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2), (128, 32, 8, 3), (128, 64, 8, 2), (64, 32, 4, 3)),
    *((64, 64, 4, 2), (128, 64, 4, 2), (128, 32, 8, 2), (64, 32, 4, 2), (128, 64, 4, 3), (32, 64, 8, 2)),
)
_BACKWARD = _loops(
    *((64, 32, 4, 3), (128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 8, 3), (128, 64, 8, 2), (64, 32, 4, 2)),
    *((64, 64, 4, 3), (128, 32, 8, 2), (64, 32, 8, 3), (64, 32, 8, 2), (64, 16, 4, 2), (32, 32, 8, 2)),
)
# Its time goes by the number of operations, whatever their size.
_INTERPRETED = _Loop(128, 128, 4, 1)


def width_of(dim: int) -> int:
    return max(_LEAST_WIDTH, 1 << (dim - 1).bit_length())


def tiles_of(config: Config, backward: bool) -> list[Tile]:
    """Of the strips of queries and, backward, then of the strips of keys."""
    tile = config.tile_queries, config.tile_keys
    return [tile[::-1], tile] if backward else [tile]


def configs(call: Call, backward: bool) -> list[Config]:
    """Those that should fit the device's shared memory and registers, with the built-in one first."""
    machine = machine_of(call.q.device)
    loops = [loop for loop in (_BACKWARD if backward else _FORWARD) + _SMALL if _fits(loop, call, backward, machine)]
    loops = [_INTERPRETED, *loops[:2]] if IS_INTERPRETED else loops[:_MOST_CANDIDATES] or _SMALL[-1:]
    return [
        Config(visited, owned, warps, stages) if backward else Config(owned, visited, warps, stages)
        for owned, visited, warps, stages in loops
    ]


def _fits(loop: _Loop, call: Call, backward: bool, machine: Machine) -> bool:
    owned, visited, warps, stages = loop
    width, value_width, size = width_of(call.q.shape[3]), width_of(call.v.shape[3]), call.q.itemsize
    both, lanes, bias = width + value_width, 32 * warps, call.terms.bias
    bias_size = bias.itemsize if bias is not None and 1 not in bias.shape[2:] else 0

    # Score terms hold about another tile.
    tiles = 1 + backward + (bias_size > 0 or call.terms.softcap is not None or call.terms.alpha is not None)
    if owned * ((both if backward else value_width) + tiles * visited) > _MOST_SUMS * lanes:
        return False
    # Without tensor cores each product is an instruction, and its factors take registers.
    is_float32 = call.q.dtype == torch.float32
    if is_float32 and (owned > 32 or owned * visited * both * (1 + backward) > _MOST_FLOAT32_PRODUCTS * lanes):
        return False

    ahead = max(stages - 1, 1)
    slots = stages if machine.multiplies_in_background and not is_float32 else ahead
    of_tokens = (owned * (both if backward else width) + slots * visited * both) * size
    of_tiles = ahead * (owned * (4 * words_of(visited) + visited * bias_size) + backward * 32 * visited)
    of_weights = owned * visited * size if is_float32 or (backward and slots == ahead) else 0
    return of_tokens + of_tiles + of_weights <= machine.shared_bytes
