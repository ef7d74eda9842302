"""The contestants in a step: each lays the keys out in a cache of its own, and binds its calls to that."""

import itertools
from collections.abc import Callable
from functools import partial

from tilewise.bench.case import Case
from tilewise.bench.servers import own, peers
from tilewise.bench.servers.cache import Server
from tilewise.bench.steps import Step

Formulation = Callable[[Case, Step], Server]


def formulations(name: str) -> dict[str, Formulation]:
    """The ways in which a provider can serve a step, by a description of each."""
    match name:
        case "tilewise":
            return {"": own.tilewise}
        case "cudnn" | "flash" | "sdpa":
            return {
                f"{'heads' if heads_first else 'tokens'} first, {'group as queries' if folded else 'enable_gqa'}": (
                    partial(peers.sdpa, name, heads_first=heads_first, folded=folded)
                )
                for heads_first, folded in itertools.product((True, False), repeat=2)
            }
        case "fa2" | "fa3":
            return {"": partial(peers.flash_attn_with_kvcache, name)}
        case "fa4":
            return {"whole": partial(peers.fa4, splits=1), "split": partial(peers.fa4, splits=0)}
        case "flashinfer":
            return {
                "tensor cores": partial(peers.flashinfer, tensor_cores=True),
                "CUDA cores": partial(peers.flashinfer, tensor_cores=False),
            }
    return {"as a forward pass": partial(peers.forward_pass, name)}
