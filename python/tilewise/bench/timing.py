"""Times calls against each other."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from tilewise._timing import seconds_per_call

Call = Callable[[], object]
Name = TypeVar("Name")

# Two or three contestants each go first equally often.
_ROUNDS = 6
# A turn lasts long enough for the clocks to settle under its own load, but is short enough to be queued ahead.
_TURN_MS = 50
_GPU_REPEATS = (2, 64)
# The gap between two replays is then a small share of each.
_LEAST_CALLS_IN_GRAPH = 8
# Their launches fit in the GPU's queue, so the host never waits for it.
_HOST_REPEATS = 8
_HOST_BURSTS = 9
# Inputs that need more are so small that the launch sets the time.
_MOST_COPIES = 128


class Timing(NamedTuple):
    """Of one call. The fields are figures of a row."""

    ms: float  # the median of the turns
    spread: float  # the slowest turn less the fastest, as a share of the median


class Replay:
    """Makes `count` calls, going round those given, and returns the last one's result.

    A CUDA graph takes the host out of the time of calls that are shorter than their own launch.
    """

    def __init__(self, calls: Sequence[Call], *, graphed: bool) -> None:
        self._calls = list(calls) * (-(-_LEAST_CALLS_IN_GRAPH // len(calls)) if graphed else 1)
        self.count = len(self._calls)
        self._graph: torch.cuda.CUDAGraph | None = None
        if graphed:
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            # This also restores the stream after a capture that fails, which `graph` alone does not.
            with torch.cuda.stream(stream):
                for call in calls:
                    call()  # compiles and loads the kernels
                with torch.cuda.graph(graph, stream=stream):
                    self._result = self()
            self._graph = graph

    def __call__(self) -> Any:
        if self._graph is None:
            return [call() for call in self._calls][-1]
        self._graph.replay()
        return self._result


def copies_to_outgrow_l2(size: int, device: str) -> int:
    """How many sets of inputs, of `size` bytes each, calls must go round so that none finds its own in a GPU's L2."""
    if device != "cuda":
        return 1
    return min(-(-2 * torch.cuda.get_device_properties(device).L2_cache_size // size), _MOST_COPIES)


def device_times(calls: Mapping[Name, Call], device: str, turn_ms: float | None = None) -> dict[Name, Timing]:
    return _in_turns({name: _turn(call, device, turn_ms or _TURN_MS) for name, call in calls.items()})


def host_times(calls: Mapping[Name, Call], device: str) -> dict[Name, Timing]:
    """Until a call returns, whether or not the device has finished."""
    return _in_turns({name: partial(_host_turn, call, waiter(device)) for name, call in calls.items()})


def wall_times(calls: Mapping[Name, Call], device: str, turn_ms: float | None = None) -> dict[Name, Timing]:
    """Of calls made back to back, until the device has finished them: the slower of host and device sets it."""
    wait = waiter(device)
    return _in_turns({name: partial(_wall_turn, call, turn_ms or _TURN_MS, wait) for name, call in calls.items()})


def _in_turns(turns: Mapping[Name, Callable[[], float]]) -> dict[Name, Timing]:
    """The contestants take turns and rotate, so that all meet the same clocks, heat and power limit."""
    times: dict[Name, list[float]] = {name: [] for name in turns}
    order = list(turns)
    for _ in range(_ROUNDS):
        for name in order:
            times[name].append(turns[name]())
        order = order[1:] + order[:1]
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    return {name: Timing(ms, (max(times[name]) - min(times[name])) / ms) for name, ms in medians.items()}


def waiter(device: str) -> Call:
    return torch.cuda.synchronize if device == "cuda" else lambda: None


def _turn(call: Call, device: str, milliseconds: float) -> Callable[[], float]:
    if device != "cuda":
        return partial(_wall_turn, call, milliseconds, waiter(device))
    fewest, most = _GPU_REPEATS
    return partial(_gpu_turn, call, max(fewest, min(round(milliseconds / _gpu_turn(call, 1)), most)))


def _gpu_turn(call: Call, repeats: int) -> float:
    return seconds_per_call(call, repeats, torch.device("cuda")) * 1e3


def _host_turn(call: Call, wait: Call) -> float:
    bursts = []
    for _ in range(_HOST_BURSTS):
        wait()
        call()  # the first after a wait finds the host's caches cold
        start = time.perf_counter()
        for _ in range(_HOST_REPEATS):
            call()
        bursts.append((time.perf_counter() - start) / _HOST_REPEATS * 1e3)
    return statistics.median(bursts)


def _wall_turn(call: Call, milliseconds: float, wait: Call) -> float:
    wait()
    start, repeats = time.perf_counter(), 0
    while time.perf_counter() - start < milliseconds / 1e3 or repeats == 0:
        call()
        repeats += 1
    wait()
    return (time.perf_counter() - start) / repeats * 1e3
