"""Runs DistilGPT2 on several texts packed into one row, with tilewise as its attention.

Each text's loss and every parameter's gradient must equal those from running the texts one at a time through the stock
model. It needs `pip install transformers`, downloads 350 MB, and runs in float32 on the CPU.
"""

import sys

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer, GPT2LMHeadModel

import tilewise.integrations.transformers  # noqa: F401  # registers attn_implementation="tilewise"

MODEL = "distilbert/distilgpt2"
TOLERANCE = 1e-4

# The openings of four novels and a speech, all in the public domain.
TEXTS = {
    "Austen": "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in "
    "want of a wife. However little known the feelings or views of such a man may be on his first entering a "
    "neighbourhood, this truth is so well fixed in the minds of the surrounding families, that he is considered as the "
    "rightful property of some one or other of their daughters.",
    "Melville": "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my "
    "purse, and nothing particular to interest me on shore, I thought I would sail about a little and see the watery "
    "part of the world.",
    "Tolstoy": "Happy families are all alike; every unhappy family is unhappy in its own way.",
    "Lincoln": "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in "
    "Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil "
    "war, testing whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a "
    "great battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for "
    "those who here gave their lives that that nation might live.",
    "Carroll": "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to "
    "do: once or twice she had peeped into the book her sister was reading, but it had no pictures or conversations in "
    "it.",
}


def next_token_loss(logits: Tensor, text: Tensor) -> Tensor:
    return cross_entropy(logits[:-1], text[1:])


def losses_packed(model: GPT2LMHeadModel, texts: list[Tensor]) -> Tensor:
    lengths = [len(text) for text in texts]
    tokens = torch.cat(texts)[None]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    # Each text's positions start from 0, and that is all the model needs to keep the texts apart.
    logits = model(tokens, position_ids=positions, use_cache=False).logits[0]
    return torch.stack([next_token_loss(piece, text) for piece, text in zip(logits.split(lengths), texts, strict=True)])


def losses_alone(model: GPT2LMHeadModel, texts: list[Tensor]) -> Tensor:
    return torch.stack([next_token_loss(model(text[None]).logits[0], text) for text in texts])


def relative_errors(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)])


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [torch.tensor(tokenizer.encode(text)) for text in TEXTS.values()]
    model = GPT2LMHeadModel.from_pretrained(MODEL, attn_implementation="tilewise")
    stock = GPT2LMHeadModel.from_pretrained(MODEL)

    packed, alone = losses_packed(model, texts), losses_alone(stock, texts)
    print(f"{'text':10}{'tokens':>6}{'packed loss':>13}{'loss alone':>13}")
    for name, text, ours, theirs in zip(TEXTS, texts, packed.tolist(), alone.tolist(), strict=True):
        print(f"{name:10}{len(text):6}{ours:13.6f}{theirs:13.6f}")

    gradients = torch.autograd.grad(packed.sum(), list(model.parameters()))
    stock_gradients = torch.autograd.grad(alone.sum(), list(stock.parameters()))
    passed = True
    for what, errors in (
        ("losses", relative_errors(list(packed), list(alone))),
        ("gradients", relative_errors(list(gradients), list(stock_gradients))),
    ):
        equal = bool((errors < TOLERANCE).all())
        print(f"{len(errors)} {what} {'agree' if equal else 'DIFFER'}: largest relative error {errors.max():.1e}")
        passed &= equal
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
