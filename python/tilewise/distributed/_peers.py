"""All that ranks say to each other: that they were called alike, and batches of tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise._arguments import wrong_type
from tilewise._core import UnsupportedError

Message = tuple[int, Sequence[Tensor]]  # a peer's rank in the group, and what goes to it or comes from it

_CPU = torch.device("cpu")
_STATEMENT_BYTES = 2048
_FAILURE = "failure"
_agreements: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by process group


class Peers:
    def __init__(self, group: object) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("there is no process group; expected torch.distributed.init_process_group() first")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise wrong_type("group", group, "a process group that this rank belongs to, or None")
        # A group that outlives destroy_process_group() keeps gloo's threads, and those can abort Python as it exits.
        self._weak_group = ref(group)
        self.rank: int = dist.get_rank(self._group)
        self.count: int = dist.get_world_size(self._group)
        backends = dict(entry.split(":") for entry in dist.get_backend_config(self._group).split(","))
        self._has_cpu = "cpu" in backends
        self.gpu: torch.device | None = None
        if backends.get("cuda") == "nccl":
            self.gpu = self._group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
        if not (self.gpu or self._has_cpu):
            raise UnsupportedError(f"group has the back ends {backends}; expected NCCL, or one for the CPU")

    @property
    def _group(self) -> dist.ProcessGroup:
        if (group := self._weak_group()) is None:
            raise ValueError("the partition's process group was destroyed; expected a Partition of a live group")
        return group

    @property
    def agreements(self) -> int:
        """In this group so far, which is the same on every rank."""
        return _agreements.get(self._group, 0)

    @contextmanager
    def agreeing(self, call: str) -> Iterator[dict[str, object]]:
        """The body checks its arguments and notes facts. If it fails anywhere, or the facts differ, all ranks raise.

        This is the same collective on the same device, whatever the call, so that even ranks in different calls meet.
        """
        facts: dict[str, object] = {"the call": call}
        try:
            yield facts
        except Exception as error:
            self._gather({_FAILURE: f"{type(error).__name__}: {error}"})
            raise
        statements = self._gather(facts)
        if not (statements == statements[0]).all():
            raise ValueError(f"{call}: {_objection([_decode(statement) for statement in statements])}")
        _agreements[self._group] = self.agreements + 1

    def connect(self) -> None:
        """NCCL's first operation in a group must be one of all its ranks, which a batch need not be."""
        if self.gpu and self._has_cpu:  # otherwise an agreement has been that
            dist.all_reduce(torch.zeros(1, device=self.gpu), group=self._group)

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Transfer:
        """Starts one batch. Its peers must post the other ends in their batch of the same number, in the same order.

        NCCL ignores tags, and runs a rank's batches one after another, each to its end. Ranks that keep to that rule
        therefore never wait in a circle. A rank with nothing to say may leave a batch out, once all have called
        `connect`. The tensors that receive must be contiguous.
        """
        operations, landings = [], []
        for direction, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in ((peer, x) for peer, tensors in messages for x in tensors if x.numel()):
                wire = self._wire(tensor.device)
                if direction is dist.isend:
                    tensor = tensor.to(wire).contiguous()
                elif wire != tensor.device:
                    target, tensor = tensor, torch.empty_like(tensor, device=wire)
                    landings.append((target, tensor))
                # NCCL lacks some dtypes. `view(-1)` would leave a single element whatever stride it has.
                as_bytes = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
                operations.append(dist.P2POp(direction, as_bytes, group=self._group, group_peer=peer))
        return Transfer(operations, landings)

    def _wire(self, device: torch.device) -> torch.device:
        """Where a tensor must be for the group to move it. Gloo sends only from the host."""
        return self.gpu if self.gpu and (device.type == "cuda" or not self._has_cpu) else _CPU

    def _gather(self, facts: dict[str, object]) -> Tensor:
        wire = self._wire(_CPU)
        statements = torch.empty(self.count * _STATEMENT_BYTES, dtype=torch.uint8, device=wire)
        dist.all_gather_into_tensor(statements, _encode(facts).to(wire), group=self._group)
        return statements.cpu().view(self.count, -1)


class Transfer:
    """A batch in flight. NCCL runs it on a stream of its own, after all that the current stream holds so far."""

    def __init__(self, operations: list[Any], landings: list[tuple[Tensor, Tensor]]) -> None:
        self._operations, self._landings = operations, landings  # they keep the tensors alive
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> None:
        """With NCCL it is the current stream that waits, and not the host."""
        for request in self._requests:
            request.wait()
        for target, staged in self._landings:
            target.copy_(staged)
        self._operations, self._landings, self._requests = [], [], []


def _encode(facts: dict[str, object]) -> Tensor:
    text = "".join(f"{name}\t{value}\0" for name, value in facts.items()).encode(errors="replace")
    return torch.frombuffer(bytearray(text[:_STATEMENT_BYTES].ljust(_STATEMENT_BYTES, b"\0")), dtype=torch.uint8)


def _decode(statement: Tensor) -> dict[str, str]:
    lines = bytes(statement.tolist()).decode(errors="replace").split("\0")
    return dict(line.partition("\t")[::2] for line in lines if line)


def _objection(statements: list[dict[str, str]]) -> str:
    for rank, facts in enumerate(statements):
        if _FAILURE in facts:
            return f"rank {rank} failed with {facts[_FAILURE]}"
    first = statements[0]
    rank, other = next((rank, facts) for rank, facts in enumerate(statements) if facts != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return (
        f"{name} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}; expected the same on every rank"
    )


def describe(value: object, sharded_dim: int | None = None) -> object:
    """As a fact. Of a tensor, only what the host knows and the ranks share."""
    if not isinstance(value, Tensor):
        return value
    sizes = ["S_rank" if dim == sharded_dim else str(size) for dim, size in enumerate(value.shape)]
    return f"[{', '.join(sizes)}] of {value.dtype}"
