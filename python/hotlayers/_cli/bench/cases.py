"""What a benchmark is, and how it is timed."""

import gc
import itertools
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch.profiler import ProfilerActivity, profile

from hotlayers._cli.devices import timed

Call = Callable[[], object]
Measure = Callable[[torch.device, Call], float]

FLOOR = "floor"
"""Stands among the libraries for a copy of as many bytes."""
TURNS = 8
"""The sets of buffers that a call takes in turn, so that large ones are never in the L2 cache."""


class Recorded(NamedTuple):
    """The best peer's figure from an earlier run on an H100."""

    peer: str
    value: float


def has_records(device: torch.device) -> bool:
    return device.type == "cuda" and "H100" in torch.cuda.get_device_name(device)


class Floor(NamedTuple):
    """Another figure of our own, which a case can at best come down to."""

    name: str
    measure: Callable[[], float]


@dataclass
class Result:
    group: str
    name: str
    unit: str
    ours: float
    measured_peers: dict[str, float] = field(default_factory=dict)
    recorded: Recorded | None = None
    floor: float | None = None
    floor_name: str = "Floor"
    left_out: dict[str, str] = field(default_factory=dict)
    """The peers that failed or gave another result, and how."""
    operator: str = ""

    @property
    def peers(self) -> dict[str, float]:
        peers = dict(self.measured_peers)
        if self.recorded and self.recorded.peer not in peers:
            peers[f"{self.recorded.peer} (recorded)"] = self.recorded.value
        return peers

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.peers else None


def in_turn(function: Callable[..., object], make: Callable[[], Sequence[object]]) -> Call:
    arguments = itertools.cycle([make() for _ in range(TURNS)])
    return lambda: function(*next(arguments))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For one shape, as if it were the only one that the process has seen."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def wall_time(device: torch.device, call: Call) -> float:
    """The median microseconds of an eager call, host time included."""
    # A short call needs many, or they would all fall while the host is still warming up.
    calls, microseconds = (11, 2e5) if device.type == "cuda" else (3, 0)
    times: list[float] = []
    while len(times) < calls or sum(times) < microseconds:
        times.append(timed(device, call)[1])
    return statistics.median(times[len(times) // 7 :])


def graph_time(device: torch.device, call: Call) -> float:
    """The median microseconds between two events around a replay of the call as a CUDA graph."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize(device)
    return 1000 * float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)))


def cold_time(device: torch.device, call: Call) -> float:
    """The microseconds of one call, in a graph of one for each of its sets of buffers."""
    if device.type != "cuda":
        return wall_time(device, call)
    return graph_time(device, lambda: [call() for _ in range(TURNS)]) / TURNS


def host_time(device: torch.device, call: Call) -> float:
    """The median microseconds of a call that is too small to keep the device busy."""
    times = []
    for _ in range(9):
        timed(device, call)
        start = time.perf_counter()
        for _ in range(100):
            call()
        times.append((time.perf_counter() - start) * 1e6 / 100)
    return statistics.median(times)


def kernel_time(device: torch.device, call: Call, calls: int = 20) -> float:
    """The mean microseconds that a call's kernels take in all, by torch's profiler."""
    if device.type != "cuda":
        return wall_time(device, call)
    timed(device, call)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(calls):
                call()
            torch.cuda.synchronize()
    return float(sum(event.device_time_total for event in profiler.key_averages())) / calls


def peak_memory(device: torch.device, call: Call) -> float:
    """The most MiB that torch has allocated during a call, its inputs and weights included."""
    call()
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    call()
    return torch.cuda.max_memory_allocated(device) / 2**20


def in_new_process(device: torch.device, call: Call) -> float:
    """What a call that measures itself returns there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return cast(float, pool.submit(call).result())


@dataclass
class Case:
    group: str
    name: str
    libraries: list[str]
    """Ours first, then the peers that are installed."""
    prepare: Callable[[str], Call]
    """Checks a library's result, and returns the call to measure."""
    measure: Measure
    recorded: Recorded | None = None
    unit: str = "µs"
    peer_figures: dict[str, float] = field(default_factory=dict)
    """Cases that differ only on our side share these, so that each peer is measured once."""
    floor: Floor | None = None
    """It is measured after every case has run, as it may need the profiler."""
    operator: str = ""
    """The title of its suite."""

    def run(self, device: torch.device) -> Result:
        ours, *peers = self.libraries
        result = Result(self.group, self.name, self.unit, self.measure(device, self.prepare(ours)))
        result.operator = self.operator
        if has_records(device):
            result.recorded = self.recorded
        for peer in peers:
            try:
                if peer not in self.peer_figures:
                    self.peer_figures[peer] = self.measure(device, self.prepare(peer))
            except Exception as error:  # A peer that fails must not cost the other results.
                result.left_out[peer] = str(error)
        result.measured_peers = dict(self.peer_figures)
        result.floor = result.measured_peers.pop(FLOOR, None)
        return result
