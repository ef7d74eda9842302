"""Attention in float64, and the rule by which results are held to it.

The largest error may be 2 times (gradients: 3 times) that of plain PyTorch attention in the same dtype, plus a few
roundings of the result.
"""

import math

import torch

from support.targets import Inputs, Results, differentiate

_OUTPUT_FACTOR, _GRADIENT_FACTOR = 2, 3
_ROUNDINGS = 4
# Float32 results are not rounded at the end, so they show the roundings of long sums, which depend on their order.
_FLOAT32_ROUNDINGS = 16
# Tensor cores truncate their float32 sums. This allows for it, and is still far less than one 16-bit rounding.
_LSE_ROUNDINGS_OF_16_BIT_INPUTS = 512


def _by_kv_head(run, inputs: Inputs, visible, scale, dtype):
    """run(attend, inputs) for one key head at a time, which keeps the score matrices of long cases small."""
    wide = torch.promote_types(dtype, torch.float32)
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = inputs.q.shape, inputs.k.shape
    scale = dim**-0.5 if scale is None else scale
    is_masked = visible is not None
    visible = visible if is_masked else torch.ones((), dtype=torch.bool, device=inputs.q.device)
    visible = visible.expand(batch, heads, queries, keys)

    def rounded(x):
        return x.to(dtype).to(wide)

    def one_kv_head(index):
        group = slice(index * heads // kv_heads, (index + 1) * heads // kv_heads)
        blind = ~visible[:, group].any(-1, keepdim=True)

        def attend(q, k, v):
            scores = rounded(rounded(torch.einsum("bihd,bjd->bhij", rounded(q), rounded(k[:, :, 0]))) * scale)
            if is_masked:
                scores = scores.where(visible[:, group], torch.where(blind, 0, -math.inf).to(wide))
            out = rounded(torch.einsum("bhij,bjd->bihd", rounded(scores.softmax(-1)), rounded(v[:, :, 0])))
            return out.masked_fill(blind.transpose(1, 2), 0), scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)

        def part(x, axis, which):
            return None if x is None else x[(slice(None),) * axis + (which,)].to(wide)

        own = slice(index, index + 1)
        parts = map(part, inputs, (2, 2, 2, 2, 1), (group, own, own, group, group))
        return run(attend, Inputs(*parts))

    return map(one_kv_head, range(kv_heads))


def formulas(inputs: Inputs, visible, scale, dtype) -> Results:
    """Plain attention with every step rounded to `dtype`. `visible` is None, or bools [B|1, H|1, Sq, Sk]."""
    by_result = zip(*_by_kv_head(differentiate, inputs, visible, scale, dtype), strict=True)
    return Results(*map(torch.cat, by_result, (2, 1, 2, 2, 2)))


@torch.no_grad()
def _float32_lse(inputs: Inputs, visible, scale):
    heads = _by_kv_head(lambda attend, part: attend(*part[:3]), inputs, visible, scale, torch.float32)
    return torch.cat([lse for _, lse in heads], 1)


def assert_accurate(results: Results, inputs: Inputs, visible=None, scale=None, only=Results._fields, stages=1):
    """`stages` is how often the results were rounded and taken up again; each time earns the few roundings."""
    dtype = inputs.q.dtype
    for name in only:
        assert getattr(results, name).dtype == (torch.promote_types(dtype, torch.float32) if name == "lse" else dtype)
    exact = formulas(inputs, visible, scale, torch.float64)
    plain = formulas(inputs, visible, scale, dtype)
    if dtype.itemsize == 2:  # lse is float32 whatever the inputs are, so it has a float32 yardstick
        plain = plain._replace(lse=_float32_lse(inputs, visible, scale))
    hold_to_the_rule(results, exact, plain, dtype, only, stages)


def hold_to_the_rule(results, exact, plain, dtype, only, stages=1, magnitudes=None, lse_slack=0):
    """`magnitudes` are, by name, the sizes at which a result is rounded if its own size understates them."""
    blind = exact.lse == -math.inf

    def compare(name):
        """Each element's error, and the figures by which it is judged."""
        got, want, yardstick = (getattr(x, name) for x in (results, exact, plain))
        assert got.shape == want.shape, name
        wrongly_blind = blind.new_zeros(())
        if name == "lse":
            wrongly_blind = (got == -math.inf) != blind
            got, want, yardstick = (x.masked_fill(blind, 0) for x in (got, want, yardstick))
        elif name in ("out", "dq"):
            wrongly_blind = got.any(-1) & blind.mT
        errors = (got - want).abs().nan_to_num(nan=math.inf, posinf=math.inf)
        largest = errors.max(), (yardstick - want).abs().max(), want.abs().max()
        return errors, torch.stack([*largest, wrongly_blind.sum(dtype=torch.float64)])

    all_errors, figures = zip(*map(compare, only), strict=True)
    # They are read together, since a wait for a GPU that other workers use takes longer than a small case does.
    figures = torch.stack(figures).tolist()
    for name, errors, (error, plain_error, magnitude, wrongly_blind) in zip(only, all_errors, figures, strict=True):
        got, roundings = getattr(results, name), _ROUNDINGS if dtype.itemsize == 2 else _FLOAT32_ROUNDINGS
        if name == "lse":
            assert not wrongly_blind, "lse must be -inf in just the rows that see no key"
            # It is a logarithm: rounding the sum moves it by a fixed amount, however small it is.
            magnitude = max(magnitude, 1)
            roundings = _LSE_ROUNDINGS_OF_16_BIT_INPUTS if dtype.itemsize == 2 else roundings
        else:
            assert not wrongly_blind, f"{name} must be 0 in rows that see no key"
        rounding = torch.finfo(got.dtype if name == "lse" else dtype).eps / 2
        allowed = (_OUTPUT_FACTOR if name in ("out", "lse") else _GRADIENT_FACTOR) * plain_error
        allowed += stages * roundings * rounding * max(magnitude, (magnitudes or {}).get(name, 0))
        allowed += lse_slack if name == "lse" else 0
        assert math.isfinite(allowed), f"plain attention overflows in {name}, so this case checks nothing"
        if error > allowed:
            wrong = (errors > allowed).nonzero()
            raise AssertionError(
                f"{name}: error {error:.3g} exceeds {allowed:.3g} in {len(wrong)} of {got.numel()} elements "
                f"({int(got.isnan().sum())} NaN), from {wrong[0].tolist()} to {wrong[-1].tolist()}"
            )


def check(target, inputs: Inputs, known=None, scale=None):
    """Runs both passes, under a `Known` mask if there is one, and holds all five results to the rule."""
    mask, visible, layout = (None, None, {}) if known is None else (known.mask, known.visible, known.layout)
    results = target.given(**layout).run(inputs, mask, scale)
    assert_accurate(results, inputs, visible, scale)
    return results
