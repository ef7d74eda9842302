"""Between padded batches and packed sequences, as flash_attn.bert_padding. Counting the tokens waits for a GPU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise.compat._conventions import require_dims


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` in the rows at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """[total, ...] -> [batch, seqlen, ...], by the indices from `unpad_input`. Padding is zero."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [B, S, ...] at which either mask [B, S] is nonzero.

    Returns:
        The tokens, their indices among all B * S, cu_seqlens, the longest length, and the lengths by `attention_mask`.
    """
    used = _per_token("attention_mask", attention_mask, hidden_states) != 0
    kept = used if unused_mask is None else used | (_per_token("unused_mask", unused_mask, hidden_states) != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where each row of the mask lists its sequences' lengths, then zeros."""
    lengths = _per_token("attention_mask_in_length", attention_mask_in_length, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _per_token(name: str, mask: Tensor, tokens: Tensor) -> Tensor:
    if require_dims(name, mask, "B", "S").shape != tokens.shape[:2]:
        raise ValueError(f"{name} has shape {list(mask.shape)}; expected {list(tokens.shape[:2])}, as hidden_states")
    return mask


def _packed(tokens: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, lengths = kept.flatten().nonzero()[:, 0], pad(lengths, (1, 0))
    cu_seqlens = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(tokens.flatten(0, 1), indices), indices, cu_seqlens, int(lengths.max())
