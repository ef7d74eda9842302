"""Attention with score terms in float64, under the rule of `support.oracle`."""

import math

import numpy as np
import torch

from support.oracle import hold_to_the_rule
from support.targets import Inputs
from support.terms import TermResults, Terms, differentiate_terms, run_terms

# The relative error of a GPU's tanh instruction.
TANH_ERROR = 2**-11


def kept_by_dropout(masks, probability, seed):
    """Bools [B, H, Sq, Sk], from the definition in docs/scores.md, in unsigned arithmetic."""

    def split_mix(state, step):
        x = state + (step.cpu().numpy().astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
        return x

    of_head = split_mix(split_mix(np.uint64(int(seed) % 2**64), masks.b), masks.h)
    words = (split_mix(of_head, 2 * masks.i) ^ split_mix(of_head, 2 * masks.j + 1)) >> np.uint64(32)
    x = words.astype(np.uint32) * np.uint32(0x7FEB352D)
    noise = (x ^ x >> np.uint32(15)) * np.uint32(0x846CA68B)
    return torch.from_numpy(noise >= int(probability * 2**32)).to(masks.device)


class Formulas:
    """Plain attention with every step rounded to `dtype`. It keeps what `magnitudes` needs of the last call."""

    def __init__(self, masks, visible, kept, scale, dtype):
        self.masks, self.visible, self.kept, self.scale = masks, visible, kept, scale
        self.dtype, self.wide = dtype, torch.promote_types(dtype, torch.float32)
        self.largest_capped, self.d_logits = 0, None

    def rounded(self, x):
        return x.to(self.dtype).to(self.wide)

    def by_query_head(self, x, axis):
        heads = self.masks.size.heads
        return x.index_select(axis, torch.arange(heads, device=x.device) * x.shape[axis] // heads)

    def in_groups(self, x, axis):
        size = self.masks.size
        return x.unflatten(axis, (size.kv_heads, size.heads // size.kv_heads))

    def scores(self, q, k, terms):
        s = self.rounded(torch.einsum("bihgd,bjhd->bhgij", self.in_groups(q, 2), k).flatten(1, 2))
        if terms.alpha is not None:
            x = self.rounded(torch.einsum("bih,bjh->bhij", terms.alpha, self.by_query_head(terms.delta, 2)))
            s = self.rounded(s + (x if terms.activation == "identity" else -torch.logaddexp(-x, x.new_zeros(()))))
        s = self.rounded(s * (q.shape[3] ** -0.5 if self.scale is None else self.scale))
        if terms.softcap is not None:
            s = self.rounded(terms.softcap * self.rounded(torch.tanh(s / terms.softcap)))
            self.largest_capped = s.detach().abs().max()
        if terms.bias is not None:
            s = self.rounded(s + self.by_query_head(terms.bias, 1))
        if terms.alibi_slopes is not None:
            slopes = terms.alibi_slopes.expand(self.masks.per_sequence.batch, -1)[self.masks.b, self.masks.h]
            s = self.rounded(s - slopes * self.masks.d.abs())
        return s.masked_fill(~self.visible, -math.inf)

    def attend(self, q, k, v, terms):
        s = self.scores(q, k, terms)
        sinks = s.new_full((1,), -math.inf) if terms.sinks is None else terms.sinks
        sinks = sinks.view(-1, 1, 1).expand(*s.shape[:3], 1).masked_fill(self.masks.is_padding, -math.inf)
        logits = torch.cat([s, sinks], 3)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: setattr(self, "d_logits", gradient))
        blind = (logits == -math.inf).all(3, keepdim=True)
        logits = logits.masked_fill(blind, 0)
        weights = self.rounded(logits.softmax(3))[..., :-1].masked_fill(blind, 0)
        if terms.dropout:
            weights = self.rounded(weights * self.kept / (1 - terms.dropout))
        out = self.rounded(torch.einsum("bhgij,bjhd->bihgd", self.in_groups(weights, 1), v).flatten(2, 3))
        return out, logits.logsumexp(3).masked_fill(blind[..., 0], -math.inf)

    def widened(self, tensors):
        return type(tensors)(*(x.to(self.wide) if isinstance(x, torch.Tensor) else x for x in tensors))

    def outputs(self, inputs, terms):
        return self.attend(*self.widened(inputs)[:3], self.widened(terms))

    def run(self, inputs, terms):
        return differentiate_terms(self.attend, self.widened(inputs), self.widened(terms))

    def magnitudes(self, terms):
        """The gradients of a shared bias and of sinks are long sums that cancel, while their roundings add up."""
        squares, found = self.d_logits.square(), {}
        if terms.bias is not None:
            by_entry = squares[..., :-1].unflatten(1, (terms.bias.shape[1], -1)).sum(2)
            found["d_bias"] = by_entry.sum_to_size(terms.bias.shape).max().sqrt().item()
        if terms.sinks is not None:
            found["d_sinks"] = squares[..., -1].sum((0, 2)).max().sqrt().item()
        return found


def assert_terms_accurate(results: TermResults, inputs: Inputs, terms: Terms, masks, known, scale=None, stages=1):
    """Holds every result that is present to the rule. `masks` gives the positions."""
    dtype = inputs.q.dtype
    kept = kept_by_dropout(masks, terms.dropout, terms.dropout_seed) if terms.dropout else None

    def formulas(dtype):
        return Formulas(masks, known.visible, kept, scale, dtype)

    dtypes = {f"d_{name}": x.dtype for name, x in terms.differentiable.items()}
    dtypes["lse"] = torch.promote_types(dtype, torch.float32)
    for name, x in results.present.items():
        assert x.dtype == dtypes.get(name, dtype), name

    oracle = formulas(torch.float64)
    exact, plain = oracle.run(inputs, terms), formulas(dtype).run(inputs, terms)
    slack = 0
    if dtype.itemsize == 2:  # lse is float32 whatever the inputs are, so it has a float32 yardstick
        plain = plain._replace(lse=formulas(torch.float32).outputs(inputs, terms)[1])
        slack = float(oracle.largest_capped) * TANH_ERROR
    hold_to_the_rule(results, exact, plain, dtype, list(results.present), stages, oracle.magnitudes(terms), slack)


@torch.no_grad()
def assert_outputs_accurate(results: TermResults, inputs: Inputs, terms: Terms, masks, known, scale=None):
    """The forward pass alone. Each batch entry is held to the rule, or a short one's large values would excuse all."""
    dtype = inputs.q.dtype
    assert (results.out.dtype, results.lse.dtype) == (dtype, torch.float32)
    kept = kept_by_dropout(masks, terms.dropout, terms.dropout_seed) if terms.dropout else None
    formulas = {x: Formulas(masks, known.visible, kept, scale, x) for x in (torch.float64, torch.float32, dtype)}
    outputs = {x: formulas[x].outputs(inputs, terms) for x in formulas}
    exact, plain = outputs[torch.float64], (outputs[dtype][0], outputs[torch.float32][1])
    slack = float(formulas[torch.float64].largest_capped) * TANH_ERROR if dtype.itemsize == 2 else 0
    # A long sum cancels, and in float32 it shows the roundings of its terms.
    magnitudes = {"out": inputs.v.abs().mean().item()} if dtype == torch.float32 else None
    for entry in range(len(inputs.q)):
        entries = (TermResults(out[[entry]], lse[[entry]]) for out, lse in (results[:2], exact, plain))
        try:
            hold_to_the_rule(*entries, dtype, ["out", "lse"], magnitudes=magnitudes, lse_slack=slack)
        except AssertionError as error:
            raise AssertionError(f"in batch entry {entry}, {error}") from None


def check_terms(target, inputs: Inputs, terms: Terms, masks, known, scale=None, only=None) -> TermResults:
    results = run_terms(target, inputs, terms, known, scale, only)
    assert_terms_accurate(results, inputs, terms, masks, known, scale)
    return results
