"""What the choice of tiles and the launches need to know of a device, from Triton's driver."""

import functools
from typing import NamedTuple

import torch
import triton

# As when the kernels were defined.
IS_INTERPRETED: bool = triton.knobs.runtime.interpret


class Machine(NamedTuple):
    name: str
    shared_bytes: int  # of a program
    cache_bytes: int
    multiplies_in_background: bool  # a product then holds on to one more tile in shared memory


_INTERPRETER = Machine("Triton interpreter", 1 << 30, 1 << 20, False)
_USUAL_CACHE_BYTES = 4 << 20


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None if IS_INTERPRETED else "the tensors are on cpu, where Triton runs only with TRITON_INTERPRET=1"
    try:
        served = triton.runtime.driver.active.get_active_torch_device().type
    except Exception as error:  # it builds a module with the C compiler, which may fail in many ways
        return f"the tensors are on {device}, and Triton has no working driver: {error}"
    return None if served == device.type else f"the tensors are on {device}, and Triton's driver is for {served}"


@functools.cache
def machine_of(device: torch.device) -> Machine:
    if IS_INTERPRETED:
        return _INTERPRETER
    driver = triton.runtime.driver.active
    with torch.accelerator.device_index(device.index):
        target = driver.get_current_target()
    properties = torch.get_device_module(device).get_device_properties(device)
    return Machine(
        properties.name,
        driver.utils.get_device_properties(device.index)["max_shared_mem"],
        getattr(properties, "L2_cache_size", _USUAL_CACHE_BYTES),
        target.backend == "cuda" and 90 <= target.arch < 120,
    )
