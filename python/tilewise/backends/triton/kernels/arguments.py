"""What the kernels take.

Triton compiles a kernel anew when an int becomes 1 or a multiple of 16, and `do_not_specialize` does not reach into
tuples. So each int here is `disguised` as a multiple of 16, and no length or stride costs a compile.
"""

from typing import NamedTuple, TypeAlias

import triton.language as tl

Value: TypeAlias = tl.tensor  # on the host, a tensor or a number stands in its place

DISGUISE = tl.constexpr(4)  # a kernel shifts an int to the right by this


def disguised(*ints: int) -> list[int]:
    return [n << DISGUISE.value for n in ints]


class Rows(NamedTuple):
    """[B, S, H, D], with contiguous rows. The strides count vectors, which tells the compiler that rows are aligned."""

    data: Value
    batch: Value
    token: Value
    head: Value


class Table(NamedTuple):
    """Floats [B|1, H|Hkv|1, Sq|1, Sk|1], by their strides."""

    data: Value
    batch: Value
    entry: Value
    query: Value
    key: Value
    heads_per_entry: Value


class Lists(NamedTuple):
    """The arrays of src/mask/tile_lists.h."""

    strips: Value
    tiles: Value
    bitmaps: Value
    sets_per_batch: Value  # 0 if batch entries share their sets
    heads_per_set: Value


class Work(NamedTuple):
    """A launch has a program for each strip of some heads of some batch entries."""

    strips: Value
    first_batch: Value
    batches: Value
    first_head: Value
    heads: Value
    head_step: Value
    cohort: Value  # the heads that run together, since what they stream fits the cache
    group: Value  # query heads for each head of k


class Terms(NamedTuple):
    """What is off is None."""

    scale: Value
    unit: Value  # turns a score into a logit; see Outputs::normalizers in include/tilewise/attention.h
    log2_unit: Value  # unit * log2(e), but never 0, which would turn a hidden score's -inf into NaN
    cap: Value
    scale_over_cap: Value
    bias: Value
    slopes: Value
    distance: Value  # what offsets add to d
    alpha: Value
    delta: Value


class Variant(NamedTuple):
    """What is compiled in, beside the types."""

    owned: int  # the tokens of a strip
    visited: int  # and of each tile that it visits
    words: int  # of bits, for each token of a partial tile
    dim: int
    value_dim: int
    width: int  # the dims, padded
    value_width: int
    vector: int  # the elements in a vector of `Rows`
    precision: str  # of float32 products
    changes_scores: bool
    is_negated: bool
    bias_has_queries: bool
    bias_has_keys: bool
    bias_vector: int  # if more than 1, the keys of the bias are contiguous, in aligned runs of as many
    is_logsigmoid: bool
    d_bias_vector: int = 1
    shares_d_bias: bool = False  # whether several programs add to one element of the gradient of the bias
