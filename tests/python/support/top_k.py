"""Top-k masks paired with what they must leave visible, found row by row."""

import math

import torch

import tilewise as tw
from support.known_masks import Known, Masks


def random_scores(masks: Masks, entries, batch=None):
    size = masks.per_token
    return torch.randn(batch or size.batch, entries, size.keys, generator=masks.generator).to(masks.device)


def random_documents(masks: Masks, count=4):
    """Two ids take turns, so an id alone does not tell a document."""
    size = masks.per_token
    starts = torch.rand(size.batch, size.keys, generator=masks.generator) < count / size.keys
    return (starts.cumsum(1) % 2).to(masks.device)


def known_top_k(masks: Masks, scores, k, causal=True, documents=None) -> Known:
    tokens = torch.arange(scores.shape[2], device=scores.device)
    own = masks.own_columns[:, None]
    if "q_offset" in masks.layout:  # keys outside the slice compete too
        rivals = (tokens <= own) | (not causal)
    else:
        rivals = ((masks.d >= 0) | (not causal)) & masks.same_sequence
    if documents is not None:
        run = torch.cat([documents[:, :1] * 0, (documents.diff() != 0).cumsum(1)], 1)
        has_own_key = True if "q_offset" in masks.layout else (masks.d + masks.j)[..., :1] >= 0
        rivals = rivals & (run[:, None, own.clamp(min=0)] == run[:, None, None]) & has_own_key
    rivals = rivals & (scores != -math.inf)[:, :, None]

    def ranked(row):
        return sorted(range(len(row)), key=lambda j: (-math.inf if math.isnan(row[j]) else -row[j], j))

    order = torch.tensor([[ranked(row) for row in rows] for rows in scores.tolist()], device=scores.device)
    order = order.long()[:, :, None].expand_as(rivals)
    in_order = rivals.gather(3, order)
    visible = torch.zeros_like(rivals).scatter(3, order, in_order & (in_order.cumsum(3) <= k))[..., masks.columns]
    if visible.shape[1] != 1:
        visible = visible.repeat_interleave(masks.size.heads // visible.shape[1], dim=1)
    return Known(tw.top_k(scores, k, causal, documents), visible, masks.layout, masks.same_sequence)
