"""Trains a small model on associative recall with Dynamic Mask Attention, and with a window of the same budget.

A sequence is random names, a few of which are followed by a value. It ends by asking for each of those values:

    d b c 7 a e e a 2 c d b e a c b 9 e d  b c a   ->   9 7 2

A window can answer only for the pairs that happen to be recent. Dynamic Mask Attention has to learn which tokens are
worth its budget, from nothing but the answers.
"""

import argparse
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

import tilewise as tw

LENGTH, PAIRS, BUDGET = 256, 8, 32
NAMES = VALUES = 32  # the tokens of each kind, numbered in this order
WIDTH, HEADS = 64, 2
BATCH, LEARNING_RATE = 32, 3e-3
MASKS = ("dynamic", "window", "causal")


def draw(batch: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens [batch, LENGTH], and the answers [batch, PAIRS] to the last of them."""

    def distinct(below: int) -> Tensor:
        return torch.rand(batch, below, generator=generator).argsort()[:, :PAIRS]

    names, values = distinct(NAMES), torch.randint(VALUES, (batch, PAIRS), generator=generator)
    places = 2 * distinct((LENGTH - PAIRS) // 2)
    tokens = torch.randint(NAMES, (batch, LENGTH), generator=generator)
    tokens.scatter_(1, places, names).scatter_(1, places + 1, NAMES + values)
    tokens[:, -PAIRS:] = names  # in no order, since the places are random
    return tokens, values


class Model(nn.Module):
    def __init__(self, mask: str) -> None:
        super().__init__()
        self.embed = nn.Embedding(NAMES + VALUES, WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.answer = nn.Linear(WIDTH, VALUES)
        self.mask = tw.window(BUDGET - 1) if mask == "window" else tw.causal()
        self.dynamic = tw.nn.DynamicMaskAttention(HEADS, WIDTH // HEADS, BUDGET) if mask == "dynamic" else None

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        before = pad(x, (0, 0, 1, -1))  # a token is looked up by the one before it
        q, k, v = (y.unflatten(2, (HEADS, -1)) for y in (self.query(x[:, -PAIRS:]), self.key(before), self.value(x)))
        attended = self.dynamic(q, k, v) if self.dynamic else tw.attention(q, k, v, mask=self.mask)
        logits: Tensor = self.answer(attended.flatten(2))
        return logits


def train(mask: str, steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = Model(mask)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 3 * (1 - step / steps))
        tokens, answers = draw(BATCH, generator)
        loss = cross_entropy(model(tokens).mT, answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module, batches: int) -> float:
    generator = torch.Generator().manual_seed(1 << 20)  # the same unseen sequences for every model
    tests = (draw(BATCH, generator) for _ in range(batches))
    right = [model(tokens).argmax(2) == answers for tokens, answers in tests]
    return torch.cat(right).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--test-batches", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=MASKS)
    options = parser.parse_args()

    print(f"{PAIRS} pairs in {LENGTH} tokens; guessing gets {1 / VALUES:.1%}")
    print(f"{'mask':10}{'keys a query':>14}{'accuracy':>10}{'seconds':>9}")
    for mask in options.masks:
        start = time.perf_counter()
        result = accuracy(train(mask, options.steps, options.seed), options.test_batches)
        keys = LENGTH if mask == "causal" else BUDGET
        print(f"{mask:10}{keys:14}{result:10.1%}{time.perf_counter() - start:9.0f}", flush=True)


if __name__ == "__main__":
    main()
