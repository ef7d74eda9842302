"""Serves a small model with random weights over a paged cache, and compares its logits with those of plain prefill.

Requests arrive and leave at any step. Each step is one packed batch, which holds a token of every request that is
decoding and chunks of the prompts that are still being read.
"""

import itertools
import math
import random
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import tilewise as tw

if "cuda" in tw.available_backends():
    DEVICE, DTYPE, TOLERANCE = "cuda", torch.bfloat16, 3e-2
else:
    DEVICE, DTYPE, TOLERANCE = "cpu", torch.float32, 1e-4

VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 256, 64, 2, 4, 2, 128
PAGES, PAGE_SIZE, TOKENS_PER_STEP, REQUESTS = 40, 16, 96, 12

# Takes the layer's number and q, k and v of packed tokens. It is all that differs between serving and prefill.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def rotated(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * 1e4 ** -torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
    even, odd = x.float().chunk(2, dim=-1)
    return torch.cat([even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1).to(DTYPE)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM))
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        for module in self.modules():
            # With PyTorch's smaller weights the logits would hardly depend on attention, and so not test it.
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=module.in_features**-0.5)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.embedding(tokens)
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            q, k, v = block.qkv(x).view(len(x), -1, HEAD_DIM).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            x = x + block.out(attend(layer, rotated(q, positions), rotated(k, positions), v).flatten(1))
            x = x + block.mlp(x)
        logits: Tensor = self.head(x)
        return logits


@dataclass(eq=False)
class Request:
    arrival: int  # a step
    tokens: list[int]  # the prompt, and then the answer so far
    final_length: int
    cached: int = 0  # how many of its tokens the cache holds
    pages: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # of those tokens, for the check


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def integers(values: list[int] | list[list[int]]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Server:
    def __init__(self, model: Model) -> None:
        self.model = model
        # Slots past a sequence's length may hold anything, so a page is never cleared for its next owner.
        shape = LAYERS, PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM
        self.keys, self.values = (torch.full(shape, math.nan, device=DEVICE, dtype=DTYPE) for _ in range(2))
        self.free_pages = list(range(PAGES))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def step(self) -> list[int]:
        """Returns how many tokens each request in the batch brought."""
        self._admit()
        batch = self._schedule()
        if not batch:
            return []
        for request, count in batch.items():
            while len(request.pages) < pages_for(request.cached + count):
                request.pages.append(self.free_pages.pop())
        for request, logits in zip(batch, self._run(batch), strict=True):
            self._advance(request, logits)
        return list(batch.values())

    def _admit(self) -> None:
        """Only while every running request could grow to its final length, so that none is ever evicted."""
        while self.waiting and sum(pages_for(r.final_length) for r in (*self.running, self.waiting[0])) <= PAGES:
            self.running.append(self.waiting.popleft())

    def _schedule(self) -> dict[Request, int]:
        """Earlier requests come first, so no prompt holds up a request that is decoding."""
        batch, room = {}, TOKENS_PER_STEP
        for request in self.running:
            if count := min(len(request.tokens) - request.cached, room):
                batch[request], room = count, room - count
        return batch

    def _run(self, batch: dict[Request, int]) -> list[Tensor]:
        new = [(request, j) for request, count in batch.items() for j in range(request.cached, request.cached + count)]
        starts = integers([0, *itertools.accumulate(batch.values())])
        before = integers([request.cached for request in batch])
        after = before + starts.diff()
        table = integers([request.pages + [-1] * (PAGES - len(request.pages)) for request in batch])

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.keys[layer], self.values[layer]
            tw.append_kv(keys, values, k, v, before, page_table=table, cu_seqlens=starts)
            return tw.attention(
                q, keys, values, mask=tw.causal(), cu_seqlens_q=starts, kv_lengths=after, page_table=table
            )

        logits = self.model(integers([request.tokens[j] for request, j in new]), integers([j for _, j in new]), attend)
        return list(logits.split(list(batch.values())))

    def _advance(self, request: Request, logits: Tensor) -> None:
        request.cached += len(logits)
        request.logits.append(logits)
        if request.cached == len(request.tokens):
            request.tokens.append(int(logits[-1].argmax()))
        if len(request.tokens) == request.final_length:
            self.running.remove(request)
            self.free_pages += request.pages


def prefilled(model: Model, tokens: list[int]) -> Tensor:
    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return tw.attention(q[None], k[None], v[None], mask=tw.causal())[0]

    logits: Tensor = model(integers(tokens), torch.arange(len(tokens), device=DEVICE), attend)
    return logits


def random_request(rng: random.Random) -> Request:
    prompt = rng.choices(range(VOCABULARY), k=rng.randint(1, 250))
    return Request(arrival=rng.randrange(30), tokens=prompt, final_length=len(prompt) + rng.randint(1, 24))


@torch.inference_mode()
def main() -> int:
    torch.manual_seed(0)
    rng = random.Random(0)
    server, requests = Server(Model().to(DEVICE, DTYPE)), [random_request(rng) for _ in range(REQUESTS)]
    steps: list[list[int]] = []
    while any(len(request.tokens) < request.final_length for request in requests):
        server.waiting.extend(request for request in requests if request.arrival == len(steps))
        steps.append(server.step())

    mixed = sum(1 in counts and max(counts) > 1 for counts in steps)
    print(f"{REQUESTS} requests in {len(steps)} steps, {DTYPE} on {DEVICE}")
    print(f"{mixed} steps mixed prefill with decoding, and the largest batch held {max(map(len, steps))} requests")
    print(f"{PAGES} pages of {PAGE_SIZE} tokens were handed out {sum(len(r.pages) for r in requests)} times")

    served = torch.cat([logits for request in requests for logits in request.logits]).float()
    expected = torch.cat([prefilled(server.model, request.tokens[:-1]) for request in requests]).float()
    error = ((served - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    agrees = error < TOLERANCE
    verdict = "agree with" if agrees else "DIFFER from"
    print(f"The logits of {len(served):,} tokens {verdict} prefill's: the largest relative difference is {error:.1e}")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
