"""Trains a small model on packed documents that are spread over all ranks, and checks it against one process.

torchrun --standalone --nproc-per-node 4 examples/context_parallel.py
"""

import os
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import tilewise as tw

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
VOCABULARY, HEADS, DIM, LENGTH = 64, 2, 64, 4096
WIDTH = HEADS * DIM


class Model(nn.Module):
    """Only `attend` looks across tokens, so the same code runs on a shard and on the whole sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, labels: Tensor, attend: Attend) -> Tensor:
        """These tokens' share of the mean loss."""
        x = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            q, k, v = layer(x).to(dtype).unflatten(2, (3, HEADS, DIM)).unbind(2)
            x = x + attend(q, k, v).flatten(2)
        return nn.functional.cross_entropy(self.head(x).mT, labels, reduction="sum") / LENGTH


if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # With gloo beside NCCL, ranks compare their arguments without waiting for the GPU.
    device, backend, dtype, tolerance = "cuda", "cpu:gloo,cuda:nccl", torch.bfloat16, 2e-2
else:
    device, backend, dtype, tolerance = "cpu", "gloo", torch.float32, 1e-4
dist.init_process_group(backend)

# Every rank has the same weights and the same batch. Labels are shifted before they are sharded.
torch.manual_seed(0)
model = Model().to(device)
text = torch.randint(VOCABULARY, (1, LENGTH + 1)).to(device)
document = torch.repeat_interleave(torch.tensor([300, 2400, 96, 1300])).to(device)
batch = text[:, :-1], torch.arange(LENGTH, device=device)[None], text[:, 1:]
mask = tw.causal() & tw.documents(document[None])

partition = tw.distributed.Partition(mask, LENGTH)
loss = model(*map(partition.shard, batch), partial(tw.distributed.attention, partition=partition))
gradient = torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])
dist.all_reduce(gradient)

is_first = dist.get_rank() == 0
dist.destroy_process_group()
if is_first:
    print(f"{LENGTH:,} tokens on {len(partition.ranges)} ranks, {dtype} on {device}")
    for rank, (ranges, work) in enumerate(zip(partition.ranges, partition.work, strict=True)):
        print(f"  rank {rank}: {work} tiles for the tokens", ", ".join(f"{run[0]} to {run[-1]}" for run in ranges))

    loss = model(*batch, partial(tw.attention, mask=mask))
    expected = torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])
    error = ((gradient - expected).norm() / expected.norm()).item()
    if not error < tolerance:
        sys.exit(f"gradients DIFFER from one process's by {error:.1e}")
    print(f"gradients agree with one process's to {error:.1e}")
