"""From the products q . k to the scores that softmax takes, and back. See src/scores/terms.h.

A tile may lie either way: its positions `i` and `j` are a column and a row, or a row and a column.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.backends.triton.kernels.arguments import DISGUISE, Table, Terms, Value
from tilewise.backends.triton.kernels.strips import Strip, at_keys, at_queries, entry_of

LOG2_E = tl.constexpr(1.4426950408889634)


class Slopes(NamedTuple):
    """The derivatives of the scores, less the scale. What no pass uses costs nothing."""

    by_product: Value
    by_alpha: Value
    by_delta: Value


@triton.jit
def _tanh(x: Value) -> Value:
    """Near 0 the exponential would lose digits, so there it is Lambert's continued fraction."""
    square, tail = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    is_small = square < 0.5
    above = tl.where(is_small, x * (945 + square * (105 + square)), tl.where(x < 0, tail - 1, 1 - tail))
    return above / tl.where(is_small, 945 + square * (420 + 15 * square), 1 + tail)


@triton.jit
def at_elements(table: Table, strip: Strip, head: Value, i: Value, j: Value, VECTOR: tl.constexpr) -> Value:
    if VECTOR > 1:
        entry = (head // (table.heads_per_entry >> DISGUISE)).to(tl.int64)
        first = strip.key_batch * (table.batch >> DISGUISE) + entry * (table.entry >> DISGUISE)
        pointers = table.data + (first + i.to(tl.int64) * (table.query >> DISGUISE)) * VECTOR + j
    else:
        pointers = at_queries(table, strip, head, i) + (strip.first_key + j) * (table.key >> DISGUISE)
    return pointers


@triton.jit
def _bias(bias: Table, strip: Strip, head: Value, i: Value, j: Value, PARTIAL: tl.constexpr, V: tl.constexpr) -> Value:
    if not V.bias_has_queries:
        values = tl.load(at_keys(bias, strip, head, j), j < strip.keys, 0.0)
    elif not V.bias_has_keys:
        values = tl.load(at_queries(bias, strip, head, i), i < strip.queries, 0.0)
    else:
        # A bound on the keys would break up the vectors.
        exists = (i < strip.queries) & (j < strip.keys) if PARTIAL else i < strip.queries
        values = tl.load(at_elements(bias, strip, head, i, j, V.bias_vector), exists, 0.0)
    return values.to(tl.float32)


@triton.jit
def scores_of(
    products: Value, terms: Terms, strip: Strip, head: Value, i: Value, j: Value, PARTIAL: tl.constexpr, V: tl.constexpr
) -> tuple[Value, Slopes]:
    x = -products if V.is_negated else products
    by_product, by_alpha, by_delta = tl.full([], 1, tl.float32), tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
    if terms.alpha is not None:
        alpha = tl.load(at_queries(terms.alpha, strip, head, i), i < strip.queries, 0.0).to(tl.float32)
        delta = tl.load(at_keys(terms.delta, strip, head, j), j < strip.keys, 0.0).to(tl.float32)
        gate, by_alpha, by_delta = alpha * delta, delta, alpha
        if V.is_logsigmoid:
            tail = tl.exp2(tl.abs(gate) * -LOG2_E)
            slope = tl.where(gate < 0, 1.0, tail) / (1 + tail)
            gate, by_alpha, by_delta = tl.where(gate >= 0, 0.0, gate) - tl.log(1 + tail), slope * delta, slope * alpha
        x += gate
    if V.changes_scores:
        factor = terms.scale
        if terms.cap is not None:
            x, factor = _tanh(x * terms.scale_over_cap), terms.cap
            by_product = 1 - x * x
        added = tl.zeros_like(x)
        if terms.bias is not None:
            added += _bias(terms.bias, strip, head, i, j, PARTIAL, V)
        if terms.slopes is not None:
            distance = i + (strip.keys - strip.queries + (terms.distance >> DISGUISE).to(tl.int32)) - j
            added -= tl.load(entry_of(terms.slopes, strip.sequence, head)).to(tl.float32) * tl.abs(distance)
        # A bare product might be fused with what follows it, and round differently for the pivot and the weight.
        x = tl.fma(x, tl.full(x.shape, factor, tl.float32), added)
    return x, Slopes(by_product, by_product * by_alpha, by_product * by_delta)
