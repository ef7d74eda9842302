"""Rotary position embeddings in plain PyTorch, as flash_attn.layers.rotary."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from tilewise._arguments import require_count
from tilewise._call import dtype_of_sums
from tilewise._layout import origins
from tilewise.compat._conventions import flag, require_dims, require_per_sequence


def angles_at(positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The tables' rows, with an axis for the heads. Unlike indexing, this refuses a negative position."""
    return embedding(positions, cos).unsqueeze(-2), embedding(positions, sin).unsqueeze(-2)


def require_tables(prefix: str, cos: object, sin: object, positions: int, head_dim: int) -> tuple[Tensor, Tensor]:
    """`prefix` starts the names of the two arguments."""
    cos = require_dims(f"{prefix}cos", cos, "positions", "rotary dim / 2")
    sin = require_dims(f"{prefix}sin", sin, "positions", "rotary dim / 2")
    if sin.shape != cos.shape:
        raise ValueError(f"{prefix}sin has shape {list(sin.shape)}; expected {list(cos.shape)}, as {prefix}cos")
    if len(cos) < positions or 2 * cos.shape[1] > head_dim:
        raise ValueError(
            f"{prefix}cos has shape {list(cos.shape)}; expected at least {positions} positions and at most "
            f"{head_dim // 2} columns, half the head dim"
        )
    return cos, sin


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns as many pairs of x's first elements as there are angles, in float32, and rounds once."""
    half = cos.shape[-1]
    head = x[..., : 2 * half].to(dtype_of_sums(x.dtype))
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    first, second = head.unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2).to(x.dtype)
    return turned if 2 * half == x.shape[-1] else torch.cat([turned, x[..., 2 * half :]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns each token of x by the angles at its position plus its sequence's offset.

    Args:
        x: [B, S, H, D] or, with `cu_seqlens`, [total, H, D].
        cos, sin: [positions, R / 2], for the first R elements of each head.
        interleaved: pairs are neighbours. Otherwise they lie R / 2 apart.
        seqlen_offsets: an int, or integers [B].
        max_seqlen: only checked against the tables.
    """
    require_dims("x", x, *(("B", "S") if cu_seqlens is None else ("total",)), "H", "D")
    sequences = len(x) if cu_seqlens is None else len(require_dims("cu_seqlens", cu_seqlens, "B + 1")) - 1
    longest = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    if isinstance(seqlen_offsets, Tensor):
        offsets = require_per_sequence("seqlen_offsets", seqlen_offsets, sequences)
    else:
        longest += require_count("seqlen_offsets", seqlen_offsets)
        offsets = torch.full((sequences,), seqlen_offsets, device=x.device)
    require_tables("", cos, sin, longest, x.shape[-1])

    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = offsets[:, None] + tokens
    else:
        starts = origins(cu_seqlens, len(x))
        sequence = torch.searchsorted(starts[1:], tokens, right=True)
        # Rows after the last sequence have no position, and get the first.
        positions = (tokens + pad(offsets - starts[:-1], (0, 1))[sequence]) * (sequence < sequences)
    # Autograd may save what it multiplies, so that must not be the memory which is overwritten.
    is_in_place = flag("inplace", inplace)
    source = x.clone() if is_in_place and (cos.requires_grad or sin.requires_grad) else x
    result = rotated(source, *angles_at(positions, cos, sin), flag("interleaved", interleaved))
    return x.copy_(result) if is_in_place else result
