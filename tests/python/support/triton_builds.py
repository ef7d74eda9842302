"""Compiles the Triton kernels for GPUs that are not here. It changes Triton's driver, so it needs its own process."""

import contextlib
import re
import subprocess
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tilewise._call import Call, Gradients, Outputs
from tilewise._config import Trial
from tilewise._layout import BATCHED
from tilewise._terms import NO_TERMS, Terms
from tilewise.backends.triton import config, launches
from tilewise.backends.triton.machine import Machine

H100 = GPUTarget("cuda", 90, 32), Machine("H100", 227 << 10, 50 << 20, True)
MI300 = GPUTarget("hip", "gfx942", 64), Machine("MI300", 64 << 10, 4 << 20, False)


def compiled(gpu, backward, queries=256, keys=256, dim=128, terms=NO_TERMS):
    target, machine = gpu
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: machine, get_current_stream=lambda device: 0
        )
    )
    config.machine_of = launches.machine_of = lambda device: machine
    launches.Launch._on_device = lambda launch: contextlib.nullcontext()

    q, k = (torch.zeros(2, tokens, 1, dim, dtype=torch.bfloat16) for tokens in (queries, keys))
    call = Call(q, k, k, None, BATCHED, terms=terms)
    trial, outputs = Trial(config.configs(call, backward)[0], True), Outputs.empty(q, k, call.precision, False)
    if backward:
        into = Gradients.empty(q, k, k, terms, [term is not None for term in terms.differentiable])
        found, _ = launches.backward_launches(call, outputs, outputs.out, None, into, trial)
    else:
        found = launches.forward_launches(call, outputs, trial)
    kernels = [launch.compile() for launch in found]
    assert all(kernel.metadata.shared <= machine.shared_bytes for kernel in kernels)
    return kernels


def assert_fast_on_hopper(kernel):
    assert "cp.async.cg" in kernel.asm["ptx"], "its loads are not pipelined vectors"
    cubin = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    listing = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin]
    text = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
    assert text.count("WARPGROUP.DEPBAR") < text.count("HGMMA") / 2, "it waits for each product"
    # dK and dV take half of the registers, and leave too few for every address.
    assert int(re.search(r"STACK:(\d+)", text)[1]) <= (256 if kernel.name == "differentiate_keys" else 0)


def check_builds():
    for kernel in (*compiled(H100, False), *compiled(H100, True)):
        assert_fast_on_hopper(kernel)

    def decoding(keys):
        """With strides that follow the length, and are no multiples of 16."""
        by_key, by_head = torch.zeros(2, 1, 1, keys), torch.zeros(1)
        gate = {"alpha": torch.zeros(2, 1, 1), "delta": torch.zeros(2, keys, 1)}
        terms = Terms(by_key, by_head, **gate, alibi_slopes=by_head, softcap=9.0)
        return compiled(MI300, False, 1, keys, dim=8, terms=terms)[0]

    assert len({id(decoding(keys)) for keys in (1, 2, 15, 16, 17, 256)}) == 1
