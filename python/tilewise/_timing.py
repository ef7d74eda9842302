"""How long a device takes for some calls."""

import time
from collections.abc import Callable

import torch

_HEAD_START_CYCLES = 20_000_000


def seconds_per_call(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """On a GPU, without the host's time, if that is short enough for all calls to be queued within 10 ms."""
    if device.type != "cuda":
        _wait_for(device)
        begun = time.perf_counter()
        for _ in range(repeats):
            call()
        _wait_for(device)
        return (time.perf_counter() - begun) / repeats

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        # The host queues its launches while the GPU idles, so the events see device time alone.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        call()
        start.record()
        for _ in range(repeats):
            call()
        end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
