"""Top-k masks paired with what they must leave visible, found row by row."""

import math

import torch

import tilewise as tw
from support.known_masks import Known, Masks

SCORES = {
    "random": lambda s: s,
    "ties": lambda s: s.round(),  # and zeros of both signs
    "equal": torch.zeros_like,
    "rising": lambda s: s.abs().cumsum(2),
    "falling": lambda s: -s.abs().cumsum(2),
    "mostly_minus_inf": lambda s: s.masked_fill(s < 1, -math.inf),
    "nan_and_inf": lambda s: (
        s.masked_fill(s > 1.5, math.nan).masked_fill(s < -2, -math.nan).masked_fill(s.abs() < 0.1, math.inf)
    ),
    "bfloat16": lambda s: s.bfloat16(),
    "float64": lambda s: 1 + s.double() * 1e-12,
    "strided": lambda s: s.mT.contiguous().mT,
}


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
        if "kv_lengths" in masks.layout:
            own_run = run.gather(1, (masks.d + masks.j)[:, 0, :, 0].clamp(0, len(tokens) - 1))[:, None, :, None]
        else:
            own_run = run[:, None, own.clamp(min=0)]
        has_own_key = True if "q_offset" in masks.layout else (masks.d + masks.j)[..., :1] >= 0
        rivals = rivals & (own_run == run[:, None, None]) & has_own_key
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
